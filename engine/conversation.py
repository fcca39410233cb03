"""One conversation's state in memory, and its traffic with the store."""

import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from sessionstore import Geometry, Reason, Saved, SessionConflict, Store, StoreError, tokens
from sessionstore.engine.memory import Slab
from sessionstore.geometry import State

log = logging.getLogger(__name__)

_SPARE_ROWS = 256
_saver = ThreadPoolExecutor(1, "sessionstore-prefill")


@dataclass(frozen=True)
class Reuse:
    """How much of a prompt needed no computing, and why no more."""

    tokens: int
    source: Literal["memory", "disk", "none"]
    seconds: float
    reason: Reason
    detail: str


def capacity_for(length: int) -> int:
    return length + max(_SPARE_ROWS, length // 8)


def erase_unclaimed(store: Store, geometry: Geometry, ids: Sequence[int], user: str, erasures: int) -> None:
    """For a session that was deleted during its turn, whose prefill may have stored its history again.

    `erasures` is the store's count from before the session was read. If it stands, nothing was deleted.
    """
    if store.erasures() == erasures:
        return
    name = f"erased-{os.urandom(8).hex()}"
    store.save(geometry, ids, None, session=name, user=user)
    store.delete(name, user=user)


class Conversation:
    """Belongs to one user: state in memory is as private as state on disk."""

    def __init__(self, geometry: Geometry, user: str, store: Store | None) -> None:
        self.geometry = geometry
        self.user = user
        self.store = store
        self.saves = True
        """False keeps state out of the store. A session's transcript still goes in."""
        self.ids: list[int] = []
        """Exactly the tokens whose rows are in `state`."""
        self._slab = Slab(geometry, 0)
        self._saving: Future[None] | None = None

    @property
    def state(self) -> State:
        return self._slab.state

    @property
    def capacity(self) -> int:
        return self._slab.capacity

    def reserve(self, length: int) -> None:
        if length > self.capacity:
            self.grow_to(capacity_for(length))

    def clear(self) -> None:
        self.ids, self._slab = [], Slab(self.geometry, 0)

    def grow_to(self, capacity: int) -> None:
        if capacity > self.capacity:
            self.wait_for_save()
            larger = Slab(self.geometry, capacity)
            self._slab.move_to(larger, len(self.ids))
            self._slab = larger

    def resume(self, prompt: Sequence[int]) -> Reuse:
        """Hold as much of the prompt as memory or the store has, but for its last token, which gives the logits."""
        began = time.perf_counter()
        self.wait_for_save()
        wanted = prompt[:-1]
        held = tokens.common_length(self.ids, wanted)
        if held == len(wanted):
            reason, detail = Reason.COMPLETE, "all but the last token were in memory"
        elif held < len(self.ids):
            reason, detail = (
                Reason.DIVERGED,
                f"the conversation differs from the last one at position {held:,}",
            )
        else:
            reason, detail = Reason.NOT_STORED, "the rest is new" if self.store else "saving is off"
        del self.ids[held:]
        self.reserve(len(prompt))
        try:
            if self.store and (not held or self.store.match(self.geometry, wanted, user=self.user) > held):
                into = {name: rows[held:] for name, rows in self.state.items()}
                hit = self.store.load(self.geometry, wanted, user=self.user, into=into, start=held)
                self.ids += wanted[held : hit.length]
                reason, detail = hit.reason, hit.detail
        except StoreError as error:  # a failing cache slows a reply down; it does not stop it
            log.warning("%s", error)
            reason, detail = Reason.DAMAGED, str(error)
        source: Literal["memory", "disk", "none"] = (
            "disk" if len(self.ids) > held else "memory" if held else "none"
        )
        return Reuse(len(self.ids), source, time.perf_counter() - began, reason, detail)

    def save_meanwhile(self) -> None:
        """Save the rows so far on another thread, so that a prefill that is cut off can resume."""
        if self.store and self.saves and (self._saving is None or self._saving.done()):
            self._saving = _saver.submit(self._save_quietly, self.store, list(self.ids), dict(self.state))

    def _save_quietly(self, store: Store, ids: list[int], state: dict[str, Any]) -> None:
        try:
            store.save(self.geometry, ids, state, user=self.user)
        except StoreError as error:  # the save at the end of the turn reports it
            log.info("%s", error)

    def wait_for_save(self) -> None:
        if self._saving:
            self._saving.result()
            self._saving = None

    def save(self, ids: Sequence[int], **session: Any) -> tuple[Saved | None, str]:
        """Save the state under `ids`, which may run past it. Returns a sentence too, if some was not kept.

        If the state cannot be saved, a named session's transcript still is; if that fails too, it raises.
        """
        self.wait_for_save()
        if self.store is None or not (self.saves or session):
            return None, ""
        try:
            state = self.state if self.saves else None
            saved = self.store.save(self.geometry, ids, state, stop=len(self.ids), user=self.user, **session)
            return saved, saved.detail
        except SessionConflict:
            raise
        except StoreError as error:
            log.warning("%s", error)
            if session.get("session") is None:
                return None, str(error)
            return self.store.save(self.geometry, ids, None, user=self.user, **session), str(error)
