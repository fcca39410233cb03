"""Rearrange weights into the panels that the kernels stream, once, in a file that processes share."""

import contextlib
import fcntl
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import xxhash

from sessionstore import disk
from sessionstore.common import atomic, caches, tensorfile
from sessionstore.common.units import format_size
from sessionstore.engine import memory
from sessionstore.engine.checkpoint import WEIGHT_TYPES, Checkpoint, MappedFile
from sessionstore.engine.errors import ModelError
from sessionstore.engine.kernels.compiled import Matrix, padded
from sessionstore.engine.kernels.layout import PANEL
from sessionstore.engine.kernels.reference import Stored, widen
from sessionstore.engine.kernels.workers import aligned
from sessionstore.errors import InvalidInput
from sessionstore.payload.rows import byte_view

log = logging.getLogger(__name__)

_BLOCK_VALUES = 2**21
_SPARE_DISK_BYTES = 2**30  # The store needs room more than the kernels need speed.


def pack(matrices: Mapping[str, Matrix], checkpoint: Checkpoint) -> None:
    """Set each matrix's `packed`, from the cache, or in memory if caches are off. Without room, it stays unset."""
    header, tensors = tensorfile.make_header(
        {name: _described(matrix) for name, matrix in matrices.items()}, {}
    )
    size = sum(tensor.size for tensor in tensors.values())
    key = xxhash.xxh3_128_hexdigest(checkpoint.digest.encode() + header)
    path = caches.folder() / caches.WEIGHTS / f"{key}.safetensors"
    if _attach(matrices, path, checkpoint):
        return
    if checkpoint.write_caches:
        try:
            with _alone_in(path.parent):
                if not _attach(matrices, path, checkpoint):
                    _write(path, header, size, matrices, checkpoint)
                    _attach(matrices, path, checkpoint)
        except OSError as error:
            log.warning("reading the weights in place, which is slower: %s", error, extra={"notice": True})
    elif 2 * size < memory.available():
        for name, matrix in matrices.items():
            packed, done = aligned(tensors[name].size), 0
            for block in _blocks(matrix, checkpoint):
                packed[done : done + len(block)] = block
                done += len(block)
            matrix.packed = packed.view(_dtype(matrix)).reshape(tensors[name].shape)
        _require_untouched(checkpoint)


def _require_untouched(checkpoint: Checkpoint) -> None:
    if checkpoint.was_touched():
        raise ModelError(f"the weights in {checkpoint.folder} changed while they were packed; try again")


def _dtype(matrix: Matrix) -> np.dtype[np.generic]:
    kinds = {part.dtype for part in matrix.parts}
    return kinds.pop() if len(kinds) == 1 else np.dtype(np.float32)


def _described(matrix: Matrix) -> tuple[str, tuple[int, ...]]:
    heads, _, inputs = matrix.parts[0].shape
    name = next(name for name, held_as in WEIGHT_TYPES.items() if held_as == _dtype(matrix).name)
    return name, (heads * padded(matrix.outputs) // PANEL, inputs, PANEL)


def _blocks(matrix: Matrix, checkpoint: Checkpoint) -> Iterator[memoryview]:
    """The packed bytes, a few panels at a time."""
    (heads, _, inputs), dtype = matrix.parts[0].shape, _dtype(matrix)
    step = padded(max(1, _BLOCK_VALUES // inputs))
    for head in range(heads):
        for first in range(0, matrix.outputs, step):
            block: Stored = np.zeros((padded(min(step, matrix.outputs - first)), inputs), dtype)
            offset = -first
            for part in matrix.parts:
                rows = part[head, max(0, -offset) : max(0, len(block) - offset)]
                block[max(0, offset) :][: len(rows)] = rows if rows.dtype == dtype else widen(rows)
                offset += part.shape[1]
            bits = block.view(f"u{dtype.itemsize}").reshape(-1, PANEL, inputs)
            yield byte_view(np.ascontiguousarray(bits.swapaxes(1, 2)))
            checkpoint.release_pages()


def _attach(matrices: Mapping[str, Matrix], path: Path, checkpoint: Checkpoint) -> bool:
    """State made from damaged weights would be stored as the true model's, so the file is checked."""
    try:
        file = MappedFile(path, remember_digest=checkpoint.write_caches, populate=True)
        if file.digest.encode() != path.with_suffix(".digest").read_bytes():
            return False
    except (OSError, InvalidInput, ModelError):
        return False
    checkpoint.packed = file
    for name, tensor in file.tensors.items():
        assert not isinstance(tensor, str)
        matrices[name].packed = tensor
    return True


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with disk.closing(disk.open_existing(folder)) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        for draft in folder.glob(".*.partial"):  # A process that was killed while it packed has left this.
            draft.unlink()
        yield


def _write(
    path: Path, header: bytes, size: int, matrices: Mapping[str, Matrix], checkpoint: Checkpoint
) -> None:
    if disk.space(path.parent)[0] < size + _SPARE_DISK_BYTES:
        raise OSError(f"{path.parent} has no room to spare for a packed copy of {format_size(size)}")
    log.info("packing %s of weights into %s, once", format_size(size), path.parent, extra={"notice": True})
    digest = xxhash.xxh3_128(header)
    with atomic.new_file(path, overwrite=True) as descriptor:
        offset = disk.write(descriptor, [memoryview(header)], 0)
        for matrix in matrices.values():
            for block in _blocks(matrix, checkpoint):
                digest.update(block)
                offset = disk.write(descriptor, [block], offset)
        _require_untouched(checkpoint)
    atomic.write(path.with_suffix(".digest"), digest.hexdigest().encode(), overwrite=True)
