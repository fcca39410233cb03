"""A model's identity: its weights as they are in memory, their quantisation, its adapters and its settings."""

import dataclasses
import json
import weakref
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
import xxhash
from mlx.utils import tree_flatten

_SAMPLES = 4

_digests: dict[int, tuple[object, str]] = {}
"""By the model's `id`, since a module of MLX's is a dictionary and has no hash."""


def identity_of(model: Any, *, refresh: bool = False) -> str:
    """Digest a model's weights, adapters and settings. The weights are read again only when an array changes.

    Args:
        model: A model of mlx-lm's.
        refresh: Read them anyway. That is needed after assigning to single values of an array.
    """
    weights = tree_flatten(model.parameters())
    stamp = _stamp(weights)
    if id(model) not in _digests:
        weakref.finalize(model, _digests.pop, id(model), None)
    if refresh or _digests.get(id(model), (None,))[0] != stamp:
        digest = xxhash.xxh3_128()
        for name, array in weights:
            digest.update(f"{name} {array.dtype} {array.shape}\n".encode())
            digest.update(np.asarray(mx.contiguous(array).reshape(-1).view(mx.uint8)).data)
        _digests[id(model)] = stamp, digest.hexdigest()
    modules = [(name, type(module).__name__, _settings_of(module)) for name, module in model.named_modules()]
    settings = xxhash.xxh3_64_hexdigest(json.dumps(modules, sort_keys=True, default=str).encode())
    # Its models are written anew from release to release.
    return f"mlx-lm version={mlx_lm.__version__} weights={_digests[id(model)][1]} settings={settings}"


def _stamp(weights: list[tuple[str, Any]]) -> object:
    samples = [array.reshape(-1)[:: array.size // _SAMPLES + 1] for _, array in weights]
    mx.eval(samples)
    return [(name, id(array), array.shape) for name, array in weights], repr(
        [each.tolist() for each in samples]
    )


def _settings_of(module: Any) -> dict[str, Any]:
    """Such as a layer's bits, an adapter's scale, RoPE's base, and the model's config."""
    return {
        name: repr(value)
        for name, value in vars(module).items()
        if name[0] != "_" and (isinstance(value, bool | int | float | str) or dataclasses.is_dataclass(value))
    }
