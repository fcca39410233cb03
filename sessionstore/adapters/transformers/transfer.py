"""Move state between a transformers cache and the store."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import transformers

from sessionstore import Geometry, Hit, InvalidInput, Saved, Store, TurnStart
from sessionstore.adapters.transformers import continuation, layers, refusals
from sessionstore.adapters.transformers.identity import identity_of
from sessionstore.common import checks
from sessionstore.store import pictures
from sessionstore.store.geometry import State, finite_rows
from sessionstore.store.results import DEFAULT_USER, Message


class Restored(NamedTuple):
    cache: Any
    length: int = 0
    matched: int = 0


def restore(model: Any, input_ids: Any, *, store: Store, user: str = DEFAULT_USER) -> Any:
    """Load the longest stored prefix, but never the last token, whose pass gives the logits.

    Args:
        model: A transformers model.
        input_ids: One sequence of text.

    Returns:
        A DynamicCache. Feed the ids from `cache.get_seq_length()` on.
    """
    return restore_ids(model, refusals.text_only(model, input_ids), store, user).cache


def save(
    model: Any,
    input_ids: Any,
    cache: Any,
    *,
    store: Store,
    session: str | None = None,
    user: str = DEFAULT_USER,
    messages: Sequence[Message] | None = None,
    turn: TurnStart | None = None,
) -> Saved:
    """Store the new rows of a cache, and its recurrent state as a checkpoint.

    Args:
        model: A transformers model.
        input_ids: All ids from position 0. They may run past the cache.
        cache: What this model made of these ids.
        session: As for `Store.save`.
        messages: As for `Store.save`.
        turn: As for `Store.save`.

    Returns:
        How far the ids can now be resumed.
    """
    ids = refusals.text_only(model, input_ids)
    return save_ids(model, ids, cache, store, user, {}, session=session, messages=messages, turn=turn)


def restore_ids(model: Any, prompt: list[int], store: Store, user: str) -> Restored:
    """A config does not tell the shapes of a cache. So they are those that the store has for this model."""
    refusals.check_model(model)
    cache, ids = layers.new_cache(model), prompt[:-1]
    for module in refusals.with_position_shift(model):
        module.rope_deltas = None
    identity = _identity(model, cache)
    known = [geometry for geometry in store.geometries() if geometry.model == identity]
    if not known:
        if layers.is_checkpointed(cache):
            continuation.require_continuing(model, identity)
        return Restored(cache)
    hit = _load_finite(store, max(known, key=lambda one: store.match(one, ids, user=user)), ids, user)
    length = hit.length if hit.checkpoint else pictures.outside_pictures(prompt, hit.length)
    if length:
        layers.fill(cache, model, hit.state, hit.checkpoint or {}, length)
    return Restored(cache, length, hit.matched)


def _load_finite(store: Store, geometry: Geometry, ids: list[int], user: str) -> Hit:
    while True:
        hit = store.load(geometry, ids, user=user)
        sound = finite_rows(hit.state.values(), hit.length)
        if not all(np.isfinite(array).all() for array in (hit.checkpoint or {}).values()):
            sound = min(sound, hit.length - 1)
        if sound == hit.length:
            return hit
        store.discard(geometry, ids, start=sound, user=user)
        ids = ids[:sound]


def save_ids(
    model: Any, ids: list[int], cache: Any, store: Store, user: str, earlier: Mapping[int, State], **turn: Any
) -> Saved:
    """`earlier` are checkpoints that were taken on the way."""
    refusals.check_model(model)
    layers.check(cache)
    refusals.check_positions(model)
    stop, is_checkpointed = layers.length_of(cache), layers.is_checkpointed(cache)
    if not 0 < stop <= len(ids):
        raise InvalidInput(f"the cache has {stop:,} rows for {len(ids):,} ids; give all ids that were fed")
    if len(cache.layers) != len(layers.new_cache(model).layers):
        raise InvalidInput(f"the cache has {len(cache.layers)} layers, which this model has not")
    geometry = geometry_of(model, cache)
    # Only new rows leave the device, and the one before them, which a checkpoint after shared rows needs.
    start = max(0, min(stop, store.match(geometry, ids, user=user, rows_only=True)) - 1)
    taken = {**earlier, stop: layers.checkpoint_of(cache)} if is_checkpointed else None
    state = layers.state_of(cache, start)
    return store.save(geometry, ids, state, start=start, stop=stop, user=user, checkpoints=taken, **turn)


def geometry_of(model: Any, cache: Any) -> Geometry:
    label = (model.config.name_or_path or type(model).__name__)[-checks.MAX_NAME_CHARS :]
    return Geometry(
        _identity(model, cache),
        layers.planes_of(cache),
        label=label,
        checkpointed=layers.is_checkpointed(cache),
    )


def _identity(model: Any, cache: Any) -> str:
    """Versions of transformers differ in how they lay out a recurrent state."""
    version = f" version={transformers.__version__}" if layers.is_checkpointed(cache) else ""
    return identity_of(model) + version
