"""Dot products of a block of 8-bit inputs with 4- or 8-bit weights, in each CPU's own instructions.

They are whole numbers that never overflow, so every CPU gets the same ones. A register of weights holds the codes
of `lanes` outputs for four inputs, and a register of inputs holds those four in every lane.
"""

import abc
import functools
from collections.abc import Sequence

from llvmlite import ir

from sessionstore.engine.kernels.source.language import (
    I8,
    I16,
    I32,
    Builder,
    Value,
    broadcast,
    call,
    filled,
    read,
    shuffle,
)
from sessionstore.engine.kernels.target import Target


class Dots(abc.ABC):
    def __init__(self, lanes: int, side_by_side: int) -> None:
        self.lanes = lanes
        self.side_by_side = side_by_side
        """How many registers of outputs have room to keep a whole block's weights beside them."""
        self.words, self.bytes = ir.VectorType(I32, lanes), ir.VectorType(I8, 4 * lanes)

    def zero_code(self, bits: int) -> int:
        """The number that stands for 0 in the weights that `total` takes. x86 wants them unsigned."""
        return 1 << (bits - 1)

    def four_bits(self, builder: Builder, codes: Value, shift: int) -> Value:
        return builder.and_(builder.lshr(codes, filled(self.bytes, shift)), filled(self.bytes, 15))

    def inputs(self, builder: Builder, address: Value) -> list[Value]:
        words = (read(builder, I32, address, 4 * group) for group in range(8))
        return [builder.bitcast(broadcast(builder, word, self.lanes), self.bytes) for word in words]

    @abc.abstractmethod
    def total(self, builder: Builder, bits: int, start: Value, pairs: Sequence[tuple[Value, Value]]) -> Value:
        """`start` plus the products of the pairs of weights and inputs, for each output."""


class Vnni(Dots):
    """x86's `vpdpbusd`."""

    def total(self, builder: Builder, bits: int, start: Value, pairs: Sequence[tuple[Value, Value]]) -> Value:
        for pair in pairs:
            # LLVM before 22 takes the bytes as words, and later ones still read that form.
            operands = (builder.bitcast(each, self.words) for each in pair)
            start = call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", self.words, start, *operands)
        return start


class PairedBytes(Dots):
    """x86's `vpmaddubsw` adds pairs of unsigned × signed bytes, and saturates beyond 32,767.

    So it gets four bits of a weight at a time, and a whole block then stays within 16 × 15 × 127.
    """

    def total(self, builder: Builder, bits: int, start: Value, pairs: Sequence[tuple[Value, Value]]) -> Value:
        halves = ir.VectorType(I16, 2 * self.lanes)
        pair_bytes, pair_halves = {
            8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
            16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
        }[self.lanes]
        for shift in range(0, bits, 4):
            products = (
                call(builder, pair_bytes, halves, self.four_bits(builder, weights, shift), x)
                for weights, x in pairs
            )
            sums = functools.reduce(builder.add, products)
            start = builder.add(
                start, call(builder, pair_halves, self.words, sums, filled(halves, 1 << shift))
            )
        return start


class Neon(Dots):
    """ARM without dot products multiplies bytes into 16 bits, and adds neighbours from there."""

    def zero_code(self, bits: int) -> int:
        return 8 if bits == 4 else 0

    def inputs(self, builder: Builder, address: Value) -> list[Value]:
        halves = [read(builder, self.words, address, offset) for offset in (0, 16)]
        return [
            builder.bitcast(shuffle(builder, half, half, [lane] * 4), self.bytes)
            for half in halves
            for lane in range(4)
        ]

    def total(self, builder: Builder, bits: int, start: Value, pairs: Sequence[tuple[Value, Value]]) -> Value:
        def sums_of(lanes: list[int]) -> Value:
            def product(pair: tuple[Value, Value]) -> Value:
                halves = (shuffle(builder, each, each, lanes) for each in pair)
                return call(builder, "llvm.aarch64.neon.smull.v8i16", ir.VectorType(I16, 8), *halves)

            run = len(pairs) if bits == 4 else 2  # This many products fit in 16 bits.
            narrow = (
                functools.reduce(builder.add, map(product, pairs[first : first + run]))
                for first in range(0, len(pairs), run)
            )
            wide = (
                call(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", self.words, each) for each in narrow
            )
            return functools.reduce(builder.add, wide)

        low, high = sums_of(list(range(8))), sums_of(list(range(8, 16)))
        return builder.add(start, call(builder, "llvm.aarch64.neon.addp.v4i32", self.words, low, high))


class NeonDot(Neon):
    """ARM's `sdot`."""

    def total(self, builder: Builder, bits: int, start: Value, pairs: Sequence[tuple[Value, Value]]) -> Value:
        for pair in pairs:
            start = call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", self.words, start, *pair)
        return start


def best_for(target: Target) -> Dots:
    if not target.is_x86:
        return NeonDot(4, 2) if target.has("dotprod") else Neon(4, 1)
    if target.has("avx512vnni"):
        return Vnni(16, 2)
    if target.has("avx512bw"):
        return PairedBytes(16, 1)
    return Vnni(8, 1) if target.has("avxvnni") else PairedBytes(8, 1)
