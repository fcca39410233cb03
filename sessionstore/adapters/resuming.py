"""What the adapters share for engines that learn the shapes of their cache only by running the model."""

import logging
from collections.abc import Callable, Mapping
from typing import TypedDict

import numpy as np

from sessionstore import Geometry, Hit, InvalidInput, Store, StoreError, TurnStart
from sessionstore.store.geometry import State, finite_rows

log = logging.getLogger(__name__)


class Offer(TypedDict):
    """The arguments of a save that come from a cache."""

    geometry: Geometry
    tokens: list[int]
    state: State
    start: int
    stop: int
    checkpoints: Mapping[int, State] | None


def stored_geometry(store: Store, identity: str, ids: list[int], user: str) -> Geometry | None:
    """The one that has the most of these ids, among those that the store has for this model."""
    known = [geometry for geometry in store.geometries() if geometry.model == identity]
    return max(known, key=lambda one: store.match(one, ids, user=user), default=None)


def load_finite(store: Store, geometry: Geometry, ids: list[int], user: str) -> Hit:
    """State that has overflowed once would spoil every later reply, so it is discarded."""
    while True:
        hit = store.load(geometry, ids, user=user)
        sound = finite_rows(hit.state.values(), hit.length)
        if not all(np.isfinite(array).all() for array in (hit.checkpoint or {}).values()):
            sound = min(sound, hit.length - 1)
        if sound == hit.length:
            return hit
        store.discard(geometry, ids, start=sound, user=user)
        ids = ids[:sound]


def offer(
    store: Store,
    geometry: Geometry,
    ids: list[int],
    user: str,
    stop: int,
    rows_from: Callable[[int], State],
    checkpoints: Mapping[int, State] | None,
) -> Offer:
    """Only new rows leave the device, and the one before them, which a checkpoint after shared rows needs."""
    if not 0 < stop <= len(ids):
        raise InvalidInput(f"the cache has {stop:,} rows for {len(ids):,} ids; give all ids that were fed")
    start = max(0, min(stop, store.match(geometry, ids, user=user, rows_only=True)) - 1)
    return Offer(
        geometry=geometry, tokens=ids, state=rows_from(start), start=start, stop=stop, checkpoints=checkpoints
    )


def save_or_warn(store: Store, offered: Offer, *, session: str | None, user: str, turn: TurnStart) -> None:
    """A full disk costs the cache, but neither the reply nor the session's ids."""
    try:
        store.save(**offered, session=session, user=user, turn=turn)
    except InvalidInput:
        raise
    except StoreError as error:
        log.warning("the state was not saved: %s", error)
        try:
            if session is not None:
                store.save(
                    offered["geometry"], offered["tokens"], None, session=session, user=user, turn=turn
                )
        except StoreError as error:
            log.error("session %r was not saved: %s", session, error)
