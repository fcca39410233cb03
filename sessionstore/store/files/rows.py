"""The caller's arrays, addressed by absolute position and seen as bytes."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from sessionstore.errors import InvalidInput
from sessionstore.store.geometry import Geometry
from sessionstore.store.tokens import MAX_TOKENS

# Bytes move in batches that still lie in a core's cache when the checksum reads them.
BATCH_BYTES = 2**20


def byte_view(array: NDArray[Any]) -> memoryview:
    """A contiguous array's own memory."""
    return array.reshape(-1).view(np.uint8).data


class PlaneRows:
    def __init__(self, geometry: Geometry, arrays: Sequence[NDArray[Any]], start: int) -> None:
        self.geometry = geometry
        self.arrays = arrays
        self.start = start
        self.stop = start + min(map(len, arrays), default=MAX_TOKENS)
        # None where an array is not contiguous; its rows pass through scratch.
        self.views = [byte_view(array) if array.flags.c_contiguous else None for array in arrays]
        self.are_contiguous = all(view is not None for view in self.views)

    @classmethod
    def allocate(cls, geometry: Geometry, start: int, stop: int) -> "PlaneRows":
        return cls(geometry, list(geometry.allocate(stop - start).values()), start)

    def require_fillable(self) -> None:
        """Planes may be views of one array, as long as no byte belongs to two of them."""
        if not all(array.flags.writeable for array in self.arrays):
            raise InvalidInput("into holds a read-only array")
        if len({id(array) for array in self.arrays if array.flags.owndata}) == len(self.arrays):
            return
        spans = sorted((*byte_bounds(array), index) for index, array in enumerate(self.arrays))
        for at, (_, end, first) in enumerate(spans):
            for _, _, second in spans[at + 1 : bisect.bisect_left(spans, (end,))]:
                if np.shares_memory(self.arrays[first], self.arrays[second]):
                    names = " and ".join(repr(self.geometry.planes[index].name) for index in (first, second))
                    raise InvalidInput(f"planes {names} of into share memory; each needs its own")

    def plane_rows(self, plane: int, start: int, stop: int) -> NDArray[Any]:
        return self.arrays[plane][start - self.start : stop - self.start]

    def blocks(self, plane: int, start: int, stop: int) -> Iterator[NDArray[Any]]:
        """The plane's rows, a batch at a time."""
        step = max(1, BATCH_BYTES // self.geometry.planes[plane].row_bytes)
        for first in range(start, stop, step):
            yield self.plane_rows(plane, first, min(first + step, stop))

    def chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        """The bytes of these rows in file order, copied only where they are not contiguous."""
        for index, (plane, view) in enumerate(zip(self.geometry.planes, self.views, strict=True)):
            if view is None:
                yield from (
                    byte_view(np.ascontiguousarray(block)) for block in self.blocks(index, start, stop)
                )
            else:
                yield view[(start - self.start) * plane.row_bytes : (stop - self.start) * plane.row_bytes]
