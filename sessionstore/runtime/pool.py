"""The slots of a back end: who gets which, in what order, and what they must forget."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sessionstore import Store, StoreError
from sessionstore.runtime.backend import Generation
from sessionstore.runtime.slots import Slot
from sessionstore.store import tokens

_CANCEL_CHECK_SECONDS = 0.1
_SHORTEST_PREFIX_TO_WAIT_FOR = 256
_SHORTEST_PROMPT_TO_TIME = 128


@dataclass(eq=False)
class _Claim:
    generation: Generation[Any]
    ids: bytes
    twin: "_Claim | None"
    """An earlier request of the same user with much the same prompt."""
    slot: Slot | None = None

    @property
    def user(self) -> str:
        return self.generation.request.user


class SlotPool:
    """The user with the fewest requests running goes first. Nobody passes them, so a large request cannot starve."""

    def __init__(
        self,
        slots: Sequence[Slot],
        store: Store | None,
        *,
        max_rows: int = 0,
        max_running: int | None = None,
        max_running_a_user: int | None = None,
    ) -> None:
        self.max_rows = max_rows
        self._store = store
        self._max_running = max_running or len(slots)
        self._max_running_a_user = max_running_a_user or self._max_running
        self._all = tuple(slots)
        self._idle = list(slots)  # The empty ones come first, and then the least recently used.
        self._claims: list[_Claim] = []
        self._changed = threading.Condition()

    @property
    def rows(self) -> int:
        with self._changed:
            return sum(slot.rows for slot in self._all)

    @property
    def in_use(self) -> list[Slot]:
        return [slot for slot in self._all if slot.user]

    @contextlib.contextmanager
    def hold(self, generation: Generation[Any], erasures: int) -> Iterator[Slot | None]:
        """Wait for the slot that suits the generation best. It is None if the request is cancelled meanwhile.

        `erasures` is the store's count of deletes from before the prompt was read.
        """
        ids = tokens.pack(generation.ids)
        with self._changed:
            claim = _Claim(generation, ids, self._twin(generation.request.user, ids))
            self._claims.append(claim)
        try:
            with self._changed:
                while not self._admit(claim) and not generation.request.cancel.is_set():
                    self._changed.wait(_CANCEL_CHECK_SECONDS)
            if slot := claim.slot:
                if slot.user and ((slot.user, slot.geometry) != _owner(claim) or self._holds_deleted(slot)):
                    slot.clear()
                (slot.user, slot.geometry), slot.erasures = _owner(claim), erasures
            held_at = time.perf_counter()
            yield slot
            self._note_speed(generation, held_at)
        finally:
            with self._changed:
                self._claims.remove(claim)
                claim.twin = None
                if claim.slot:  # What nobody has asked for yet is the first to make room.
                    self._idle.insert(
                        sum(not each.user for each in self._idle) if claim.slot.is_ahead else len(self._idle),
                        claim.slot,
                    )
                self._keep_within_budget()
                self._changed.notify_all()

    def can_spare_a_slot(self, generation: Generation[Any]) -> bool:
        """Whether an empty one can take its state, which none has yet, with nothing pushed out."""
        claim = _Claim(generation, tokens.pack(generation.ids), None)
        with self._changed:
            has_room = (
                not all(slot.user for slot in self._idle)
                and generation.rows_needed <= self.max_rows - self.rows
            )
            return (
                has_room
                and not self._claims
                and not any(_continued_tokens(slot, claim) for slot in self._idle)
            )

    def resize(self, max_rows: int) -> None:
        """Requests that are running keep what they have."""
        with self._changed:
            self.max_rows = max_rows
            self._keep_within_budget()
            self._changed.notify_all()

    def is_awaited(self, generation: Generation[Any]) -> bool:
        """Whether another request with much the same prompt waits for this one's state."""
        with self._changed:
            return any(claim.twin and claim.twin.generation is generation for claim in self._claims)

    def grow(self, slot: Slot, rows: int) -> bool:
        """Grant a held slot more rows, unless the running requests leave no room or others are waiting for it."""
        with self._changed:
            is_wanted = bool(self._idle) and not all(claim.slot for claim in self._claims)
            return not is_wanted and self._make_room(slot, rows)

    def forget_deleted(self) -> None:
        """After a delete by any process, keep only the state that the store still has whole."""
        erasures = self._erasures()
        with self._changed:
            suspects = [slot for slot in self._idle if slot.user and slot.erasures != erasures]
            self._idle = [slot for slot in self._idle if slot not in suspects]
        try:
            for slot in filter(self._holds_deleted, suspects):
                _release(slot)
        finally:
            with self._changed:
                self._idle = sorted(self._idle + suspects, key=lambda slot: bool(slot.user))
                self._changed.notify_all()

    def clear(self) -> None:
        """Forget all state that no request is using."""
        with self._changed:
            for slot in self._idle:
                _release(slot)

    def _note_speed(self, generation: Generation[Any], held_at: float) -> None:
        """It decides whether state is fetched from a remote or computed."""
        computed = generation.prompt_tokens - generation.reuse.tokens
        waited = held_at - generation.request.arrived + generation.reuse.seconds
        seconds = (generation.first_token_seconds or 0) - waited
        if seconds > 0 and computed >= _SHORTEST_PROMPT_TO_TIME:
            for slot in self._all:
                slot.tokens_a_second = computed / seconds

    def _erasures(self) -> int:
        """-1 if the store cannot tell, which passes for a delete."""
        with contextlib.suppress(StoreError):
            return self._store.erasures() if self._store else 0
        return -1

    def _holds_deleted(self, slot: Slot) -> bool:
        erasures = self._erasures()
        if self._store is None or erasures == slot.erasures:
            return False
        slot.erasures = erasures
        with contextlib.suppress(StoreError):
            stored = self._store.match(slot.geometry, slot.ids, user=slot.user, rows_only=True)
            return slot.has_unlisted_rows or not slot.ids or stored < len(slot.ids)
        return True

    def _twin(self, user: str, ids: bytes) -> _Claim | None:
        least = max(_SHORTEST_PREFIX_TO_WAIT_FOR, tokens.count(ids) // 2)
        own = (claim for claim in reversed(self._claims) if claim.user == user)
        return next((claim for claim in own if tokens.common_length(claim.ids, ids) >= least), None)

    def _waits_for_twin(self, claim: _Claim) -> bool:
        """A retry that started beside the request that it replaces would compute the same rows again."""
        if claim.twin is None or claim.twin not in self._claims:
            return False
        earlier = claim.twin.generation
        return not earlier.has_shared_prompt or earlier.request.cancel.is_set()

    def _admit(self, claim: _Claim) -> bool:
        running = Counter(other.user for other in self._claims if other.slot)
        waiting = [other for other in self._claims if not other.slot and not self._waits_for_twin(other)]
        if claim is not min(waiting, key=lambda other: running[other.user], default=None) or not self._idle:
            return False
        if running.total() >= self._max_running or running[claim.user] >= self._max_running_a_user:
            return False
        if claim.generation.rows_needed > self._free_rows():
            return False
        claim.slot = max(self._idle, key=lambda slot: _continued_tokens(slot, claim))
        self._idle.remove(claim.slot)
        self._make_room(claim.slot, claim.generation.rows_needed)
        self._changed.notify_all()
        return True

    def _free_rows(self) -> int:
        """What is left of the budget once every idle slot is emptied."""
        return self.max_rows - self.rows + sum(slot.rows for slot in self._idle)

    def _make_room(self, slot: Slot, rows: int) -> bool:
        if rows - slot.rows > self._free_rows():
            return False
        slot.rows = max(slot.rows, rows)
        self._keep_within_budget()
        return True

    def _keep_within_budget(self) -> None:
        while self.rows > self.max_rows and (idle := next((each for each in self._idle if each.rows), None)):
            _release(idle)


def _owner(claim: _Claim) -> tuple[str, Any]:
    return claim.user, claim.generation.prompt.geometry


def _release(slot: Slot) -> None:
    slot.clear()
    slot.user, slot.rows = "", 0


def _continued_tokens(slot: Slot, claim: _Claim) -> int:
    """How much of the slot's state the prompt reuses. It is 0 below half, as that conversation is worth keeping."""
    common = tokens.common_length(slot.ids, claim.ids) if (slot.user, slot.geometry) == _owner(claim) else 0
    return common if 2 * common >= len(slot.ids) else 0
