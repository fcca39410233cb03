"""The inner loop of a quantised product: a group of rows times one panel.

A block's weights are unpacked into registers once, and the rows pass by. Each output is one chain over its blocks,
in order: sum = fma(dot × the weights' scale, the inputs' scale, sum). Only the exact dot depends on the CPU.
"""

from llvmlite import ir
from numba.core import cgutils

from sessionstore.engine.kernels.layout import BLOCK, CACHE_LINE, INPUT_BLOCK_BYTES, PANEL, weight_block_bytes
from sessionstore.engine.kernels.source import dots
from sessionstore.engine.kernels.source.language import (
    BFLOAT16,
    F32,
    I32,
    I64,
    Builder,
    Value,
    broadcast,
    call,
    define_linked,
    filled,
    for_each_case,
    linked,
    prefetch,
    read,
    widened,
    write,
)
from sessionstore.engine.kernels.target import Target

_FETCH_AHEAD = 4096

add_products = linked("integer_tile", 6)
"""(bytes of a block of weights, sums, inputs, rows, panel, blocks): sums[rows][PANEL] += inputs × panel."""


def _unpacked(builder: Builder, cpu: dots.Dots, bits: int, block: Value, column: int) -> list[Value]:
    lines = [read(builder, cpu.bytes, block, 2 * PANEL + 4 * (line * PANEL + column)) for line in range(bits)]
    if bits == 8:
        return [builder.xor(line, filled(cpu.bytes, cpu.zero_code(bits))) for line in lines]
    return [cpu.four_bits(builder, line, shift) for shift in (0, 4) for line in lines]


def define(module: ir.Module, cpu: dots.Dots, bits: int) -> ir.Function:
    builder = define_linked(module, f"integer_tile_{bits}", 5)
    builder.function.attributes.add("noinline")
    sums, inputs, rows, panel, blocks = builder.function.args
    floats, size = ir.VectorType(F32, cpu.lanes), weight_block_bytes(bits)

    def nth(address: Value, index: Value, step: int) -> Value:
        return builder.add(address, builder.mul(index, I64(step)))

    with cgutils.for_range(builder, blocks) as each_block:
        block = nth(panel, each_block.index, size)
        first_row = nth(inputs, builder.mul(each_block.index, rows), INPUT_BLOCK_BYTES)
        for line in range(0, size, CACHE_LINE):
            prefetch(builder, block, _FETCH_AHEAD + line)
        for first in range(0, PANEL, cpu.lanes * cpu.side_by_side):
            columns = range(first, first + cpu.lanes * cpu.side_by_side, cpu.lanes)
            weights = {column: _unpacked(builder, cpu, bits, block, column) for column in columns}
            scales = {column: widened(builder, BFLOAT16, block, 2 * column, cpu.lanes) for column in columns}
            with cgutils.for_range(builder, rows) as each_row:
                x, row = (
                    nth(first_row, each_row.index, INPUT_BLOCK_BYTES),
                    nth(sums, each_row.index, 4 * PANEL),
                )
                codes, scale = (
                    cpu.inputs(builder, x),
                    broadcast(builder, read(builder, F32, x, BLOCK), cpu.lanes),
                )
                # Unsigned weights add their zero's code times each input, which this takes off again.
                excess = broadcast(builder, read(builder, I32, x, BLOCK + 4), cpu.lanes)
                start = builder.mul(excess, filled(cpu.words, cpu.zero_code(bits)))
                for column in columns:
                    dot = cpu.total(builder, bits, start, list(zip(weights[column], codes, strict=True)))
                    scaled = builder.fmul(builder.sitofp(dot, floats), scales[column])
                    operands = scaled, scale, read(builder, floats, row, 4 * column)
                    write(
                        builder,
                        call(builder, f"llvm.fma.v{cpu.lanes}f32", floats, *operands),
                        row,
                        4 * column,
                    )
    builder.ret_void()
    return builder.function


def define_all(module: ir.Module, target: Target) -> None:
    builder, cpu = define_linked(module, "integer_tile", 6), dots.best_for(target)
    size, *arguments = builder.function.args
    by_size = {weight_block_bytes(bits): define(module, cpu, bits) for bits in (4, 8)}
    for_each_case(builder, size, by_size, lambda case: builder.call(by_size[case], arguments))
    builder.ret_void()
