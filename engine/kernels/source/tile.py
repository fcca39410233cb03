"""The inner loop of every product: a few rows times one panel, with all sums in registers.

Each output is one chain of fused multiply-adds over the inputs, in order. The tile's shape follows the
CPU's registers, and decides only which chains run side by side.
"""

from llvmlite import ir

from sessionstore.engine.kernels.layout import LANES, PANEL
from sessionstore.engine.kernels.source.job import blocks
from sessionstore.engine.kernels.source.language import (
    F32,
    FLOAT32,
    FLOATS,
    I64,
    INT,
    KINDS,
    broadcast,
    call,
    compiled,
    define_linked,
    for_each_case,
    linked,
    pointer,
    prefetch,
    widened,
)
from sessionstore.engine.kernels.target import Target

Strided = tuple[int, int]
"""An address, and the bytes from one row to the next."""
Bytes = tuple[int, int]
"""An address and a size."""

_tile, _tile_rows = linked("tile", 12), linked("tile_rows", 0, INT)


def define(module: ir.Module, kind: int, rows: int, vectors: int) -> ir.Function:
    """out[rows][PANEL] = x[rows][depth] × panel[depth][PANEL], `vectors` vectors of columns at a time."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 10), f"tile_{chr(kind)}_{rows}")
    function.attributes.add("noinline")
    x, x_step, panel, panel_step, depth, out, out_step, ahead, ahead_step, goes_on = function.args
    builder, size = ir.IRBuilder(function.append_basic_block()), 4 if kind == FLOAT32 else 2
    inputs = [builder.add(x, builder.mul(x_step, I64(row))) for row in range(rows)]

    def output(row: int, column: int) -> ir.Value:
        return pointer(builder, out, FLOATS, builder.add(builder.mul(out_step, I64(row)), I64(4 * column)))

    for first in range(0, PANEL, vectors * LANES):
        columns = range(first, first + vectors * LANES, LANES)
        before = builder.block
        resume, loop, after = (function.append_basic_block() for _ in range(3))
        builder.cbranch(builder.icmp_signed("!=", goes_on, I64(0)), resume, loop)
        builder.position_at_end(resume)
        so_far = {
            (row, column): builder.load(output(row, column), align=1)
            for row in range(rows)
            for column in columns
        }
        builder.branch(loop)
        builder.position_at_end(loop)
        k = builder.phi(I64)
        sums = {at: builder.phi(FLOATS) for at in so_far}
        # Memory fetches what comes next while this is computed: up to two cache lines for each input.
        for half in range(first // LANES, first // LANES + vectors):
            fetched = builder.add(
                builder.mul(k, ahead_step), builder.lshr(builder.mul(ahead_step, I64(half)), I64(1))
            )
            prefetch(builder, ahead, fetched)
        line = builder.mul(k, panel_step)
        weights = {c: widened(builder, kind, panel, builder.add(line, I64(c * size)), LANES) for c in columns}
        updated = {}
        for row in range(rows):
            value = broadcast(
                builder, builder.load(pointer(builder, inputs[row], F32, builder.mul(k, I64(4))))
            )
            for column in columns:
                operands = value, weights[column], sums[row, column]
                updated[row, column] = call(builder, f"llvm.fma.v{LANES}f32", FLOATS, *operands)
        following = builder.add(k, I64(1))
        for phi, initial, resumed, then in [
            (k, I64(0), I64(0), following),
            *((sums[at], FLOATS(None), so_far[at], updated[at]) for at in sums),
        ]:
            phi.add_incoming(initial, before)
            phi.add_incoming(resumed, resume)
            phi.add_incoming(then, loop)
        builder.cbranch(builder.icmp_signed("<", following, depth), loop, after)
        builder.position_at_end(after)
        for at, result in updated.items():
            builder.store(result, output(*at), align=1)
    builder.ret_void()
    return function


def define_all(module: ir.Module, target: Target) -> None:
    shapes = target.tile_vectors
    define_linked(module, "tile_rows", 0, I64).ret(I64(len(shapes)))
    builder = define_linked(module, "tile", 12)
    kind, rows, *arguments = builder.function.args

    def of_kind(stored: int) -> None:
        def of_rows(count: int) -> None:
            builder.call(define(module, stored, count, shapes[count - 1]), arguments)

        for_each_case(builder, rows, range(1, len(shapes) + 1), of_rows)

    for_each_case(builder, kind, KINDS, of_kind)
    builder.ret_void()


@compiled
def multiply(
    out: Strided, x: Strided, rows: int, panel: Strided, kind: int, depth: int, ahead: Bytes, goes_on: int
) -> None:
    """Any number of rows times one panel, while `ahead` is fetched. If it `goes_on`, the sums start from `out`."""
    tiles = blocks(rows, _tile_rows())
    step = blocks(ahead[1], tiles * depth)
    last = 0
    for index in range(tiles):
        # The tiles are made of even height, since a thin one is slow.
        first, last = last, last + (rows - last) // (tiles - index)
        source, target = x[0] + first * x[1], out[0] + first * out[1]
        _tile(
            kind,
            last - first,
            source,
            x[1],
            *panel,
            depth,
            target,
            out[1],
            ahead[0] + index * depth * step,
            step,
            goes_on,
        )
