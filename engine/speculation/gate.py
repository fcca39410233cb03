"""Decide how many drafts a pass takes, from their chances and from the times of earlier passes.

A pass reads the weights once, and does arithmetic for each of its rows. So its time is nearly flat up to a knee, and
grows with the rows after that. The gate keeps the curve of that shape which best explains how each pass's time
compared with that of the pass before. The length of the context, and a busy machine, cancel out of those ratios.
"""

import math
from collections.abc import Sequence

import numpy as np

_KNEES, _SHARPNESSES = (axis.ravel() for axis in np.meshgrid(np.geomspace(0.7, 45, 25), [1, 1.5, 2, 3]))
_USUAL_KNEE, _USUAL_SHARPNESS = 3, 1.5
_MEMORY = 0.97
_WORST_MISFIT = 0.3  # A pass that something else held up counts no more than this.
_LEAST_GAIN = 1.03


class Gate:
    def __init__(self) -> None:
        self._misfits = 0.05 * (abs(np.log(_KNEES / _USUAL_KNEE)) + abs(_SHARPNESSES - _USUAL_SHARPNESS))
        self._last_pass = (0, 0, 0.0)
        self._best = int(self._misfits.argmin())
        self._scale = 0.0

    def seconds(self, rows: int) -> float:
        """What a pass of so many rows would take now. It is 0 until one has been timed."""
        return self._scale * self._shape(rows)

    def note_pass(self, replies: int, rows: int, seconds: float) -> None:
        replies_before, rows_before, seconds_before = self._last_pass
        if replies == replies_before and rows != rows_before:
            expected = _log_shapes(rows) - _log_shapes(rows_before)
            misfits = np.minimum(abs(math.log(seconds / seconds_before) - expected), _WORST_MISFIT)
            self._misfits = _MEMORY * self._misfits + misfits
            self._best = int(self._misfits.argmin())
        self._last_pass, self._scale = (replies, rows, seconds), seconds / self._shape(rows)

    def choose(self, rows: int, chances: Sequence[Sequence[float]]) -> list[int]:
        """How many of each reply's drafts give the most tokens a second, in a pass that has `rows` without them.

        A draft's chance is that it and all before it are right.
        """
        counts, tokens = [0] * len(chances), float(rows)
        chosen, best_rate = list(counts), _LEAST_GAIN * rows / self._shape(rows)
        for chance, reply in sorted(((p, n) for n, own in enumerate(chances) for p in own), reverse=True):
            counts[reply] += 1
            tokens, rows = tokens + chance, rows + 1
            if (rate := tokens / self._shape(rows)) > best_rate:
                chosen, best_rate = list(counts), rate
        return chosen

    def _shape(self, rows: int) -> float:
        knee, sharpness = float(_KNEES[self._best]), float(_SHARPNESSES[self._best])
        return float((knee**sharpness + rows**sharpness) ** (1 / sharpness))


def _log_shapes(rows: int) -> np.typing.NDArray[np.float64]:
    shapes: np.typing.NDArray[np.float64] = np.log(_KNEES**_SHARPNESSES + rows**_SHARPNESSES) / _SHARPNESSES
    return shapes
