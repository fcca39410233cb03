"""The memory that holds one conversation's state."""

import contextlib
import itertools
import mmap

import numpy as np

from sessionstore import Hit, Store, StoreError
from sessionstore.engine.models.batch import Chunk
from sessionstore.runtime.misses import Reuse
from sessionstore.runtime.slots import Slot
from sessionstore.store.geometry import Geometry, Shapes, State, numpy_dtype, shapes_of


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
    def __init__(
        self,
        geometry: Geometry,
        recurrent_shapes: Shapes,
        spare_rows: int = 0,
        draft: "EngineSlot | None" = None,
    ) -> None:
        """Of the rows that the pool grants, `spare_rows` stand for its checkpoints."""
        super().__init__(geometry)
        self.checkpoints: dict[int, State] = {}
        """The recurrent layers' state at the end of `ids`, and at the last stop before that."""
        self.stops: list[int] = []
        """Where the prefill takes checkpoints."""
        self.draft = draft
        """A draft model's state, for the same tokens or fewer."""
        self._marked, self._shapes, self._spare_rows = 0, recurrent_shapes, spare_rows
        self._cache: KvCache | None = None

    @property
    def state(self) -> State:
        return self._cache.state if self._cache else {}

    @property
    def capacity(self) -> int:
        """How many tokens the rows that the pool has granted can hold."""
        return self.rows - self._spare_rows

    def reserve(self) -> None:
        """Take the memory for all the rows that the pool has granted."""
        if self._cache is None or self._cache.capacity < self.capacity:
            larger = KvCache(self.geometry, self.capacity)
            if self._cache:
                self._cache.move_to(larger, len(self.ids))
            self._cache = larger
        if self.draft:
            self.draft.user, self.draft.rows = self.user, self.capacity
            self.draft.reserve()

    def restore(self, store: Store | None, prompt: list[int], *, is_ahead: bool = False) -> Reuse:
        self.reserve()
        return super().restore(store, prompt, is_ahead=is_ahead)

    def next_chunk(self, ids: list[int], most: int) -> Chunk:
        """The next of `ids` that it lacks, up to a stop."""
        start = len(self.ids)
        stop = min(len(ids), start + most, *(at for at in self.stops if at > start))
        return Chunk(ids[start:stop], start, self.state, stop == len(ids), self.checkpoints.get(start, {}))

    def advance(self, chunk: Chunk) -> None:
        """Take the outcome of a pass."""
        self.ids += chunk.tokens
        if chunk.stop in self.stops:
            self._marked = chunk.stop
        if chunk.after:
            kept = {at: arrays for at, arrays in self.checkpoints.items() if at == self._marked}
            self.checkpoints = kept | {chunk.stop: chunk.after}

    def clear(self) -> None:
        self.ids, self.checkpoints, self._cache = [], {}, None
        if self.draft:
            self.draft.clear()

    def rewind(self, length: int) -> int:
        if self.draft:
            self.draft.rewind(min(length, len(self.draft.ids)))
        if self._shapes:
            length = self._marked = max((at for at in self.checkpoints if at <= length), default=0)
            self.checkpoints = {length: self.checkpoints[length]} if length else {}
        return super().rewind(length)

    def load(self, store: Store, ids: list[int]) -> Hit:
        held = len(self.ids)
        into = {name: rows[held:] for name, rows in self.state.items()}
        hit = store.load(
            self.geometry, ids, user=self.user, into=into, start=held, fetch=False, is_use=not self.is_ahead
        )
        if hit.checkpoint and hit.length > held:
            if shapes_of(hit.checkpoint) != self._shapes:  # The kernels would read past its arrays.
                store.discard(self.geometry, ids, start=hit.length - 1, user=self.user)
                raise StoreError(
                    f"the checkpoint at token {hit.length:,} is not this model's, and was discarded"
                )
            self._marked, self.checkpoints = hit.length, {hit.length: hit.checkpoint}
        return hit
