"""A model's safetensors files, mapped, so that memory follows what is used."""

import mmap
import os
import weakref
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from sessionstore.common import tensorfile
from sessionstore.engine.sources import hub
from sessionstore.errors import InvalidInput, ModelError
from sessionstore.runtime import caches

WEIGHT_TYPES = {"bfloat16": "uint16", "float16": "float16", "float32": "float32"}
"""The NumPy type that holds each."""
PACKED_TYPES = WEIGHT_TYPES | {"uint8": "uint8"}


class MappedFile:
    """A file of tensors. Its mapping follows whatever is later written to it, so it can tell whether that happened."""

    def __init__(
        self,
        path: Path,
        *,
        remember_digest: bool,
        populate: bool = False,
        types: Mapping[str, str] = WEIGHT_TYPES,
    ) -> None:
        """`populate` maps every page now, which is much quicker than a fault for each."""
        self.path, self._remember_digest = path, remember_digest
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._status, self._is_other = os.fstat(self._descriptor), False
        contents = tensorfile.read_header(path)
        flags = mmap.MAP_SHARED | (getattr(mmap, "MAP_POPULATE", 0) if populate else 0)
        self.memory = mmap.mmap(self._descriptor, 0, flags, mmap.PROT_READ)
        self.tensors: dict[str, NDArray[Any] | str] = {
            name: np.ndarray(at.shape, types[at.dtype], self.memory, at.offset)
            if at.dtype in types
            else at.dtype
            for name, at in contents.tensors.items()
        }
        """Each as a read-only view, or just its type's name if weights cannot have that type."""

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


class Safetensors:
    def __init__(self, folder: Path, *, write_caches: bool) -> None:
        self.folder = folder
        self.write_caches = write_caches
        paths = hub.weight_files(folder)
        if not paths:
            raise ModelError(
                f"{folder} has no {hub.WEIGHTS} or {hub.WEIGHTS_INDEX}; other formats are not read"
            )
        try:
            self._files = [MappedFile(path, remember_digest=write_caches) for path in paths]
        except (OSError, InvalidInput) as error:
            raise ModelError(f"cannot read the weights: {error}") from None
        self._tensors = {name: tensor for file in self._files for name, tensor in file.tensors.items()}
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
            raise ModelError(f"tensor {name} has type {tensor}; files that come quantised are not supported")
        if tensor.shape != shape:
            raise ModelError(f"tensor {name} has shape {tensor.shape}, but config.json implies {shape}")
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
