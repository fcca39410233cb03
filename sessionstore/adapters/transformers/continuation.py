"""Feed a model that has a cache, and check that it really goes on from that cache."""

import inspect
from typing import Any

import numpy as np
import torch

from sessionstore import InvalidInput
from sessionstore.adapters.transformers import layers

_PROBE = [11, 12, 13, 14, 15, 16]
_TOLERANCE = 0.05  # This is well above bfloat16's rounding in one layer.

_passed: set[str] = set()


def cache_argument(model: Any) -> str:
    """transformers renamed it during version 5."""
    plain = model.get_base_model() if hasattr(model, "get_base_model") else model
    names = inspect.signature(plain.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in names), "past_key_values")


def require_continuing(model: Any, identity: str) -> None:
    """Some recurrent layers use their state for one token only, and start afresh when they are given several."""
    if identity in _passed:
        return
    whole, in_two = _state_after(model, [_PROBE]), _state_after(model, [_PROBE[:-2], _PROBE[-2:]])
    first_layer = next(iter(whole)).split(".")[1]
    for name in (name for name in whole if name.split(".")[1] == first_layer):
        expected, found = whole[name].astype(np.float32), in_two[name].astype(np.float32)
        if not np.linalg.norm(found - expected) <= _TOLERANCE * np.linalg.norm(expected):
            raise InvalidInput(
                "in this version of transformers, the model cannot go on from a cache with several tokens"
            )
    _passed.add(identity)


def _state_after(model: Any, pieces: list[list[int]]) -> dict[str, Any]:
    cache = layers.new_cache(model)
    with torch.no_grad():
        for ids in pieces:
            model(
                input_ids=torch.tensor([ids], device=model.device),
                use_cache=True,
                **{cache_argument(model): cache},
            )
    return layers.checkpoint_of(cache)
