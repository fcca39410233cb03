"""How quantised weights lie in a panel. Every type of weights is unpacked to one of these few forms.

A panel is a run of groups, each of GROUP blocks but for a shorter last one. A group has its scales, then its minimums
if the form has them, then the codes of each block in `bits` lines of PANEL words. A block takes STEPS steps. In each,
a word gives one output's codes for four inputs, as the CPUs' dot products take them.
"""

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessionstore.engine.kernels.layout import BLOCK, PANEL

VERSION = "2"
"""Of the forms. A packed copy in the cache is used only by the version that wrote it."""
GROUP = 8
STEPS = BLOCK // 4
TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""What the codes of GGUF's IQ4 types stand for."""


class Codes(NamedTuple):
    """A weight is scale × (code - zero) + minimum. Codes of 8 bits are signed, and the others are not."""

    bits: int
    zero: int = 0
    has_minimums: bool = False
    index_the_table: bool = False
    scales: int = 1
    """Of a block. With two, each half has its own."""

    @property
    def are_signed(self) -> bool:
        """Once they are unpacked to bytes."""
        return self.bits == 8 or self.index_the_table


FOUR_BITS, FOUR_BITS_AND_MINIMUM = Codes(4, zero=8), Codes(4, has_minimums=True)
FIVE_BITS, FIVE_BITS_AND_MINIMUM = Codes(5, zero=16), Codes(5, has_minimums=True)
INDICES, SIX_BITS, EIGHT_BITS = Codes(4, index_the_table=True), Codes(6, zero=32, scales=2), Codes(8)
ALL_CODES = (
    FOUR_BITS,
    FOUR_BITS_AND_MINIMUM,
    FIVE_BITS,
    FIVE_BITS_AND_MINIMUM,
    INDICES,
    SIX_BITS,
    EIGHT_BITS,
)


class Scales(enum.IntEnum):
    """How a group keeps its scales, and its minimums. Each lies beside those of the panel's other outputs."""

    BFLOAT16 = 0
    """These are the engine's own, whose blocks went through the Hadamard transform."""
    FLOAT16 = 1
    MULTIPLES = 2
    """One float16 for the group, and then an int8 for each scale, which multiplies it."""


@dataclass(frozen=True)
class Form:
    codes: Codes
    scales: Scales

    @property
    def block_bytes(self) -> int:
        """Of one block of a panel, with its share of the group's scales."""
        count = self.codes.scales + self.codes.has_minimums
        of_scales = 2 * PANEL * count
        if self.scales == Scales.MULTIPLES:
            of_scales = PANEL * count + 2 * PANEL * (1 + self.codes.has_minimums) // GROUP
        return of_scales + 4 * PANEL * self.codes.bits

    @functools.cached_property
    def words(self) -> NDArray[np.int64]:
        """The form as an argument of a kernel, which `job.form_of` reads."""
        codes = self.codes
        return np.array([ALL_CODES.index(codes), self.scales, codes.scales, codes.has_minimums])


OWN_FORMS = {4: Form(FOUR_BITS, Scales.BFLOAT16), 8: Form(EIGHT_BITS, Scales.BFLOAT16)}
"""What the engine quantises weights to, by bits."""


class Field(NamedTuple):
    """So many bits of a code, from its bit `place` on, lie in each byte of a line from its bit `shift` on."""

    line: int
    shift: int
    bits: int
    place: int


@functools.cache
def fields_by_step(bits: int) -> list[list[Field]]:
    """Each line has one step in its low bits. The bits that the lines have left over make up the other steps."""
    steps: list[list[Field]] = []
    gathered: list[Field] = []
    for line in range(bits):
        steps.append([Field(line, 0, bits, 0)])
        shift = bits
        while shift < 8:
            place = sum(field.bits for field in gathered)
            gathered.append(Field(line, shift, min(8 - shift, bits - place), place))
            shift += gathered[-1].bits
            if place + gathered[-1].bits == bits:
                steps.append(gathered)
                gathered = []
    return steps
