"""A kernel's arguments.

They arrive as a Python tuple of NumPy arrays, which are read in place through the two types' C layouts.
Asking Python for each array's address would take longer than the small kernels do.
"""

from typing import NamedTuple

from sessionstore.engine.kernels import layout
from sessionstore.engine.kernels.source.language import (
    FLOAT32,
    I64,
    INT,
    Builder,
    Value,
    inlined,
    instruction,
    pointer,
)


class Job(NamedTuple):
    arrays: int
    task: int
    tasks: int
    scratch: int
    """This thread's own."""
    start: int
    first_span: int
    factor: float


class Array(NamedTuple):
    """(rows, heads, width), where an array of fewer axes has one head. Steps are in bytes."""

    data: int
    rows: int
    heads: int
    width: int
    row_step: int
    head_step: int
    step: int
    kind: int


class Form(NamedTuple):
    codes: int
    """The index in ALL_CODES."""
    kind: int
    """One of `Scales`."""
    scales: int
    has_minimums: int


@instruction(INT, INT)
def word(builder: Builder, address: Value) -> Value:
    return builder.load(pointer(builder, address, I64), align=1)


@inlined
def argument(job: Job, index: int) -> Array:
    array = word(job.arrays + layout.TUPLE_ITEMS + 8 * index)
    last, shape, strides = (
        (word(array + layout.ARRAY_AXES) & 0xFF) - 1,
        word(array + layout.ARRAY_SHAPE),
        word(array + layout.ARRAY_STRIDES),
    )
    heads, head_step = (word(shape + 8), word(strides + 8)) if last == 2 else (1, 0)
    kind = word(word(array + layout.ARRAY_DTYPE) + layout.DTYPE_CHARACTER) & 0xFF
    width, step = word(shape + 8 * last), word(strides + 8 * last)
    return Array(
        word(array + layout.ARRAY_DATA), word(shape), heads, width, word(strides), head_step, step, kind
    )


@inlined
def form_of(job: Job, index: int) -> Form:
    words = argument(job, index).data
    return Form(word(words), word(words + 8), word(words + 16), word(words + 24))


@inlined
def at(array: Array, row: int, head: int) -> int:
    return array.data + row * array.row_step + head * array.head_step


@inlined
def share(job: Job, units: int) -> tuple[int, int]:
    """This task's run of the units. Each output belongs to one unit, so the split changes no sum."""
    return units * job.task // job.tasks, units * (job.task + 1) // job.tasks


@inlined
def blocks(count: int, size: int) -> int:
    return (count + size - 1) // size


@inlined
def size_of(kind: int) -> int:
    return 4 if kind == FLOAT32 else 2
