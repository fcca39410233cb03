"""Lay stored rows out as a float32 panel, [depth][PANEL], for a tile to multiply by."""

from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from sessionstore.engine.kernels.layout import BLOCK, CACHE_LINE, LANES, PANEL
from sessionstore.engine.kernels.source.job import size_of, word
from sessionstore.engine.kernels.source.language import (
    CODES,
    F32,
    I8,
    I32,
    INT,
    KINDS,
    NOTHING,
    Builder,
    Value,
    broadcast,
    compiled,
    filled,
    for_each_case,
    inlined,
    instruction,
    prefetch,
    read,
    shuffle,
    widened,
    write,
)

LINE = 4 * PANEL
"""The bytes of one step of depth."""
_SQUARE = 8


class Rows(NamedTuple):
    """`length` rows of `width` values. With `chosen`, the address of a list, they are the rows that it names."""

    data: int
    step: int
    kind: int
    width: int
    length: int
    chosen: int
    scales: int
    """Where the scales are, if the values are codes. Their width is then in whole blocks."""
    scales_step: int


@inlined
def plain_rows(data: int, step: int, kind: int, width: int, length: int) -> Rows:
    return Rows(data, step, kind, width, length, 0, 0, 0)


def _copier(count: int) -> Value:
    def copy(builder: Builder, kind: Value, source: Value, target: Value) -> None:
        for_each_case(
            builder,
            kind,
            KINDS,
            lambda case: write(builder, widened(builder, case, source, 0, count), target),
        )

    return instruction(NOTHING, INT, INT, INT)(copy)


_copy_one, _copy_line = _copier(1), _copier(PANEL)


@instruction(NOTHING, INT, INT, INT)
def _copy_codes(builder: Builder, source: Value, scale: Value, target: Value) -> None:
    codes = builder.sitofp(read(builder, ir.VectorType(I8, BLOCK), source), ir.VectorType(F32, BLOCK))
    scales = broadcast(builder, builder.fpext(read(builder, ir.HalfType(), scale), F32), BLOCK)
    write(builder, builder.fmul(codes, scales), target)


def _transposed(builder: Builder, rows: list[Value]) -> Iterator[tuple[int, Value]]:
    """The columns of a square, each with its number. Wider vectors hold several squares side by side."""
    lanes = rows[0].type.count

    def in_each_square(picked: list[int]) -> list[int]:
        return [
            lane // _SQUARE * lanes + lane % _SQUARE + at
            for at in range(0, lanes, _SQUARE)
            for lane in picked
        ]

    # Each round mixes pairs of rows: single values, then twos, then fours. All are cheap shuffles.
    for distance, low, shift in [
        (1, [0, 8, 1, 9, 4, 12, 5, 13], 2),
        (2, [0, 1, 8, 9, 4, 5, 12, 13], 2),
        (4, [0, 1, 2, 3, 8, 9, 10, 11], 4),
    ]:
        for first in (at for at in range(_SQUARE) if not at & distance):
            pair = rows[first], rows[first + distance]
            rows[first] = shuffle(builder, *pair, in_each_square(low))
            rows[first + distance] = shuffle(builder, *pair, in_each_square([lane + shift for lane in low]))
    return zip((0, 2, 1, 3, 4, 6, 5, 7), rows, strict=True)


@instruction(NOTHING, INT, INT, INT, *[INT] * _SQUARE)
def _transpose_values(builder: Builder, kind: Value, target: Value, offset: Value, *sources: Value) -> None:
    def emit(case: int) -> None:
        rows = [widened(builder, case, source, offset, _SQUARE) for source in sources]
        for column, values in _transposed(builder, rows):
            write(builder, values, target, column * LINE)

    for_each_case(builder, kind, KINDS, emit)


@instruction(NOTHING, INT, INT, *[INT] * 2 * LANES)
def _transpose_codes(builder: Builder, target: Value, block: Value, *sources: Value) -> None:
    """One block of LANES rows, from their codes and their scales. Codes move four at a time, as words."""
    words, floats = ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)
    halves = ir.VectorType(ir.HalfType(), LANES)(ir.Undefined)
    for lane, source in enumerate(sources[LANES:]):
        half = read(builder, ir.HalfType(), source, builder.mul(block, block.type(2)))
        halves = builder.insert_element(halves, half, I32(lane))
    scales, offset = builder.fpext(halves, floats), builder.mul(block, block.type(BLOCK))
    single = [read(builder, ir.VectorType(I32, _SQUARE), source, offset) for source in sources[:LANES]]
    rows = [shuffle(builder, single[at], single[at + _SQUARE], list(range(LANES))) for at in range(_SQUARE)]
    for column, fours in _transposed(builder, rows):
        for byte in range(4):
            codes = builder.ashr(builder.shl(fours, filled(words, 24 - 8 * byte)), filled(words, 24))
            write(
                builder,
                builder.fmul(builder.sitofp(codes, floats), scales),
                target,
                (4 * column + byte) * LINE,
            )


@instruction(NOTHING, INT)
def _prefetch(builder: Builder, address: Value) -> None:
    prefetch(builder, address, 0)


@inlined
def _position(rows: Rows, index: int) -> int:
    """Past the last row, the last again: what is computed from it is never used."""
    index = min(index, rows.length - 1)
    return word(rows.chosen + 8 * index) if rows.chosen else index


@inlined
def _row(rows: Rows, index: int) -> int:
    return rows.data + rows.step * _position(rows, index)


@inlined
def _eight(rows: Rows, first: int, data: int, step: int) -> tuple[int, ...]:
    return (
        data + step * _position(rows, first),
        data + step * _position(rows, first + 1),
        data + step * _position(rows, first + 2),
        data + step * _position(rows, first + 3),
        data + step * _position(rows, first + 4),
        data + step * _position(rows, first + 5),
        data + step * _position(rows, first + 6),
        data + step * _position(rows, first + 7),
    )


@inlined
def _fetched(ahead: int, size: int) -> int:
    for _ in range(size // CACHE_LINE if ahead else 0):
        _prefetch(ahead)
        ahead += CACHE_LINE
    return ahead


@compiled
def from_rows(rows: Rows, first: int, panel: int, ahead: int) -> None:
    """PANEL rows from `first` become the panel's columns. As many bytes are fetched from `ahead`, if it is set."""
    size, whole = size_of(rows.kind), rows.width - rows.width % _SQUARE
    if rows.kind == CODES:
        for at in range(first, first + PANEL, LANES):
            codes = _eight(rows, at, rows.data, rows.step) + _eight(rows, at + _SQUARE, rows.data, rows.step)
            scales = _eight(rows, at, rows.scales, rows.scales_step)
            with_scales = codes + scales + _eight(rows, at + _SQUARE, rows.scales, rows.scales_step)
            for block in range(rows.width // BLOCK):
                ahead = _fetched(ahead, LANES * BLOCK)
                _transpose_codes(panel + 4 * (at - first) + block * BLOCK * LINE, block, *with_scales)
        return
    for column in range(0, PANEL, _SQUARE):
        at, target = first + column, panel + 4 * column
        sources = _eight(rows, at, rows.data, rows.step)
        for k in range(0, whole, _SQUARE):
            ahead = _fetched(ahead, _SQUARE * _SQUARE * size)
            _transpose_values(rows.kind, target + k * LINE, k * size, *sources)
        for k in range(whole, rows.width):
            for index in range(_SQUARE):
                _copy_one(rows.kind, _row(rows, at + index) + k * size, target + k * LINE + 4 * index)


@compiled
def from_columns(rows: Rows, first: int, last: int, panels: int) -> None:
    """Columns `first` to `last` become consecutive panels, whose depth is the rows."""
    size = size_of(rows.kind)
    if rows.kind == CODES:
        for column in range(first, last, PANEL):
            for index in range(rows.length):
                scale = rows.scales + rows.scales_step * _position(rows, index) + 2 * (column // BLOCK)
                _copy_codes(_row(rows, index) + column, scale, panels + index * LINE)
            panels += rows.length * LINE
        return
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
