"""A model's identity: its weights as they are in memory, its adapters and its settings."""

import json
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash

from sessionstore import InvalidInput
from sessionstore.adapters.transformers import refusals

_BLOCK_BYTES = 2**26  # A tensor on another device is copied in blocks of this size.
_SAMPLES = 4
_NO_BEARING = ("_name_or_path", "transformers_version", "architectures", "use_cache")
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")

_digests: WeakKeyDictionary[Any, tuple[object, str]] = WeakKeyDictionary()


def identity_of(model: Any, *, refresh: bool = False) -> str:
    """Digest a model's weights, config and adapters. The weights are read again only when a tensor changes.

    Args:
        model: A transformers model.
        refresh: Read them anyway. That is needed after changing single values through `.data`, which torch does not
            record.
    """
    tensors = [*model.named_parameters(), *model.named_buffers()]
    if any(tensor.is_meta for _, tensor in tensors):
        raise InvalidInput("some of the model's weights are offloaded, so they cannot be read to identify it")
    stamp = [_stamp(tensor) for _, tensor in tensors]
    if refresh or _digests.get(model, (None,))[0] != stamp:
        digest = xxhash.xxh3_128()
        for name, tensor in tensors:
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
            for block in bytes_of(tensor).split(_BLOCK_BYTES):
                digest.update(block.cpu().numpy())
        _digests[model] = stamp, digest.hexdigest()
    config = {name: value for name, value in model.config.to_dict().items() if name not in _NO_BEARING}
    switches = [
        (name, key, vars(module)[key])
        for name, module in model.named_modules()
        for key in _ADAPTER_SWITCHES
        if key in vars(module)
    ]
    # The first release could store such a model's rows at wrong positions.
    if refusals.with_position_shift(model):
        config["positions_are_reset"] = True
    settings = xxhash.xxh3_64_hexdigest(json.dumps([config, switches], sort_keys=True, default=str).encode())
    return f"transformers weights={_digests[model][1]} settings={settings}"


def bytes_of(tensor: Any) -> Any:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _stamp(tensor: Any) -> tuple[object, ...]:
    values = tensor.detach().reshape(-1)
    sample = values[:: len(values) // _SAMPLES + 1].tolist()
    return (
        tensor.data_ptr(),
        tensor.dtype,
        tensor.shape,
        0 if tensor.is_inference() else tensor._version,
        repr(sample),
    )
