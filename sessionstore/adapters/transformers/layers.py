"""The layers of a transformers cache, seen as planes and a checkpoint."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from sessionstore import InvalidInput, Plane, as_array
from sessionstore.store.geometry import State

_TYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
# These go by name, since older versions of transformers lack them.
_RECURRENT = ("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer")
_EMPTY = "DummyLayer"


class WholeWindowLayer(DynamicLayer):  # type: ignore[misc]
    """It keeps every row, so that any prefix can be stored, and shows attention only those in its window."""

    is_sliding = True

    def __init__(self, sliding_window: int) -> None:
        super().__init__()
        self.sliding_window = sliding_window

    def _forgotten(self) -> int:
        return max(0, int(self.get_seq_length()) - self.sliding_window + 1)

    def update(self, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        first = self._forgotten()
        keys, values = super().update(*arguments, **options)
        return keys[..., first:, :], values[..., first:, :]

    def get_mask_sizes(self, *arguments: Any) -> tuple[int, int]:
        return super().get_mask_sizes(*arguments)[0] - self._forgotten(), self._forgotten()


def new_cache(model: Any) -> Any:
    cache = DynamicCache(config=model.config)
    cache.layers = [
        WholeWindowLayer(layer.sliding_window) if type(layer) is DynamicSlidingWindowLayer else layer
        for layer in cache.layers
    ]
    check(cache)
    if getattr(model, "_is_stateful", False) and not is_checkpointed(cache):
        raise InvalidInput(
            "this model keeps its recurrent state outside a DynamicCache, where it cannot be read"
        )
    return cache


def check(cache: Any) -> None:
    for layer in cache.layers if isinstance(cache, DynamicCache) else [cache]:
        kind = type(layer)
        if kind is DynamicSlidingWindowLayer:
            if layer.sliding_window <= layer.get_seq_length():
                raise InvalidInput("a sliding window has dropped rows; use the cache that restore() gives")
        elif kind.__name__ in _RECURRENT:
            if not hasattr(layer, "cumulative_length_linear"):
                raise InvalidInput("recurrent layers need a newer version of transformers")
        elif kind not in (DynamicLayer, WholeWindowLayer) and kind.__name__ != _EMPTY:
            raise InvalidInput(f"a {kind.__name__} is not supported; use the cache that restore() gives")


def is_checkpointed(cache: Any) -> bool:
    return any(type(layer).__name__ in _RECURRENT for layer in cache.layers)


def _rows(cache: Any) -> dict[str, Any]:
    """Each tensor is (1, heads, tokens, width). A layer that reads another's keys and values has none."""
    return {
        f"{part}.{number}": tensor
        for number, layer in enumerate(cache.layers)
        if isinstance(layer, DynamicLayer) and layer.keys is not None
        for part, tensor in zip("kv", (layer.keys, layer.values), strict=True)
    }


def length_of(cache: Any) -> int:
    lengths = {tensor.shape[-2] for tensor in _rows(cache).values()} or {int(cache.get_seq_length())}
    if len(lengths) > 1:
        raise InvalidInput(f"the cache's layers have {min(lengths):,} to {max(lengths):,} rows")
    return int(lengths.pop())


def planes_of(cache: Any) -> list[Plane]:
    planes = []
    for name, tensor in _rows(cache).items():
        if tensor.ndim != 4 or len(tensor) != 1:
            raise InvalidInput(
                f"the cache's tensors, such as {tuple(tensor.shape)}, are not those of one sequence"
            )
        planes.append(Plane(name, (tensor.shape[1], tensor.shape[3]), _type_of(tensor)))
    return planes


def state_of(cache: Any, start: int) -> State:
    return {name: _array(tensor[0, :, start:].transpose(0, 1)) for name, tensor in _rows(cache).items()}


def checkpoint_of(cache: Any) -> State:
    """It is a copy, since the model updates these tensors in place."""
    arrays = {}
    for number, layer in enumerate(cache.layers):
        if type(layer).__name__ in _RECURRENT:
            for part, tensors in (("conv", layer.conv_states), ("recurrent", layer.recurrent_states)):
                for index, tensor in tensors.items():
                    if tensor is not None:
                        if len(tensor) != 1:
                            raise InvalidInput("the cache holds a batch, not one sequence")
                        arrays[f"{part}.{number}.{index}"] = _array(tensor[0]).copy()
    return arrays


def fill(cache: Any, model: Any, state: State, checkpoint: State, length: int) -> None:
    """Put the state of `length` tokens into an empty cache. Each plane is freed once it is there."""
    devices = _devices(model)
    for number in sorted({int(name.partition(".")[2]) for name in state}):
        parts = (_tensor(state.pop(f"{part}.{number}")[:length]).transpose(0, 1)[None] for part in "kv")
        cache.update(*(part.to(devices.get(number, model.device)) for part in parts), number)
    for name, array in checkpoint.items():
        part, (number, index) = name.partition(".")[0], map(int, name.split(".")[1:])
        layer, tensor = cache.layers[number], _tensor(array)[None].to(devices.get(number, model.device))
        update = layer.update_conv_state if part == "conv" else layer.update_recurrent_state
        update(tensor, state_idx=index)
        layer.cumulative_length_linear.fill_(length)


def _devices(model: Any) -> dict[int, Any]:
    """Each layer's, since a model may be spread over several."""
    placed = {}
    for module in model.modules():
        if (
            isinstance(getattr(module, "layer_idx", None), int)
            and (weight := next(module.parameters(), None)) is not None
        ):
            placed[module.layer_idx] = weight.device
    return placed


def _type_of(tensor: Any) -> str:
    if tensor.dtype not in _TYPES:
        raise InvalidInput(f"state of type {tensor.dtype} is not supported")
    return _TYPES[tensor.dtype]


def _tensor(array: NDArray[Any]) -> Any:
    """NumPy and torch share no bfloat16, so the values go as bytes."""
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def _array(tensor: Any) -> NDArray[Any]:
    return as_array(tensor.detach().cpu())
