"""How much memory this process can count on, and the memory that holds state."""

import contextlib
import itertools
import mmap

import numpy as np

from sessionstore import Hit, Store
from sessionstore.chat.slots import Slot
from sessionstore.geometry import Geometry, State, numpy_dtype

_SPARE_ROWS = 256


def available() -> int:
    import psutil

    free = int(psutil.virtual_memory().available)
    try:  # In a container or a systemd unit, the group's limit binds first.
        with (
            open("/proc/self/cgroup") as groups,
            open(f"/sys/fs/cgroup{groups.read().strip()[3:]}/memory.max") as limit,
        ):
            return min(free, int(limit.read()))
    except (OSError, ValueError):
        return free


def capacity_for(length: int) -> int:
    """The rows to grant a conversation of this length, with room for its reply."""
    return length + max(_SPARE_ROWS, length // 8)


class KvCache:
    """A conversation's planes in one mapping, so that huge pages can back them.

    Those spare a restore most of its page faults, and attention most of its address translations.
    """

    def __init__(self, geometry: Geometry, capacity: int) -> None:
        sizes = [capacity * plane.row_bytes for plane in geometry.planes]
        self._edges = list(itertools.accumulate((size + -size % mmap.PAGESIZE for size in sizes), initial=0))
        try:
            self._memory = mmap.mmap(-1, max(1, self._edges[-1]), mmap.MAP_PRIVATE)
        except OSError:
            raise MemoryError(f"there is not enough memory for the state of {capacity:,} tokens") from None
        with contextlib.suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.capacity = capacity
        self.state: State = {
            plane.name: np.ndarray((capacity, *plane.shape), numpy_dtype(plane.dtype), self._memory, offset)
            for plane, offset in zip(geometry.planes, self._edges, strict=False)
        }

    def move_to(self, other: "KvCache", rows: int) -> None:
        """Each plane is freed once it is copied, so that the whole state never exists twice."""
        for (name, plane), (first, last) in zip(
            self.state.items(), itertools.pairwise(self._edges), strict=True
        ):
            other.state[name][:rows] = plane[:rows]
            if last > first:
                self._memory.madvise(mmap.MADV_DONTNEED, first, last - first)


class EngineSlot(Slot):
    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry)
        self._cache: KvCache | None = None

    @property
    def state(self) -> State:
        return self._cache.state if self._cache else {}

    def reserve(self) -> None:
        """Take the memory for all the rows that the pool has granted."""
        if self._cache is None or self._cache.capacity < self.rows:
            larger = KvCache(self.geometry, self.rows)
            if self._cache:
                self._cache.move_to(larger, len(self.ids))
            self._cache = larger

    def clear(self) -> None:
        self.ids, self._cache = [], None

    def load(self, store: Store, ids: list[int]) -> Hit:
        held = len(self.ids)
        into = {name: rows[held:] for name, rows in self.state.items()}
        return store.load(self.geometry, ids, user=self.user, into=into, start=held)
