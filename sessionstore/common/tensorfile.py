"""Headers of safetensors files whose tensors are mapped or streamed.

The safetensors library copies every tensor that it returns, and writes only whole arrays.
"""

import json
import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from sessionstore.errors import InvalidInput

MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.

# Each type's spelling in safetensors, and its size.
DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "int32": ("I32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
}
_NAMES = {spelling: name for name, (spelling, _) in DTYPES.items()}


class Tensor(NamedTuple):
    dtype: str
    """NumPy's name, or the file's own spelling for a type that the store does not know."""
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""
    size: int


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    size: int
    """What the header says the file's size is."""


def read_header(path: Path, *, whole: bool = True) -> Contents:
    """With `whole`, a file of another size than its header says is an error."""
    with open(path, "rb") as file:
        actual = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        if length > min(MAX_HEADER_BYTES, actual - 8):
            raise InvalidInput(f"{path} is not a safetensors file: its header length is {length:,}")
        text = file.read(length)
    try:
        fields = json.loads(text)
        metadata = {str(key): str(value) for key, value in (fields.pop("__metadata__", None) or {}).items()}
        tensors = {}
        for name, entry in fields.items():
            (first, last), shape = entry["data_offsets"], tuple(entry["shape"])
            dtype = _NAMES.get(entry["dtype"], str(entry["dtype"]))
            if not all(type(number) is int and number >= 0 for number in (first, last, last - first, *shape)):
                raise ValueError(f"tensor {name!r:.80} has a bad shape or offset")
            if dtype in DTYPES and math.prod(shape) * DTYPES[dtype][1] != last - first:
                raise ValueError(f"the shape of tensor {name!r:.80} disagrees with its size")
            tensors[name] = Tensor(dtype, shape, 8 + length + first, last - first)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidInput(f"{path} has a damaged safetensors header: {error}") from None
    size = max((tensor.offset + tensor.size for tensor in tensors.values()), default=8 + length)
    if whole and size != actual:
        raise InvalidInput(f"{path} has {actual:,} bytes, but its header describes {size:,}")
    return Contents(tensors, metadata, size)


def make_header(
    shapes: Mapping[str, tuple[str, tuple[int, ...]]], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, Tensor]]:
    """A header for tensors of these types and shapes, in this order, and where each then lies."""
    fields: dict[str, object] = {"__metadata__": dict(metadata)}
    spans, offset = {}, 0
    for name, (dtype, shape) in shapes.items():
        size = math.prod(shape) * DTYPES[dtype][1]
        fields[name] = {"dtype": DTYPES[dtype][0], "shape": shape, "data_offsets": [offset, offset + size]}
        spans[name] = Tensor(dtype, shape, offset, size)
        offset += size
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)  # The padding makes mapped tensors start on a cache line.
    placed = {name: span._replace(offset=span.offset + 8 + len(text)) for name, span in spans.items()}
    return struct.pack("<Q", len(text)) + text, placed
