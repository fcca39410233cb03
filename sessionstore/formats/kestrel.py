"""Kestrel-LLM's snapshots of grouped-query state: version 1 in float32, version 2 in int8 with scales."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessionstore.common import checks
from sessionstore.errors import InvalidInput
from sessionstore.formats.source import UNNAMED, Chunks, Source, require_float_rows, write_at
from sessionstore.store import tokens
from sessionstore.store.geometry import Geometry

MAGIC = b"VKLV"
DEFAULT_BLOCK = 32

_HEADER = struct.Struct("<4s7IQ24s")
_HASH_START = 1469598103934665603  # FNV-1a's own start value has one digit more
_HASH_PRIME = 1099511628211


class _Header(NamedTuple):
    magic: bytes
    version: int
    layers: int
    kv_heads: int
    head_width: int
    block: int
    tokens: int
    row_width: int
    token_hash: int
    reserved: bytes = bytes(24)

    @property
    def layer_bytes(self) -> int:
        """Of one token."""
        return 8 * self.row_width if self.version == 1 else 2 * self.row_width + 8 * self.kv_heads

    @property
    def record(self) -> np.dtype[Any]:
        """Version 2: one token of one layer. A value is its code times its head's scale, over 127."""
        return np.dtype(
            [("codes", "i1", (2, self.kv_heads, self.head_width)), ("scales", "<f4", (2, self.kv_heads, 1))]
        )

    def layer_offset(self, layer: int) -> int:
        return _HEADER.size + self.tokens * (tokens.ID_BYTES + layer * self.layer_bytes)

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, slice, int]]:
        """Version 1: each run's plane, its rows counted from `start`, and its offset. A block's keys come first."""
        row = 4 * self.row_width
        for layer in range(self.layers):
            for block in range(start - start % self.block, stop, self.block):
                first, rows = max(start, block), min(self.block, self.tokens - block)
                keys = self.layer_offset(layer) + (block + first) * row
                own = slice(first - start, min(stop, block + rows) - start)
                yield 2 * layer, own, keys
                yield 2 * layer + 1, own, keys + rows * row


def token_hash(ids: bytes) -> int:
    value = _HASH_START
    for byte in ids:
        value = (value ^ byte) * _HASH_PRIME & 0xFFFF_FFFF_FFFF_FFFF
    return value


def file_name(ids: list[int]) -> str:
    """The name that Kestrel looks for."""
    return f"kv_{token_hash(tokens.pack(ids)):016x}.kv"


class KestrelFile(Source):
    def __init__(self, path: Path, descriptor: int) -> None:
        super().__init__(path, descriptor)
        self._header = header = _Header._make(_HEADER.unpack(self.take(0, _HEADER.size)))
        numbers = {name.replace("_", " "): getattr(header, name) for name in header._fields[1:8]}
        self.fields = {
            "format": "Kestrel snapshot",
            "magic": MAGIC.decode(),
            **numbers,
            "token hash": f"{header.token_hash:016x}",
        }
        self.expected_size = header.layer_offset(header.layers)

    def check(self) -> None:
        header = self._header
        if header.version not in (1, 2):
            self.refuse(f"version is {header.version}; Kestrel's versions 1 and 2 are supported")
        if header.kv_heads * header.head_width != header.row_width:
            self.refuse(
                f"{header.kv_heads:,} heads of {header.head_width:,} disagree with D = {header.row_width:,}"
            )
        if any(header.reserved):
            self.refuse("the reserved bytes 40 to 63 are not zero")
        try:
            checks.integer(header.block, "the block size", low=1)
            checks.integer(header.tokens, "the count of tokens", low=1, high=tokens.MAX_TOKENS)
            self.geometry = Geometry.gqa(
                UNNAMED, layers=header.layers, kv_heads=header.kv_heads, head_dim=header.head_width
            )
            if self.size != self.expected_size:
                raise InvalidInput(
                    f"its size is {self.size:,} bytes; a count of {header.tokens:,} needs {self.expected_size:,}"
                )
            self.tokens = tokens.unpack(self.take(_HEADER.size, header.tokens * tokens.ID_BYTES))
            computed = token_hash(tokens.pack(self.tokens))
        except InvalidInput as error:
            self.refuse(str(error))
        if computed != header.token_hash:
            self.refuse(f"the token hash is {header.token_hash:016x}, but the ids give {computed:016x}")
        self.length = header.tokens
        self.metadata = {"kestrel_block": header.block}

    def read(self, start: int, stop: int, into: list[NDArray[Any]]) -> None:
        header = self._header
        if header.version == 1:
            for plane, rows, offset in header.spans(start, stop):
                self.fill(offset, into[plane][rows])
            return
        records = np.empty(stop - start, header.record)
        for layer in range(header.layers):
            self.fill(header.layer_offset(layer) + start * records.itemsize, records)
            for part, values in enumerate(into[2 * layer : 2 * layer + 2]):
                with np.errstate(all="ignore"):
                    np.multiply(records["codes"][:, part], records["scales"][:, part], out=values)
                    values /= 127


def write(
    descriptor: int, geometry: Geometry, ids: list[int], chunks: Chunks, block: int, version: int
) -> None:
    require_float_rows(geometry, "Kestrel's format")
    layers, shape = len(geometry.planes) // 2, geometry.planes[0].shape
    if [(p.name, p.shape) for p in geometry.planes] != [
        (f"{part}.{n}", shape) for n in range(layers) for part in "kv"
    ] or len(shape) != 2:
        raise InvalidInput(
            f"Kestrel's format holds grouped-query keys and values, not planes like {geometry.planes[0].name}"
        )
    block, packed = checks.integer(block, "the block size", low=1, high=2**32 - 1), tokens.pack(ids)
    header = _Header(MAGIC, version, layers, *shape, block, len(ids), shape[0] * shape[1], token_hash(packed))
    write_at(descriptor, 0, _HEADER.pack(*header) + packed)
    for start, stop, state in chunks:
        planes = list(state.values())
        if version == 1:
            for plane, rows, offset in header.spans(start, stop):
                write_at(descriptor, offset, planes[plane][rows].astype(np.float32, copy=False))
            continue
        records = np.empty(stop - start, header.record)
        for layer in range(layers):
            values = np.stack(planes[2 * layer : 2 * layer + 2], axis=1).astype(np.float32)
            records["scales"] = scales = np.abs(values).max(axis=-1, keepdims=True)
            if not np.isfinite(scales).all():
                raise InvalidInput("version 2 of Kestrel's format cannot hold values that are not finite")
            records["codes"] = np.rint(values / np.where(scales > 0, scales, 1) * 127)
            write_at(
                descriptor, header.layer_offset(layer) + start * records.itemsize, records.view(np.uint8)
            )
