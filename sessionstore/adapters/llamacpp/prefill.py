"""Plan a prefill on llama-server: what its slot starts from, and where it stops for a save."""

import contextlib
import enum
from typing import NamedTuple

from sessionstore import Reason, Store, StoreError
from sessionstore.adapters.llamacpp.slots import OWN_CHECKPOINT_DISTANCE, LlamaSlot
from sessionstore.conversation.prompts import Prompt
from sessionstore.runtime import landmarks
from sessionstore.runtime.misses import Reuse
from sessionstore.runtime.slots import differs_from_last
from sessionstore.store import pictures, tokens

# Over so few tokens, a restore or a further request costs more than it spares.
_FEW_TOKENS = 8
# A divergence this far past any checkpoint is worth a batch that is computed twice, to get one of its own.
_FAR_DIVERGENCE = 512
_LONG_PREFILL_TOKENS = 256


class Start(enum.Enum):
    """Only a request shows what llama-server reuses, so a start that disappoints is given up for the next."""

    OWN_CHECKPOINT = enum.auto()
    """A restore drops llama-server's own checkpoints, which may lie deeper than ours."""
    RESTORE = enum.auto()
    RESTORE_AGAIN = enum.auto()
    """llama-server also empties a slot by itself, to sleep or to make room for another."""


class Stop(enum.Enum):
    """A slot can be saved only between requests, so a prefill is cut into several."""

    CHECKPOINT = enum.auto()
    OWN_CHECKPOINT = enum.auto()
    """Nothing is saved, but llama-server takes a checkpoint for itself."""
    SHARE = enum.auto()
    """A long prompt may be saved for the requests of other slots."""


class Plan(NamedTuple):
    reuse: Reuse
    """What the slot is thought to hold."""
    least: int
    """If llama-server reuses fewer tokens, the next start will do better."""
    stops: dict[int, Stop]


class Planner:
    def __init__(
        self, slot: LlamaSlot, store: Store | None, prompt: Prompt, *, saves: bool, slots: int
    ) -> None:
        self._slot, self._store, self._prompt = slot, store, prompt
        wanted, has_checkpoints = prompt.ids[:-1], slot.geometry.checkpointed
        self._matched, self._stored, self._takes_checkpoints = (
            tokens.common_length(slot.ids, wanted),
            0,
            False,
        )
        with contextlib.suppress(StoreError):  # The restore reports it.
            if store and self._matched:
                self._stored = store.match(slot.geometry, wanted, user=slot.user)
            if store and saves and has_checkpoints:
                has_budget = store.limits().max_daily_write_bytes is not None
                self._takes_checkpoints = not (has_budget and store.stats().write_budget_spent)
        can_pause = not (has_checkpoints or pictures.end_of_pictures(prompt.ids))
        self._shares = store is not None and saves and slots > 1 and can_pause
        self.starts = [Start.RESTORE, Start.RESTORE_AGAIN]
        if has_checkpoints and max(self._stored, slot.restored_to) < self._matched < len(slot.ids):
            self.starts.insert(0, Start.OWN_CHECKPOINT)

    def prepare(self, start: Start) -> Plan:
        """Get the slot ready for this start."""
        matched, stored = self._matched, self._stored
        if start is Start.OWN_CHECKPOINT:
            reuse = Reuse(matched, "memory", 0, Reason.DIVERGED, differs_from_last(matched), matched)
            is_far = self._takes_checkpoints and matched - stored >= _FAR_DIVERGENCE
            return Plan(reuse, stored + 1 if is_far else stored - _FEW_TOKENS, self._stops(reuse))
        reuse = self._slot.restore(self._store, self._prompt.ids)
        least = reuse.tokens if reuse.was_loaded else min(reuse.tokens, stored)
        return Plan(reuse, least if start is Start.RESTORE else 0, self._stops(reuse))

    def _stops(self, reuse: Reuse) -> dict[int, Stop]:
        prompt, end = self._prompt, len(self._prompt.ids) - 1
        if not self._takes_checkpoints:
            return {end: Stop.SHARE} if self._shares and end - reuse.tokens >= _LONG_PREFILL_TOKENS else {}
        marks, lent = prompt.landmarks, lent_position(self._slot, prompt)
        wanted = landmarks.checkpoints_for(prompt, reuse)
        stops = {at: Stop.CHECKPOINT for at in wanted if lent is None or at != marks.before_reply}
        # For a whole chat request, llama-server would take a checkpoint at the last message. A stop just after does so.
        message = marks.last_message
        pause = pictures.outside_pictures(prompt.ids, message + OWN_CHECKPOINT_DISTANCE)
        is_served = reuse.tokens >= message - _FEW_TOKENS or any(
            abs(message - at) <= _FEW_TOKENS for at in stops
        )
        if not is_served and pause < max(stops, default=0):
            stops[pause] = Stop.OWN_CHECKPOINT
        return dict(sorted(stops.items()))


def lent_position(slot: LlamaSlot, prompt: Prompt) -> int | None:
    """Where llama-server's own checkpoint can stand for ours before the reply, which spares a stop and a save there."""
    position = len(prompt.ids) - OWN_CHECKPOINT_DISTANCE
    serves = 0 < position <= prompt.landmarks.before_reply and not pictures.end_of_pictures(prompt.ids)
    return position if serves and slot.files and slot.files.lends_checkpoints else None
