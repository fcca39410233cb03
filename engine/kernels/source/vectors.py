"""Vector arithmetic, in portable LLVM. Each operation rounds as IEEE 754 says, on every CPU."""

import operator

from llvmlite import ir

from sessionstore.engine.kernels.layout import LANES
from sessionstore.engine.kernels.source.language import (
    F32,
    FLOATS,
    I32,
    INT,
    NOTHING,
    REAL,
    VECTOR,
    WORDS,
    Builder,
    Value,
    Vector,
    broadcast,
    call,
    inlined,
    instruction,
    pointer,
    shuffle,
)

ROUNDER = 1.5 * 2.0**23
"""Adding this leaves the nearest whole number in the low bits."""

instruction(VECTOR, VECTOR, VECTOR, name=operator.add)(ir.IRBuilder.fadd)
instruction(VECTOR, VECTOR, VECTOR, name=operator.sub)(ir.IRBuilder.fsub)
instruction(VECTOR, VECTOR, VECTOR, name=operator.mul)(ir.IRBuilder.fmul)
instruction(VECTOR, VECTOR, VECTOR, name=operator.truediv)(ir.IRBuilder.fdiv)


@instruction(VECTOR, VECTOR, VECTOR, VECTOR)
def fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)


@instruction(VECTOR, VECTOR)
def sqrt(builder: Builder, a: Value) -> Value:
    return call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, a)


def _larger(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


larger = instruction(VECTOR, VECTOR, VECTOR)(_larger)


@instruction(VECTOR, VECTOR, VECTOR)
def smaller(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@instruction(VECTOR, VECTOR)
def magnitude(builder: Builder, a: Value) -> Value:
    return call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, a)


@instruction(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def if_less(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@instruction(VECTOR, REAL)
def splat(builder: Builder, number: Value) -> Value:
    return broadcast(builder, builder.fptrunc(number, F32))


@instruction(VECTOR, INT)
def splat_at(builder: Builder, address: Value) -> Value:
    return broadcast(builder, builder.load(pointer(builder, address, F32), align=1))


def _first_lanes(builder: Builder, count: Value) -> Value:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), broadcast(builder, builder.trunc(count, I32)))


@instruction(VECTOR, INT)
def load(builder: Builder, address: Value) -> Value:
    return builder.load(pointer(builder, address, FLOATS), align=1)


@instruction(NOTHING, INT, VECTOR)
def store(builder: Builder, address: Value, values: Value) -> None:
    builder.store(values, pointer(builder, address, FLOATS), align=1)


@instruction(NOTHING, INT, VECTOR)
def store_one(builder: Builder, address: Value, values: Value) -> None:
    builder.store(builder.extract_element(values, I32(0)), pointer(builder, address, F32), align=1)


@instruction(VECTOR, INT, INT, VECTOR)
def _load_masked(builder: Builder, address: Value, count: Value, rest: Value) -> Value:
    source, mask = pointer(builder, address, FLOATS), _first_lanes(builder, count)
    return call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, source, I32(1), mask, rest)


@inlined
def load_some(address: int, count: int, rest: float) -> Vector:
    """At most `count` values; the other lanes hold `rest`."""
    return load(address) if count >= LANES else _load_masked(address, count, splat(rest))


@instruction(NOTHING, INT, INT, VECTOR)
def _store_masked(builder: Builder, address: Value, count: Value, values: Value) -> None:
    target, mask = pointer(builder, address, FLOATS), _first_lanes(builder, count)
    call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), values, target, I32(1), mask)


@inlined
def store_some(address: int, count: int, values: Vector) -> None:
    if count >= LANES:
        store(address, values)
    else:
        _store_masked(address, count, values)


@instruction(VECTOR, VECTOR, VECTOR)
def evens(builder: Builder, low: Value, high: Value) -> Value:
    return shuffle(builder, low, high, list(range(0, 2 * LANES, 2)))


@instruction(VECTOR, VECTOR, VECTOR)
def odds(builder: Builder, low: Value, high: Value) -> Value:
    return shuffle(builder, low, high, list(range(1, 2 * LANES, 2)))


def _fold(builder: Builder, values: Value, combine: Value) -> Value:
    """Combine the lanes as a fixed tree, and give the result in all of them."""
    while half := values.type.count // 2:
        low, high = (shuffle(builder, values, values, list(range(at, at + half))) for at in (0, half))
        values = combine(builder, low, high)
    return shuffle(builder, values, values, [0] * LANES)


@instruction(VECTOR, VECTOR)
def total(builder: Builder, values: Value) -> Value:
    return _fold(builder, values, ir.IRBuilder.fadd)


@instruction(VECTOR, VECTOR)
def largest(builder: Builder, values: Value) -> Value:
    return _fold(builder, values, _larger)


@instruction(VECTOR, VECTOR, VECTOR)
def _add_to_exponent(builder: Builder, values: Value, low_bits: Value) -> Value:
    exponents = builder.shl(builder.bitcast(low_bits, WORDS), WORDS([23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(values, WORDS), exponents), FLOATS)


@inlined
def exp(x: Vector) -> Vector:
    """For x up to 87. The C library's differs between systems. Zero below -64, which avoids slow subnormals."""
    rounder = splat(ROUNDER)
    shifted = fma(x, splat(1.4426950408889634), rounder)
    twos = shifted - rounder
    # This is x - twos × ln 2, taken in two steps to keep its precision.
    rest = fma(twos, splat(2.1219444e-4), fma(twos, splat(-0.693359375), x))
    series = fma(splat(1 / 720), rest, splat(1 / 120))
    series = fma(fma(fma(series, rest, splat(1 / 24)), rest, splat(1 / 6)), rest, splat(1 / 2))
    series = fma(fma(series, rest, splat(1.0)), rest, splat(1.0))
    return if_less(x, splat(-64.0), splat(0.0), _add_to_exponent(series, shifted))
