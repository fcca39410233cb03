"""Dot products of a block of 8-bit inputs with a block's codes, in each CPU's own instructions.

They are whole numbers that never overflow, so every CPU gets the same ones. In each step, a register of weights holds
the codes of `lanes` outputs for four inputs, and a register of inputs holds those four in every lane.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from sessionstore.engine.kernels.forms import STEPS, TABLE, Codes, fields_by_step
from sessionstore.engine.kernels.layout import BLOCK
from sessionstore.engine.kernels.source.language import (
    I8,
    I16,
    I32,
    ONLY_ONCE,
    Builder,
    Value,
    broadcast,
    call,
    filled,
    read,
    shuffle,
    write,
)
from sessionstore.engine.kernels.target import Target

SCALE, START = BLOCK, BLOCK + 4
"""What follows the codes in a block of inputs: a float32, and the int32 that each of its dots starts from."""
SUM = START + 4
"""For weights with minimums, whose blocks have one dot: the sum of the inputs, as a float32."""
_MASKS = SUM + 4
CODES, WIDE_CODES = ir.VectorType(I8, BLOCK), ir.VectorType(I32, BLOCK)


class Dots(abc.ABC):
    input_bytes = _MASKS
    cache_level = 1
    """Into which weights are fetched."""

    def __init__(self, codes: Codes, lanes: int, rows: int, registers: int) -> None:
        self.codes, self.lanes, self.steps = codes, lanes, STEPS // codes.scales
        self.rows, self.registers = rows, registers
        """A tile has so many rows, and so many registers of outputs. With one row, a whole block's weights stay in
        registers while the rows pass. Where there are too few for that, several rows share each load of them."""
        self.words, self.bytes = ir.VectorType(I32, lanes), ir.VectorType(I8, 4 * lanes)

    def prepare(self, builder: Builder, inputs: Value) -> Value:
        """Ready a block of inputs. Returns by how much the weight that meets each is too large."""
        return filled(WIDE_CODES, self.codes.zero)

    def weights(self, builder: Builder, read_line: Callable[[int], Value], step: int) -> Value:
        parts = []
        for line, shift, bits, place in fields_by_step(self.codes.bits)[step]:
            move = builder.lshr if shift >= place else builder.shl
            moved = move(read_line(line), filled(self.bytes, abs(shift - place)))
            parts.append(builder.and_(moved, filled(self.bytes, (2**bits - 1) << place)))
        codes = functools.reduce(builder.or_, parts)
        return self._looked_up(builder, codes, TABLE) if self.codes.index_the_table else codes

    def _looked_up(self, builder: Builder, indices: Value, table: tuple[int, ...]) -> Value:
        name = {4: "aarch64.neon.tbl1.v16i8", 8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}[self.lanes]
        return call(builder, f"llvm.{name}", self.bytes, self.bytes(list(table) * (self.lanes // 4)), indices)

    def inputs(self, builder: Builder, address: Value, step: int) -> Any:
        word = read(builder, I32, address, 4 * step)
        return builder.bitcast(broadcast(builder, word, self.lanes), self.bytes)

    @abc.abstractmethod
    def add(self, builder: Builder, so_far: Any, weights: Value, inputs: Any, step: int) -> Any:
        """Take one of a dot's `steps`. Before the first, `so_far` is the start, and after the last it is the dot."""


class Vnni(Dots):
    """x86's `vpdpbusd`, which wants the weights unsigned."""

    def prepare(self, builder: Builder, inputs: Value) -> Value:
        return filled(WIDE_CODES, 128 if self.codes.are_signed else self.codes.zero)

    def weights(self, builder: Builder, read_line: Callable[[int], Value], step: int) -> Value:
        codes = super().weights(builder, read_line, step)
        return builder.xor(codes, filled(self.bytes, 128)) if self.codes.bits == 8 else codes

    def _looked_up(self, builder: Builder, indices: Value, table: tuple[int, ...]) -> Value:
        return super()._looked_up(builder, indices, tuple(value + 128 for value in table))

    def add(self, builder: Builder, so_far: Value, weights: Value, inputs: Value, step: int) -> Value:
        # LLVM before 22 takes the bytes as words, and later ones still read that form.
        operands = (builder.bitcast(each, self.words) for each in (weights, inputs))
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", self.words, so_far, *operands)


def _added_in_turn(builder: Builder, so_far: Value, more: Value) -> Value:
    """Empty assembly hides the sum from LLVM, which would make a tree of the chain and run out of registers."""
    kind = ir.FunctionType(more.type, [more.type])
    return builder.asm(kind, "", "=v,0", [builder.add(so_far, more)], side_effect=True)


class PairedBytes(Dots):
    """x86's `vpmaddubsw` adds pairs of unsigned × signed bytes into 16 bits. They are widened as seldom as can be."""

    def add(self, builder: Builder, so_far: Any, weights: Value, inputs: Any, step: int) -> Any:
        run = 2 ** (7 - self.codes.bits)  # So many pairs of products stay within 32,767.
        pairs = self._pairs(builder, weights, inputs)
        wide, narrow = (
            (so_far[0], _added_in_turn(builder, so_far[1], pairs)) if step % run else (so_far, pairs)
        )
        return (wide, narrow) if (step + 1) % run else builder.add(wide, self._widened(builder, narrow))

    def _pairs(self, builder: Builder, weights: Value, inputs: Value) -> Value:
        name = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}[self.lanes]
        return call(builder, name, ir.VectorType(I16, 2 * self.lanes), weights, inputs)

    def _widened(self, builder: Builder, pairs: Value) -> Value:
        name = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[self.lanes]
        return call(builder, name, self.words, pairs, filled(pairs.type, 1))


class OpposedBytes(PairedBytes):
    """The same for signed weights, where a pair cannot saturate if its inputs have opposite signs.

    So inputs are negated to make them alternate. Each has a mask, which turns a weight w into 128 + w, or into
    127 - w if the input was negated.
    """

    input_bytes = _MASKS + BLOCK

    def prepare(self, builder: Builder, inputs: Value) -> Value:
        codes = read(builder, CODES, inputs)
        is_odd = ir.VectorType(ir.IntType(1), BLOCK)([0, 1] * (BLOCK // 2))
        is_negated = builder.xor(builder.icmp_signed("<", codes, filled(CODES, 0)), is_odd)
        masks = builder.select(is_negated, filled(CODES, 127), filled(CODES, 128))
        write(builder, builder.select(is_negated, builder.sub(filled(CODES, 0), codes), codes), inputs)
        write(builder, masks, inputs, _MASKS)
        return builder.zext(masks, WIDE_CODES)

    def inputs(self, builder: Builder, address: Value, step: int) -> Any:
        masks = builder.add(address, address.type(_MASKS))
        return super().inputs(builder, address, step), super().inputs(builder, masks, step)

    def add(self, builder: Builder, so_far: Value, weights: Value, inputs: Any, step: int) -> Value:
        codes, masks = inputs
        pairs = self._pairs(builder, builder.xor(weights, masks), codes)
        return _added_in_turn(builder, so_far, self._widened(builder, pairs))


class Neon(Dots):
    """ARM without dot products multiplies bytes into 16 bits, and adds neighbours from there."""

    def inputs(self, builder: Builder, address: Value, step: int) -> Value:
        words = read(builder, self.words, address, 16 * (step // 4))
        return builder.bitcast(shuffle(builder, words, words, [step % 4] * 4), self.bytes)

    def add(self, builder: Builder, so_far: Any, weights: Value, inputs: Value, step: int) -> Any:
        run = 2 if self.codes.are_signed else self.steps  # This many products fit in 16 bits.
        start, narrow, wide = so_far if step else (so_far, [None, None], [None, None])
        for half, lanes in enumerate((list(range(8)), list(range(8, 16)))):
            operands = (shuffle(builder, each, each, lanes) for each in (weights, inputs))
            products = call(builder, "llvm.aarch64.neon.smull.v8i16", ir.VectorType(I16, 8), *operands)
            narrow[half] = builder.add(narrow[half], products) if step % run else products
            if (step + 1) % run == 0:
                sums = call(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", self.words, narrow[half])
                wide[half] = builder.add(wide[half], sums) if step >= run else sums
        if step < self.steps - 1:
            return start, narrow, wide
        return builder.add(start, call(builder, "llvm.aarch64.neon.addp.v4i32", self.words, *wide))


class NeonDot(Neon):
    """ARM's `sdot`."""

    def add(self, builder: Builder, so_far: Value, weights: Value, inputs: Value, step: int) -> Value:
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", self.words, so_far, weights, inputs)


def best_for(target: Target, codes: Codes) -> Dots:
    dots = _by_instructions(target, codes)
    if target.cpu.startswith("znver"):
        # Zen streams as quickly this way, and the interpreter's code and data then stay in the caches.
        dots.cache_level = ONLY_ONCE
    return dots


def _by_instructions(target: Target, codes: Codes) -> Dots:
    if not target.is_x86:
        return (NeonDot if target.has("dotprod") else Neon)(codes, 4, 1, 2)
    paired = OpposedBytes if codes.are_signed else PairedBytes
    if target.has("avx512bw"):
        return (Vnni if target.has("avx512vnni") else paired)(codes, 16, 1, 2)
    return (Vnni if target.has("avxvnni") else paired)(codes, 8, 4, 2)
