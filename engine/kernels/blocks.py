"""Weights that come quantised, in GGUF's types. An array of them has a record for each block along its last axis.

Each type is split into codes, scales and minimums. From those come its values, and its panels for the kernels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessionstore.engine.kernels import forms
from sessionstore.engine.kernels.forms import GROUP, STEPS, Form, Scales
from sessionstore.engine.kernels.layout import BLOCK, PANEL

Array = NDArray[Any]
Factors = tuple[Array, ...]
"""A float16 for each record, and perhaps its multiples."""


class Split(NamedTuple):
    """Each array has a row for each record."""

    codes: Array
    scales: Factors
    minimums: Factors = ()


class BlockType(NamedTuple):
    name: str
    form: Form
    split: Callable[[Array], Split]

    @property
    def values(self) -> int:
        """Of a record."""
        return BLOCK * (GROUP if self.form.scales == Scales.MULTIPLES else 1)


def _spread(packed: Array, bits: int, run: int) -> Array:
    """Each run of bytes holds as many values in its lowest bits, then as many in the next ones, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    spread: Array = packed.reshape(len(packed), -1, 1, run) >> shifts & (2**bits - 1)
    return spread.reshape(len(packed), -1)


def _simple(records: Array) -> Split:
    """The types whose record is one block."""
    names = records.dtype.names or ()
    if "bytes" in names:
        codes = records["bytes"]
    else:
        codes = _spread(records["indices" if "indices" in names else "low"], 4, 16)
    if "high" in names:
        codes |= np.unpackbits(records["high"], axis=1, bitorder="little") << 4
    return Split(codes, (records["scale"],), (records["minimum"],) if "minimum" in names else ())


def _with_minimums(records: Array) -> Split:
    codes = _spread(records["low"], 4, 32)
    if "high" in (records.dtype.names or ()):
        codes |= _spread(records["high"], 1, 32) << 4
    # The multiples have 6 bits. Those of the last four blocks borrow their top two from those of the first four.
    first, last = records["multiples"][:, :8], _spread(records["multiples"][:, 8:], 4, 4)
    both = np.concatenate([part.reshape(-1, 2, 4) for part in (first & 63, last | first >> 6 << 4)], axis=2)
    return Split(codes, (records["scale"], both[:, 0]), (-records["depth"], both[:, 1]))


def _q6_k(records: Array) -> Split:
    codes = _spread(records["low"], 4, 64) | _spread(records["high"], 2, 32) << 4
    return Split(codes, (records["scale"], records["multiples"]))


def _iq4_xs(records: Array) -> Split:
    multiples = _spread(records["low multiples"], 4, 1) | _spread(records["high multiples"], 2, 1) << 4
    return Split(_spread(records["indices"], 4, 16), (records["scale"], multiples.view(np.int8) - 32))


def _record(*fields: str | tuple[str, int] | tuple[str, int, str]) -> np.dtype[Any]:
    """A field is a float16, or so many bytes."""
    return np.dtype(
        [
            (field, "<f2", 1) if isinstance(field, str) else (field[0], (*field[2:], "u1")[0], field[1])
            for field in fields
        ]
    )


def _type(name: str, codes: forms.Codes, split: Callable[[Array], Split] = _simple) -> BlockType:
    return BlockType(name, Form(codes, Scales.FLOAT16 if split is _simple else Scales.MULTIPLES), split)


TYPES = {
    _record("scale", ("low", 16)): _type("Q4_0", forms.FOUR_BITS),
    _record("scale", "minimum", ("low", 16)): _type("Q4_1", forms.FOUR_BITS_AND_MINIMUM),
    _record("scale", ("high", 4), ("low", 16)): _type("Q5_0", forms.FIVE_BITS),
    _record("scale", "minimum", ("high", 4), ("low", 16)): _type("Q5_1", forms.FIVE_BITS_AND_MINIMUM),
    _record("scale", ("bytes", 32, "i1")): _type("Q8_0", forms.EIGHT_BITS),
    _record("scale", ("indices", 16)): _type("IQ4_NL", forms.INDICES),
    _record("scale", "depth", ("multiples", 12), ("low", 128)): _type(
        "Q4_K", forms.FOUR_BITS_AND_MINIMUM, _with_minimums
    ),
    _record("scale", "depth", ("multiples", 12), ("high", 32), ("low", 128)): _type(
        "Q5_K", forms.FIVE_BITS_AND_MINIMUM, _with_minimums
    ),
    _record(("low", 128), ("high", 64), ("multiples", 16, "i1"), "scale"): _type(
        "Q6_K", forms.SIX_BITS, _q6_k
    ),
    _record("scale", ("high multiples", 2), ("low multiples", 4), ("indices", 128)): _type(
        "IQ4_XS", forms.INDICES, _iq4_xs
    ),
}
RECORDS = {kind.name: record for record, kind in TYPES.items()}


def are_blocks(weights: Array) -> bool:
    return weights.dtype.kind == "V"


def width_of(weights: Array) -> int:
    """The values along the last axis, whether or not they are in blocks."""
    return int(weights.shape[-1]) * (TYPES[weights.dtype].values if are_blocks(weights) else 1)


def form_of(weights: Array, bits: int | None) -> Form | None:
    """None for weights that stay floats. Those that come quantised are never quantised again."""
    return TYPES[weights.dtype].form if are_blocks(weights) else forms.OWN_FORMS.get(bits or 0)


def values(weights: Array) -> NDArray[np.float32]:
    kind = TYPES[weights.dtype]
    split, codes = kind.split(weights.reshape(-1)), kind.form.codes
    whole = np.array(forms.TABLE, np.float32)[split.codes] if codes.index_the_table else split.codes
    scales = _product(split.scales)
    found = (whole.reshape(*scales.shape[:2], -1) - np.float32(codes.zero)) * scales
    if split.minimums:
        found += _product(split.minimums)
    return np.asarray(found, np.float32).reshape(*weights.shape[:-1], -1)


def _product(factors: Factors) -> Array:
    product = factors[0].astype(np.float32)
    return (product * factors[1] if len(factors) > 1 else product)[..., None]


def panels(weights: Array) -> NDArray[np.uint8]:
    """Weights (outputs in whole panels, records) as (panels, blocks, bytes of a block)."""
    kind, count = TYPES[weights.dtype], len(weights) // PANEL
    split, blocks = kind.split(weights.reshape(-1)), width_of(weights) // BLOCK
    words = _lines(split.codes, kind.form.codes.bits)
    # Each part becomes (panels, records, bytes), with the outputs of a panel side by side.
    parts = [
        np.ascontiguousarray(np.moveaxis(part.reshape(count, PANEL, weights.shape[1], -1), 1, -1))
        .view(np.uint8)
        .reshape(count, weights.shape[1], -1)
        for part in (*split.scales, *split.minimums, words)
    ]
    step = GROUP * BLOCK // kind.values
    groups = [
        part[:, first : first + step].reshape(count, -1)
        for first in range(0, weights.shape[1], step)
        for part in parts
    ]
    return np.concatenate(groups, axis=1).reshape(count, blocks, -1)


def _lines(codes: Array, bits: int) -> NDArray[np.uint32]:
    """(blocks, lines): the words that hold each block's codes."""
    steps = np.ascontiguousarray(codes).view(np.uint32).reshape(-1, STEPS)
    if bits == 8:
        return steps
    lines = np.zeros((len(steps), bits), np.uint32)
    for step, fields in enumerate(forms.fields_by_step(bits)):
        for line, shift, count, place in fields:
            lines[:, line] |= (steps[:, step] >> place & 0x01010101 * (2**count - 1)) << shift
    return lines
