"""Guess from text: find where the latest tokens have occurred before, and take what followed them there."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sessionstore.engine.speculation.odds import Guess

_GAP = -1  # It lies between texts, and equals no token.
_LONGEST_MATCH = 24
_MOST_MATCHES = 4096
_MOST_VOTES = 16
_PLACES = 2**24
_LEAST_CHANCE = 0.05
_PRIORS = (0.0, 0.25, 0.45, 0.6, 0.7, 0.75, 0.8, 0.83, 0.86, 0.88, 0.9, 0.92, 0.94, 0.96)
"""By the length of the match."""


class Lookup:
    """The reply's own ids are searched. The stored ones are many, so they are sorted once by pairs of neighbours."""

    def __init__(self, stored: Sequence[NDArray[np.int32]] = ()) -> None:
        """`stored` has the user's other conversations, the latest first."""
        gap = np.array([_GAP], np.int32)
        self._text = np.concatenate([part for ids in reversed(stored) for part in (gap, ids)] + [gap])
        self._own_start, self._known = len(self._text), 0
        pairs = _key(self._text[:-1].astype(np.int64), self._text[1:])
        self._pairs = np.sort(pairs | np.arange(1, len(self._text)))

    def guesses(self, ids: list[int], ahead: list[int], most: int) -> list[Guess]:
        """What may follow `ids` and then `ahead`. Between calls, `ids` only grows."""
        text = self._with(ids, ahead)
        ends, length = _longest_matches(text, self._candidates(text))
        guesses: list[Guess] = []
        chance = 1.0
        # What a match has predicted is text too, so a short cycle goes on for as long as is wanted.
        while ends and len(guesses) < most and chance > _LEAST_CHANCE:
            following = [
                int(text[end + 1]) if end + 1 < len(text) else guesses[end + 1 - len(text)].token
                for end in ends
            ]
            token, votes = Counter(following).most_common(1)[0]
            if token == _GAP:
                break
            prior = _PRIORS[min(length, len(_PRIORS) - 1)] * votes / len(ends)
            ends = [end + 1 for end, next_token in zip(ends, following, strict=True) if next_token == token]
            guesses.append(Guess(token, "own" if ends[0] >= self._own_start else "stored", prior))
            length, chance = length + 1, chance * prior
        return guesses

    def _candidates(self, text: NDArray[np.int32]) -> NDArray[np.intp]:
        """Earlier places of the last token. One token alone says too little about another conversation."""
        key = _key(int(text[-2]), int(text[-1]))
        first, last = np.searchsorted(self._pairs, [key, key + _PLACES])
        stored = self._pairs[max(first, last - _MOST_MATCHES) : last] - key
        own = np.flatnonzero(text[self._own_start : -1] == text[-1]) + self._own_start
        return np.concatenate([stored[text[stored] == text[-1]], own])

    def _with(self, ids: list[int], ahead: list[int]) -> NDArray[np.int32]:
        stop = self._own_start + len(ids) + len(ahead)
        if stop > len(self._text):
            self._text = np.concatenate([self._text, np.empty(stop - len(self._text) + 1024, np.int32)])
        self._text[self._own_start + self._known : stop] = ids[self._known :] + ahead
        self._known = len(ids)
        return self._text[:stop]


def _key(first: Any, second: Any) -> Any:
    """A hash of two ids, or of two arrays of them, whose low bits have room for a place."""
    return (first * 1_000_003 + second) % 2**38 * _PLACES


def _longest_matches(text: NDArray[np.int32], ends: NDArray[np.intp]) -> tuple[list[int], int]:
    """Those of the `ends` that have the longest copies of the text's ending, the latest first, and that length."""
    length = 1
    while length < min(_LONGEST_MATCH, len(text)) and len(
        longer := ends[text[ends - length] == text[-1 - length]]
    ):
        ends, length = longer[-_MOST_MATCHES:], length + 1
    return ends[: -_MOST_VOTES - 1 : -1].tolist(), length
