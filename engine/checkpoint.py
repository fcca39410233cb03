"""A checkpoint's tensors, mapped, so that memory follows what is used."""

import mmap
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from sessionstore.common import caches, tensorfile
from sessionstore.engine import hub
from sessionstore.engine.errors import ModelError
from sessionstore.errors import InvalidInput

WEIGHT_TYPES = {"bfloat16": "uint16", "float16": "float16", "float32": "float32"}
"""The NumPy type that holds each."""


def map_tensors(path: Path, *, populate: bool = False) -> tuple[mmap.mmap, dict[str, NDArray[Any] | str]]:
    """Each tensor as a read-only view of the file, or just its type's name if weights cannot have it.

    `populate` maps every page now, which is much quicker than a fault for each.
    """
    contents = tensorfile.read_header(path)
    with open(path, "rb") as file:
        flags = mmap.MAP_SHARED | populate * getattr(mmap, "MAP_POPULATE", 0)
        mapped = mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ)
    return mapped, {
        name: np.ndarray(at.shape, WEIGHT_TYPES[at.dtype], mapped, at.offset)
        if at.dtype in WEIGHT_TYPES
        else at.dtype
        for name, at in contents.tensors.items()
    }


class Checkpoint:
    def __init__(self, folder: Path, *, write_caches: bool) -> None:
        self.folder = folder
        self.write_caches = write_caches
        self._files = hub.weight_files(folder)
        if not self._files:
            raise ModelError(
                f"{folder} has no {hub.WEIGHTS} or {hub.WEIGHTS_INDEX}; other formats are not read"
            )
        self._tensors: dict[str, NDArray[Any] | str] = {}
        self._maps: list[mmap.mmap] = []
        try:
            for mapped, tensors in map(map_tensors, self._files):
                self._maps.append(mapped)
                self._tensors |= tensors
        except (OSError, InvalidInput) as error:
            raise ModelError(f"cannot read the weights: {error}") from None
        self.unread = set(self._tensors)
        self.always_used_bytes = 0

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> NDArray[Any]:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise ModelError(f"the checkpoint lacks tensor {name}")
        if isinstance(tensor, str):
            raise ModelError(f"tensor {name} has type {tensor}; quantised checkpoints are not supported")
        if tensor.shape != shape:
            raise ModelError(f"tensor {name} has shape {tensor.shape}, but config.json implies {shape}")
        self.unread.discard(name)
        return tensor

    def release_pages(self) -> None:
        """What was read so far stops counting as this process's memory. It is read again if needed."""
        for mapped in self._maps:
            mapped.madvise(mmap.MADV_DONTNEED)

    @cached_property
    def digest(self) -> str:
        """Of all weight bytes, and of nothing else: a moved checkpoint keeps it."""
        digests = [caches.remembered_digest(file, remember=self.write_caches) for file in self._files]
        return xxhash.xxh3_128_hexdigest(" ".join(digests).encode())
