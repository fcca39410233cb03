"""What a model's files say of it, without loading it."""

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sessionstore.engine import memory
from sessionstore.engine.model import WEIGHT_BITS, read_family
from sessionstore.engine.sources import hub
from sessionstore.engine.sources.checkpoint import MappedFile
from sessionstore.engine.sources.folder import Folder, templates_in
from sessionstore.engine.sources.gguf.source import Gguf
from sessionstore.errors import ModelError
from sessionstore.runtime import ggufs, infill
from sessionstore.runtime.loading import Description

_VALUE_BYTES = {"float32": 4.0, "float16": 2.0, "int8": 1.0625}
_RANKING = 4
# fmt: off
_FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S", 12: "Q3_K_M",
    13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K", 25: "IQ4_NL", 30: "IQ4_XS",
    32: "BF16", 38: "MXFP4",
}
# fmt: on


def _of_files(paths: Sequence[Path]) -> Description:
    statuses = list(map(os.stat, paths))
    size = sum(status.st_size for status in statuses)
    return Description(file_bytes=size, weights_bytes=size, modified=max(each.st_mtime for each in statuses))


def of_gguf(path: Path, kv_type: str) -> Description:
    """Of any architecture, also one that only llama.cpp runs."""
    source = Gguf(path)
    keys, family = source.keys, str(source.keys.get("general.architecture"))

    def number(key: str, default: int = 0) -> int:
        """The mean, if each layer has its own."""
        value: Any = keys.get(f"{family}.{key}", default)
        is_whole = isinstance(value, int) or (
            isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size
        )
        return math.ceil(np.mean(value)) if is_whole else default

    if keys.get("general.type") == "adapter":
        raise ModelError(
            f"{path} is an adapter, not a model; give it to its model as --llama-args '--lora FILE'"
        )
    if number("pooling_type") == _RANKING:
        raise ModelError(f"{path} is a reranker, which can neither chat nor make embeddings")
    heads, width = number("attention.head_count"), number("embedding_length")
    row = sum(number(f"attention.{part}_length", width // max(1, heads)) for part in ("key", "value"))
    embeds = number("pooling_type") > 0 or not number("attention.causal", 1)
    values = 0 if embeds else number("block_count") * number("attention.head_count_kv", heads) * row
    tokens = keys.get("tokenizer.ggml.tokens")
    return replace(
        _of_files(ggufs.parts(path)),
        format="gguf",
        family=family,
        parameters=source.parameters,
        quantisation=_FILE_TYPES.get(
            file_type if type(file_type := keys.get("general.file_type")) is int else -1, "unknown"
        ),
        context=number("context_length"),
        width=width,
        template=str(keys.get("tokenizer.chat_template", "")),
        embeds=embeds,
        fills_in=isinstance(tokens, list) and infill.markers_of(tokens.__contains__) is not None,
        sampling=source.sampling_defaults(),
        token_bytes=int(values * _VALUE_BYTES[kv_type]),
    )


def of_folder(model: str, weights: str, kv_type: str) -> Description:
    source = Folder(model)
    family = read_family(source)
    source.checkpoint()  # This downloads it, and tells of a damaged file.
    folder = hub.locate(source.name)
    files, template = hub.weight_files(folder), ""
    tensors = [
        each for file in files for each in MappedFile(file, remember_digest=False).safetensors().values()
    ]
    with contextlib.suppress(ModelError):
        template = templates_in(folder).get("default", "")
    return replace(
        _of_files(files),
        format="safetensors",
        family=family.config.used["model_type"],
        parameters=sum(tensor.size for tensor in tensors if not isinstance(tensor, str)),
        quantisation=weights,
        context=family.context,
        width=family.hidden,
        template=template,
        sampling=source.sampling_defaults(),
        weights_bytes=memory.footprint_of(family, WEIGHT_BITS[weights]).always_used,
        token_bytes=family.geometry(source.name, kv_type, "described").bytes_per_token,
    )
