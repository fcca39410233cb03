"""Read and write the headers of safetensors files: payloads, exports and weights.

The safetensors library copies every tensor that it returns, and writes only whole arrays.
"""

import functools
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from sessionstore.errors import InvalidInput

MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.

LENGTH_BYTES = 8

# Each type's spelling in safetensors, and its size.
DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "int32": ("I32", 4),
    "uint32": ("U32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
}
_NAMES = {spelling: name for name, (spelling, _) in DTYPES.items()}
_compact_json = json.JSONEncoder(separators=(",", ":")).encode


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
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        if length > min(MAX_HEADER_BYTES, actual - LENGTH_BYTES):
            raise InvalidInput(f"{path} is not a safetensors file: its header length is {length:,}")
        text = file.read(length)
    try:
        contents = parse_header(text)
        for name, (dtype, shape, offset, size) in contents.tensors.items():
            if min(offset - LENGTH_BYTES - length, size, *shape) < 0:
                raise ValueError(f"tensor {name!r:.80} has a bad shape or offset")
            if dtype in DTYPES and math.prod(shape) * DTYPES[dtype][1] != size:
                raise ValueError(f"the shape of tensor {name!r:.80} disagrees with its size")
    except ValueError as error:
        raise InvalidInput(f"{path} has a damaged safetensors header: {error}") from None
    if whole and contents.size != actual:
        raise InvalidInput(f"{path} has {actual:,} bytes, but its header describes {contents.size:,}")
    return contents


def parse_header(text: bytes) -> Contents:
    """What the JSON after the length field says, plausible or not. Raises ValueError if it has another form."""
    start, tensors = LENGTH_BYTES + len(text), {}
    try:
        fields = json.loads(text)
        metadata = {str(key): str(value) for key, value in (fields.pop("__metadata__", None) or {}).items()}
        for name, entry in fields.items():
            (first, last), shape = entry["data_offsets"], tuple(entry["shape"])
            if not all(type(number) is int for number in (first, last, *shape)):
                raise ValueError(f"tensor {name!r:.80} has a bad shape or offset")
            dtype = _NAMES.get(entry["dtype"], str(entry["dtype"]))
            tensors[name] = Tensor(dtype, shape, start + first, last - first)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(error) from None
    size = max((tensor.offset + tensor.size for tensor in tensors.values()), default=start)
    return Contents(tensors, metadata, size)


def make_header(
    shapes: Mapping[str, tuple[str, tuple[int, ...]]], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, Tensor]]:
    """A header for tensors of these types and shapes, in this order, and where each then lies."""
    header = encode_header(shapes, metadata)
    return header, parse_header(header[LENGTH_BYTES:]).tensors


def encode_header(
    shapes: Mapping[str, tuple[str, tuple[int, ...]]], metadata: Mapping[str, str], *, alignment: int = 64
) -> bytes:
    """The length field and the JSON. By default, its padding makes mapped tensors start on a cache line."""
    parts, offset = [metadata_opening(metadata) + "}"], 0
    for name, (dtype, shape) in shapes.items():
        described, size = _described(name, dtype, shape)
        parts.append(f"{described}[{offset},{offset + size}]}}")
        offset += size
    text = ",".join(parts).encode() + b"}"
    text += b" " * (-(LENGTH_BYTES + len(text)) % alignment)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def metadata_opening(metadata: Mapping[str, str]) -> str:
    """How the JSON begins of any header whose metadata begins with these fields."""
    return '{"__metadata__":' + _compact_json(dict(metadata))[:-1]


@functools.lru_cache(maxsize=1024)
def _described(name: str, dtype: str, shape: tuple[int, ...]) -> tuple[str, int]:
    """A tensor's JSON up to its offsets, and its size. Most segments of a save have the same tensors."""
    spelling, item_bytes = DTYPES[dtype]
    text = (
        f'{_compact_json(name)}:{{"dtype":"{spelling}","shape":[{",".join(map(str, shape))}],"data_offsets":'
    )
    return text, math.prod(shape) * item_bytes
