"""What the compiled kernels and their Python callers agree on."""

import enum

CACHE_LINE = 64
LANES = 16
"""A vector has this many on every CPU. LLVM splits it over narrower registers, so no sum depends on their width."""
PANEL = 32
"""Outputs that lie side by side in packed weights. At 16 bits, one input's share is a cache line."""
SPAN = 256
"""Positions whose attention is summed together. Spans start at multiples of it, however a prompt is cut."""
QUERY_BLOCK = 192
"""Queries that share one transposition of a span's keys."""
QUERY_GROUP = 24
"""Queries whose scores stay in the first-level cache together."""
GELU_LINEAR, GELU_CUBIC = 1.5957691216057308, 0.07135481627260025
"""GELU's usual approximation with tanh equals x × sigmoid(linear × x + cubic × x³)."""


class Kernel(enum.IntEnum):
    PACKED_LINEAR = 0
    PLAIN_LINEAR = 1
    ATTEND_SPANS = 2
    MERGE_SPANS = 3
    RMS_NORM = 4
    CENTRE = 5
    ROTATE = 6
    SIGMOID = 7
    SOFTMAX = 8
    SWIGLU = 9
    MIX = 10
    GEGLU = 11
    DECAY = 12
    CONVOLVE = 13
    DELTA_RULE = 14


# The work queue is the int64 array through which the workers share tasks. Its counters only grow, and those that
# different threads write have cache lines of their own.
CLAIMED, FINISHED, SLEEPERS = 0, 16, 32
POSTED, FIRST_TASK, KERNEL, ARRAYS, START, FIRST_SPAN, FACTOR = range(48, 55)
SCRATCH, SCRATCH_BYTES, WAKE_READ, WAKE_WRITE, CLOSED = range(55, 60)
QUEUE_SIZE = 64

# The kernels read their arguments in place, from a Python tuple of NumPy arrays. `selftest.py` checks these offsets.
TUPLE_ITEMS = tuple.__basicsize__
ARRAY_DATA, ARRAY_AXES, ARRAY_SHAPE, ARRAY_STRIDES, ARRAY_DTYPE = (
    object.__basicsize__ + offset for offset in (0, 8, 16, 24, 40)
)
DTYPE_CHARACTER = object.__basicsize__ + 9
