"""A slot is a back end's memory for the state of one conversation."""

import abc
import contextlib
import logging
import time

from sessionstore import Geometry, Hit, Reason, Store, StoreError
from sessionstore.runtime.misses import Reuse, Source
from sessionstore.store import tokens
from sessionstore.store.results import no_checkpoint

log = logging.getLogger(__name__)


class Slot(abc.ABC):
    """It belongs to one user at a time, since state in memory is as private as state on disk."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.user = ""
        self.ids: list[int] = []
        """The tokens whose rows it is known to hold."""
        self.has_unlisted_rows = False
        """Whether the back end may still reuse rows beyond those, as llama-server may during and after a reply."""
        self.rows = 0
        """How many rows the pool's budget grants it."""
        self.erasures = 0
        """The store's count of deletes when it was last known to hold nothing deleted."""
        self.tokens_a_second: float | None = None
        """How fast the back end computed its last long prompt."""
        self.is_ahead = False
        """Whether its state was loaded before any request asked for it."""
        self._damage_met_ahead = ""

    @abc.abstractmethod
    def clear(self) -> None:
        """Drop all rows, and empty `ids`."""

    @abc.abstractmethod
    def load(self, store: Store, ids: list[int]) -> Hit:
        """Take from the store the longest prefix of `ids`, where that is longer than what the slot holds."""

    def rewind(self, length: int) -> int:
        """Go back to the last position, up to `length`, from which the state in memory can go on. Returns it."""
        self.ids = self.ids[:length]
        return length

    def restore(self, store: Store | None, prompt: list[int], *, is_ahead: bool = False) -> Reuse:
        """Hold as much of the prompt as memory or the store has, but for its last token, which gives the logits."""
        began, wanted = time.perf_counter(), prompt[:-1]
        was_ahead, self.is_ahead = self.is_ahead, is_ahead
        matched = tokens.common_length(self.ids, wanted)
        if matched == len(wanted):
            reason, detail = Reason.COMPLETE, "all but the last token were in memory"
        elif matched < len(self.ids):
            reason, detail = Reason.DIVERGED, differs_from_last(matched)
        else:
            reason, detail = Reason.NOT_STORED, "the rest is new" if store else "saving is off"
        held = self.rewind(matched)
        fetched = 0
        try:
            if store and held < len(wanted) and not is_ahead:
                fetched = store.remote.fetch(
                    self.geometry, wanted, user=self.user, tokens_a_second=self.tokens_a_second
                )
            if store and (not held or store.match(self.geometry, wanted, user=self.user) > held):
                hit = self.load(store, wanted)
                self.ids += wanted[len(self.ids) : hit.length]
                reason, detail, matched = hit.reason, hit.detail, max(matched, hit.matched)
            elif store and self.geometry.checkpointed:
                matched = max(matched, store.match(self.geometry, wanted, user=self.user, rows_only=True))
        except (StoreError, OSError) as error:  # A failing cache slows a reply down, but does not stop it.
            log.warning("%s", error)
            reason, detail = Reason.DAMAGED, str(error)
        if was_ahead and self._damage_met_ahead and reason is Reason.NOT_STORED and len(self.ids) == held > 0:
            reason, detail = Reason.DAMAGED, self._damage_met_ahead
        self._damage_met_ahead = detail if is_ahead and reason is Reason.DAMAGED else ""
        if self.geometry.checkpointed and matched > len(self.ids) and reason is not Reason.DAMAGED:
            reason, detail = Reason.NO_CHECKPOINT, no_checkpoint(matched, len(self.ids))
        source: Source = "memory" if self.ids else "none"
        if len(self.ids) > held or (was_ahead and held):
            source = "remote" if fetched else "disk"
        return Reuse(len(self.ids), source, time.perf_counter() - began, reason, detail, matched)


def differs_from_last(position: int) -> str:
    return f"the conversation differs from the last one at position {position:,}"


def discard_bad_rows(store: Store | None, geometry: Geometry, ids: list[int], start: int, user: str) -> str:
    """A sound file can hold rows that no model would compute. Returns a sentence for the cache report."""
    detail = f"the rows from token {start:,} on gave numbers that are not finite, and were discarded"
    log.warning("%s", detail)
    if store:
        with contextlib.suppress(StoreError):  # They are found again at their next use.
            store.discard(geometry, ids, start=start, user=user)
    return detail
