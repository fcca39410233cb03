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
BLOCK = 32
"""Values that share a scale when they are quantised."""
HADAMARD_GAIN = 0.1767766952966369
"""1/√BLOCK, with which the transform keeps lengths and is its own inverse."""
SCALE_SEARCH = {8: (128.0, 0.75), 4: (9.0, 0.15)}
"""By bits: the code that a block's largest weight gets under the first scale tried, and its step to the next."""
SCALES_TRIED = 16
LEAST_SCALE = 1e-30
"""A block with a smaller scale is all zeros, since the inverse could overflow."""
MOST_INPUT_BYTES = 2 * BLOCK + 12
"""Of a block of quantised inputs, whose layout depends on the CPU."""
ROW_GROUP = 64
"""Rows of quantised inputs that lie together, block by block, and share one unpacking of the weights."""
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
    HADAMARD = 15
    QUANTISE_ROWS = 16
    QUANTISE_INPUTS = 17
    QUANTISE_WEIGHTS = 18
    INTEGER_LINEAR = 19
    ATTEND_IN_ORDER = 20
    TO_FLOAT16 = 21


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
