"""llama.cpp's slot files, versions 2 to 4, seen as planes. See docs/llama-cpp.md for the layout."""

import dataclasses
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessionstore import Plane, StoreError
from sessionstore.geometry import State

MAGIC = 0x67677371
VERSIONS = (2, 3, 4)

# Newer builds write -1 and a version, then the number of ids, the ids, and the number of media.
_PACKED_IDS = (-1, 1)
_CELL_EXTRAS = (0, 2, 3)  # A cell has no further words, or M-RoPE's x and y, or those and the token.
_APPENDICES = {b"SDFT": "the state of a draft model", b"SCKP": "llama-server's own checkpoints"}
_CELL_PLANE = "cell"
_ITEM_TYPES = {2: "int16", 4: "int32"}
# For each of ggml's types: the bytes of a block, and the exponent bits of the float that starts it.
_BLOCKS = {0: (4, 0x7F80_0000), 1: (2, 0x7C00), 30: (2, 0x7F80)}
_BLOCKS |= {
    ggml_type: (size, 0x7C00) for ggml_type, size in {2: 18, 3: 20, 6: 22, 7: 24, 8: 34, 20: 18}.items()
}


class Uncuttable(StoreError):
    """The file is not one run of rows that can be cut at any token."""


class Section(NamedTuple):
    """One layer's keys or values. Rows are opaque bytes, so quantised ones slice like any other."""

    name: str
    ggml_type: int
    width: int
    item_bytes: int
    """Above 1 if the section is transposed: [width][cells] items."""

    @property
    def plane(self) -> Plane:
        return Plane(self.name, (self.width,), _ITEM_TYPES.get(self.item_bytes, "uint8"))

    @property
    def head(self) -> bytes:
        if self.item_bytes == 1:
            return struct.pack("<iQ", self.ggml_type, self.width)
        return struct.pack("<iII", self.ggml_type, self.item_bytes, self.width)

    def finite_rows(self, rows: NDArray[Any]) -> int:
        """How many come before a NaN or an infinity. In quantised rows, those can only be a block's scale."""
        if self.ggml_type not in _BLOCKS or not len(rows):
            return len(rows)
        block, exponent = _BLOCKS[self.ggml_type]
        width = 4 if exponent > 0xFFFF else 2
        bits = rows.view(f"<i{width}")[:, :: block // width]
        sign = 1 << (8 * width - 1)
        # Two maxima, one for each sign, are much quicker than a test of every value.
        if bits.max() < exponent and bits.view(f"<u{width}").max() < sign | exponent:
            return len(rows)
        return int(((bits & exponent) == exponent).any(axis=1).argmax())

    def rows(self, buffer: Any, offset: int, cells: int) -> NDArray[Any]:
        return np.ndarray(
            (cells, self.width), self.plane.dtype, buffer, offset, order="C" if self.item_bytes == 1 else "F"
        )


@dataclass(frozen=True)
class Layout:
    """All that a server's slot files have in common."""

    version: int
    packed_ids: bool
    streams: int
    cell_extras: int
    settings: tuple[int, ...]
    """Whether values are transposed, the layers, and from version 4 the rotation of keys and of values."""
    sections: tuple[Section, ...]

    @property
    def planes(self) -> list[Plane]:
        extras = [Plane(_CELL_PLANE, (self.cell_extras,), "int32")] if self.cell_extras else []
        return [section.plane for section in self.sections] + extras

    @property
    def meaning(self) -> str:
        """What decides how rows are read. The number of slots does not."""
        return repr((self.version, self.settings, [section.ggml_type for section in self.sections]))

    def finite_rows(self, state: State, length: int) -> int:
        return min(section.finite_rows(state[section.name][:length]) for section in self.sections)

    def size(self, tokens: int) -> int:
        words = (
            3
            + tokens
            + 4 * self.packed_ids
            + 1
            + self.streams
            + tokens * (3 + self.cell_extras)
            + len(self.settings)
        )
        return 4 * words + sum(
            len(section.head) + tokens * section.plane.row_bytes for section in self.sections
        )


@dataclass(frozen=True)
class Contents:
    layout: Layout
    ids: list[int]
    _planes: State = dataclasses.field(repr=False)
    _order: NDArray[np.intp] | None = dataclasses.field(repr=False)

    def state(self, start: int) -> State:
        """From position `start`. These are views of the file, unless its cells were out of order."""
        wanted = slice(start, None) if self._order is None else self._order[start:]
        return {name: rows[wanted] for name, rows in self._planes.items()}


class _Cursor:
    def __init__(self, buffer: Any, offset: int = 0) -> None:
        self.buffer, self.offset = buffer, offset

    @property
    def left(self) -> int:
        return len(self.buffer) - self.offset

    def skip(self, size: int) -> int:
        if size > self.left:
            raise Uncuttable("the slot file ends early")
        self.offset += size
        return self.offset - size

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack_from(f"<{layout}", self.buffer, self.skip(struct.calcsize(f"<{layout}")))

    def words(self, *shape: int) -> NDArray[np.int32]:
        return np.ndarray(shape, "<i4", self.buffer, self.skip(4 * int(np.prod(shape, dtype=object))))

    def put(self, data: bytes) -> None:
        self.buffer[self.offset : self.offset + len(data)] = data
        self.offset += len(data)


def read(buffer: Any) -> Contents | None:
    """None for an empty slot."""
    cursor = _Cursor(buffer)
    magic, version, count = cursor.numbers("3I")
    if magic != MAGIC or version not in VERSIONS:
        raise Uncuttable(
            f"slot files of version {version} are unknown" if magic == MAGIC else "this is no slot file"
        )
    ids: list[int] = cursor.words(count).tolist()
    if packed := ids[:1] == [-1]:
        if tuple(ids[:2]) != _PACKED_IDS or ids[2:3] != [len(ids) - 4] or ids[-1]:
            raise Uncuttable("the slot holds media, or its ids have an unknown form")
        ids = ids[3:-1]
    if not ids:
        return None
    (streams,), cells, stream = cursor.numbers("I"), 0, 0
    while not cells and stream < streams:
        (cells,), stream = cursor.numbers("I"), stream + 1
    if cells != len(ids) or min(ids) < 0:
        raise Uncuttable(
            f"{len(ids):,} tokens have {cells:,} rows, as in a recurrent or sliding-window model"
        )
    extras, table = _cells(cursor, cells)
    settings = cursor.numbers("4I" if version >= 4 else "2I")
    found = _sections(cursor, cells, *settings[:2])
    if not found or cursor.words(streams - stream).any() or cursor.left:
        opening = bytes(buffer[cursor.offset : cursor.offset + 8])
        raise Uncuttable(_what_follows(opening, cells, has_values=len(found) > settings[1]))
    planes = {section.name: rows for section, rows in found} | (
        {_CELL_PLANE: table[:, 2:-1]} if extras else {}
    )
    layout = Layout(version, packed, streams, extras, settings, tuple(section for section, _ in found))
    is_sorted = np.array_equal(table[:, 0], np.arange(cells))
    return Contents(layout, ids, planes, None if is_sorted else np.argsort(table[:, 0]))


def _what_follows(opening: bytes, cells: int, *, has_values: bool) -> str:
    """Names the state that a slot has after its rows."""
    if kind := _APPENDICES.get(opening[:4]) or _APPENDICES.get(opening[:4][::-1]):
        return f"the slot also holds {kind}"
    if has_values:
        return "the slot has a second kind of state, as in a sliding-window or hybrid model"
    if opening[4:] == struct.pack("<I", cells):
        return "the slot has index rows beside its latent ones, as in a sparse-attention model"
    return "the slot file ends early, or has state of an unknown kind after its keys"


def _cells(cursor: _Cursor, count: int) -> tuple[int, NDArray[np.int32]]:
    """The file does not say how long a cell is. One length gives each position once, in one sequence."""
    for extras in _CELL_EXTRAS:
        trial = _Cursor(cursor.buffer, cursor.offset)
        table = trial.words(count, 3 + extras)
        if (table[:, 1] == 1).all() and np.array_equal(np.sort(table[:, 0]), np.arange(count)):
            cursor.offset = trial.offset
            return extras, table
    raise Uncuttable("the slot's positions are not 0, 1, 2…")


def _section(cursor: _Cursor, name: str, cells: int, transposed: int) -> tuple[Section, NDArray[Any]]:
    if transposed:
        ggml_type, item_bytes, width = cursor.numbers("iII")
    else:
        (ggml_type, width), item_bytes = cursor.numbers("iQ"), 1
    if not width or item_bytes not in (_ITEM_TYPES if transposed else (1,)):
        raise Uncuttable("the slot has rows of an unknown kind")
    section = Section(name, ggml_type, width, item_bytes)
    return section, section.rows(cursor.buffer, cursor.skip(cells * width * item_bytes), cells)


def _sections(
    cursor: _Cursor, cells: int, transposed: int, layers: int
) -> list[tuple[Section, NDArray[Any]]]:
    """MLA has no values, and the file does not say so. They are there if what follows the keys reads as such."""
    keys = [_section(cursor, f"k.{layer}", cells, 0) for layer in range(layers)]
    after_keys = cursor.offset
    try:
        return keys + [_section(cursor, f"v.{layer}", cells, transposed) for layer in range(layers)]
    except Uncuttable:
        cursor.offset = after_keys
        return keys


def lay_out(buffer: Any, layout: Layout, ids: Sequence[int], slot: int) -> State:
    """Write all but the rows into `layout.size(len(ids))` bytes, and return the arrays that the rows belong in."""
    cursor, cells, stream = _Cursor(buffer), len(ids), slot if layout.streams > 1 else 0
    listed = [*_PACKED_IDS, cells, *ids, 0] if layout.packed_ids else ids
    cursor.put(
        np.array(
            [MAGIC, layout.version, len(listed), *listed, layout.streams, *[0] * stream, cells], "<i4"
        ).tobytes()
    )
    table = cursor.words(cells, 3 + layout.cell_extras)
    table[:, 0], table[:, 1], table[:, -1] = np.arange(cells), 1, slot
    cursor.put(np.array(layout.settings, "<u4").tobytes())
    planes = {}
    for section in layout.sections:
        cursor.put(section.head)
        planes[section.name] = section.rows(buffer, cursor.skip(cells * section.plane.row_bytes), cells)
    cursor.put(bytes(4 * (layout.streams - stream - 1)))
    return planes | ({_CELL_PLANE: table[:, 2:-1]} if layout.cell_extras else {})
