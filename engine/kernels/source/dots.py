"""Dot products of a block of 8-bit inputs with 4- or 8-bit weights, in each CPU's own instructions.

They are whole numbers that never overflow, so every CPU gets the same ones. A block takes STEPS steps. In each, a
register of weights holds the codes of `lanes` outputs for four inputs, and a register of inputs holds those four in
every lane.
"""

import abc
from typing import Any

from llvmlite import ir

from sessionstore.engine.kernels.layout import BLOCK, PANEL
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
    write,
)
from sessionstore.engine.kernels.target import Target

STEPS = BLOCK // 4
SCALE, START, _MASKS = BLOCK, BLOCK + 4, BLOCK + 8
"""What follows the codes in a block of inputs: a float32, the int32 that each dot starts from, and perhaps masks."""
_CODES, _WIDE_CODES = ir.VectorType(I8, BLOCK), ir.VectorType(I32, BLOCK)


class Dots(abc.ABC):
    input_bytes = _MASKS

    def __init__(self, bits: int, lanes: int, rows: int, registers: int) -> None:
        self.bits, self.lanes = bits, lanes
        self.rows, self.registers = rows, registers
        """A tile has so many rows, and so many registers of outputs. With one row, a whole block's weights stay in
        registers while the rows pass. Where there are too few for that, several rows share each load of them."""
        self.words, self.bytes = ir.VectorType(I32, lanes), ir.VectorType(I8, 4 * lanes)

    def prepare(self, builder: Builder, inputs: Value) -> Value:
        """Ready a block of inputs. Returns what its dots have too much, since 4-bit codes are stored plus 8."""
        return _weighted_sum(builder, read(builder, _CODES, inputs), filled(_WIDE_CODES, self.zero_code))

    @property
    def zero_code(self) -> int:
        return 8 if self.bits == 4 else 0

    def offset_of_weights(self, column: int, step: int) -> int:
        return 2 * PANEL + 4 * (step * self.bits // 8 * PANEL + column)

    def weights(self, builder: Builder, block: Value, column: int, step: int) -> Value:
        codes = read(builder, self.bytes, block, self.offset_of_weights(column, step))
        if self.bits == 8:
            return codes
        return builder.and_(builder.lshr(codes, filled(self.bytes, 4 * (step % 2))), filled(self.bytes, 15))

    def inputs(self, builder: Builder, address: Value, step: int) -> Any:
        word = read(builder, I32, address, self._offset(step))
        return builder.bitcast(broadcast(builder, word, self.lanes), self.bytes)

    @abc.abstractmethod
    def add(self, builder: Builder, so_far: Any, weights: Value, inputs: Any, step: int) -> Any:
        """Take one step. Before the first, `so_far` is the start, and after the last it is the dot."""

    def _offset(self, step: int) -> int:
        line, half = divmod(step, 8 // self.bits)
        return 4 * line + BLOCK // 2 * half


def _weighted_sum(builder: Builder, codes: Value, factors: Value) -> Value:
    products = builder.mul(builder.sext(codes, _WIDE_CODES), factors)
    return call(builder, f"llvm.vector.reduce.add.v{BLOCK}i32", I32, products)


class Vnni(Dots):
    """x86's `vpdpbusd`, which wants the weights unsigned."""

    @property
    def zero_code(self) -> int:
        return 1 << (self.bits - 1)

    def weights(self, builder: Builder, block: Value, column: int, step: int) -> Value:
        codes = super().weights(builder, block, column, step)
        return builder.xor(codes, filled(self.bytes, 128)) if self.bits == 8 else codes

    def add(self, builder: Builder, so_far: Value, weights: Value, inputs: Value, step: int) -> Value:
        # LLVM before 22 takes the bytes as words, and later ones still read that form.
        operands = (builder.bitcast(each, self.words) for each in (weights, inputs))
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", self.words, so_far, *operands)


def _added_in_turn(builder: Builder, so_far: Value, more: Value) -> Value:
    """Empty assembly hides the sum from LLVM, which would make a tree of the chain and run out of registers."""
    kind = ir.FunctionType(more.type, [more.type])
    return builder.asm(kind, "", "=v,0", [builder.add(so_far, more)], side_effect=True)


class PairedBytes(Dots):
    """x86's `vpmaddubsw` adds pairs of unsigned × signed bytes, and saturates beyond 32,767.

    At 4 bits a whole block stays within 16 × 15 × 127, so its sums are widened once.
    """

    def add(self, builder: Builder, so_far: Any, weights: Value, inputs: Any, step: int) -> Any:
        pairs = self._pairs(builder, weights, inputs)
        start, narrow = (so_far[0], _added_in_turn(builder, so_far[1], pairs)) if step else (so_far, pairs)
        return (start, narrow) if step < STEPS - 1 else builder.add(start, self._widened(builder, narrow))

    def _pairs(self, builder: Builder, weights: Value, inputs: Value) -> Value:
        name = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}[self.lanes]
        return call(builder, name, ir.VectorType(I16, 2 * self.lanes), weights, inputs)

    def _widened(self, builder: Builder, pairs: Value) -> Value:
        name = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[self.lanes]
        return call(builder, name, self.words, pairs, filled(pairs.type, 1))


class OpposedBytes(PairedBytes):
    """The same at 8 bits, where a pair cannot saturate if its inputs have opposite signs.

    So inputs are negated to make them alternate. Each has a mask, which turns a weight w into 128 + w, or into
    127 - w if the input was negated.
    """

    input_bytes = _MASKS + BLOCK

    def prepare(self, builder: Builder, inputs: Value) -> Value:
        codes = read(builder, _CODES, inputs)
        is_odd = ir.VectorType(ir.IntType(1), BLOCK)([0, 1] * (BLOCK // 2))
        is_negated = builder.xor(builder.icmp_signed("<", codes, filled(_CODES, 0)), is_odd)
        codes = builder.select(is_negated, builder.sub(filled(_CODES, 0), codes), codes)
        masks = builder.select(is_negated, filled(_CODES, 127), filled(_CODES, 128))
        write(builder, codes, inputs)
        write(builder, masks, inputs, _MASKS)
        return _weighted_sum(builder, codes, builder.zext(masks, _WIDE_CODES))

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
        half, lane = divmod(self._offset(step) // 4, 4)
        words = read(builder, self.words, address, 16 * half)
        return builder.bitcast(shuffle(builder, words, words, [lane] * 4), self.bytes)

    def add(self, builder: Builder, so_far: Any, weights: Value, inputs: Value, step: int) -> Any:
        run = STEPS if self.bits == 4 else 2  # This many products fit in 16 bits.
        start, narrow, wide = so_far if step else (so_far, [None, None], [None, None])
        for half, lanes in enumerate((list(range(8)), list(range(8, 16)))):
            operands = (shuffle(builder, each, each, lanes) for each in (weights, inputs))
            products = call(builder, "llvm.aarch64.neon.smull.v8i16", ir.VectorType(I16, 8), *operands)
            narrow[half] = builder.add(narrow[half], products) if step % run else products
            if (step + 1) % run == 0:
                sums = call(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", self.words, narrow[half])
                wide[half] = builder.add(wide[half], sums) if step >= run else sums
        if step < STEPS - 1:
            return start, narrow, wide
        return builder.add(start, call(builder, "llvm.aarch64.neon.addp.v4i32", self.words, *wide))


class NeonDot(Neon):
    """ARM's `sdot`."""

    def add(self, builder: Builder, so_far: Value, weights: Value, inputs: Value, step: int) -> Value:
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", self.words, so_far, weights, inputs)


def best_for(target: Target, bits: int) -> Dots:
    if not target.is_x86:
        return NeonDot(bits, 4, 1, 2) if target.has("dotprod") else Neon(bits, 4, 1, 2)
    paired = PairedBytes if bits == 4 else OpposedBytes
    if target.has("avx512bw"):
        return (Vnni if target.has("avx512vnni") else paired)(bits, 16, 1, 2)
    return (Vnni if target.has("avxvnni") else paired)(bits, 8, 4, 2)
