"""Move rows between a transformers cache and the store."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from sessionstore import Geometry, InvalidInput, Plane, Saved, Store, TurnStart
from sessionstore.adapters.transformers import refusals
from sessionstore.adapters.transformers.identity import identity_of
from sessionstore.common import checks
from sessionstore.geometry import finite_rows, numpy_dtype
from sessionstore.results import DEFAULT_USER, Message

_TYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}


def restore(model: Any, input_ids: Any, *, store: Store, user: str = DEFAULT_USER) -> Any:
    """A DynamicCache with the longest stored prefix. Feed the ids from `cache.get_seq_length()` on.

    It never holds the last token, whose pass gives the logits.
    """
    prompt = refusals.one_sequence(model, input_ids)
    ids = prompt[:-1]
    geometry = max(
        _geometries(model, len(prompt)), key=lambda candidate: store.match(candidate, ids, user=user)
    )
    hit = store.load(geometry, ids, user=user)
    if (sound := finite_rows(hit.state.values(), hit.length)) < hit.length:
        store.discard(geometry, ids, start=sound, user=user)
        hit = store.load(geometry, ids[:sound], user=user)
    for module in refusals.with_position_shift(model):
        module.rope_deltas = None
    # These layers keep every row, also if the reply goes on past a window. The model's mask still applies that.
    cache = DynamicCache(config=model.config)
    cache.layers = [DynamicLayer() for _ in cache.layers]
    for layer, device in enumerate(_devices(model, len(geometry.planes) // 2) if hit.length else []):
        keys, values = (_tensor(hit.state.pop(f"{part}.{layer}"), model.dtype).to(device) for part in "kv")
        cache.update(keys, values, layer)
    return cache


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
    """Store the rows of `cache` that are new. `input_ids` are all ids from position 0, and may run past it."""
    ids = refusals.one_sequence(model, input_ids)
    refusals.check_cache(cache, cache.get_seq_length())
    refusals.check_positions(model)
    tensors, stop = (
        [part for layer in cache.layers for part in (layer.keys, layer.values)],
        cache.get_seq_length(),
    )
    if not 0 < stop <= len(ids):
        raise InvalidInput(f"the cache has {stop:,} rows for {len(ids):,} ids; give all ids that were fed")
    found = [None if part is None else (*part.shape, _TYPES.get(part.dtype)) for part in tensors]
    for geometry in _geometries(model, 0):
        if found == [(1, plane.shape[0], stop, plane.shape[1], plane.dtype) for plane in geometry.planes]:
            break
    else:
        raise InvalidInput(
            f"the cache's tensors, such as {found[0]}, are not those of one sequence of this model"
        )
    start = min(stop, store.match(geometry, ids, user=user))  # Only new rows leave the device.
    state = {
        plane.name: _array(part[0, :, start:]) for plane, part in zip(geometry.planes, tensors, strict=True)
    }
    return store.save(
        geometry, ids, state, start=start, stop=stop, session=session, user=user, messages=messages, turn=turn
    )


def _geometries(model: Any, length: int) -> list[Geometry]:
    """What the config allows. An MLA model caches its latent, or in older transformers its expanded heads."""
    refusals.check_model(model, length)
    if model.dtype not in _TYPES:
        raise InvalidInput(f"state of type {model.dtype} is not supported")
    config = model.config.get_text_config(decoder=True)
    heads = config.num_attention_heads
    if getattr(config, "kv_lora_rank", None):
        expanded = (heads, config.qk_nope_head_dim + config.qk_rope_head_dim), (heads, config.v_head_dim)
        shapes = [((1, config.kv_lora_rank), (1, config.qk_rope_head_dim)), expanded]
    else:
        shape = (
            getattr(config, "num_key_value_heads", None) or heads,
            getattr(config, "head_dim", None) or config.hidden_size // heads,
        )
        shapes = [(shape, shape)]
    identity, label = (
        identity_of(model),
        (model.config.name_or_path or type(model).__name__)[-checks.MAX_NAME_CHARS :],
    )
    layers, dtype = range(config.num_hidden_layers), _TYPES[model.dtype]
    return [
        Geometry(
            identity,
            [
                Plane(f"{part}.{layer}", shape, dtype)
                for layer in layers
                for part, shape in zip("kv", pair, strict=True)
            ],
            label=label,
        )
        for pair in shapes
    ]


def _devices(model: Any, layers: int) -> list[Any]:
    """Each layer's, since a model may be spread over several."""
    placed = {}
    for module in model.modules():
        if (
            isinstance(getattr(module, "layer_idx", None), int)
            and (weight := next(module.parameters(), None)) is not None
        ):
            placed[module.layer_idx] = weight.device
    return [placed.get(layer, model.device) for layer in range(layers)]


def _tensor(rows: NDArray[Any], dtype: Any) -> Any:
    """(tokens, heads, width) as (1, heads, tokens, width). NumPy and torch share no bfloat16, so it goes as bytes."""
    return torch.from_numpy(rows.view(np.uint8)).view(dtype).transpose(0, 1)[None]


def _array(rows: Any) -> NDArray[Any]:
    bits = rows.detach().transpose(0, 1).view(torch.int32 if rows.element_size() == 4 else torch.int16)
    array: NDArray[Any] = bits.cpu().numpy().view(numpy_dtype(_TYPES[rows.dtype]))
    return array
