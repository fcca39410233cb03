"""Move state between mlx-lm's prompt cache and the store."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import xxhash
from mlx_lm.generate import DEFAULT_QUANTIZED_KV_START, maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache

from sessionstore import Geometry, InvalidInput, Saved, Store, TurnStart
from sessionstore.adapters import resuming
from sessionstore.adapters.mlx import layers
from sessionstore.adapters.mlx.identity import identity_of
from sessionstore.store import tokens as token_ids
from sessionstore.store.geometry import State
from sessionstore.store.results import DEFAULT_USER, Message


class Quantising(NamedTuple):
    """mlx-lm's options, by which a plain cache becomes a quantised one once it is long enough."""

    quantized_kv_start: int = DEFAULT_QUANTIZED_KV_START
    kv_group_size: int = 64
    kv_bits: int | None = None

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "Quantising":
        return cls(**{name: options[name] for name in cls._fields if name in options})


class Restored(NamedTuple):
    length: int = 0
    matched: int = 0


def restore(model: Any, tokens: Any, cache: list[Any], *, store: Store, user: str = DEFAULT_USER) -> int:
    """Fill an empty cache with the longest stored prefix, but never the last token, whose pass gives the logits.

    Args:
        model: A model of mlx-lm's.
        cache: What `make_prompt_cache` gave, or that with quantised layers. Only state of its form is found.

    Returns:
        How many tokens it now holds. Feed the others.
    """
    return restore_ids(model, identity_of(model), ids_of(tokens), cache, store, user, Quantising()).length


def save(
    model: Any,
    tokens: Any,
    cache: list[Any],
    *,
    store: Store,
    session: str | None = None,
    user: str = DEFAULT_USER,
    messages: Sequence[Message] | None = None,
    turn: TurnStart | None = None,
) -> Saved:
    """Store the new rows of a cache, and its rotating and recurrent layers as a checkpoint.

    Args:
        model: A model of mlx-lm's.
        tokens: All ids from position 0. They may run past the cache, unless it has only recurrent layers.
        cache: What this model made of these ids.
        session: As for `Store.save`.
        messages: As for `Store.save`.
        turn: As for `Store.save`.

    Returns:
        How far the ids can now be resumed.
    """
    offered = offer_of(model, identity_of(model), ids_of(tokens), cache, store, user, Quantising(), {})
    return store.save(**offered, session=session, user=user, messages=messages, turn=turn)


def ids_of(tokens: Any) -> list[int]:
    if isinstance(tokens, mx.array) and tokens.ndim != 1:
        raise InvalidInput(f"batches are not supported: give one sequence of ids, not shape {tokens.shape}")
    ids = token_ids.unpack(token_ids.pack(tokens.tolist() if isinstance(tokens, mx.array) else tokens))
    if not ids:
        raise InvalidInput("the prompt is empty; give at least one token")
    return ids


def restore_ids(
    model: Any,
    identity: str,
    prompt: list[int],
    cache: list[Any],
    store: Store,
    user: str,
    quantising: Quantising,
    beyond: int = 0,
) -> Restored:
    """Only a hit `beyond` so many tokens is loaded. Quantised rows serve only where mlx-lm would have them by now."""
    _check(model, cache)
    if not layers.is_empty(cache):
        raise InvalidInput("the cache must be empty, since the store cannot know which ids it holds")
    ids, forms = prompt[:-1], [(cache, beyond)]
    if quantising.kv_bits is not None and not layers.rotates(cache):  # mlx-lm cannot quantise such a cache.
        quantised = copy.deepcopy(cache)
        maybe_quantize_kv_cache(quantised, *quantising._replace(quantized_kv_start=0))
        forms.append((quantised, max(beyond, quantising.quantized_kv_start - 1)))
    found = [
        (store.match(geometry, ids, user=user), number, geometry)
        for number, (form, _) in enumerate(forms)
        if (geometry := resuming.stored_geometry(store, _with_form(identity, form, quantising), ids, user))
    ]
    matched = 0
    for length, number, geometry in sorted(found, reverse=True):
        form, shortest = forms[number]
        if shortest and length <= shortest:
            continue
        hit = resuming.load_finite(store, geometry, ids, user)
        matched = max(matched, hit.matched)
        if hit.length > shortest:
            layers.fill(form, hit.state, hit.checkpoint or {}, hit.length)
            cache[:] = form
            return Restored(hit.length, matched)
    return Restored(0, matched)


def offer_of(
    model: Any,
    identity: str,
    ids: list[int],
    cache: list[Any],
    store: Store,
    user: str,
    quantising: Quantising,
    earlier: Mapping[int, State],
) -> resuming.Offer:
    """`earlier` are checkpoints that were taken on the way."""
    _check(model, cache)
    if layers.is_empty(cache):
        raise InvalidInput("the cache is empty; feed the model first")
    length, is_checkpointed = layers.length_of(cache), layers.is_checkpointed(cache)
    stop = len(ids) if length is None else length
    label = f"{getattr(model, 'model_type', type(model).__name__)} on mlx-lm"
    geometry = Geometry(
        _with_form(identity, cache, quantising),
        layers.planes_of(cache),
        label=label,
        checkpointed=is_checkpointed,
    )
    taken = {**earlier, stop: layers.checkpoint_of(cache)} if is_checkpointed else None
    return resuming.offer(store, geometry, ids, user, stop, partial(layers.state_of, cache, stop), taken)


def _with_form(identity: str, cache: list[Any], quantising: Quantising) -> str:
    """Rows depend on whether the keys before them were quantised already."""
    start = quantising.quantized_kv_start if quantising.kv_bits and layers.is_quantised(cache) else 0
    return f"{identity} layers={xxhash.xxh3_64_hexdigest(f'{layers.form_of(cache)} {start}'.encode())}"


def _check(model: Any, cache: list[Any]) -> None:
    if not isinstance(cache, list):
        raise InvalidInput(
            f"a prompt cache is a list with an object for each layer, not {type(cache).__name__}"
        )
    if len(layers.flat(cache)) != len(layers.flat(make_prompt_cache(model))):
        raise InvalidInput(f"the cache has {len(cache)} layers, which this model has not")
    for module in model.modules():
        if type(module).__name__ == "DynamicNTKScalingRoPE":
            raise InvalidInput("dynamic RoPE depends on the total length, so its state cannot be resumed")
        if type(module).__name__ == "Dropout" and module.training and module._p_1 < 1:
            raise InvalidInput("dropout makes the state random; call model.eval() first")
