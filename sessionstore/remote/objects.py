"""The bytes of a segment or a checkpoint on the remote, before they are sealed. See docs/format.md."""

import json
import math

import numpy as np

from sessionstore.store import tokens
from sessionstore.store.catalogue.remote_state import Record
from sessionstore.store.files.rows import Rows, byte_view
from sessionstore.store.geometry import Geometry, State, numpy_dtype, shapes_of


def place_of(record: Record, geometry: Geometry, prefix_hash: bytes) -> bytes:
    """A reader hashes the ids before it from its own request, so an object opens only where it belongs."""
    return json.dumps(
        [geometry.fingerprint, record.owner, record.start, record.stop, prefix_hash.hex()]
    ).encode()


def pack_rows(own_ids: bytes, rows: Rows) -> bytes:
    return b"".join([own_ids, *rows.chunks(rows.start, rows.start + tokens.count(own_ids))])


def unpack_rows(data: bytes, geometry: Geometry, record: Record) -> tuple[bytes, Rows]:
    """The ids and the rows, which stay where they are in `data`."""
    count = record.stop - record.start
    shapes = {plane.name: (plane.dtype, (count, *plane.shape)) for plane in geometry.planes}
    arrays = _arrays(data, count * tokens.ID_BYTES, shapes)
    return tokens.cut(data, 0, count), Rows(geometry, list(arrays.values()), record.start)


def pack_checkpoint(arrays: State) -> bytes:
    parts = (byte_view(np.ascontiguousarray(array)) for array in arrays.values())
    return b"".join([json.dumps(shapes_of(arrays)).encode(), b"\n", *parts])


def unpack_checkpoint(data: bytes) -> State:
    end = data.index(b"\n")
    return _arrays(data, end + 1, json.loads(data[:end]))


def _arrays(data: bytes, offset: int, shapes: dict[str, tuple[str, tuple[int, ...]]]) -> State:
    arrays = {}
    for name, (kind, shape) in shapes.items():
        arrays[name] = np.frombuffer(data, numpy_dtype(kind), math.prod(shape), offset).reshape(shape)
        offset += arrays[name].nbytes
    return arrays
