"""An array that lies in several blocks of memory, as a paged cache's plane does.

A long prompt has thousands of blocks, so whatever is done for each of them is one `map` of a built-in call.
"""

import bisect
import ctypes
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray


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
        self.views = _byte_views(arrays)
        """None unless each block is contiguous."""

    def __len__(self) -> int:
        return self._edges[-1]

    def rows(self, start: int, stop: int) -> list[NDArray[Any]]:
        return self._cut(self.arrays, start, stop, 1)

    def bytes(self, start: int, stop: int) -> list[memoryview]:
        assert self.views is not None
        return self._cut(self.views, start, stop, self.row_bytes)

    def _cut(self, blocks: list[Any], start: int, stop: int, items_a_row: int) -> list[Any]:
        if start >= stop:
            return []
        first, last = bisect.bisect_right(self._edges, start) - 1, bisect.bisect_left(self._edges, stop) - 1
        cut = blocks[first : last + 1]
        cut[-1] = cut[-1][: (stop - self._edges[last]) * items_a_row]
        cut[0] = cut[0][(start - self._edges[first]) * items_a_row :]
        return cut

    def bounds(self) -> tuple[list[int], list[int]]:
        """The address at which each block begins, and the one at which it ends."""
        if self.views is None or self.is_read_only or not self.nbytes:
            starts, stops = zip(*map(byte_bounds, self.arrays), strict=True)
            return list(starts), list(stops)
        addresses = list(map(ctypes.addressof, map(ctypes.c_char.from_buffer, self.views)))
        return addresses, list(map(operator.add, addresses, map(len, self.views)))

    @property
    def is_read_only(self) -> bool:
        if self.views is None:
            return not all(array.flags.writeable for array in self.arrays)
        return any(map(operator.attrgetter("readonly"), self.views))


def of(array: NDArray[Any] | Blocks) -> Blocks:
    return array if isinstance(array, Blocks) else Blocks([np.atleast_1d(array)])


def byte_view(array: NDArray[Any]) -> memoryview:
    """A contiguous array's own memory."""
    return array.reshape(-1).view(np.uint8).data


def _byte_views(arrays: list[NDArray[Any]]) -> list[memoryview] | None:
    if len(arrays) == 1 or not arrays[0].size:
        return list(map(byte_view, arrays)) if arrays[0].flags.c_contiguous else None
    if arrays[0].dtype.isbuiltin != 1:  # A memoryview knows only NumPy's own types.
        same_size = np.dtype(f"u{arrays[0].itemsize}")
        arrays = list(map(np.ndarray.view, arrays, itertools.repeat(same_size)))
    try:
        return [array.data.cast("B") for array in arrays]
    except TypeError:
        return None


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
