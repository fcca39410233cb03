"""Rearrange or quantise weights into the panels that the kernels stream, once, in a file that processes share."""

import contextlib
import fcntl
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from sessionstore.common import tensorfile
from sessionstore.common.units import format_size
from sessionstore.engine import memory
from sessionstore.engine.kernels import blocks, forms
from sessionstore.engine.kernels.compiled import CompiledKernels, Matrix, padded
from sessionstore.engine.kernels.layout import PANEL
from sessionstore.engine.kernels.quantisation import block_count
from sessionstore.engine.kernels.reference import Stored, widen
from sessionstore.engine.kernels.workers import aligned
from sessionstore.engine.sources.checkpoint import PACKED_TYPES, Checkpoint, MappedFile
from sessionstore.errors import InvalidInput, ModelError
from sessionstore.runtime import caches
from sessionstore.store.blocks import byte_view
from sessionstore.store.files import atomic, disk

log = logging.getLogger(__name__)

_PIECE_VALUES = 2**21
_SPARE_DISK_BYTES = 2**30  # The store needs room more than the kernels need speed.


def pack(kernels: CompiledKernels, checkpoint: Checkpoint) -> None:
    """Set each matrix's `packed`: from the cache, or else in memory. Unquantised weights can also do without."""
    is_quantised = any(matrix.form for matrix in kernels.matrices.values())
    header, tensors = tensorfile.make_header(
        {name: _described(matrix) for name, matrix in kernels.matrices.items()},
        {"quantised by": kernels.version, "forms": forms.VERSION} if is_quantised else {},
    )
    size = sum(tensor.size for tensor in tensors.values())
    key = xxhash.xxh3_128_hexdigest(checkpoint.digest.encode() + header)
    path = caches.folder() / caches.WEIGHTS / f"{key}.safetensors"
    if _attach(kernels, path, checkpoint):
        return
    cause = "a run without a store writes no packed copy"
    if checkpoint.write_caches:
        try:
            with _alone_in(path.parent):
                if not _attach(kernels, path, checkpoint):
                    _write(path, header, size, kernels, checkpoint)
                    if not _attach(kernels, path, checkpoint):
                        raise OSError(f"{path} does not read back as it was written")
            return
        except OSError as error:
            cause = str(error)
            instead = (
                "packing the quantised weights in memory, at each start"
                if is_quantised
                else "reading the weights in place, which is slower"
            )
            log.warning("%s: %s", instead, cause, extra={"notice": True})
    if is_quantised and size > memory.available():
        raise ModelError(
            f"the quantised weights take {format_size(size)}, more than the free memory, and {cause}"
        )
    if is_quantised or (not checkpoint.write_caches and 2 * size < memory.available()):
        for name, matrix in kernels.matrices.items():
            packed, done = aligned(tensors[name].size), 0
            for piece in _pieces(matrix, kernels, checkpoint):
                packed[done : done + len(piece)] = piece
                done += len(piece)
            matrix.packed = packed.view(PACKED_TYPES[tensors[name].dtype]).reshape(tensors[name].shape)
        _require_untouched(checkpoint)


def _require_untouched(checkpoint: Checkpoint) -> None:
    if checkpoint.was_touched():
        raise ModelError(f"the weights in {checkpoint.place} changed while they were packed; try again")


def _dtype(matrix: Matrix) -> np.dtype[np.generic]:
    kinds = {part.dtype for part in matrix.parts}
    return kinds.pop() if len(kinds) == 1 else np.dtype(np.float32)


def _described(matrix: Matrix) -> tuple[str, tuple[int, ...]]:
    heads, _, inputs = matrix.parts[0].shape
    panels = heads * padded(matrix.outputs) // PANEL
    if matrix.form:
        return "uint8", (panels, block_count(blocks.width_of(matrix.parts[0])), matrix.form.block_bytes)
    name = next(name for name, held_as in PACKED_TYPES.items() if held_as == _dtype(matrix).name)
    return name, (panels, inputs, PANEL)


def _pieces(matrix: Matrix, kernels: CompiledKernels, checkpoint: Checkpoint) -> Iterator[memoryview]:
    """The packed bytes, a few panels at a time, so that a model larger than memory can be packed."""
    (heads, _, inputs), dtype = matrix.parts[0].shape, _dtype(matrix)
    step = padded(max(1, _PIECE_VALUES // blocks.width_of(matrix.parts[0])))
    for head in range(heads):
        for first in range(0, matrix.outputs, step):
            piece: Stored = np.zeros((padded(min(step, matrix.outputs - first)), inputs), dtype)
            offset = -first
            for part in matrix.parts:
                rows = part[head, max(0, -offset) : max(0, len(piece) - offset)]
                piece[max(0, offset) :][: len(rows)] = rows if rows.dtype == dtype else widen(rows)
                offset += part.shape[1]
            if matrix.form:
                yield byte_view(kernels.quantised_panels(piece, matrix.form))
            else:
                panels = piece.view(f"u{dtype.itemsize}").reshape(-1, PANEL, inputs)
                yield byte_view(np.ascontiguousarray(panels.swapaxes(1, 2)))
            checkpoint.release_pages()


def _attach(kernels: CompiledKernels, path: Path, checkpoint: Checkpoint) -> bool:
    """State made from damaged weights would be stored as the true model's, so the file is checked."""
    populate = all(matrix.always_used for matrix in kernels.matrices.values())
    try:
        file = MappedFile(path, remember_digest=checkpoint.write_caches, populate=populate)
        tensors = file.safetensors(PACKED_TYPES)
        if file.digest.encode() != path.with_suffix(".digest").read_bytes():
            return False
    except (OSError, InvalidInput, ModelError):
        return False
    checkpoint.packed = file
    for name, tensor in tensors.items():
        assert not isinstance(tensor, str)
        kernels.matrices[name].packed = tensor
    return True


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with disk.closing(disk.open_existing(folder)) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        for draft in folder.glob(".*.partial"):  # A process that was killed while it packed has left this.
            draft.unlink()
        yield


def _write(path: Path, header: bytes, size: int, kernels: CompiledKernels, checkpoint: Checkpoint) -> None:
    if disk.space(path.parent)[0] < size + _SPARE_DISK_BYTES:
        raise OSError(f"{path.parent} has no room to spare for a packed copy of {format_size(size)}")
    log.info("packing %s of weights into %s, once", format_size(size), path.parent, extra={"notice": True})
    digest = xxhash.xxh3_128(header)
    with atomic.new_file(path, overwrite=True) as descriptor:
        offset = disk.write(descriptor, [memoryview(header)], 0)
        for matrix in kernels.matrices.values():
            for piece in _pieces(matrix, kernels, checkpoint):
                digest.update(piece)
                offset = disk.write(descriptor, [piece], offset)
        _require_untouched(checkpoint)
    atomic.write(path.with_suffix(".digest"), digest.hexdigest().encode(), overwrite=True)
