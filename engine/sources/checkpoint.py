"""A model's tensors, in files that are mapped, so that memory follows what is used."""

import mmap
import os
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from sessionstore.common import tensorfile
from sessionstore.engine.kernels import blocks
from sessionstore.errors import ModelError
from sessionstore.runtime import caches

WEIGHT_TYPES = {"bfloat16": "uint16", "float16": "float16", "float32": "float32"}
"""The NumPy type that holds each."""
PACKED_TYPES = WEIGHT_TYPES | {"uint8": "uint8"}


class MappedFile:
    """A file of tensors. Its mapping follows whatever is later written to it, so it can tell whether that happened."""

    def __init__(self, path: Path, *, remember_digest: bool, populate: bool = False) -> None:
        """`populate` maps every page now, which is much quicker than a fault for each."""
        self.path, self._remember_digest = path, remember_digest
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._status, self._is_other = os.fstat(self._descriptor), False
        if not self._status.st_size:
            raise ModelError(f"{path} is empty")
        flags = mmap.MAP_SHARED | (getattr(mmap, "MAP_POPULATE", 0) if populate else 0)
        self.memory = mmap.mmap(self._descriptor, 0, flags, mmap.PROT_READ)

    def safetensors(self, types: Mapping[str, str] = WEIGHT_TYPES) -> dict[str, NDArray[Any] | str]:
        """Each as a read-only view, or just its type's name if that is none of these."""
        return {
            name: np.ndarray(at.shape, types[at.dtype], self.memory, at.offset)
            if at.dtype in types
            else at.dtype
            for name, at in tensorfile.read_header(self.path).tensors.items()
        }

    @cached_property
    def digest(self) -> str:
        digest = caches.remembered_digest(self.path, remember=self._remember_digest)
        now = self.path.stat()
        if not os.path.samestat(now, self._status) or caches.stamp(now) != caches.stamp(self._status):
            raise ModelError(f"{self.path} changed while the model was loaded; try again when it is complete")
        return digest

    def was_touched(self) -> bool:
        """Whether it may have been written to since the last call. Raises ModelError while its bytes are others."""
        before, now = self._status, os.fstat(self._descriptor)
        is_touched = caches.stamp(now) != caches.stamp(before)
        if is_touched:
            digest, self._is_other = self.digest, True
            self._is_other = (
                now.st_size != len(self.memory) or caches.digest_of_descriptor(self._descriptor) != digest
            )
            self._status = now
        if self._is_other:
            raise ModelError(
                f"{self.path} was overwritten while the model was in use; start again to load it"
            )
        return is_touched


class Checkpoint:
    def __init__(
        self,
        place: str,
        files: Sequence[MappedFile],
        tensors: Mapping[str, NDArray[Any] | str],
        *,
        write_caches: bool,
    ) -> None:
        self.place, self._files, self._tensors, self.write_caches = place, files, tensors, write_caches
        self.packed: MappedFile | None = None
        """The packed copy that the kernels read, if they have one in a file."""
        self.unread = set(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> NDArray[Any]:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise ModelError(f"the model lacks tensor {name}")
        if isinstance(tensor, str):
            raise ModelError(
                f"tensor {name} has type {tensor}; of files that come quantised, only GGUF is read"
            )
        found = (*tensor.shape[:-1], blocks.width_of(tensor)) if tensor.ndim else ()
        if found != shape:
            raise ModelError(f"tensor {name} has shape {found}, but the config implies {shape}")
        self.unread.discard(name)
        return tensor

    def release_pages(self) -> None:
        """What was read so far stops counting as this process's memory. It is read again if needed."""
        for file in self._files:
            file.memory.madvise(mmap.MADV_DONTNEED)

    def was_touched(self) -> bool:
        """See `MappedFile.was_touched`."""
        touched = [file.was_touched() for file in (*self._files, self.packed) if file]
        return any(touched)

    @cached_property
    def digest(self) -> str:
        """Of all weight bytes, and of nothing else: a moved model keeps it."""
        return xxhash.xxh3_128_hexdigest(" ".join(file.digest for file in self._files).encode())
