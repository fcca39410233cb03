"""llama.cpp's slot files, versions 2 to 4, seen as planes. See docs/llama-cpp.md for the layout."""

import dataclasses
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessionstore import Plane, StoreError
from sessionstore.geometry import State

MAGIC = 0x67677371
VERSIONS = (2, 3, 4)

_PACKED_IDS = (-1, 1)  # no id, then the version of this list, its length, the ids, and a count of media
_CELL_EXTRAS = (0, 2, 3)  # words: none; M-RoPE's x and y; those and the token
_CELL_PLANE = "cell"
_ITEM_TYPES = {2: "int16", 4: "int32"}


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
    found = list(_sections(cursor, cells, *settings[:2], closing=4 * (streams - stream)))
    if not found or cursor.left != 4 * (streams - stream) or cursor.words(streams - stream).any():
        raise Uncuttable("the slot has a second kind of state, as in a sliding-window or hybrid model")
    planes = {section.name: rows for section, rows in found} | (
        {_CELL_PLANE: table[:, 2:-1]} if extras else {}
    )
    layout = Layout(version, packed, streams, extras, settings, tuple(section for section, _ in found))
    is_sorted = np.array_equal(table[:, 0], np.arange(cells))
    return Contents(layout, ids, planes, None if is_sorted else np.argsort(table[:, 0]))


def _cells(cursor: _Cursor, count: int) -> tuple[int, NDArray[np.int32]]:
    """The file does not say how long a cell is. One length gives each position once, in one sequence."""
    for extras in _CELL_EXTRAS:
        trial = _Cursor(cursor.buffer, cursor.offset)
        table = trial.words(count, 3 + extras)
        if (table[:, 1] == 1).all() and np.array_equal(np.sort(table[:, 0]), np.arange(count)):
            cursor.offset = trial.offset
            return extras, table
    raise Uncuttable("the slot's positions are not 0, 1, 2…")


def _sections(
    cursor: _Cursor, cells: int, transposed: int, layers: int, *, closing: int
) -> Iterator[tuple[Section, NDArray[Any]]]:
    for part in "kv":
        if cursor.left == closing:  # MLA has no values of its own
            return
        for layer in range(layers):
            if part == "v" and transposed:
                ggml_type, item_bytes, width = cursor.numbers("iII")
            else:
                (ggml_type, width), item_bytes = cursor.numbers("iQ"), 1
            if not width or item_bytes not in (_ITEM_TYPES if part == "v" and transposed else (1,)):
                raise Uncuttable("the slot has rows of an unknown kind")
            section, offset = (
                Section(f"{part}.{layer}", ggml_type, width, item_bytes),
                cursor.skip(cells * width * item_bytes),
            )
            yield section, section.rows(cursor.buffer, offset, cells)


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
