"""The remote's objects: their folders and their bytes. See docs/format.md.

Everything that goes into the bucket is sealed, and what does not open counts as absent.
"""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
import zstandard

from sessionstore.errors import RemoteError
from sessionstore.remote.bucket import MAX_OBJECT_BYTES, Bucket, each, outcome
from sessionstore.remote.cipher import OVERHEAD, Key
from sessionstore.store import tokens
from sessionstore.store.blocks import byte_view
from sessionstore.store.catalogue import versions
from sessionstore.store.catalogue.pieces import Kind, Piece
from sessionstore.store.catalogue.remote_log import Settings
from sessionstore.store.catalogue.remote_state import Record
from sessionstore.store.files.rows import PlaneRows
from sessionstore.store.geometry import Geometry, State, numpy_dtype, shapes_of
from sessionstore.store.transcript import Transcript, has_guessed_ends, without_positions

FORMAT = 2
MARKER = "sessionstore"
LOG, SNAPSHOTS, DELETES, TRANSCRIPTS, STATE = "log", "snapshots", "deletes", "transcripts", "state"
MAX_PLAIN_BYTES = MAX_OBJECT_BYTES - OVERHEAD
# An earlier release that is still running cannot open what is sealed with this. So it looks at the marker, and stops.
_DOCUMENT = b"format 2"


class Vault:
    """A bucket and its key."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.key = Key(Path(settings.key_file))
        self.bucket = Bucket(settings.url)
        self._format = FORMAT

    def write(self, objects: Mapping[str, bytes]) -> None:
        if self._format < FORMAT:
            outcome(self.bucket.put(MARKER, self.key.seal(MARKER, packed({"format": FORMAT}))))
            self._format = FORMAT
        each(lambda name: self.bucket.put(name, self.key.seal(name, objects[name], _DOCUMENT)), objects)

    def read(self, names: Sequence[str]) -> dict[str, Any]:
        """The documents that are there and sound."""
        documents = {}
        for name, sealed in zip(names, each(self.bucket.get, names), strict=True):
            if plain := sealed and self.key.open(name, sealed, _DOCUMENT):
                documents[name] = json.loads(zstandard.decompress(plain))
            elif plain := sealed and self.key.open(name, sealed):
                documents[name] = _from_format_1(name, json.loads(zstandard.decompress(plain)))
        return documents

    def found(self) -> None:
        """Of two boards that both find the place empty, the first one's key holds."""
        sealed = self.key.seal(MARKER, packed({"format": FORMAT}))
        outcome(self.bucket.put(MARKER, sealed, only_if_absent=True))

    def require_ours(self, seconds: float | None = None) -> None:
        """An unmounted folder or an emptied bucket must not pass for a remote that has lost everything."""
        url, sealed = self.settings.url, outcome(self.bucket.get(MARKER), seconds)
        if sealed is None:
            raise RemoteError(
                f"there is no remote at {url}; if it is gone for good, `remote connect` fills it again"
            )
        if (plain := self.key.open(MARKER, sealed)) is None:
            raise RemoteError(f"the key in {self.settings.key_file} does not open the remote {url}")
        if (found := json.loads(zstandard.decompress(plain))["format"]) > FORMAT:
            raise RemoteError(
                f"{url} has format {found}, and this sessionstore reads up to {FORMAT}; upgrade it"
            )
        self._format = found


def beside(name: str, kind: str) -> str:
    """An entry, its snapshot and the copy of its deletes differ only in their folder."""
    return f"{kind}/{name.partition('/')[2]}"


def packed(document: object) -> bytes:
    return zstandard.compress(json.dumps(document, separators=(",", ":")).encode())


def place_of(record: Record, geometry: Geometry, prefix_hash: bytes) -> bytes:
    """A reader hashes the ids before it from its own request, so an object opens only where it belongs."""
    return json.dumps(
        [geometry.fingerprint, record.owner, record.start, record.stop, prefix_hash.hex()]
    ).encode()


def pack_rows(own_ids: bytes, rows: PlaneRows) -> bytes:
    """The bytes of a segment, before they are sealed."""
    return b"".join([own_ids, *rows.chunks(rows.start, rows.start + tokens.count(own_ids))])


def unpack_rows(data: bytes, geometry: Geometry, record: Record) -> tuple[bytes, PlaneRows]:
    """The ids and the rows, which stay where they are in `data`."""
    count = record.stop - record.start
    shapes = {plane.name: (plane.dtype, (count, *plane.shape)) for plane in geometry.planes}
    arrays = _arrays(data, count * tokens.ID_BYTES, shapes)
    return tokens.cut(data, 0, count), PlaneRows(geometry, list(arrays.values()), record.start)


def pack_checkpoint(arrays: State) -> bytes:
    parts = (byte_view(np.ascontiguousarray(array)) for array in arrays.values())
    return b"".join([json.dumps(shapes_of(arrays)).encode(), b"\n", *parts])


def unpack_checkpoint(data: bytes) -> State:
    end = data.index(b"\n")
    return _arrays(data, end + 1, json.loads(data[:end]))


def _arrays(data: bytes, offset: int, shapes: dict[str, tuple[str, tuple[int, ...]]]) -> State:
    arrays = {}
    for name, (kind, shape) in shapes.items():
        arrays[name] = np.frombuffer(data, numpy_dtype(kind), math.prod(shape), offset).reshape(shape)
        offset += arrays[name].nbytes
    return arrays


def _from_format_1(name: str, document: dict[str, Any]) -> dict[str, Any]:
    """An object of the first format as today's. The first board that takes a session sends it anew."""
    return _format_1_transcript(name, document) if "messages" in document else _format_1_entry(document)


def _format_1_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """A tombstone without a version stood for a user's anonymous state. Their sessions had tombstones of their own."""
    return {
        "pieces": [_format_1_piece(*head) for head in entry["heads"]],
        "tombstones": [(*tombstone[:3], None) for tombstone in entry["tombstones"] if tombstone[2]],
        "erasures": [(*tombstone[:2], True) for tombstone in entry["tombstones"] if not tombstone[2]],
        "state": [(*record[:-1], "[]", record[-1]) for record in entry["state"]],
        "covers_all": bool(entry["covers"]),
    } | {key: entry[key] for key in ("geometries", "removed", "lost", "covers")}


def _format_1_transcript(name: str, document: dict[str, Any]) -> dict[str, Any]:
    """Only the log said which version it is. Without that, it is the first one of a conversation of its own."""
    version = f'{{"{xxhash.xxh3_64_hexdigest(name.encode())[:12]}":1}}'
    if has_guessed_ends(json.loads(document["geometry"])["model"], json.loads(document["metadata"])):
        document = document | {"messages": list(map(without_positions, document["messages"]))}
    hashes = tokens.token_hash(base64.b64decode(document["ids"])), Transcript(document["messages"], 0).digest
    return document | {
        "piece": _format_1_piece(name, name.rpartition("/")[2], version, document["used_at"], 0, False),
        "known_erasures": "[]",
        "hashes": [digest.hex() for digest in hashes],
    }


def _format_1_piece(
    name: str, conversation: str, version: str, used_at: float, size: int, is_lost: bool
) -> Piece:
    depth = versions.depth(version)
    return Piece(
        name, conversation, "", Kind.FORMAT_1, version, depth, 0, 0, 0, 0, "", used_at, size, is_lost
    )
