"""Read one payload, checking its checksum and its place in the tree."""

import errno
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from sessionstore.common.tensorfile import LENGTH_BYTES
from sessionstore.store import blocks, tokens
from sessionstore.store.blocks import Blocks
from sessionstore.store.files import disk, layout
from sessionstore.store.files.layout import CheckpointArrays, Damage, File, Header, Place
from sessionstore.store.files.rows import BATCH_BYTES, PlaneRows, batches
from sessionstore.store.geometry import State, numpy_dtype, shapes_of

Contents = TypeVar("Contents")

# These say something about this process, and nothing about the file.
_NOT_THE_FILES_FAULT = {errno.EMFILE, errno.ENFILE, errno.ENOMEM}


class _Stream:
    """Reads a file front to back in vectored batches, and checksums each batch where it landed."""

    def __init__(self, descriptor: int) -> None:
        self._checksum = xxhash.xxh3_128()
        self._descriptor = descriptor
        self._offset = 0
        self._batch: disk.Buffers = []
        self._waiting = 0
        self._copies: list[tuple[NDArray[Any], NDArray[Any]]] = []
        self._scratch = np.empty(0, np.uint8)

    def read_into(self, view: memoryview) -> None:
        self._batch.append(view)
        self._waiting += len(view)
        if self._waiting >= BATCH_BYTES:
            self.flush()

    def read_all_into(self, views: disk.Buffers) -> None:
        self.flush()
        step = math.ceil(len(views) / math.ceil(sum(map(len, views)) / BATCH_BYTES))
        for first in range(0, len(views), step):
            self._batch = views[first : first + step]
            self.flush()

    def fill(self, plane: Blocks, start: int, stop: int) -> None:
        if not plane.is_contiguous:
            for rows in batches(plane, start, stop):
                self._copy_into(rows)
        else:
            for view in plane.bytes(start, stop):
                for at in range(0, len(view), BATCH_BYTES):
                    self.read_into(view[at : at + BATCH_BYTES])

    def _copy_into(self, target: NDArray[Any]) -> None:
        scratch = self._borrow(target.nbytes)
        self._copies.append((target, scratch.view(target.dtype).reshape(target.shape)))
        self.read_into(scratch.data)

    def skip(self, size: int) -> None:
        for done in range(0, size, BATCH_BYTES):
            self.read_into(self._borrow(min(BATCH_BYTES, size - done)).data)

    def take(self, size: int) -> bytes:
        self.flush()
        taken = disk.read_bytes(self._descriptor, self._offset, size)
        self._offset += size
        self._checksum.update(taken)
        return taken

    def require_checksum(self, expected: bytes) -> None:
        """All before the file's own copy of the checksum has been read by now."""
        self.flush()
        computed = self._checksum.digest()
        if computed != expected or computed != self.take(layout.CHECKSUM_BYTES):
            raise Damage("fails its checksum")

    def flush(self) -> None:
        self._offset = disk.read(self._descriptor, self._batch, self._offset)
        for view in self._batch:
            self._checksum.update(view)
        for target, source in self._copies:
            target[...] = source
        self._batch, self._copies, self._waiting = [], [], 0

    def _borrow(self, size: int) -> NDArray[np.uint8]:
        """Scratch that nothing else in this batch uses."""
        if len(self._scratch) < BATCH_BYTES + size:
            self._scratch = np.empty(BATCH_BYTES + max(size, BATCH_BYTES), np.uint8)
        return self._scratch[self._waiting : self._waiting + size]


def read_segment(root: Path, file: File, place: Place, rows: PlaneRows | None = None, stop: int = 0) -> None:
    """Verify the whole file, and put those of its rows that lie in `rows.start`..`stop` into `rows`.

    Raises Damage, after which those rows hold anything.
    """
    _from_file(root, file, lambda descriptor: _read_segment(descriptor, file, place, rows, stop))


def read_checkpoint(root: Path, file: File, place: Place, into: CheckpointArrays | None = None) -> State:
    """Raises Damage unless the whole file is sound, and belongs at this place.

    If `into` has its names, types and shapes, that is filled, and no new arrays are returned.
    """
    return _from_file(root, file, lambda descriptor: _read_checkpoint(descriptor, file, place, into or {}))


def verify(root: Path, file: File, place: Place) -> None:
    """Raises Damage unless this segment or checkpoint is sound, and belongs at this place."""
    if file.rows:
        read_segment(root, file, place)
    else:
        read_checkpoint(root, file, place)


def identify(root: Path, path: str) -> tuple[Header, File]:
    """What a file says about itself. `verify` then tells whether that is true."""
    with disk.closing(disk.open_existing(root / path)) as descriptor:
        size = disk.size(descriptor) or 0
        is_checkpoint = layout.CHECKPOINT_FORMAT.encode() in disk.read_bytes(descriptor, 0, min(64, size))
        header = (layout.read_checkpoint_header if is_checkpoint else layout.read_segment_header)(descriptor)
        checksum = disk.read_bytes(descriptor, size - layout.CHECKSUM_BYTES, layout.CHECKSUM_BYTES)
    return header, File(path, tokens.count(header.place.tokens), size, checksum, header.codec)


def _from_file(root: Path, file: File, reader: Callable[[int], Contents]) -> Contents:
    """What `reader` makes of the open file. Whatever keeps it from that is Damage."""
    is_last_try = False  # One failed read is not enough to call a file damaged.
    while True:
        try:
            with disk.closing(disk.open_existing(f"{root}/{file.path}")) as descriptor:
                if (size := disk.size(descriptor)) != file.size:
                    raise Damage(f"has {size:,} bytes instead of {file.size:,}")
                return reader(descriptor)
        except FileNotFoundError:
            raise Damage("is missing") from None
        except EOFError:
            raise Damage("is cut short") from None
        except OSError as error:
            if error.errno in _NOT_THE_FILES_FAULT:
                raise
            if is_last_try:
                raise Damage(f"cannot be read ({error.strerror})") from None
            is_last_try = True


def _read_segment(descriptor: int, file: File, place: Place, rows: PlaneRows | None, stop: int) -> None:
    if file.codec == layout.RAW:
        header_size, plane_sizes = file.size - layout.raw_body_size(place.geometry, file.rows), None
    else:
        header = layout.read_segment_header(descriptor)
        header_size, plane_sizes = header.size, header.sizes
    if not 0 < header_size <= layout.MAX_HEADER_BYTES:
        raise Damage("has a size that does not suit its geometry")

    stream = _Stream(descriptor)
    head = stream.take(header_size + file.rows * tokens.ID_BYTES)
    in_place = head.startswith(layout.header_opening(place), LENGTH_BYTES)
    if not in_place or not head.startswith(place.tokens, header_size):
        raise Damage("belongs to another place in the tree, or has a damaged header")
    if rows is None or not rows.planes:
        stream.skip(file.size - len(head) - layout.CHECKSUM_BYTES)
    elif plane_sizes is None:
        _queue_raw(stream, file, place, rows, stop)
    else:
        _read_compressed(stream, file, place, rows, stop, plane_sizes)
    stream.require_checksum(file.checksum)


def _queue_raw(stream: _Stream, file: File, place: Place, rows: PlaneRows, stop: int) -> None:
    start = max(place.start, rows.start)
    rows_before, rows_after = start - place.start, place.start + file.rows - stop
    first, last = start - rows.start, stop - rows.start
    if not rows_before and not rows_after and rows.are_contiguous:
        # This is the usual case, and it needs no loop over the planes.
        return stream.read_all_into(list(rows.chunks(start, stop)))
    for plane in rows.planes:
        stream.skip(rows_before * plane.row_bytes)
        stream.fill(plane, first, last)
        # These are another branch's rows, which must never touch the caller's arrays.
        stream.skip(rows_after * plane.row_bytes)


def _read_compressed(
    stream: _Stream, file: File, place: Place, rows: PlaneRows, stop: int, plane_sizes: list[int]
) -> None:
    start = max(place.start, rows.start)
    if len(plane_sizes) != len(rows.planes):
        raise Damage("has the wrong number of planes")
    for plane, size in zip(rows.planes, plane_sizes, strict=True):
        stored = layout.decompress(stream.take(size), plane.dtype, (file.rows, *plane.shape[1:]))
        _spread(stored[start - place.start : stop - place.start], plane, start - rows.start)


def _spread(rows: NDArray[Any], plane: Blocks, start: int) -> None:
    for target in plane.rows(start, start + len(rows)):
        target[...], rows = rows[: len(target)], rows[len(target) :]


def _read_checkpoint(descriptor: int, file: File, place: Place, into: CheckpointArrays) -> State:
    header = layout.read_checkpoint_header(descriptor)
    if header.place != place or header.file_size != file.size:
        raise Damage("belongs to another place in the tree, or has a damaged header")
    stream, fits = _Stream(descriptor), shapes_of(into) == header.shapes
    stream.skip(header.size)
    if header.codec == layout.RAW:
        wanted = {} if fits else header.shapes
        arrays = {name: np.empty(shape, numpy_dtype(kind)) for name, (kind, shape) in wanted.items()}
        for name in header.shapes:
            target = blocks.of(into[name] if fits else arrays[name])
            stream.fill(target, 0, len(target))
        stream.require_checksum(file.checksum)
        return arrays
    # The shapes decide how much is allocated, so they are believed only after the checksum.
    frames, arrays = [stream.take(size) for size in header.sizes], {}
    stream.require_checksum(file.checksum)
    for (name, (kind, shape)), frame in zip(header.shapes.items(), frames, strict=True):
        arrays[name] = layout.decompress(frame, numpy_dtype(kind), shape)
        if fits:
            _spread(np.atleast_1d(arrays.pop(name)), blocks.of(into[name]), 0)
    return arrays
