"""Where things lie in a payload: header, token ids, one tensor a plane, checksum. See docs/format.md."""

import contextlib
import functools
import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sessionstore.common.tensorfile import DTYPES
from sessionstore.store import tokens
from sessionstore.store.files import disk
from sessionstore.store.geometry import Geometry

FORMAT = "sessionstore-payload-1"
RAW = "raw"
ZSTD = "zstd-split"
TOKENS_TENSOR = "__tokens__"
CHECKSUM_TENSOR = "__checksum__"
CHECKSUM_BYTES = 16
LENGTH_BYTES = 8

MAX_SEGMENT_TOKENS = 256
MAX_SEGMENT_BYTES = 32 * 2**20
MAX_HEADER_BYTES = 32 * 2**20


class Damage(Exception):
    """A payload is not what it should be. The message completes "the file …"."""


class Place(NamedTuple):
    """What ties a file to its position in the tree."""

    geometry: Geometry
    owner: str
    start: int
    prefix_hash: bytes
    tokens: bytes


class File(NamedTuple):
    """What the catalogue knows of a payload."""

    path: str
    rows: int
    size: int
    checksum: bytes
    codec: str


def segment_tokens(geometry: Geometry) -> int:
    return min(MAX_SEGMENT_TOKENS, MAX_SEGMENT_BYTES // max(1, geometry.bytes_per_token))


def header_opening(place: Place) -> bytes:
    """Every header starts with its place, so that a load checks it without parsing JSON."""
    return (
        f'{{"__metadata__":{{"format":"{FORMAT}","fingerprint":"{place.geometry.fingerprint}",'
        f'"owner":{json.dumps(place.owner)},"start":"{place.start}","prefix_hash":"{place.prefix_hash.hex()}",'
    ).encode()


@functools.lru_cache(maxsize=16)
def _fixed_parts(geometry: Geometry, label: str) -> tuple[str, list[tuple[str, str]]]:
    metadata = f'"label":{json.dumps(label)},"geometry":{json.dumps(geometry.to_json())}'
    return metadata, [(json.dumps(p.name), "".join(f",{size}" for size in p.shape)) for p in geometry.planes]


def header(place: Place, compressed_sizes: Sequence[int] | None = None) -> bytes:
    """The bytes before the token ids, length field included."""
    geometry, rows = place.geometry, tokens.count(place.tokens)
    metadata, planes = _fixed_parts(geometry, geometry.label)
    tensors = [(f'"{TOKENS_TENSOR}"', "I32", str(rows), len(place.tokens))]
    if compressed_sizes is None:
        for plane, (name, axes) in zip(geometry.planes, planes, strict=True):
            tensors.append((name, DTYPES[plane.dtype][0], f"{rows}{axes}", rows * plane.row_bytes))
    else:
        tensors += [(name, "U8", str(n), n) for (name, _), n in zip(planes, compressed_sizes, strict=True)]
    tensors.append((f'"{CHECKSUM_TENSOR}"', "U8", str(CHECKSUM_BYTES), CHECKSUM_BYTES))
    parts, offset = [f'"codec":"{RAW if compressed_sizes is None else ZSTD}",{metadata}}}'], 0
    for name, dtype, shape, size in tensors:
        parts.append(
            f'{name}:{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{offset},{offset + size}]}}'
        )
        offset += size
    text = header_opening(place) + ",".join(parts).encode() + b"}"
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


@functools.lru_cache(maxsize=256)
def _largest_header(geometry: Geometry, _label: str, owner: str) -> int:
    ids = bytes(segment_tokens(geometry) * tokens.ID_BYTES)
    return len(header(Place(geometry, owner, tokens.MAX_TOKENS, tokens.token_hash(b""), ids)))


def overhead(geometry: Geometry, owner: str) -> int:
    """The most that an uncompressed file takes beside its ids and rows."""
    return _largest_header(geometry, geometry.label, owner) + CHECKSUM_BYTES


def raw_body_size(geometry: Geometry, rows: int) -> int:
    """The bytes after the header of an uncompressed file."""
    return rows * (tokens.ID_BYTES + geometry.bytes_per_token) + CHECKSUM_BYTES


@dataclass(frozen=True)
class Header:
    """A file's own account of itself, not yet verified."""

    place: Place
    codec: str
    size: int
    """The bytes of the header, with its length field."""
    plane_sizes: list[int]

    @property
    def file_size(self) -> int:
        return self.size + len(self.place.tokens) + sum(self.plane_sizes) + CHECKSUM_BYTES


@contextlib.contextmanager
def parsed_header(descriptor: int, format_name: str) -> Iterator[tuple[Any, Any, int]]:
    """The metadata, the tensors and the header's size. Whatever the block cannot make sense of is Damage."""
    try:
        (length,) = struct.unpack("<Q", read_bytes(descriptor, 0, LENGTH_BYTES))
        if length > min(MAX_HEADER_BYTES, disk.size(descriptor) or 0):
            raise Damage(f"gives its header an impossible length of {length:,} bytes")
        fields = json.loads(read_bytes(descriptor, LENGTH_BYTES, length))
        metadata = fields.pop("__metadata__")
        if metadata["format"] != format_name or metadata["codec"] not in (RAW, ZSTD):
            raise Damage(f"has an unknown format or codec: {metadata['format']!r}, {metadata['codec']!r}")
        yield metadata, fields, LENGTH_BYTES + length
    except EOFError:
        raise Damage("is cut short") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise Damage("has an unreadable header") from None


def read_header(descriptor: int) -> Header:
    with parsed_header(descriptor, FORMAT) as (metadata, fields, header_size):
        geometry = geometry_in(metadata)
        sizes = {name: int(at["data_offsets"][1]) - int(at["data_offsets"][0]) for name, at in fields.items()}
        plane_sizes = [sizes[plane.name] for plane in geometry.planes]
        rows, remainder = divmod(sizes[TOKENS_TENSOR], tokens.ID_BYTES)
        if remainder or not 0 < rows <= segment_tokens(geometry):
            raise Damage(f"claims {sizes[TOKENS_TENSOR]:,} bytes of token ids")
        if not all(0 < size <= 2 * MAX_SEGMENT_BYTES for size in plane_sizes):
            raise Damage("claims a plane of impossible size")
        ids = read_bytes(descriptor, header_size, sizes[TOKENS_TENSOR])
        prefix_hash = bytes.fromhex(metadata["prefix_hash"])
        place = Place(geometry, str(metadata["owner"]), int(metadata["start"]), prefix_hash, ids)
        return Header(place, metadata["codec"], header_size, plane_sizes)


def geometry_in(metadata: dict[str, str]) -> Geometry:
    return _geometry(metadata["geometry"], metadata["label"])


@functools.lru_cache(maxsize=16)
def _geometry(description: str, label: str) -> Geometry:
    return Geometry.from_json(description, label=label)


def read_bytes(descriptor: int, offset: int, size: int) -> bytes:
    buffer = bytearray(size)
    disk.read(descriptor, [memoryview(buffer)], offset)
    return bytes(buffer)
