"""The bytes of a payload, which is a safetensors file that ends in a checksum. See docs/format.md.

A segment holds its token ids and a tensor for each plane. A checkpoint holds a tensor for each of its arrays.
"""

import contextlib
import functools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessionstore.common import checks, tensorfile
from sessionstore.common.tensorfile import DTYPES, LENGTH_BYTES
from sessionstore.store import blocks, tokens
from sessionstore.store.blocks import Blocks
from sessionstore.store.files import disk
from sessionstore.store.files.rows import BATCH_BYTES, PlaneRows, bytes_of
from sessionstore.store.geometry import MAX_CHECKPOINT_BYTES, Geometry, Shapes, shapes_of

SEGMENT_FORMAT = "sessionstore-payload-1"
CHECKPOINT_FORMAT = "sessionstore-checkpoint-1"
RAW = "raw"
ZSTD = "zstd-split"
TOKENS_TENSOR = "__tokens__"
CHECKSUM_TENSOR = "__checksum__"
CHECKSUM_BYTES = 16

MAX_SEGMENT_TOKENS = 256
MAX_SEGMENT_BYTES = 32 * 2**20
MAX_HEADER_BYTES = 32 * 2**20

_ZSTD_LEVEL = 1  # The gain comes from entropy coding, which higher levels do no better.

CheckpointArrays = Mapping[str, NDArray[Any] | Blocks]

_geometry_json = functools.lru_cache(maxsize=16)(Geometry.to_json)
_parsed_geometry = functools.lru_cache(maxsize=16)(Geometry.from_json)


class Damage(Exception):
    """A payload is not what it should be. The message completes "the file …"."""


class Place(NamedTuple):
    """What ties a file to its position in the tree."""

    geometry: Geometry
    owner: str
    start: int
    """The position of a segment's first row, or that of a checkpoint."""
    prefix_hash: bytes
    """Of all the ids before `start`."""
    tokens: bytes = b""
    """A segment's own ids. A checkpoint has none."""


class File(NamedTuple):
    """What the catalogue knows of a payload."""

    path: str
    rows: int
    size: int
    checksum: bytes
    codec: str


class Header(NamedTuple):
    """A file's own account of itself, not yet verified."""

    place: Place
    codec: str
    size: int
    """The bytes of the header, with its length field."""
    sizes: list[int]
    """The bytes that each plane or array takes in the file."""
    shapes: Shapes
    """Of a checkpoint's arrays. A segment's follow from its geometry, and are not listed."""

    @property
    def file_size(self) -> int:
        return self.size + len(self.place.tokens) + sum(self.sizes) + CHECKSUM_BYTES


class Draft(NamedTuple):
    """A payload that is ready to be written: all of its bytes but the checksum."""

    place: Place
    token_hash: bytes
    """Of all the ids up to its end."""
    codec: str
    head: bytes
    chunks: Iterable[memoryview]
    """They follow the head, and can be gone through once."""
    size: int
    """Of the state that it holds, uncompressed."""


class Written(NamedTuple):
    """A synced file, ready to enter the tree."""

    place: Place
    file: File
    token_hash: bytes


def segment_tokens(geometry: Geometry) -> int:
    return min(MAX_SEGMENT_TOKENS, MAX_SEGMENT_BYTES // max(1, geometry.bytes_per_token))


def overhead(geometry: Geometry, owner: str) -> int:
    """The most that an uncompressed file takes beside its ids and rows."""
    return _largest_header(geometry, geometry.label, owner) + CHECKSUM_BYTES


def raw_body_size(geometry: Geometry, rows: int) -> int:
    """The bytes after the header of an uncompressed file."""
    return rows * (tokens.ID_BYTES + geometry.bytes_per_token) + CHECKSUM_BYTES


def checkpoint_size(geometry: Geometry, owner: str, position: int, arrays: CheckpointArrays) -> int:
    """Of its uncompressed file."""
    draft = checkpoint_draft(Place(geometry, owner, position, bytes(32)), arrays)
    return len(draft.head) + draft.size + CHECKSUM_BYTES


def segment_drafts(
    ids: bytes, owner: str, spans: Sequence[tuple[int, int]], rows: PlaneRows, codec: str = RAW
) -> list[Draft]:
    """One for each ascending span of positions."""
    hashes, drafts = tokens.prefix_hashes(ids, [position for span in spans for position in span]), []
    for (start, stop), before, after in zip(spans, hashes[::2], hashes[1::2], strict=True):
        place = Place(rows.geometry, owner, start, before, tokens.cut(ids, start, stop))
        chunks: Iterable[memoryview]
        if codec == RAW:
            header, chunks = _segment_header(place), rows.chunks(start, stop)
        else:
            frames = [_compress(rows.plane_rows(plane, start, stop)) for plane in range(len(rows.planes))]
            header, chunks = _segment_header(place, frames), map(memoryview, frames)
        size = (stop - start) * rows.geometry.bytes_per_token
        drafts.append(Draft(place, after, codec, header + place.tokens, chunks, size))
    return drafts


def checkpoint_draft(place: Place, arrays: CheckpointArrays, codec: str = RAW) -> Draft:
    each = map(blocks.of, arrays.values())
    if codec == RAW:
        header = _checkpoint_header(place, shapes_of(arrays))
        parts = (part for array in each for part in bytes_of(array, 0, len(array)))
    else:
        frames = [_compress(*array.arrays) for array in each]
        header = _checkpoint_header(place, shapes_of(arrays), frames)
        parts = (memoryview(frame) for frame in frames)
    chunks = (part[at : at + BATCH_BYTES] for part in parts for at in range(0, len(part), BATCH_BYTES))
    return Draft(
        place, place.prefix_hash, codec, header, chunks, sum(array.nbytes for array in arrays.values())
    )


def header_opening(place: Place) -> bytes:
    """Every segment's header starts with its place, so that a load checks that without parsing JSON."""
    return tensorfile.metadata_opening(_segment_place(place)).encode() + b","


def read_segment_header(descriptor: int) -> Header:
    with _parsed_header(descriptor, SEGMENT_FORMAT) as ((tensors, metadata, _), header_size):
        geometry = _parsed_geometry(metadata["geometry"], label=metadata["label"])
        sizes, id_bytes = [tensors[plane.name].size for plane in geometry.planes], tensors[TOKENS_TENSOR].size
        rows, remainder = divmod(id_bytes, tokens.ID_BYTES)
        if remainder or not 0 < rows <= segment_tokens(geometry):
            raise Damage(f"claims {id_bytes:,} bytes of token ids")
        if not all(0 < size <= 2 * MAX_SEGMENT_BYTES for size in sizes):
            raise Damage("claims a plane of impossible size")
        ids = disk.read_bytes(descriptor, header_size, id_bytes)
        prefix_hash = bytes.fromhex(metadata["prefix_hash"])
        place = Place(geometry, metadata["owner"], int(metadata["start"]), prefix_hash, ids)
        return Header(place, metadata["codec"], header_size, sizes, {})


def read_checkpoint_header(descriptor: int) -> Header:
    with _parsed_header(descriptor, CHECKPOINT_FORMAT) as ((tensors, metadata, _), header_size):
        del tensors[CHECKSUM_TENSOR]
        shapes: Shapes = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        sizes = [_bytes_of(*entry) for entry in shapes.values()]
        if metadata["codec"] != RAW:
            shapes = {
                name: (kind, tuple(shape)) for name, (kind, shape) in json.loads(metadata["shapes"]).items()
            }
        total = sum(_bytes_of(*entry) for entry in shapes.values())
        if len(shapes) != len(sizes) or total > MAX_CHECKPOINT_BYTES:
            raise Damage("claims arrays of impossible size")
        geometry = _parsed_geometry(metadata["geometry"], label=metadata["label"])
        prefix_hash = bytes.fromhex(metadata["token_hash"])
        place = Place(geometry, metadata["owner"], int(metadata["position"]), prefix_hash)
        return Header(place, metadata["codec"], header_size, sizes, shapes)


def decompress(frame: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    import zstandard

    rows = np.empty(shape, dtype)
    try:
        if zstandard.frame_content_size(frame) != rows.nbytes:
            raise Damage("has a compressed plane of the wrong size")
        lanes = np.frombuffer(zstandard.ZstdDecompressor().decompress(frame), np.uint8)
    except zstandard.ZstdError:
        raise Damage("has a plane that does not decompress") from None
    interleaved = rows.reshape(-1).view(np.uint8)
    for index, lane in enumerate(lanes.reshape(dtype.itemsize, -1)):
        interleaved[index :: dtype.itemsize] = lane
    return rows


def _segment_place(place: Place) -> dict[str, str]:
    return {
        "format": SEGMENT_FORMAT,
        "fingerprint": place.geometry.fingerprint,
        "owner": place.owner,
        "start": str(place.start),
        "prefix_hash": place.prefix_hash.hex(),
    }


def _segment_header(place: Place, frames: list[bytes] | None = None) -> bytes:
    """`frames` are the compressed planes."""
    count = tokens.count(place.tokens)
    shapes: Shapes = {plane.name: (plane.dtype, (count, *plane.shape)) for plane in place.geometry.planes}
    tensors = {TOKENS_TENSOR: ("int32", (count,)), **_as_stored(shapes, frames)}
    return tensorfile.encode_header(tensors, _segment_place(place) | _description(place, frames), alignment=8)


def _checkpoint_header(place: Place, shapes: Shapes, frames: list[bytes] | None = None) -> bytes:
    """`frames` are the compressed arrays."""
    metadata = {
        "format": CHECKPOINT_FORMAT,
        "fingerprint": place.geometry.fingerprint,
        "owner": place.owner,
        "position": str(place.start),
        "token_hash": place.prefix_hash.hex(),
        **_description(place, frames),
    }
    if frames is not None:
        metadata["shapes"] = json.dumps(shapes)
    return tensorfile.encode_header(_as_stored(shapes, frames), metadata)


def _description(place: Place, frames: list[bytes] | None) -> dict[str, str]:
    codec = RAW if frames is None else ZSTD
    return {"codec": codec, "label": place.geometry.label, "geometry": _geometry_json(place.geometry)}


def _as_stored(shapes: Shapes, frames: list[bytes] | None) -> Shapes:
    """With the checksum after them."""
    if frames is not None:
        shapes = {name: ("uint8", (len(frame),)) for name, frame in zip(shapes, frames, strict=True)}
    return shapes | {CHECKSUM_TENSOR: ("uint8", (CHECKSUM_BYTES,))}


@functools.lru_cache(maxsize=256)
def _largest_header(geometry: Geometry, _label: str, owner: str) -> int:
    ids = bytes(segment_tokens(geometry) * tokens.ID_BYTES)
    return len(_segment_header(Place(geometry, owner, tokens.MAX_TOKENS, tokens.token_hash(b""), ids)))


def _compress(rows: NDArray[Any]) -> bytes:
    """One zstandard frame, in which each byte of a value has gone to a lane of its own.

    Only the lane with the sign and exponent compresses. Mixed with the others, it gains half as much.
    """
    import zstandard

    lanes = np.ascontiguousarray(rows).reshape(-1).view(np.uint8).reshape(-1, rows.itemsize).T
    stream = zstandard.ZstdCompressor(level=_ZSTD_LEVEL).compressobj(size=rows.nbytes)
    parts = []
    for lane in lanes:
        # A block of its own gives each lane its own code table.
        parts += [stream.compress(lane.tobytes()), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*parts, stream.flush()])


@contextlib.contextmanager
def _parsed_header(descriptor: int, format_name: str) -> Iterator[tuple[tensorfile.Contents, int]]:
    """What the header says, and its size. Whatever the block cannot make sense of is Damage."""
    try:
        length = int.from_bytes(disk.read_bytes(descriptor, 0, LENGTH_BYTES), "little")
        if length > min(MAX_HEADER_BYTES, disk.size(descriptor) or 0):
            raise Damage(f"gives its header an impossible length of {length:,} bytes")
        contents = tensorfile.parse_header(disk.read_bytes(descriptor, LENGTH_BYTES, length))
        found, codec = contents.metadata["format"], contents.metadata["codec"]
        if found != format_name or codec not in (RAW, ZSTD):
            raise Damage(f"has an unknown format or codec: {found!r}, {codec!r}")
        yield contents, LENGTH_BYTES + length
    except EOFError:
        raise Damage("is cut short") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise Damage("has an unreadable header") from None


def _bytes_of(kind: str, shape: tuple[int, ...]) -> int:
    items = math.prod(checks.integer(size, "a size", high=MAX_CHECKPOINT_BYTES) for size in shape)
    return items * DTYPES[kind][1]
