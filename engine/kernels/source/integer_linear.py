"""A linear layer whose weights are quantised, in any of the forms."""

from llvmlite import ir

from sessionstore.engine.kernels.forms import GROUP, Scales
from sessionstore.engine.kernels.layout import CACHE_LINE, LANES, PANEL, ROW_GROUP
from sessionstore.engine.kernels.source import integer_tile
from sessionstore.engine.kernels.source.integer_tile import FETCHED_AHEAD, MINIMUMS, SCALES
from sessionstore.engine.kernels.source.job import Job, argument, at, blocks, form_of, share
from sessionstore.engine.kernels.source.language import (
    BFLOAT16,
    F32,
    FLOAT16,
    I8,
    INT,
    NOTHING,
    Builder,
    Value,
    compiled,
    inlined,
    instruction,
    prefetch,
    read,
    widened,
    write,
)
from sessionstore.engine.kernels.source.linear import INPUT_BYTES
from sessionstore.engine.kernels.source.panels import LINE
from sessionstore.engine.kernels.source.vectors import load, splat, store


def _widener(kind: int) -> Value:
    def widen(builder: Builder, source: Value, target: Value) -> None:
        prefetch(builder, source, FETCHED_AHEAD, level=1)
        write(builder, widened(builder, kind, source, 0, PANEL), target)

    return instruction(NOTHING, INT, INT)(widen)


_widen_bfloat16, _widen_float16 = _widener(BFLOAT16), _widener(FLOAT16)


@instruction(NOTHING, INT, INT, INT)
def _widen_multiples(builder: Builder, shared: Value, source: Value, target: Value) -> None:
    """Those of two scales, which fill a cache line."""
    prefetch(builder, source, FETCHED_AHEAD, level=1)
    scales = widened(builder, FLOAT16, shared, 0, PANEL)
    for half in range(2):
        multiples = read(builder, ir.VectorType(I8, PANEL), source, half * PANEL)
        write(
            builder,
            builder.fmul(builder.sitofp(multiples, ir.VectorType(F32, PANEL)), scales),
            target,
            half * LINE,
        )


@inlined
def _widen_scales(source: int, kind: int, count: int, target: int) -> int:
    """A group's scales or minimums, as lines of float32, which is exact. Returns the address of what follows."""
    if kind == Scales.MULTIPLES:
        _widen_float16(source, target)
        for pair in range(count // 2):
            _widen_multiples(source, source + (1 + pair) * CACHE_LINE, target + 2 * pair * LINE)
        return source + (1 + count // 2) * CACHE_LINE
    for index in range(count):
        if kind == Scales.BFLOAT16:
            _widen_bfloat16(source + index * CACHE_LINE, target + index * LINE)
        else:
            _widen_float16(source + index * CACHE_LINE, target + index * LINE)
    return source + count * CACHE_LINE


@compiled
def integer_linear(job: Job) -> None:
    """Weights (heads × panels, blocks, bytes of a block), and x as `quantise.inputs` leaves it."""
    out, x, weights, form, sums = (
        argument(job, 0),
        argument(job, 1),
        argument(job, 2),
        form_of(job, 3),
        job.scratch,
    )
    per_head, (first, last) = weights.rows // out.heads, share(job, weights.rows)
    size = integer_tile.input_bytes(form.codes)
    row_bytes = weights.heads * size
    at_once = max(ROW_GROUP, blocks(INPUT_BYTES // row_bytes + 1, ROW_GROUP) * ROW_GROUP)
    for top in range(0, out.rows, at_once):
        for index in range(first, last):
            head, column = index // per_head, index % per_head * PANEL
            for row_group in range(top, min(top + at_once, out.rows), ROW_GROUP):
                rows = min(ROW_GROUP, out.rows - row_group)
                for offset in range(0, rows * LINE, 4 * LANES):
                    store(sums + offset, splat(0.0))
                for block in range(0, weights.heads, GROUP):
                    count = min(GROUP, weights.heads - block)
                    codes = _widen_scales(
                        at(weights, index, block), form.kind, count * form.scales, sums + SCALES
                    )
                    if form.has_minimums:
                        codes = _widen_scales(codes, form.kind, count, sums + MINIMUMS)
                    inputs = x.data + (head * out.rows + row_group) * row_bytes + block * rows * size
                    integer_tile.add_products(form.codes, sums, inputs, rows, codes, count)
                for row in range(rows):
                    for offset in range(0, LINE, 4 * LANES):
                        store(
                            at(out, row_group + row, head) + 4 * column + offset,
                            load(sums + row * LINE + offset),
                        )
