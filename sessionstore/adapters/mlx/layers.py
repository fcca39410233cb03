"""The layers of mlx-lm's prompt cache, seen as planes and a checkpoint.

A plain or quantised layer has a row for each token. A rotating or recurrent one overwrites its state, so that is a
checkpoint. Each array of keys or values is (1, heads, tokens, width).
"""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, QuantizedKVCache, RotatingKVCache
from numpy.typing import NDArray

from sessionstore import InvalidInput, Plane
from sessionstore.store.geometry import State, numpy_dtype

_QUANTISED_PARTS = ("", "_scales", "_biases")
# With each kind, the settings that decide what its state means.
_KINDS = {
    KVCache: (),
    QuantizedKVCache: ("bits", "group_size"),
    RotatingKVCache: ("max_size", "keep"),
    ArraysCache: (),
}


def flat(cache: Any) -> list[Any]:
    """A layer with several caches counts as several layers."""
    found = [
        each for layer in cache for each in (flat(layer.caches) if type(layer) is CacheList else [layer])
    ]
    for layer in found:
        if type(layer) not in _KINDS:
            raise InvalidInput(
                f"a {type(layer).__name__} cannot be restored faithfully, and is not supported"
            )
    return found


def form_of(cache: Any) -> str:
    return repr(
        [(type(one).__name__, *(getattr(one, name) for name in _KINDS[type(one)])) for one in flat(cache)]
    )


def is_checkpointed(cache: Any) -> bool:
    return any(type(layer) in (RotatingKVCache, ArraysCache) for layer in flat(cache))


def rotates(cache: Any) -> bool:
    return any(type(layer) is RotatingKVCache for layer in flat(cache))


def is_quantised(cache: Any) -> bool:
    return any(type(layer) is QuantizedKVCache for layer in flat(cache))


def keeps_first_tokens(cache: Any) -> bool:
    return any(getattr(layer, "keep", 0) for layer in flat(cache))


def is_empty(cache: Any) -> bool:
    return all(layer.empty() for layer in flat(cache))


def length_of(cache: Any) -> int | None:
    """None if it has only recurrent layers, which do not count. A layer that reads another's keys stays empty."""
    lengths = {
        int(layer.offset) for layer in flat(cache) if type(layer) is not ArraysCache and not layer.empty()
    }
    if len(lengths) > 1:
        raise InvalidInput(f"the cache's layers have {min(lengths):,} to {max(lengths):,} rows")
    return lengths.pop() if lengths else None


def _rows(cache: Any) -> Iterator[tuple[str, Any]]:
    for number, layer in enumerate(flat(cache)):
        if type(layer) in (KVCache, QuantizedKVCache) and not layer.empty():
            for side, held in zip("kv", (layer.keys, layer.values), strict=True):
                for part, array in zip(
                    _QUANTISED_PARTS, [held] if type(layer) is KVCache else held, strict=False
                ):
                    if array.shape[-1]:  # The index of a sparse attention has keys alone.
                        yield f"{side}{part}.{number}", _of_one_sequence(array)


def planes_of(cache: Any) -> list[Plane]:
    return [Plane(name, (array.shape[0], array.shape[2]), array.dtype) for name, array in _rows(cache)]


def state_of(cache: Any, stop: int, start: int) -> State:
    return _to_numpy({name: array[:, start:stop].swapaxes(0, 1) for name, array in _rows(cache)})


def checkpoint_of(cache: Any) -> State:
    arrays: dict[str, Any] = {}
    for number, layer in enumerate(flat(cache)):
        if type(layer) is ArraysCache:
            held = {
                f"recurrent.{number}.{at}": array for at, array in enumerate(layer.cache) if array is not None
            }
            arrays |= {name: _of_one_sequence(array) for name, array in held.items()}
        elif type(layer) is RotatingKVCache and not layer.empty():
            for side, array in zip("kv", (layer.keys, layer.values), strict=True):
                # After a prefill it also holds rows that no later token sees.
                in_order = layer._temporal_order(array)
                arrays[f"window_{side}.{number}"] = _of_one_sequence(
                    layer._trim(in_order.shape[2] - layer.max_size, in_order)
                )
    return _to_numpy(arrays)


def fill(cache: Any, state: State, checkpoint: State, length: int) -> None:
    """Put the state of `length` tokens into an empty cache. Each plane is freed once it is there."""

    def rows(name: str) -> Any:
        return _to_mlx(state.pop(name)[:length]).swapaxes(0, 1)[None]

    for number, layer in enumerate(flat(cache)):
        if type(layer) is ArraysCache:
            held = [checkpoint.get(f"recurrent.{number}.{at}") for at in range(len(layer.cache))]
            layer.cache = [None if array is None else _to_mlx(array)[None] for array in held]
        elif f"window_k.{number}" in checkpoint:
            keys, values = (_to_mlx(checkpoint[f"window_{side}.{number}"])[None] for side in "kv")
            layer.state = keys, values, length, layer.keep, layer.max_size, keys.shape[2]
        elif f"k_scales.{number}" in state:
            keys, values = ([rows(f"{side}{part}.{number}") for part in _QUANTISED_PARTS] for side in "kv")
            layer.state = keys, values, length, layer.group_size, layer.bits
        elif f"k.{number}" in state:
            keys = rows(f"k.{number}")
            layer.state = keys, rows(f"v.{number}") if f"v.{number}" in state else keys[..., :0], length
    mx.eval([layer.state for layer in flat(cache)])


def _of_one_sequence(array: Any) -> Any:
    if not isinstance(array, mx.array) or array.shape[:1] != (1,):
        raise InvalidInput("the cache holds a batch or some other object, and not the arrays of one sequence")
    return array[0]


def _to_numpy(arrays: dict[str, Any]) -> State:
    """They are copies, since the model goes on. The values go as bytes, since NumPy and MLX share no bfloat16."""
    as_bytes = [mx.contiguous(array).reshape(-1).view(mx.uint8) for array in arrays.values()]
    mx.eval(as_bytes)
    return {
        name: np.array(held).view(numpy_dtype(str(array.dtype).rpartition(".")[2])).reshape(array.shape)
        for (name, array), held in zip(arrays.items(), as_bytes, strict=True)
    }


def _to_mlx(array: NDArray[Any]) -> Any:
    return mx.array(array.reshape(-1).view(np.uint8)).view(getattr(mx, array.dtype.name)).reshape(array.shape)
