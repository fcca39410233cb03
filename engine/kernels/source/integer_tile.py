"""The inner loop of a quantised product: a group of rows times one panel.

A block's weights are unpacked once, and the rows pass by. Each output is one chain over its blocks, in order:
sum = fma(dot × the weights' scale, the inputs' scale, sum). Only the exact dot depends on the CPU.

A dot starts from the bits of ROUNDER, so that as a float it is ROUNDER + dot and needs no conversion. The product
with the weights' scale takes ROUNDER off again within one fused multiply-add, and so rounds only once.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from sessionstore.engine.kernels.layout import CACHE_LINE, PANEL, ROW_GROUP, weight_block_bytes
from sessionstore.engine.kernels.source import dots
from sessionstore.engine.kernels.source.dots import STEPS, Dots
from sessionstore.engine.kernels.source.language import (
    BFLOAT16,
    F32,
    I32,
    I64,
    INT,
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
from sessionstore.engine.kernels.source.vectors import ROUNDER
from sessionstore.engine.kernels.target import Target

_BLOCKS_AHEAD = 4
_SCALES, _OFFSETS = STEPS, STEPS + 1

add_products = linked("integer_tile", 6)
"""(bits, sums, inputs, rows, panel, blocks): sums[rows][PANEL] += inputs × panel. Spare room follows ROW_GROUP sums."""
prepare_inputs = linked("prepare_inputs", 2)
"""(bits, a block of inputs that has its codes and its scale)"""
input_bytes = linked("input_bytes", 1, INT)
"""Of a block, by bits."""

Unpacked = Callable[[int, int], Value]
"""A register of a block's weights, by its first column and by its step, _SCALES or _OFFSETS."""


def _nth(builder: Builder, address: Value, index: Value | int, step: int) -> Value:
    return builder.add(address, builder.mul(I64(index) if isinstance(index, int) else index, I64(step)))


def _unpacking(builder: Builder, cpu: Dots, block: Value) -> Unpacked:
    """Each line that is read has its like fetched from a later block. All at once, those fetches would stall."""
    fetched = set()

    def unpacked(column: int, part: int) -> Value:
        line = (cpu.offset_of_weights(column, part) if part < STEPS else 0) // CACHE_LINE
        if line not in fetched:
            fetched.add(line)
            prefetch(
                builder, block, _BLOCKS_AHEAD * weight_block_bytes(cpu.bits) + line * CACHE_LINE, level=1
            )
        if part < STEPS:
            return cpu.weights(builder, block, column, part)
        scales = widened(builder, BFLOAT16, block, 2 * column, cpu.lanes)
        return scales if part == _SCALES else builder.fmul(scales, filled(scales.type, -ROUNDER))

    return unpacked


def _kept(builder: Builder, cpu: Dots, unpacked: Unpacked, columns: range, spare: Value) -> Unpacked:
    """Unpack now, for all rows: into registers if they have room, and otherwise into `spare`."""
    values = {(column, part): unpacked(column, part) for column in columns for part in range(_OFFSETS + 1)}
    if cpu.rows == 1:
        return lambda column, part: values[column, part]
    places = {key: 4 * cpu.lanes * index for index, key in enumerate(values)}
    for key, value in values.items():
        write(builder, value, spare, places[key])
    return lambda column, part: read(builder, values[column, part].type, spare, places[column, part])


def _tile(
    builder: Builder, cpu: Dots, unpacked: Unpacked, columns: range, inputs: Value, sums: Value, rows: int
) -> None:
    floats, fma = ir.VectorType(F32, cpu.lanes), f"llvm.fma.v{cpu.lanes}f32"
    blocks = [_nth(builder, inputs, row, cpu.input_bytes) for row in range(rows)]
    so_far: dict[tuple[int, int], Value] = {}
    for row, block in enumerate(blocks):
        start = broadcast(builder, read(builder, I32, block, dots.START), cpu.lanes)
        so_far |= {(row, column): start for column in columns}
    for step in range(STEPS):
        weights = {column: unpacked(column, step) for column in columns}
        for row, block in enumerate(blocks):
            codes = cpu.inputs(builder, block, step)
            for column in columns:
                so_far[row, column] = cpu.add(builder, so_far[row, column], weights[column], codes, step)
    scales = {column: (unpacked(column, _SCALES), unpacked(column, _OFFSETS)) for column in columns}
    for row, block in enumerate(blocks):
        scale = broadcast(builder, read(builder, F32, block, dots.SCALE), cpu.lanes)
        for column in columns:
            scaled = call(builder, fma, floats, builder.bitcast(so_far[row, column], floats), *scales[column])
            at = 4 * (row * PANEL + column)
            write(
                builder, call(builder, fma, floats, scaled, scale, read(builder, floats, sums, at)), sums, at
            )


def define(module: ir.Module, cpu: Dots) -> ir.Function:
    builder = define_linked(module, f"integer_tile_{cpu.bits}", 5)
    builder.function.attributes.add("noinline")
    sums, inputs, rows, panel, blocks = builder.function.args
    size, strip = weight_block_bytes(cpu.bits), cpu.lanes * cpu.registers

    def for_each_strip(emit: Callable[[Unpacked, range, Value], None]) -> None:
        with cgutils.for_range(builder, blocks) as each:
            block = _nth(builder, panel, each.index, size)
            first_row = _nth(builder, inputs, builder.mul(each.index, rows), cpu.input_bytes)
            unpacked = _unpacking(builder, cpu, block)
            for first in range(0, PANEL, strip):
                emit(unpacked, range(first, first + strip, cpu.lanes), first_row)

    def one_tile(count: int) -> None:
        for_each_strip(lambda unpacked, columns, x: _tile(builder, cpu, unpacked, columns, x, sums, count))

    def many_tiles(unpacked: Unpacked, columns: range, x: Value) -> None:
        kept = _kept(builder, cpu, unpacked, columns, _nth(builder, sums, ROW_GROUP, 4 * PANEL))

        def tile(index: Value, count: int) -> None:
            own_inputs = _nth(builder, x, index, cpu.rows * cpu.input_bytes)
            _tile(
                builder,
                cpu,
                kept,
                columns,
                own_inputs,
                _nth(builder, sums, index, cpu.rows * 4 * PANEL),
                count,
            )

        whole, rest = builder.udiv(rows, I64(cpu.rows)), builder.urem(rows, I64(cpu.rows))
        with cgutils.for_range(builder, whole) as each:
            tile(each.index, cpu.rows)
        for_each_case(builder, rest, range(1, cpu.rows), lambda count: tile(whole, count))

    for_each_case(builder, rows, range(1, cpu.rows + 1), one_tile)
    with builder.if_then(builder.icmp_signed(">", rows, I64(cpu.rows))):
        for_each_strip(many_tiles)
    builder.ret_void()
    return builder.function


def define_all(module: ir.Module, target: Target) -> None:
    cpus = {bits: dots.best_for(target, bits) for bits in (4, 8)}

    builder = define_linked(module, "integer_tile", 6)
    bits, *arguments = builder.function.args
    for_each_case(builder, bits, cpus, lambda case: builder.call(define(module, cpus[case]), arguments))
    builder.ret_void()

    builder = define_linked(module, "prepare_inputs", 2)
    bits, block = builder.function.args

    def prepare(case: int) -> None:
        rounder = I32(int(np.float32(ROUNDER).view(np.int32)))
        write(builder, builder.sub(rounder, cpus[case].prepare(builder, block)), block, dots.START)

    for_each_case(builder, bits, cpus, prepare)
    builder.ret_void()

    builder = define_linked(module, "input_bytes", 1, I64)
    is_narrow = builder.icmp_signed("==", builder.function.args[0], I64(4))
    builder.ret(builder.select(is_narrow, I64(cpus[4].input_bytes), I64(cpus[8].input_bytes)))
