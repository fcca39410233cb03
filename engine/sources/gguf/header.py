"""A GGUF file's keys and tensors. Every count is checked against a limit and the file's size before it is used."""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from sessionstore.engine.kernels import blocks
from sessionstore.errors import ModelError

MAX_HEADER_BYTES = 128 * 2**20
MAX_ENTRIES = 2**16
"""Of keys, and of tensors."""
MAX_STRINGS = 2**21
"""In all lists together. Gemma 4's tokens and merges are 777,000."""
MAX_LIST = 2**21

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _LIST = 8, 9
_LENGTH = struct.Struct("<Q")
_MAX_AXES = 4

# fmt: off
_TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4",
}
# fmt: on
TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(np.uint16),
    **blocks.RECORDS,
}


class Header(NamedTuple):
    keys: dict[str, Any]
    """A list of numbers is an array."""
    tensors: dict[str, NDArray[Any] | str]
    """Each as a read-only view, or just its type's name if that is none of TYPES."""
    parameters: int


def read_header(memory: mmap.mmap, path: Path) -> Header:
    reader = _Reader(memory, path)
    if memory[:4] != b"GGUF":
        raise ModelError(f"{path} is not a GGUF file: it begins with {memory[:16]!r}")
    _, version = reader.number("I"), reader.number("I")
    if version not in (2, 3):
        kind = "is big-endian" if version and not version & 0xFFFF else f"has GGUF version {version}"
        raise ModelError(f"{path} {kind}; versions 2 and 3 are read, little-endian")
    tensor_count, key_count = reader.count("tensors", MAX_ENTRIES), reader.count("keys", MAX_ENTRIES)
    keys = {reader.string(): reader.value() for _ in range(key_count)}
    entries = {reader.string(): reader.tensor() for _ in range(tensor_count)}
    if (len(keys), len(entries)) != (key_count, tensor_count):
        reader.fail("it has a name twice")
    alignment = keys.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 4 or alignment & (alignment - 1):
        reader.fail(f"its alignment is {alignment!r:.40}")
    tensors: dict[str, NDArray[Any] | str] = {}
    start = end = reader.position + -reader.position % alignment
    for name, (offset, kind, shape) in sorted(entries.items(), key=lambda entry: entry[1]):
        if kind not in TYPES:
            tensors[name] = kind
            continue
        record = blocks.TYPES.get(TYPES[kind])
        records, rest = divmod(shape[-1], record.values if record else 1)
        if rest or not all(shape) or offset % alignment or start + offset < end:
            reader.fail(
                f"tensor {name!r:.80} cannot have the type {kind} and the shape {shape} at byte {offset:,}"
            )
        end = start + offset + math.prod(shape[:-1]) * records * TYPES[kind].itemsize
        if end > len(memory):
            reader.fail(f"tensor {name!r:.80} would end at byte {end:,} of {len(memory):,}")
        tensors[name] = np.ndarray((*shape[:-1], records), TYPES[kind], memory, start + offset)
    return Header(keys, tensors, sum(math.prod(shape) for *_, shape in entries.values()))


class _Reader:
    def __init__(self, memory: mmap.mmap, path: Path) -> None:
        self._memory, self._path, self._end = memory, path, min(len(memory), MAX_HEADER_BYTES)
        self.position, self._strings_left = 0, MAX_STRINGS

    def fail(self, cause: str) -> NoReturn:
        raise ModelError(f"{self._path} is cut short or damaged: {cause}")

    def _pass_over(self, size: int) -> int:
        """Returns where those bytes begin."""
        self.position += size
        if self.position > self._end:
            edge = "the file's end" if self.position > len(self._memory) else "the limit"
            self.fail(f"its header goes on to byte {self.position:,}, past {edge} at {self._end:,}")
        return self.position - size

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._memory, self._pass_over(struct.calcsize(f"<{code}")))[0]

    def count(self, of_what: str, limit: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            self.fail(f"it claims {count:,} {of_what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """A start waits for this loop over a vocabulary, so it makes no call of ours."""
        memory, end, last, length_at, found = self._memory, self.position, self._end, _LENGTH.unpack_from, []
        for _ in range(count):
            start = end + 8
            end = start + (length_at(memory, end)[0] if start <= last else 0)
            if end > last:
                break
            found.append(memory[start:end].decode(errors="replace"))
        self._pass_over(end - self.position)
        return found

    def value(self) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            return self.string()
        if kind != _LIST:
            return self.number(self._code_of(kind))
        kind = self.number("I")
        if kind == _STRING:
            count = self.count("more strings", self._strings_left)
            self._strings_left -= count
            return self._strings(count)
        dtype, count = np.dtype(f"<{self._code_of(kind)}"), self.count("numbers in a list", MAX_LIST)
        return np.ndarray(count, dtype, self._memory, self._pass_over(count * dtype.itemsize))

    def _code_of(self, kind: int) -> str:
        if kind not in _NUMBERS:
            self.fail(f"a value before byte {self.position:,} has the unknown type {kind}")
        return _NUMBERS[kind]

    def tensor(self) -> tuple[int, str, tuple[int, ...]]:
        """Its offset, its type, and its shape in NumPy's order."""
        shape = [self.number("Q") for _ in range(self.count("axes", _MAX_AXES, "I"))]
        kind = self.number("I")
        return self.number("Q"), _TYPE_NAMES.get(kind, f"number {kind}"), tuple(reversed(shape)) or (1,)
