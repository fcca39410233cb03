"""The list that opens a slot's file: the tokens, and in newer builds a description of each piece of media.

A server that can keep media gets one more plane, so that a picture's rows carry all that this list needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sessionstore import Plane
from sessionstore.adapters.llamacpp.blocks import Cursor, Unreadable

MEDIA = -1
"""The token of each row of a picture or a sound."""
# Each row has its token and its position. A description's size and bytes fill the rest, from its first row on.
PLANE = Plane("media", (64,), "int32")
_TOKEN, _POSITION, _SIZE, _DESCRIPTION = range(4)

_PACKED = (-1, 1)  # Newer builds begin the list with -1 and a version.


@dataclass(frozen=True)
class TokenList:
    tokens: list[int]
    is_packed: bool
    media: dict[int, bytes] = field(default_factory=dict)
    """llama.cpp's description of each piece, by the index of its first row."""

    @classmethod
    def read(cls, cursor: Cursor) -> "TokenList":
        words = cursor.words(*cursor.numbers("I"))
        if words[:1].tolist() != [_PACKED[0]]:
            return cls(words.tolist(), is_packed=False)
        inner = Cursor(words.tobytes())
        if inner.numbers("2i") != _PACKED:
            raise Unreadable("the slot's tokens have an unknown form")
        tokens = inner.words(*inner.numbers("I")).tolist()
        starts = inner.words(*inner.numbers("I")).tolist()
        return cls(tokens, True, {start: inner.view(*inner.numbers("I")).tobytes() for start in starts})

    @classmethod
    def from_plane(cls, rows: NDArray[Any]) -> "TokenList":
        media = {}
        for start in np.flatnonzero(rows[:, _SIZE]).tolist():
            size = int(rows[start, _SIZE])
            media[start] = rows[start : start + _rows_for(size), _DESCRIPTION:].tobytes()[:size]
        return cls(rows[:, _TOKEN].tolist(), True, media)

    def to_bytes(self) -> bytes:
        words = _words(self.tokens)
        if self.is_packed:
            words = _words([*_PACKED, len(self.tokens)]) + words + _words([len(self.media), *self.media])
            words += b"".join(_words([len(description)]) + description for description in self.media.values())
            words += bytes(-len(words) % 4)
        return _words([len(words) // 4]) + words

    def to_plane(self, positions: Sequence[int] | NDArray[np.integer]) -> NDArray[np.int32]:
        rows = np.zeros((len(self.tokens), *PLANE.shape), np.int32)
        rows[:, _TOKEN], rows[:, _POSITION] = self.tokens, positions
        for start, description in self.media.items():
            own = rows[start : start + _rows_for(len(description))]
            room = own[:, _DESCRIPTION:]
            if room.nbytes < len(description) or own[:, _SIZE].any() or (own[:, _TOKEN] != MEDIA).any():
                raise Unreadable("the description of a piece of media is longer than its rows can hold")
            own[0, _SIZE] = len(description)
            room[...] = np.frombuffer(description.ljust(room.nbytes, b"\0"), "<i4").reshape(room.shape)
        return rows


def positions_in(rows: NDArray[Any]) -> NDArray[Any]:
    return rows[:, _POSITION]


def _rows_for(size: int) -> int:
    return -(-size // (PLANE.row_bytes - 4 * _DESCRIPTION))


def _words(numbers: Sequence[int]) -> bytes:
    return np.array(numbers, "<i4").tobytes()
