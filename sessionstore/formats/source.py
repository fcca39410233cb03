"""What every file format gives a reader, and gets from a writer."""

import abc
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from sessionstore.errors import InvalidInput
from sessionstore.store.blocks import byte_view
from sessionstore.store.files import disk, layout
from sessionstore.store.geometry import Geometry, State
from sessionstore.store.results import Message

Chunks = Iterator[tuple[int, int, State]]
"""Runs of rows in order: start, stop, and arrays of just those rows, which the next run overwrites."""

UNNAMED = "a file that does not name its model"

_CHUNK_BYTES = 64 * 2**20


def chunk_tokens(geometry: Geometry) -> int:
    """Whole segments, and at least two of them, which the store then moves on two threads."""
    segment = layout.segment_tokens(geometry)
    return segment * max(2, _CHUNK_BYTES // (segment * max(1, geometry.bytes_per_token)))


class Source(abc.ABC):
    """An open file. Making one reads only its header; `check` says whether that can be believed."""

    fields: dict[str, int | str]
    """The header, for people."""
    expected_size: int

    # Set by `check`:
    geometry: Geometry
    tokens: list[int]
    length: int
    """How many of the tokens have rows."""
    metadata: dict[str, Any]
    messages: list[Message] | None = None
    vocabulary: int | None = None
    warning = ""
    checkpoint_sizes: Mapping[int, int] = {}
    """The bytes of each checkpoint in the file, by position."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self.descriptor = descriptor
        self.size = disk.size(descriptor) or 0

    @abc.abstractmethod
    def check(self) -> None:
        """Raises InvalidInput, naming the field, before any allocation that the file's size does not justify."""

    @abc.abstractmethod
    def read(self, start: int, stop: int, into: list[NDArray[Any]]) -> None:
        """Fill one contiguous array for each plane with these positions' rows."""

    def checkpoint(self, position: int) -> State:
        self.refuse("it holds no checkpoints")

    def chunks(self, stop: int) -> Chunks:
        step = chunk_tokens(self.geometry)
        buffers = self.geometry.allocate(min(step, stop))
        for start in range(0, stop, step):
            state = {name: rows[: stop - start] for name, rows in buffers.items()}
            self.read(start, min(start + step, stop), list(state.values()))
            yield start, min(start + step, stop), state

    def refuse(self, cause: str) -> NoReturn:
        raise InvalidInput(f"{self.path}: {cause}")

    def fill(self, offset: int, array: NDArray[Any]) -> NDArray[Any]:
        try:
            disk.read(self.descriptor, [byte_view(array)], offset)
        except EOFError:
            self.refuse(f"the file is cut short: it ends before byte {offset + array.nbytes:,}")
        return array

    def take(self, offset: int, size: int) -> bytes:
        return self.fill(offset, np.empty(size, np.uint8)).tobytes()


def write_at(descriptor: int, offset: int, data: bytes | NDArray[Any]) -> None:
    disk.write(descriptor, [memoryview(data) if isinstance(data, bytes) else byte_view(data)], offset)


def require_float_rows(geometry: Geometry, format_name: str) -> None:
    """Rows alone, of types that float32 holds exactly."""
    if geometry.checkpointed:
        raise InvalidInput(f"{format_name} cannot hold this model's checkpoints; use safetensors")
    for plane in geometry.planes:
        if plane.dtype not in ("float32", "float16", "bfloat16"):
            raise InvalidInput(f"{format_name} holds float32, but plane {plane.name} has dtype {plane.dtype}")
