"""Lay stored rows out as a float32 panel, [depth][PANEL], for a tile to multiply by."""

from typing import NamedTuple

from sessionstore.engine.kernels.layout import CACHE_LINE, PANEL
from sessionstore.engine.kernels.source.job import size_of, word
from sessionstore.engine.kernels.source.language import (
    INT,
    KINDS,
    NOTHING,
    Builder,
    Value,
    compiled,
    for_each_case,
    inlined,
    instruction,
    pointer,
    prefetch,
    shuffle,
    widened,
)

LINE = 4 * PANEL
"""The bytes of one step of depth."""
_BLOCK = 8


class Rows(NamedTuple):
    """`length` rows of `width` values. With `chosen`, the address of a list, they are the rows that it names."""

    data: int
    step: int
    kind: int
    width: int
    length: int
    chosen: int


def _put(builder: Builder, values: Value, address: Value, offset: int = 0) -> None:
    builder.store(values, pointer(builder, address, values.type, offset), align=1)


def _copier(count: int) -> Value:
    def copy(builder: Builder, kind: Value, source: Value, target: Value) -> None:
        for_each_case(
            builder, kind, KINDS, lambda case: _put(builder, widened(builder, case, source, 0, count), target)
        )

    return instruction(NOTHING, INT, INT, INT)(copy)


_copy_one, _copy_line = _copier(1), _copier(PANEL)


@instruction(NOTHING, INT, INT, INT, *[INT] * _BLOCK)
def _transpose_block(builder: Builder, kind: Value, target: Value, offset: Value, *sources: Value) -> None:
    # Each round mixes pairs of rows: single values, then twos, then fours. All are cheap shuffles.
    rounds = [
        (1, [0, 8, 1, 9, 4, 12, 5, 13], 2),
        (2, [0, 1, 8, 9, 4, 5, 12, 13], 2),
        (4, [0, 1, 2, 3, 8, 9, 10, 11], 4),
    ]

    def emit(case: int) -> None:
        rows = [widened(builder, case, source, offset, _BLOCK) for source in sources]
        for distance, low, shift in rounds:
            for first in (at for at in range(_BLOCK) if not at & distance):
                pair = rows[first], rows[first + distance]
                rows[first] = shuffle(builder, *pair, low)
                rows[first + distance] = shuffle(builder, *pair, [lane + shift for lane in low])
        for row, column in zip(rows, (0, 2, 1, 3, 4, 6, 5, 7), strict=True):
            _put(builder, row, target, column * LINE)

    for_each_case(builder, kind, KINDS, emit)


@instruction(NOTHING, INT)
def _prefetch(builder: Builder, address: Value) -> None:
    prefetch(builder, address, 0)


@inlined
def _row(rows: Rows, index: int) -> int:
    """Past the last row, the last again: what is computed from it is never used."""
    index = min(index, rows.length - 1)
    return rows.data + rows.step * (word(rows.chosen + 8 * index) if rows.chosen else index)


@compiled
def from_rows(rows: Rows, first: int, panel: int, ahead: int) -> None:
    """PANEL rows from `first` become the panel's columns. As many bytes are fetched from `ahead`, if it is set."""
    size, whole = size_of(rows.kind), rows.width - rows.width % _BLOCK
    for column in range(0, PANEL, _BLOCK):
        at, target = first + column, panel + 4 * column
        a, b, c, d = _row(rows, at), _row(rows, at + 1), _row(rows, at + 2), _row(rows, at + 3)
        e, f, g, h = _row(rows, at + 4), _row(rows, at + 5), _row(rows, at + 6), _row(rows, at + 7)
        for k in range(0, whole, _BLOCK):
            for _ in range(size if ahead else 0):  # A block is this many cache lines.
                _prefetch(ahead)
                ahead += CACHE_LINE
            _transpose_block(rows.kind, target + k * LINE, k * size, a, b, c, d, e, f, g, h)
        for k in range(whole, rows.width):
            for index in range(_BLOCK):
                _copy_one(rows.kind, _row(rows, at + index) + k * size, target + k * LINE + 4 * index)


@compiled
def from_columns(rows: Rows, first: int, last: int, panels: int) -> None:
    """Columns `first` to `last` become consecutive panels, whose depth is the rows."""
    size = size_of(rows.kind)
    for index in range(rows.length):
        source, target = _row(rows, index), panels + index * LINE
        for column in range(first, last, PANEL):
            if column + PANEL <= rows.width:
                _copy_line(rows.kind, source + column * size, target)
            else:
                for lane in range(PANEL):
                    _copy_one(
                        rows.kind, source + min(column + lane, rows.width - 1) * size, target + 4 * lane
                    )
            target += rows.length * LINE
