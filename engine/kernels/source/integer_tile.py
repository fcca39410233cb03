"""The inner loop of a quantised product: a group of rows times a group of one panel's blocks.

A block's weights are unpacked once, and the rows pass by. Each output is one chain over its blocks, in order:
sum = fma(dot × the weights' scale, the inputs' scale, sum), and then sum = fma(minimum, the inputs' sum, sum).
Only the exact dot depends on the CPU.

A dot starts from the bits of ROUNDER, so that as a float it is ROUNDER + dot and needs no conversion. The product
with the weights' scale takes ROUNDER off again within one fused multiply-add, and so rounds only once.
"""

import functools
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from sessionstore.engine.kernels.forms import ALL_CODES, GROUP, STEPS
from sessionstore.engine.kernels.layout import BLOCK, CACHE_LINE, PANEL, ROW_GROUP
from sessionstore.engine.kernels.source import dots
from sessionstore.engine.kernels.source.dots import Dots
from sessionstore.engine.kernels.source.language import (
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
    shuffle,
    write,
)
from sessionstore.engine.kernels.source.vectors import ROUNDER
from sessionstore.engine.kernels.target import Target

FETCHED_AHEAD = 3072
_LINE = 4 * PANEL
SCALES = ROW_GROUP * _LINE
MINIMUMS = SCALES + GROUP * _LINE
_SPARE = MINIMUMS + GROUP * _LINE
"""What follows the sums: the group's scales and minimums as lines of float32, and room for unpacked weights."""

add_products = linked("integer_tile", 6)
"""(index in ALL_CODES, sums, inputs, rows, codes, blocks): sums[rows][PANEL] += inputs × weights."""
prepare_inputs = linked("prepare_inputs", 2)
"""(index in ALL_CODES, a block of inputs that has its codes and its scale)"""
input_bytes = linked("input_bytes", 1, INT)
"""Of a block, by the index in ALL_CODES."""

Part = tuple[str, int]
"""The codes of a step, the scales or offsets of a dot, or the minimums."""
Unpacked = Callable[[int, Part], Value]
"""A register of a block's weights, by its first column."""


def _nth(builder: Builder, address: Value, index: Value | int, step: int) -> Value:
    return builder.add(address, builder.mul(I64(index) if isinstance(index, int) else index, I64(step)))


def _parts(cpu: Dots) -> list[Part]:
    counts = {"codes": STEPS, "scales": cpu.codes.scales, "offsets": cpu.codes.scales}
    counts["minimums"] = cpu.codes.has_minimums
    return [(name, index) for name, count in counts.items() for index in range(count)]


def _unpacking(builder: Builder, cpu: Dots, codes: Value, scales: Value) -> Unpacked:
    """Each line that is read has its like fetched from further on. All at once, those fetches would stall."""
    fetched, floats = set(), ir.VectorType(F32, cpu.lanes)

    def read_line(column: int, line: int) -> Value:
        offset = line * _LINE + 4 * column
        if offset // CACHE_LINE not in fetched:
            fetched.add(offset // CACHE_LINE)
            prefetch(builder, codes, FETCHED_AHEAD + offset, level=cpu.cache_level)
        return read(builder, cpu.bytes, codes, offset)

    def unpacked(column: int, part: Part) -> Value:
        name, index = part
        if name == "codes":
            return cpu.weights(builder, functools.partial(read_line, column), index)
        line = MINIMUMS - SCALES if name == "minimums" else index * _LINE
        values = read(builder, floats, scales, line + 4 * column)
        return builder.fmul(values, filled(floats, -ROUNDER)) if name == "offsets" else values

    return unpacked


def _kept(builder: Builder, cpu: Dots, unpacked: Unpacked, columns: range, spare: Value) -> Unpacked:
    """Unpack now, for all rows: into registers if they have room, and otherwise into `spare`."""
    values = {(column, part): unpacked(column, part) for column in columns for part in _parts(cpu)}
    if cpu.rows == 1:
        return lambda column, part: values[column, part]
    places = {key: 4 * cpu.lanes * index for index, key in enumerate(values)}
    for key, value in values.items():
        write(builder, value, spare, places[key])
    return lambda column, part: read(builder, values[column, part].type, spare, places[column, part])


def _scaled_dots(
    builder: Builder, cpu: Dots, unpacked: Unpacked, columns: range, blocks: list[Value], dot: int
) -> dict[tuple[int, int], Value]:
    """By row and column."""
    floats = ir.VectorType(F32, cpu.lanes)
    so_far: dict[tuple[int, int], Value] = {}
    for row, block in enumerate(blocks):
        start = broadcast(builder, read(builder, I32, block, dots.START + 4 * dot), cpu.lanes)
        so_far |= {(row, column): start for column in columns}
    for step in range(cpu.steps):
        weights = {column: unpacked(column, ("codes", dot * cpu.steps + step)) for column in columns}
        for row, block in enumerate(blocks):
            codes = cpu.inputs(builder, block, dot * cpu.steps + step)
            for column in columns:
                so_far[row, column] = cpu.add(builder, so_far[row, column], weights[column], codes, step)
    scales = {column: [unpacked(column, (name, dot)) for name in ("scales", "offsets")] for column in columns}
    return {
        (row, column): _fma(builder, builder.bitcast(value, floats), *scales[column])
        for (row, column), value in so_far.items()
    }


def _fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


def _tile(
    builder: Builder, cpu: Dots, unpacked: Unpacked, columns: range, inputs: Value, sums: Value, rows: int
) -> None:
    blocks = [_nth(builder, inputs, row, cpu.input_bytes) for row in range(rows)]
    scaled = [_scaled_dots(builder, cpu, unpacked, columns, blocks, dot) for dot in range(cpu.codes.scales)]
    minimums = {column: unpacked(column, ("minimums", 0)) for column in columns if cpu.codes.has_minimums}
    for row, block in enumerate(blocks):
        scale, total = (
            broadcast(builder, read(builder, F32, block, at), cpu.lanes) for at in (dots.SCALE, dots.SUM)
        )
        for column in columns:
            at, both = (
                4 * (row * PANEL + column),
                functools.reduce(builder.fadd, [each[row, column] for each in scaled]),
            )
            added = _fma(builder, both, scale, read(builder, scale.type, sums, at))
            write(builder, _fma(builder, minimums[column], total, added) if minimums else added, sums, at)


def define(module: ir.Module, cpu: Dots) -> ir.Function:
    builder = define_linked(module, f"integer_tile_{ALL_CODES.index(cpu.codes)}", 5)
    builder.function.attributes.add("noinline")
    sums, inputs, rows, codes, blocks = builder.function.args
    strip = cpu.lanes * cpu.registers

    def for_each_strip(emit: Callable[[Unpacked, range, Value], None]) -> None:
        with cgutils.for_range(builder, blocks) as each:
            first_row = _nth(builder, inputs, builder.mul(each.index, rows), cpu.input_bytes)
            scales = _nth(builder, builder.add(sums, I64(SCALES)), each.index, cpu.codes.scales * _LINE)
            unpacked = _unpacking(
                builder, cpu, _nth(builder, codes, each.index, cpu.codes.bits * _LINE), scales
            )
            for first in range(0, PANEL, strip):
                emit(unpacked, range(first, first + strip, cpu.lanes), first_row)

    def one_tile(count: int) -> None:
        for_each_strip(lambda unpacked, columns, x: _tile(builder, cpu, unpacked, columns, x, sums, count))

    def many_tiles(unpacked: Unpacked, columns: range, x: Value) -> None:
        kept = _kept(builder, cpu, unpacked, columns, builder.add(sums, I64(_SPARE)))

        def tile(index: Value, count: int) -> None:
            own_inputs = _nth(builder, x, index, cpu.rows * cpu.input_bytes)
            _tile(
                builder, cpu, kept, columns, own_inputs, _nth(builder, sums, index, cpu.rows * _LINE), count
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


def _prepare(builder: Builder, cpu: Dots, block: Value) -> None:
    def total(values: Value, first: int, count: int) -> Value:
        lanes = shuffle(builder, values, values, list(range(first, first + count)))
        return call(builder, f"llvm.vector.reduce.add.v{count}i32", I32, lanes)

    excess, size = cpu.prepare(builder, block), BLOCK // cpu.codes.scales
    codes = builder.sext(read(builder, dots.CODES, block), dots.WIDE_CODES)
    for dot in range(cpu.codes.scales):
        rounder = I32(int(np.float32(ROUNDER).view(np.int32)))
        start = builder.sub(rounder, total(builder.mul(codes, excess), dot * size, size))
        write(builder, start, block, dots.START + 4 * dot)
    if cpu.codes.has_minimums:
        scale = read(builder, F32, block, dots.SCALE)
        write(builder, builder.fmul(builder.sitofp(total(codes, 0, BLOCK), F32), scale), block, dots.SUM)


def define_all(module: ir.Module, target: Target) -> None:
    cpus = [dots.best_for(target, codes) for codes in ALL_CODES]
    cases = range(len(cpus))

    builder = define_linked(module, "integer_tile", 6)
    index, *arguments = builder.function.args
    for_each_case(builder, index, cases, lambda case: builder.call(define(module, cpus[case]), arguments))
    builder.ret_void()

    builder = define_linked(module, "prepare_inputs", 2)
    index, block = builder.function.args
    for_each_case(builder, index, cases, lambda case: _prepare(builder, cpus[case], block))
    builder.ret_void()

    builder = define_linked(module, "input_bytes", 1, I64)
    sizes = ir.VectorType(I64, len(cpus))([cpu.input_bytes for cpu in cpus])
    builder.ret(builder.extract_element(sizes, builder.function.args[0]))
