"""Read the objects of a remote's first format as today's. The first board that takes a session sends it anew."""

import base64
from typing import Any

import xxhash

from sessionstore.store import tokens
from sessionstore.store.catalogue import versions
from sessionstore.store.catalogue.pieces import Kind, Piece
from sessionstore.store.transcript import Transcript


def upgraded(name: str, document: dict[str, Any]) -> dict[str, Any]:
    return _transcript(name, document) if "messages" in document else _entry(document)


def _entry(entry: dict[str, Any]) -> dict[str, Any]:
    """A tombstone without a version stood for a user's anonymous state. Their sessions had tombstones of their own."""
    return {
        "pieces": [_piece(*head) for head in entry["heads"]],
        "tombstones": [(*tombstone[:3], None) for tombstone in entry["tombstones"] if tombstone[2]],
        "erasures": [(*tombstone[:2], True) for tombstone in entry["tombstones"] if not tombstone[2]],
        "state": [(*record[:-1], "[]", record[-1]) for record in entry["state"]],
        "covers_all": bool(entry["covers"]),
    } | {key: entry[key] for key in ("geometries", "removed", "lost", "covers")}


def _transcript(name: str, document: dict[str, Any]) -> dict[str, Any]:
    """Only the log said which version it is. Without that, it is the first one of a conversation of its own."""
    version = f'{{"{xxhash.xxh3_64_hexdigest(name.encode())[:12]}":1}}'
    hashes = tokens.token_hash(base64.b64decode(document["ids"])), Transcript(document["messages"], 0).digest
    return document | {
        "piece": _piece(name, name.rpartition("/")[2], version, document["used_at"], 0, False),
        "known_erasures": "[]",
        "hashes": [digest.hex() for digest in hashes],
    }


def _piece(name: str, conversation: str, version: str, used_at: float, size: int, is_lost: bool) -> Piece:
    depth = versions.depth(version)
    return Piece(
        name, conversation, "", Kind.FORMAT_1, version, depth, 0, 0, 0, 0, "", used_at, size, is_lost
    )
