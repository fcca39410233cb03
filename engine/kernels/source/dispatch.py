"""Share a kernel's tasks among the worker threads.

A decode step runs hundreds of kernels of some microseconds each, far less than waking a thread takes.
So helpers spin between kernels, and sleep on a pipe only when work has stopped coming. The caller works
too, and waits only for tasks that were claimed: a helper that is asleep or descheduled holds nobody up.
"""

from llvmlite import ir
from numba.core import cgutils

from sessionstore.engine.kernels import layout
from sessionstore.engine.kernels.layout import CLAIMED, FINISHED, POSTED, SLEEPERS, Kernel
from sessionstore.engine.kernels.source import attention, integer_linear, linear, quantise, recurrence, rows
from sessionstore.engine.kernels.source.job import Job
from sessionstore.engine.kernels.source.language import (
    I32,
    I64,
    INT,
    NOTHING,
    REAL,
    Builder,
    Value,
    call,
    compiled,
    instruction,
    pointer,
)

_LOOKS_BEFORE_YIELD = 2**10
_LOOKS_BEFORE_SLEEP = 2**21  # This takes a few milliseconds.


def _cell(builder: Builder, work_queue: Value, index: Value) -> Value:
    return pointer(builder, work_queue, I64, builder.mul(index, I64(8)))


@instruction(INT, INT, INT)
def _get(builder: Builder, work_queue: Value, index: Value) -> Value:
    return builder.load_atomic(_cell(builder, work_queue, index), "acquire", 8)


@instruction(NOTHING, INT, INT, INT)
def _set(builder: Builder, work_queue: Value, index: Value, value: Value) -> None:
    builder.store_atomic(value, _cell(builder, work_queue, index), "release", 8)


@instruction(NOTHING, INT, INT, INT)
def _add(builder: Builder, work_queue: Value, index: Value, amount: Value) -> None:
    builder.atomic_rmw("add", _cell(builder, work_queue, index), amount, "acq_rel")


@instruction(INT, INT, INT)
def _claim(builder: Builder, work_queue: Value, task: Value) -> Value:
    outcome = builder.cmpxchg(
        _cell(builder, work_queue, I64(CLAIMED)), task, builder.add(task, I64(1)), "acq_rel", "acquire"
    )
    return builder.zext(builder.extract_value(outcome, 1), I64)


@instruction(INT, REAL)
def _to_bits(builder: Builder, number: Value) -> Value:
    return builder.bitcast(number, I64)


@instruction(REAL, INT)
def _from_bits(builder: Builder, bits: Value) -> Value:
    return builder.bitcast(bits, ir.DoubleType())


@instruction(NOTHING)
def _yield(builder: Builder) -> None:
    call(builder, "sched_yield", I32)


def _pipe_call(name: str) -> Value:
    def one_byte(builder: Builder, descriptor: Value) -> None:
        byte = cgutils.alloca_once_value(builder, I64(0))
        call(builder, name, I64, builder.trunc(descriptor, I32), byte, I64(1))

    return instruction(NOTHING, INT)(one_byte)


_read_byte, _write_byte = _pipe_call("read"), _pipe_call("write")


@compiled
def _perform(kernel: int, job: Job) -> None:
    if kernel == Kernel.PACKED_LINEAR:
        linear.packed_linear(job)
    elif kernel == Kernel.PLAIN_LINEAR:
        linear.plain_linear(job)
    elif kernel == Kernel.ATTEND_SPANS:
        attention.attend_spans(job)
    elif kernel == Kernel.ATTEND_IN_ORDER:
        attention.attend_in_order(job)
    elif kernel == Kernel.MERGE_SPANS:
        attention.merge_spans(job)
    elif kernel == Kernel.RMS_NORM:
        rows.rms_norm(job)
    elif kernel == Kernel.CENTRE:
        rows.centre(job)
    elif kernel == Kernel.ROTATE:
        rows.rotate(job)
    elif kernel == Kernel.SIGMOID:
        rows.sigmoid(job)
    elif kernel == Kernel.SOFTMAX:
        rows.softmax(job)
    elif kernel == Kernel.SWIGLU:
        rows.swiglu(job)
    elif kernel == Kernel.MIX:
        rows.mix(job)
    elif kernel == Kernel.GEGLU:
        rows.geglu(job)
    elif kernel == Kernel.DECAY:
        recurrence.decay(job)
    elif kernel == Kernel.CONVOLVE:
        recurrence.convolve(job)
    elif kernel == Kernel.DELTA_RULE:
        recurrence.delta_rule(job)
    elif kernel == Kernel.HADAMARD:
        quantise.hadamard(job)
    elif kernel == Kernel.TO_FLOAT16:
        quantise.to_float16(job)
    elif kernel == Kernel.QUANTISE_ROWS:
        quantise.rows(job)
    elif kernel == Kernel.QUANTISE_INPUTS:
        quantise.inputs(job)
    elif kernel == Kernel.QUANTISE_WEIGHTS:
        quantise.weights(job)
    elif kernel == Kernel.INTEGER_LINEAR:
        integer_linear.integer_linear(job)


def enter(
    work_queue: int,
    thread: int,
    kernel: int,
    tasks: int,
    arrays: int,
    start: int,
    first_span: int,
    factor: float,
) -> None:
    """Thread 0 posts a job and returns when it is done. Any other thread helps until the pool is closed."""
    if thread == 0 and tasks == 1:
        _perform(kernel, Job(arrays, 0, 1, _get(work_queue, layout.SCRATCH), start, first_span, factor))
        return
    if thread == 0:
        _set(work_queue, layout.KERNEL, kernel)
        _set(work_queue, layout.ARRAYS, arrays)
        _set(work_queue, layout.START, start)
        _set(work_queue, layout.FIRST_SPAN, first_span)
        _set(work_queue, layout.FACTOR, _to_bits(factor))
        _set(work_queue, layout.FIRST_TASK, _get(work_queue, POSTED))
        _set(work_queue, POSTED, _get(work_queue, POSTED) + tasks)
        for _ in range(_get(work_queue, SLEEPERS)):
            _add(work_queue, SLEEPERS, -1)
            _write_byte(_get(work_queue, layout.WAKE_WRITE))
    looks = 0
    while not (
        _get(work_queue, layout.CLOSED) if thread else _get(work_queue, FINISHED) == _get(work_queue, POSTED)
    ):
        task = _get(work_queue, CLAIMED)
        if task < _get(work_queue, POSTED) and _claim(work_queue, task):
            # The job cannot end before this task does, so the queue stays as it is.
            first, scratch = _get(work_queue, layout.FIRST_TASK), _get(work_queue, layout.SCRATCH)
            job = Job(
                _get(work_queue, layout.ARRAYS),
                task - first,
                _get(work_queue, POSTED) - first,
                scratch + thread * _get(work_queue, layout.SCRATCH_BYTES),
                _get(work_queue, layout.START),
                _get(work_queue, layout.FIRST_SPAN),
                _from_bits(_get(work_queue, layout.FACTOR)),
            )
            _perform(_get(work_queue, layout.KERNEL), job)
            _add(work_queue, FINISHED, 1)
            looks = 0
        looks += 1
        if looks % _LOOKS_BEFORE_YIELD == 0:
            _yield()
        if thread and looks >= _LOOKS_BEFORE_SLEEP:
            _add(work_queue, SLEEPERS, 1)
            _read_byte(_get(work_queue, layout.WAKE_READ))
            looks = 0
