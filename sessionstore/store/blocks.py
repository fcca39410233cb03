"""An array that lies in several blocks of memory, as a paged cache's plane does.

A long prompt has thousands of blocks, so whatever is done for each of them is a `map` of a built-in call, and views
of them are made only as they are needed.
"""

import bisect
import ctypes
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

_flags_of = operator.attrgetter("flags.c_contiguous", "flags.writeable")
_size_of = operator.attrgetter("nbytes")


class Blocks:
    """They follow one another along their first axis, and agree in their type and their other axes."""

    def __init__(self, arrays: list[NDArray[Any]]) -> None:
        self.arrays, self.dtype = arrays, arrays[0].dtype
        self._edges = [0, *itertools.accumulate(map(len, arrays))]
        self.shape = (self._edges[-1], *arrays[0].shape[1:])
        self.row_bytes = self.dtype.itemsize
        for size in self.shape[1:]:
            self.row_bytes *= size
        self.nbytes = self.row_bytes * self._edges[-1]
        flags = set(map(_flags_of, arrays))
        self.is_contiguous = all(contiguous for contiguous, _ in flags)
        self.is_read_only = not all(writeable for _, writeable in flags)

    def __len__(self) -> int:
        return self._edges[-1]

    def rows(self, start: int, stop: int) -> list[NDArray[Any]]:
        if start >= stop:
            return []
        first, last = bisect.bisect_right(self._edges, start) - 1, bisect.bisect_left(self._edges, stop) - 1
        cut = self.arrays[first : last + 1]
        cut[-1] = cut[-1][: stop - self._edges[last]]
        cut[0] = cut[0][start - self._edges[first] :]
        return cut

    def bytes(self, start: int, stop: int) -> list[memoryview]:
        """Of contiguous blocks."""
        rows = self.rows(start, stop) if self.row_bytes else []
        return [array.data.cast("B") for array in self._of_a_plain_type(rows)]

    def bounds(self) -> tuple[list[int], list[int]]:
        """The address at which each block begins, and the one at which it ends."""
        if not self.is_contiguous or self.is_read_only or not self.nbytes:
            starts, stops = zip(*map(byte_bounds, self.arrays), strict=True)
            return list(starts), list(stops)
        first_bytes = map(ctypes.c_char.from_buffer, self._of_a_plain_type(self.arrays))
        addresses = list(map(ctypes.addressof, first_bytes))
        return addresses, list(map(operator.add, addresses, map(_size_of, self.arrays)))

    def _of_a_plain_type(self, arrays: list[NDArray[Any]]) -> Iterable[Any]:
        """A memoryview knows only NumPy's own types."""
        if self.dtype.isbuiltin == 1:
            return arrays
        return map(np.ndarray.view, arrays, itertools.repeat(np.dtype(f"u{self.dtype.itemsize}")))


def of(array: NDArray[Any] | Blocks) -> Blocks:
    return array if isinstance(array, Blocks) else Blocks([np.atleast_1d(array)])


def byte_view(array: NDArray[Any]) -> memoryview:
    """A contiguous array's own memory."""
    return array.reshape(-1).view(np.uint8).data


def overlap(planes: Sequence[Blocks]) -> tuple[int, int] | None:
    """The numbers of two planes, or twice that of one, in which two blocks share a byte."""
    if not planes:
        return None
    each = [plane.bounds() for plane in planes]
    starts, stops = (
        np.fromiter(itertools.chain.from_iterable(side), np.uint64) for side in zip(*each, strict=True)
    )
    order = starts.argsort()
    starts, stops = starts[order], stops[order]
    suspects = np.flatnonzero(stops[:-1] > starts[1:])
    if not len(suspects):
        return None
    # Blocks that are not contiguous may interleave, and still share nothing.
    blocks = [(number, array) for number, plane in enumerate(planes) for array in plane.arrays]
    for at in suspects:
        first, array = blocks[order[at]]
        for other in order[at + 1 : starts.searchsorted(stops[at])]:
            if np.shares_memory(array, blocks[other][1]):
                return first, blocks[other][0]
    return None
