"""Our own exports: a whole session as one safetensors file, or its transcript as JSON."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from sessionstore.common import tensorfile
from sessionstore.errors import InvalidInput
from sessionstore.formats.source import Chunks, Source, write_at
from sessionstore.store import tokens
from sessionstore.store.blocks import byte_view
from sessionstore.store.files.layout import CHECKSUM_BYTES, CHECKSUM_TENSOR, TOKENS_TENSOR
from sessionstore.store.files.rows import BATCH_BYTES
from sessionstore.store.geometry import Geometry, Shapes, State, numpy_dtype, size_of
from sessionstore.store.results import Message, Session
from sessionstore.store.transcript import Transcript, has_guessed_ends, metadata_text, without_positions

SESSION_FORMAT = "sessionstore-session-1"
TRANSCRIPT_FORMAT = "sessionstore-transcript-1"
MAX_TRANSCRIPT_BYTES = 256 * 2**20


def _record(session: Session) -> dict[str, Any]:
    return {
        "name": session.name,
        "model": session.model,
        "messages": [_within(message, len(session.tokens)) for message in session.messages],
        "metadata": session.metadata,
        "geometry": json.loads(session.geometry.to_json()),
    }


def _within(message: Message, length: int) -> Message:
    """A save of fewer ids, or a repair, leaves messages whose `end` no longer names a position."""
    return without_positions(message) if message.get("end", 0) > length else message


def _tensor_shapes(geometry: Geometry, count: int, rows: int, checkpoints: Mapping[int, Shapes]) -> Shapes:
    shapes: Shapes = {TOKENS_TENSOR: ("int32", (count,))}
    shapes |= {plane.name: (plane.dtype, (rows, *plane.shape)) for plane in geometry.planes}
    for position, arrays in checkpoints.items():
        shapes |= {_checkpoint_tensor(position, name): shape for name, shape in arrays.items()}
    return shapes | {CHECKSUM_TENSOR: ("uint8", (CHECKSUM_BYTES,))}


def _checkpoint_tensor(position: int, name: str) -> str:
    return f"__checkpoint__.{position}.{name}"


def _checksum(head: bytes, tensors: Iterable[xxhash.xxh3_128]) -> bytes:
    """Planes are written side by side, a run of tokens at a time, so each tensor has a digest of its own."""
    return xxhash.xxh3_128_digest(head + b"".join(tensor.digest() for tensor in tensors))


def write_transcript(descriptor: int, session: Session) -> None:
    fields = {"format": TRANSCRIPT_FORMAT, **_record(session), "tokens": session.tokens}
    lines = [
        f" {json.dumps(key)}: {json.dumps(value, ensure_ascii=False, indent=2 if key == 'messages' else None)}"
        for key, value in fields.items()
    ]
    write_at(descriptor, 0, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def write_session(
    descriptor: int,
    session: Session,
    chunks: Chunks,
    checkpoints: Mapping[int, Shapes],
    read_checkpoint: Callable[[int], State],
) -> None:
    planes = session.geometry.planes
    shapes = _tensor_shapes(session.geometry, len(session.tokens), session.cached_tokens, checkpoints)
    header, placed = tensorfile.make_header(
        shapes, {"format": SESSION_FORMAT, "session": json.dumps(_record(session))}
    )
    if len(header) > tensorfile.MAX_HEADER_BYTES:
        raise InvalidInput("the messages are too long for a safetensors header; export them as JSON")
    head, digests = header + tokens.pack(session.tokens), [xxhash.xxh3_128() for _ in planes]
    write_at(descriptor, 0, head)
    for start, _, state in chunks:
        for plane, digest in zip(planes, digests, strict=True):
            digest.update(byte_view(state[plane.name]))
            write_at(descriptor, placed[plane.name].offset + start * plane.row_bytes, state[plane.name])
    for position in checkpoints:
        for name, array in read_checkpoint(position).items():
            digests.append(xxhash.xxh3_128(byte_view(array)))
            write_at(descriptor, placed[_checkpoint_tensor(position, name)].offset, array)
    write_at(descriptor, placed[CHECKSUM_TENSOR].offset, _checksum(head, digests))


class _OwnFile(Source):
    def _take_record(self, record: Any, ids: Any) -> None:
        try:
            self.geometry = Geometry.from_json(json.dumps(record["geometry"]), label=record["model"])
            self.tokens = tokens.unpack(tokens.pack(ids))
            self.messages, self.metadata = record["messages"], record["metadata"]
            Transcript(record["messages"], len(self.tokens)).check_new(0, b"")
            metadata_text(self.metadata)
            if has_guessed_ends(self.geometry.model, self.metadata):
                self.messages = list(map(without_positions, record["messages"]))
        except KeyError as error:
            self.refuse(f"field {error} is missing")
        except (ValueError, TypeError, RecursionError) as error:
            self.refuse(str(error))
        self.fields |= {
            "model": self.geometry.label,
            "identity": self.geometry.model,
            "tokens": len(self.tokens),
            "messages": len(record["messages"]),
        }

    def _parsed(self, text: str | bytes) -> Any:
        try:
            return json.loads(text)  # Given bytes, json detects a BOM and UTF-16.
        except (ValueError, RecursionError) as error:
            self.refuse(f"its JSON cannot be read: {error}")


class TranscriptFile(_OwnFile):
    def __init__(self, path: Path, descriptor: int) -> None:
        super().__init__(path, descriptor)
        self.fields, self.expected_size, self.length = {"format": TRANSCRIPT_FORMAT}, self.size, 0

    def check(self) -> None:
        if self.size > MAX_TRANSCRIPT_BYTES:
            self.refuse(f"a transcript may have {MAX_TRANSCRIPT_BYTES:,} bytes at most")
        record = self._parsed(self.take(0, self.size))
        if not isinstance(record, dict) or record.get("format") != TRANSCRIPT_FORMAT:
            self.refuse(f"this JSON lacks format = {TRANSCRIPT_FORMAT!r}, so it is no export of a session")
        self._take_record(record, record.get("tokens"))

    def read(self, start: int, stop: int, into: list[NDArray[Any]]) -> None:
        self.refuse("a transcript holds no state")


class SessionFile(_OwnFile):
    def __init__(self, path: Path, descriptor: int, contents: tensorfile.Contents) -> None:
        super().__init__(path, descriptor)
        self._contents = contents
        self.fields, self.expected_size = {"format": SESSION_FORMAT}, contents.size

    def check(self) -> None:
        tensors = self._contents.tensors
        if self.size != self.expected_size:
            self.refuse(f"its size is {self.size:,} bytes, but its header describes {self.expected_size:,}")
        ids = tensors.get(TOKENS_TENSOR)
        if ids is None or ids.dtype != "int32" or ids.size > tokens.MAX_TOKENS * tokens.ID_BYTES:
            self.refuse(f"tensor {TOKENS_TENSOR} is missing or wrong")
        head = self.take(0, ids.offset + ids.size)
        self._take_record(
            self._parsed(self._contents.metadata.get("session", "{}")), tokens.unpack(head[ids.offset :])
        )
        found: Shapes = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        self._checkpoints = _checkpoints_among(found) if self.geometry.checkpointed else {}
        if self.geometry.checkpointed:
            self.length = max(self._checkpoints, default=0)
        else:
            first = tensors.get(self.geometry.planes[0].name)
            self.length = first.shape[0] if first and first.shape else 0
        expected = _tensor_shapes(self.geometry, len(self.tokens), self.length, self._checkpoints)
        if self.length > len(self.tokens) or found != expected:
            self.refuse("its tensors disagree with its geometry")
        self.fields["cached tokens"] = self.length
        self.checkpoint_sizes = {position: size_of(shapes) for position, shapes in self._checkpoints.items()}
        if self._checkpoints:
            self.fields["checkpoints"] = ", ".join(map(str, self._checkpoints))
        digests = [
            self._digest(tensors[name]) for name in expected if name not in (TOKENS_TENSOR, CHECKSUM_TENSOR)
        ]
        if _checksum(head, digests) != self.take(tensors[CHECKSUM_TENSOR].offset, CHECKSUM_BYTES):
            self.refuse("it fails its checksum; copy it again")

    def _digest(self, tensor: tensorfile.Tensor) -> xxhash.xxh3_128:
        digest, buffer = xxhash.xxh3_128(), np.empty(min(BATCH_BYTES, tensor.size), np.uint8)
        for done in range(0, tensor.size, BATCH_BYTES):
            digest.update(self.fill(tensor.offset + done, buffer[: tensor.size - done]).data)
        return digest

    def read(self, start: int, stop: int, into: list[NDArray[Any]]) -> None:
        for plane, rows in zip(self.geometry.planes, into, strict=True):
            self.fill(self._contents.tensors[plane.name].offset + start * plane.row_bytes, rows)

    def checkpoint(self, position: int) -> State:
        return {
            name: self.fill(
                self._contents.tensors[_checkpoint_tensor(position, name)].offset,
                np.empty(shape, numpy_dtype(dtype)),
            )
            for name, (dtype, shape) in self._checkpoints[position].items()
        }


def _checkpoints_among(tensors: Shapes) -> dict[int, Shapes]:
    found: dict[int, Shapes] = {}
    for name, (dtype, shape) in tensors.items():
        parts = re.fullmatch(r"__checkpoint__\.([1-9][0-9]{0,8})\.(.+)", name)
        if parts and dtype in tensorfile.DTYPES:
            found.setdefault(int(parts[1]), {})[parts[2]] = dtype, shape
    return found
