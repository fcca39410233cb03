"""The rows of all planes, addressed by absolute position and seen as bytes."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sessionstore.store import blocks
from sessionstore.store.blocks import Blocks, byte_view
from sessionstore.store.geometry import Geometry
from sessionstore.store.tokens import MAX_TOKENS

# Bytes move in batches that still lie in a core's cache when the checksum reads them.
BATCH_BYTES = 2**20


def batches(plane: Blocks, start: int, stop: int) -> Iterator[NDArray[Any]]:
    step = max(1, BATCH_BYTES // max(1, plane.row_bytes))
    for rows in plane.rows(start, stop):
        for first in range(0, len(rows), step):
            yield rows[first : first + step]


def bytes_of(plane: Blocks, start: int, stop: int) -> Iterable[memoryview]:
    """They are copied only where they are not contiguous, and then a batch at a time."""
    if not plane.is_contiguous:
        return (byte_view(np.ascontiguousarray(rows)) for rows in batches(plane, start, stop))
    return plane.bytes(start, stop)


class PlaneRows:
    def __init__(self, geometry: Geometry, planes: Iterable[NDArray[Any] | Blocks], start: int) -> None:
        self.geometry = geometry
        self.planes = list(map(blocks.of, planes))
        self.start = start
        self.stop = start + min(map(len, self.planes), default=MAX_TOKENS)
        self.are_contiguous = all(plane.is_contiguous for plane in self.planes)

    @classmethod
    def allocate(cls, geometry: Geometry, start: int, stop: int) -> "PlaneRows":
        return cls(geometry, geometry.allocate(stop - start).values(), start)

    def plane_rows(self, plane: int, start: int, stop: int) -> NDArray[Any]:
        """Of a plane that is one array."""
        (array,) = self.planes[plane].arrays
        return array[start - self.start : stop - self.start]

    def chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        """The bytes of these rows in file order."""
        start, stop = start - self.start, stop - self.start
        if self._whole_views:
            return (view[start * size : stop * size] for view, size in self._whole_views)
        return itertools.chain.from_iterable(bytes_of(plane, start, stop) for plane in self.planes)

    @functools.cached_property
    def _whole_views(self) -> list[tuple[memoryview, int]]:
        """Each with the size of its rows, if no plane has several blocks. Made once, as every turn has its own file."""
        if not self.are_contiguous or any(len(plane.arrays) > 1 for plane in self.planes):
            return []
        return [(view, plane.row_bytes) for plane in self.planes for view in plane.bytes(0, len(plane))]
