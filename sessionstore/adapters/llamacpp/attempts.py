"""How to go about a prefill. Only a request shows what llama-server reuses, so a way that disappoints is given up."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from sessionstore import Reason, Store, StoreError
from sessionstore.adapters.llamacpp.slots import OWN_CHECKPOINT_DISTANCE, LlamaSlot
from sessionstore.conversation.prompts import Prompt
from sessionstore.runtime import checkpoints
from sessionstore.runtime.requests import Reuse
from sessionstore.runtime.slots import differs_from_last
from sessionstore.store import pictures, tokens

# Over so few tokens, a restore or a further request costs more than it spares.
_FEW_TOKENS = 8
# A fork this far past any checkpoint is worth a batch that is computed twice, to get one of its own.
_FAR_FORK = 512


class Attempt(NamedTuple):
    reuse: Reuse
    """What the slot is thought to hold."""
    least: int
    """If llama-server reuses fewer tokens, the next attempt will do better."""
    stops: dict[int, bool]
    """A slot can be saved only between requests. So one ends at each of these, and True ones get a checkpoint."""


def attempts(slot: LlamaSlot, store: Store | None, prompt: Prompt, *, saves: bool) -> Iterator[Attempt]:
    wanted = prompt.ids[:-1]
    matched, stored, takes_checkpoints = tokens.common_length(slot.ids, wanted), 0, False
    with contextlib.suppress(StoreError):  # The restore reports it.
        if store and matched:
            stored = store.match(slot.geometry, wanted, user=slot.user)
        if store and saves and slot.geometry.checkpointed:
            takes_checkpoints = (
                store.limits().max_daily_write_bytes is None or not store.stats().write_budget_spent
            )

    def attempt(reuse: Reuse, least: int) -> Attempt:
        return Attempt(
            reuse, least, _stops(prompt, reuse, lent_position(slot, prompt)) if takes_checkpoints else {}
        )

    # A restore drops llama-server's own checkpoints, which may lie deeper than ours. So those are tried first.
    if slot.geometry.checkpointed and max(stored, slot.restored_to) < matched < len(slot.ids):
        hoped = Reuse(matched, "memory", 0, Reason.DIVERGED, differs_from_last(matched), matched)
        is_far = takes_checkpoints and matched - stored >= _FAR_FORK
        yield attempt(hoped, stored + 1 if is_far else stored - _FEW_TOKENS)
    # llama-server also empties a slot by itself, to sleep or to make room for another.
    reuse = slot.restore(store, prompt.ids)
    yield attempt(reuse, reuse.tokens if reuse.was_loaded else min(reuse.tokens, stored))
    yield attempt(slot.restore(store, prompt.ids), 0)


def lent_position(slot: LlamaSlot, prompt: Prompt) -> int | None:
    """Where llama-server's own checkpoint can stand for ours before the reply, which spares a stop and a save there."""
    position = len(prompt.ids) - OWN_CHECKPOINT_DISTANCE
    serves = 0 < position <= prompt.landmarks.before_reply and not pictures.end_of_pictures(prompt.ids)
    return position if serves and slot.files and slot.files.lends_checkpoints else None


def _stops(prompt: Prompt, reuse: Reuse, lent: int | None) -> dict[int, bool]:
    wanted = checkpoints.positions(prompt.ids, prompt.landmarks, reuse.tokens, reuse.matched)
    stops = {at: True for at in wanted if lent is None or at != prompt.landmarks.before_reply}
    # For a whole chat request, llama-server would take a checkpoint at the last message. A stop just after does that.
    message = prompt.landmarks.last_message
    pause = pictures.outside_pictures(prompt.ids, message + OWN_CHECKPOINT_DISTANCE)
    is_served = reuse.tokens >= message - _FEW_TOKENS or any(
        abs(message - stop) <= _FEW_TOKENS for stop in stops
    )
    if not is_served and pause < max(stops, default=0):
        stops[pause] = False
    return dict(sorted(stops.items()))
