"""A checkpoint's file: a header, one tensor for each array, and a checksum. See docs/format.md."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessionstore.common import checks, tensorfile
from sessionstore.common.tensorfile import DTYPES
from sessionstore.errors import InvalidInput
from sessionstore.store.files import compression, disk, layout, reading, writing
from sessionstore.store.files.layout import CHECKSUM_BYTES, CHECKSUM_TENSOR, Damage, File
from sessionstore.store.files.rows import BATCH_BYTES, byte_view
from sessionstore.store.geometry import Geometry, Shapes, State, numpy_dtype, shapes_of

FORMAT = "sessionstore-checkpoint-1"
MAX_ARRAYS = 8192
MAX_BYTES = 2**33


class Place(NamedTuple):
    """What ties a checkpoint to its position in the tree."""

    geometry: Geometry
    owner: str
    position: int
    token_hash: bytes
    """Of all the ids before the position."""


class Header(NamedTuple):
    """A file's own account of itself, not yet verified."""

    place: Place
    codec: str
    shapes: Shapes
    sizes: list[int]
    """The bytes that each array takes in the file."""
    size: int
    """The bytes of the header, with its length field."""

    @property
    def file_size(self) -> int:
        return self.size + sum(self.sizes) + CHECKSUM_BYTES


def checked(arrays: Mapping[str, NDArray[Any]], position: int) -> State:
    what = f"the checkpoint at {position:,}"
    if not isinstance(arrays, Mapping) or not 1 <= len(arrays) <= MAX_ARRAYS:
        raise InvalidInput(f"{what} must map 1 to {MAX_ARRAYS:,} names to arrays")
    for name, array in arrays.items():
        if checks.name(name, f"the name of an array in {what}").startswith("__"):
            raise InvalidInput(f"names that start with __ are reserved: {name!r} in {what}")
        if not isinstance(array, np.ndarray):
            raise InvalidInput(f"{name!r} in {what} must be a NumPy array, not {type(array).__name__}")
        if array.dtype.name not in DTYPES or not array.dtype.isnative:
            raise InvalidInput(f"{name!r} in {what} must be one of {', '.join(DTYPES)}, not {array.dtype}")
    if (size := sum(array.nbytes for array in arrays.values())) > MAX_BYTES:
        raise InvalidInput(f"{what} has {size:,} bytes, more than the limit of {MAX_BYTES:,}")
    return dict(arrays)


def raw_size(geometry: Geometry, owner: str, position: int, arrays: State) -> int:
    header = _header(Place(geometry, owner, position, bytes(32)), shapes_of(arrays), None)
    return len(header) + sum(array.nbytes for array in arrays.values()) + CHECKSUM_BYTES


def _header(place: Place, shapes: Shapes, compressed_sizes: list[int] | None) -> bytes:
    metadata = {
        "format": FORMAT,
        "fingerprint": place.geometry.fingerprint,
        "owner": place.owner,
        "position": str(place.position),
        "token_hash": place.token_hash.hex(),
        "codec": layout.RAW if compressed_sizes is None else layout.ZSTD,
        "label": place.geometry.label,
        "geometry": place.geometry.to_json(),
    }
    if compressed_sizes is not None:
        metadata["shapes"] = json.dumps(shapes)
        shapes = {name: ("uint8", (size,)) for name, size in zip(shapes, compressed_sizes, strict=True)}
    return tensorfile.make_header(shapes | {CHECKSUM_TENSOR: ("uint8", (CHECKSUM_BYTES,))}, metadata)[0]


def write(root: Path, path: str, place: Place, arrays: State, codec: str) -> File:
    """Create and sync the file. Its folder is left for the caller to sync."""
    if codec == layout.RAW:
        header = _header(place, shapes_of(arrays), None)
        parts = (byte_view(np.ascontiguousarray(array)) for array in arrays.values())
    else:
        frames = [compression.compress(array) for array in arrays.values()]
        header = _header(place, shapes_of(arrays), [len(frame) for frame in frames])
        parts = (memoryview(frame) for frame in frames)
    batches = (part[at : at + BATCH_BYTES] for part in parts for at in range(0, len(part), BATCH_BYTES))
    return File(path, 0, *writing.with_checksum(root / path, header, batches), codec)


def read(root: Path, file: File, place: Place) -> State:
    """Raises Damage unless the whole file is sound, and belongs at this place."""

    def from_descriptor(descriptor: int) -> State:
        header = _read_header(descriptor)
        if header.place != place or header.file_size != file.size:
            raise Damage("belongs to another place in the tree, or has a damaged header")
        stream = reading.Stream(descriptor)
        stream.skip(header.size)
        if header.codec == layout.RAW:
            arrays = {
                name: np.empty(shape, numpy_dtype(kind)) for name, (kind, shape) in header.shapes.items()
            }
            for view in map(byte_view, arrays.values()):
                for at in range(0, len(view), BATCH_BYTES):
                    stream.read_into(view[at : at + BATCH_BYTES])
            stream.require_checksum(file.checksum)
            return arrays
        # The shapes decide how much is allocated, so they are believed only after the checksum.
        frames = [stream.take(size) for size in header.sizes]
        stream.require_checksum(file.checksum)
        return {
            name: compression.decompress(frame, numpy_dtype(kind), shape)
            for (name, (kind, shape)), frame in zip(header.shapes.items(), frames, strict=True)
        }

    return reading.from_file(root, file, from_descriptor)


def is_one(root: Path, path: str) -> bool:
    with disk.closing(disk.open_existing(root / path)) as descriptor:
        return FORMAT.encode() in layout.read_bytes(descriptor, 0, min(64, disk.size(descriptor) or 0))


def identify(root: Path, path: str) -> tuple[Header, File]:
    """What a file says about itself. `read` then tells whether that is true."""
    with disk.closing(disk.open_existing(root / path)) as descriptor:
        header, size = _read_header(descriptor), disk.size(descriptor) or 0
        checksum = layout.read_bytes(descriptor, size - CHECKSUM_BYTES, CHECKSUM_BYTES)
    return header, File(path, 0, size, checksum, header.codec)


def _read_header(descriptor: int) -> Header:
    with layout.parsed_header(descriptor, FORMAT) as (metadata, fields, size):
        del fields[CHECKSUM_TENSOR]
        spelt = {spelling: name for name, (spelling, _) in DTYPES.items()}
        shapes: Shapes = {name: (spelt[at["dtype"]], tuple(at["shape"])) for name, at in fields.items()}
        sizes = [_bytes_of(*entry) for entry in shapes.values()]
        if metadata["codec"] != layout.RAW:
            shapes = {
                name: (kind, tuple(shape)) for name, (kind, shape) in json.loads(metadata["shapes"]).items()
            }
        if len(shapes) != len(sizes) or sum(_bytes_of(*entry) for entry in shapes.values()) > MAX_BYTES:
            raise Damage("claims arrays of impossible size")
        geometry = layout.geometry_in(metadata)
        token_hash = bytes.fromhex(metadata["token_hash"])
        place = Place(geometry, str(metadata["owner"]), int(metadata["position"]), token_hash)
        return Header(place, metadata["codec"], shapes, sizes, size)


def _bytes_of(kind: str, shape: tuple[int, ...]) -> int:
    return math.prod(checks.integer(size, "a size", high=MAX_BYTES) for size in shape) * DTYPES[kind][1]
