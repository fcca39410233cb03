"""The block of rows that opens a slot's state, seen as planes. See docs/format.md for the layout."""

import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessionstore import Plane, StoreError
from sessionstore.store.geometry import State

_CELL_EXTRAS = (0, 2, 3)  # A cell has no further words, or M-RoPE's x and y, or those and the token.
_ITEM_TYPES = {2: "int16", 4: "int32"}
# For each of ggml's types: the bytes of a block, and the exponent bits of the float that starts it.
_TYPE_BLOCKS = {0: (4, 0x7F80_0000), 1: (2, 0x7C00), 30: (2, 0x7F80)}
_TYPE_BLOCKS |= {
    ggml_type: (size, 0x7C00) for ggml_type, size in {2: 18, 3: 20, 6: 22, 7: 24, 8: 34, 20: 18}.items()
}


class Unreadable(StoreError):
    """A slot's file is not of a form that we know."""


class Cursor:
    def __init__(self, buffer: Any, offset: int = 0) -> None:
        self.buffer, self.offset = buffer, offset

    @property
    def left(self) -> int:
        return len(self.buffer) - self.offset

    def skip(self, size: int) -> int:
        if size > self.left:
            raise Unreadable("the slot file ends early")
        self.offset += size
        return self.offset - size

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack_from(f"<{layout}", self.buffer, self.skip(struct.calcsize(f"<{layout}")))

    def words(self, *shape: int) -> NDArray[np.int32]:
        return np.ndarray(shape, "<i4", self.buffer, self.skip(4 * math.prod(shape)))

    def view(self, size: int) -> NDArray[np.uint8]:
        return np.ndarray(size, np.uint8, self.buffer, self.skip(size))

    def put(self, data: bytes | memoryview) -> None:
        self.buffer[self.offset : self.offset + len(data)] = data
        self.offset += len(data)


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
        if self.ggml_type not in _TYPE_BLOCKS or not len(rows):
            return len(rows)
        block, exponent = _TYPE_BLOCKS[self.ggml_type]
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
class Block:
    prefix: str
    """Of the names of its planes."""
    streams: int
    cell_extras: int
    settings: tuple[int, ...]
    """Whether values are transposed, the layers, and from version 4 the rotation of keys and of values."""
    sections: tuple[Section, ...]

    @property
    def planes(self) -> list[Plane]:
        extras = [Plane(f"{self.prefix}cell", (self.cell_extras,), "int32")] if self.cell_extras else []
        return [section.plane for section in self.sections] + extras

    def size(self, cells: int) -> int:
        words = 1 + self.streams + cells * (3 + self.cell_extras) + len(self.settings)
        return 4 * words + sum(
            len(section.head) + cells * section.plane.row_bytes for section in self.sections
        )

    def lay_out(self, cursor: Cursor, positions: NDArray[np.integer], slot: int) -> State:
        """Write all but the rows, and return the arrays that they belong in."""
        cells, stream = len(positions), slot if self.streams > 1 else 0
        cursor.words(2 + stream)[:] = self.streams, *[0] * stream, cells
        table = cursor.words(cells, 3 + self.cell_extras)
        table[:, 0], table[:, 1], table[:, -1] = positions, 1, slot
        cursor.put(np.array(self.settings, "<u4").tobytes())
        planes = {}
        for section in self.sections:
            cursor.put(section.head)
            planes[section.name] = section.rows(
                cursor.buffer, cursor.skip(cells * section.plane.row_bytes), cells
            )
        cursor.words(self.streams - stream - 1)[:] = 0
        return planes | ({f"{self.prefix}cell": table[:, 2:-1]} if self.cell_extras else {})


class Cells(NamedTuple):
    """A block's rows, as views of the file."""

    block: Block
    planes: State
    order: NDArray[np.intp]
    """The cell of each token."""
    positions: NDArray[np.int32]
    """Of each token. They differ from 0, 1, 2… only from a picture on."""

    def state(self, start: int, stop: int) -> State:
        """These are copies only if the cells are out of order."""
        wanted = self.order[start:stop]
        is_sorted = np.array_equal(wanted, np.arange(start, start + len(wanted)))
        return {name: rows[start:stop] if is_sorted else rows[wanted] for name, rows in self.planes.items()}


def read(cursor: Cursor, prefix: str, version: int, *, has_pictures: bool, is_window: bool = False) -> Cells:
    """Raises Unreadable unless the cursor is at rows for all positions from 0, or for a window from any."""
    (streams,), cells, stream = cursor.numbers("I"), 0, 0
    while not cells and stream < streams:
        (cells,), stream = cursor.numbers("I"), stream + 1
    table, order = _cell_table(cursor, cells, has_pictures=has_pictures, is_window=is_window)
    settings = cursor.numbers("4I" if version >= 4 else "2I")
    found = _sections(cursor, prefix, cells, *settings[:2])
    if cursor.words(streams - stream).any():
        raise Unreadable("the slot has rows in several streams")
    block = Block(prefix, streams, table.shape[1] - 3, settings, tuple(section for section, _ in found))
    planes = {section.name: rows for section, rows in found}
    if block.cell_extras:
        planes[f"{prefix}cell"] = table[:, 2:-1]
    return Cells(block, planes, order, table[order, 0])


def recurrent_sections(cursor: Cursor) -> list[tuple[Section, NDArray[Any]]]:
    """The arrays of a recurrent state, which is one cell. They run to the end."""
    cells, _, sequences, transposed, _ = cursor.numbers("IiIII")
    if (cells, sequences, transposed) != (1, 0, 0):
        raise Unreadable("this is no recurrent state")
    sections = []
    while cursor.left:
        sections.append(_section(cursor, "recurrent", 1, 0))
    return sections


def _cell_table(
    cursor: Cursor, count: int, *, has_pictures: bool, is_window: bool
) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """The file does not say how long a cell is. One length gives each position once, in one sequence."""
    for extras in _CELL_EXTRAS if count else ():
        trial = Cursor(cursor.buffer, cursor.offset)
        table = trial.words(count, 3 + extras)
        # With M-RoPE, a picture's cells share one position, and differ in x and y.
        has_own_positions = has_pictures and extras
        order = (
            np.lexsort((table[:, 2], table[:, 3], table[:, 0]))
            if has_own_positions
            else np.argsort(table[:, 0])
        )
        first = table[order[0], 0] if is_window else 0
        is_whole = (
            table[order[0], 0] == first
            if has_own_positions
            else np.array_equal(table[order, 0] - first, np.arange(count))
        )
        if is_whole and (table[:, 1] == 1).all() and (table[:, -1] == table[0, -1]).all():
            cursor.offset = trial.offset
            return table, order
    raise Unreadable("the slot's positions are not 0, 1, 2…")


def _section(cursor: Cursor, name: str, cells: int, transposed: int) -> tuple[Section, NDArray[Any]]:
    if transposed:
        ggml_type, item_bytes, width = cursor.numbers("iII")
    else:
        (ggml_type, width), item_bytes = cursor.numbers("iQ"), 1
    if not width or item_bytes not in (_ITEM_TYPES if transposed else (1,)):
        raise Unreadable("the slot has rows of an unknown kind")
    section = Section(name, ggml_type, width, item_bytes)
    return section, section.rows(cursor.buffer, cursor.skip(cells * width * item_bytes), cells)


def _sections(
    cursor: Cursor, prefix: str, cells: int, transposed: int, layers: int
) -> list[tuple[Section, NDArray[Any]]]:
    """MLA has no values, and the file does not say so. They are there if what follows the keys reads as such."""
    keys = [_section(cursor, f"{prefix}k.{layer}", cells, 0) for layer in range(layers)]
    after_keys = cursor.offset
    try:
        return keys + [_section(cursor, f"{prefix}v.{layer}", cells, transposed) for layer in range(layers)]
    except Unreadable:
        cursor.offset = after_keys
        return keys
