"""Colibrì's conversations of MLA state, a record a token: COLIKV1 in float32, COLIKV2 in 8-bit floats."""

import functools
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessionstore.common import checks
from sessionstore.errors import InvalidInput
from sessionstore.formats.source import UNNAMED, Chunks, Source, require_float_rows, write_at
from sessionstore.store import tokens
from sessionstore.store.geometry import Geometry

MAGIC = b"COLIKV"

_HEADER = struct.Struct("<8s8i")
_FLOAT32, _FLOAT8, _ROTATED = b"COLIKV1\0", b"COLIKV2\0", b"COLIKV3\0"
_BATCH_BYTES = 2**21  # Records are taken apart while they lie in a core's cache.


class _Header(NamedTuple):
    magic: bytes
    layers: int
    kv_lora: int
    qk_rope: int
    index_width: int
    index_layers: int
    vocabulary: int
    records: int
    format_tag: int

    @property
    def record_bytes(self) -> int:
        values = self.kv_lora + self.qk_rope
        layer = values + 8 if self.magic == _FLOAT8 else 4 * values
        return tokens.ID_BYTES + self.layers * layer + 4 * self.index_layers * self.index_width

    def offset(self, record: int) -> int:
        return _HEADER.size + record * self.record_bytes

    @property
    def batch(self) -> int:
        return max(1, _BATCH_BYTES // self.record_bytes)


@functools.cache
def _float8_values() -> NDArray[np.float32]:
    import ml_dtypes

    return np.asarray(np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn), np.float32)


class ColibriFile(Source):
    def __init__(self, path: Path, descriptor: int) -> None:
        super().__init__(path, descriptor)
        self._header = header = _Header._make(_HEADER.unpack(self.take(0, _HEADER.size)))
        numbers = {name.replace("_", " "): getattr(header, name) for name in header._fields[1:]}
        self.fields = {
            "format": "Colibrì conversation",
            "magic": ascii(header.magic.rstrip(b"\0"))[2:-1],
            **numbers,
        }
        self.expected_size = header.offset(header.records)

    def check(self) -> None:
        header = self._header
        if header.magic == _ROTATED:
            self.refuse(
                "COLIKV3 holds rotated codes of 2 to 6 bits, and is not supported; save as COLIKV1 or COLIKV2"
            )
        if header.magic not in (_FLOAT32, _FLOAT8):
            self.refuse(f"magic {self.fields['magic']} is unknown; COLIKV1 and COLIKV2 are supported")
        if header.format_tag != (header.magic == _FLOAT8):
            self.refuse(f"format tag {header.format_tag} disagrees with magic {self.fields['magic']}")
        try:
            checks.integer(header.records, "the count of records", high=tokens.MAX_TOKENS)
            checks.integer(header.index_width, "the index width", low=int(header.index_layers > 0))
            self.vocabulary = checks.integer(header.vocabulary, "the vocabulary", low=1)
            # Which layers have an index is in the model's config, not here.
            indexed = range(
                checks.integer(header.index_layers, "the count of index layers", high=max(0, header.layers))
            )
            self.geometry = Geometry.mla(
                UNNAMED,
                layers=header.layers,
                kv_lora=header.kv_lora,
                qk_rope=header.qk_rope,
                index_dim=header.index_width,
                index_layers=indexed,
            )
            # Bytes after the counted records are normal: a rewind only lowers the count.
            self.length = min(header.records, (self.size - _HEADER.size) // header.record_bytes)
            self.tokens = [
                checks.integer(
                    int.from_bytes(self.take(header.offset(at), 4), "little", signed=True),
                    f"the id in record {at}",
                    high=header.vocabulary - 1,
                )
                for at in range(self.length)
            ]
        except InvalidInput as error:
            self.refuse(str(error))
        if self.length < header.records:
            self.warning = (
                f"the file is cut short: {self.length:,} of its {header.records:,} records are complete"
            )
        self.metadata = {"vocabulary": header.vocabulary, "colibri_index_width": header.index_width}

    def read(self, start: int, stop: int, into: list[NDArray[Any]]) -> None:
        header = self._header
        for first in range(start, stop, header.batch):
            count = min(header.batch, stop - first)
            records = self.fill(header.offset(first), np.empty((count, header.record_bytes), np.uint8))
            at = tokens.ID_BYTES
            for plane, array in enumerate(into):
                rows, width = array[first - start : first - start + count], array.shape[1]
                if header.magic == _FLOAT8 and plane < 2 * header.layers:
                    scales = records[:, at + width : at + width + 4].copy().view("<f4")
                    with np.errstate(all="ignore"):
                        np.multiply(_float8_values()[records[:, at : at + width]], scales, out=rows)
                    at += width + 4
                else:
                    rows.view(np.uint8)[...] = records[:, at : at + 4 * width]
                    at += 4 * width


def write(
    descriptor: int,
    geometry: Geometry,
    ids: list[int],
    chunks: Chunks,
    vocabulary: int | None,
    index_width: int,
) -> None:
    """COLIKV1. `index_width` counts only where no layer has an index."""
    require_float_rows(geometry, "Colibrì's format")
    kinds = [plane.name.partition(".")[0] for plane in geometry.planes]
    shapes = {(kind, plane.shape) for kind, plane in zip(kinds, geometry.planes, strict=True)}
    layers, indexed = kinds.count("latent"), kinds.count("index")
    widths = {kind: shape[0] for kind, shape in shapes if len(shape) == 1}
    if not layers or kinds != ["latent", "rope"] * layers + ["index"] * indexed or len(widths) != len(shapes):
        raise InvalidInput(f"Colibrì's format holds MLA state, not planes like {geometry.planes[0].name}")
    if vocabulary is None:
        raise InvalidInput(
            "Colibrì's format needs the size of the vocabulary, which this session lacks; give it (--vocabulary)"
        )
    checks.integer(vocabulary, "the vocabulary", low=max(ids) + 1, high=tokens.MAX_ID)
    index_width = checks.integer(widths.get("index", index_width), "the index width", high=tokens.MAX_ID)
    header = _Header(
        _FLOAT32, layers, widths["latent"], widths["rope"], index_width, indexed, vocabulary, len(ids), 0
    )
    write_at(descriptor, 0, _HEADER.pack(*header))
    for start, stop, state in chunks:
        for first in range(start, stop, header.batch):
            last = min(stop, first + header.batch)
            parts = [
                rows[first - start : last - start].astype("<f4", copy=False).view("<i4")
                for rows in state.values()
            ]
            write_at(
                descriptor,
                header.offset(first),
                np.hstack([np.array(ids[first:last], "<i4")[:, None], *parts]),
            )
