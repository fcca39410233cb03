"""Move state between a transformers cache and the store."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import transformers

from sessionstore import Geometry, InvalidInput, Saved, Store, TurnStart
from sessionstore.adapters import resuming
from sessionstore.adapters.transformers import continuation, layers, refusals
from sessionstore.adapters.transformers.identity import identity_of
from sessionstore.common import checks
from sessionstore.store import pictures
from sessionstore.store.geometry import State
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
    offered = offer_of(model, ids, cache, store, user, {})
    return store.save(**offered, session=session, user=user, messages=messages, turn=turn)


def restore_ids(model: Any, prompt: list[int], store: Store, user: str) -> Restored:
    """A config does not tell the shapes of a cache. So they are those that the store has for this model."""
    refusals.check_model(model)
    cache, ids = layers.new_cache(model), prompt[:-1]
    for module in refusals.with_position_shift(model):
        module.rope_deltas = None
    identity = _identity(model, cache)
    geometry = resuming.stored_geometry(store, identity, ids, user)
    if geometry is None:
        if layers.is_checkpointed(cache):
            continuation.require_continuing(model, identity)
        return Restored(cache)
    hit = resuming.load_finite(store, geometry, ids, user)
    length = hit.length if hit.checkpoint else pictures.outside_pictures(prompt, hit.length)
    if length:
        layers.fill(cache, model, hit.state, hit.checkpoint or {}, length)
    return Restored(cache, length, hit.matched)


def offer_of(
    model: Any, ids: list[int], cache: Any, store: Store, user: str, earlier: Mapping[int, State]
) -> resuming.Offer:
    """`earlier` are checkpoints that were taken on the way."""
    refusals.check_model(model)
    layers.check(cache)
    refusals.check_positions(model)
    stop = layers.length_of(cache)
    if not stop:
        raise InvalidInput(f"the cache has 0 rows for {len(ids):,} ids; feed the model first")
    if len(cache.layers) != len(layers.new_cache(model).layers):
        raise InvalidInput(f"the cache has {len(cache.layers)} layers, which this model has not")
    taken = {**earlier, stop: layers.checkpoint_of(cache)} if layers.is_checkpointed(cache) else None
    return resuming.offer(
        store, _geometry_of(model, cache), ids, user, stop, partial(layers.state_of, cache), taken
    )


def _geometry_of(model: Any, cache: Any) -> Geometry:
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
