"""Describe sessions and the store. Nothing here changes anything or counts as use."""

import json
from dataclasses import replace
from typing import Any

from sessionstore.store import prefix, retention, tokens
from sessionstore.store.catalogue import geometries, ledger, sessions, views
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.catalogue.pool import Catalogue
from sessionstore.store.geometry import Geometry
from sessionstore.store.results import SegmentInfo, Session, SessionSummary, Stats

_COPIED = ("id", "name", "user", "length", "message_count", "revision", "last_use", "created_at", "used_at")


def session(db: Db, row: sessions.Row) -> Session:
    ids, geometry = sessions.read_ids(db, row.id), geometries.get(db, row.geometry)
    messages = sessions.read_messages(db, row.id)
    return Session(
        **_summary(db, row, geometry, ids), geometry=geometry, tokens=tokens.unpack(ids), messages=messages
    )


def summaries(catalogue: Catalogue, ids: list[int]) -> list[SessionSummary]:
    """Each page has a read of its own, since one long read would keep the WAL from being reused."""
    found = []
    known: dict[int, Geometry] = {}
    for first in range(0, len(ids), sessions.PAGE):
        with catalogue.read() as db:
            for row in sessions.with_ids(db, ids[first : first + sessions.PAGE]):
                if row.geometry not in known:
                    known[row.geometry] = geometries.get(db, row.geometry)
                found.append(
                    SessionSummary(**_summary(db, row, known[row.geometry], sessions.read_ids(db, row.id)))
                )
    return found


def _summary(db: Db, row: sessions.Row, geometry: Geometry, ids: bytes) -> dict[str, Any]:
    # This is a real lookup, since others may have stored these rows again after an eviction.
    path = prefix.walk(db, row.geometry, row.user, ids).sound()
    cached = prefix.resumable(db, path, row.user, ids)
    return {name: getattr(row, name) for name in _COPIED} | {
        "model": geometry.label,
        "fingerprint": geometry.fingerprint,
        "token_hash": row.token_hash.hex(),
        "cached_tokens": cached,
        "cached_bytes": cached * geometry.bytes_per_token + sum(found.size for found in path.checkpoints(db)),
        "metadata": json.loads(row.metadata),
        "pinned": bool(row.pinned),
        "outlived_delete": bool(row.outlived_delete),
    }


def segments_of_session(db: Db, row: sessions.Row) -> list[SegmentInfo]:
    path = prefix.walk(db, row.geometry, row.user, sessions.read_ids(db, row.id))
    stops = path.stops_by_segment()
    return [
        replace(
            info, checkpoints=tuple(found for found in info.checkpoints if found.position <= stops[info.id])
        )
        for info in views.segment_infos(db, user=row.user, ids=stops)
    ]


def stats(db: Db) -> Stats:
    usage, counters = views.usage(db), ledger.counters(db)
    written_today, is_spent = ledger.written_today(db)

    def group(kind: str) -> dict[str, int]:
        return {name.removeprefix(kind): value for name, value in counters.items() if name.startswith(kind)}

    plain = ("hits", "misses", "tokens_loaded", "tokens_written", "bytes_written", "bytes_not_rewritten")
    return Stats(
        sessions=sessions.count(db),
        segments=sum(part.segments for part in usage),
        tokens=sum(part.tokens for part in usage),
        bytes=sum(part.bytes for part in usage),
        pinned_bytes=retention.pinned_bytes(db),
        limits=ledger.limits(db),
        usage=usage,
        transcripts=sessions.transcripts(db),
        checkpoints=sum(part.checkpoints for part in usage),
        checkpoint_bytes=sum(part.checkpoint_bytes for part in usage),
        bytes_written_today=written_today,
        write_budget_spent=is_spent,
        reasons=group("reason:"),
        evictions=group("evicted:"),
        **{name: counters.get(name, 0) for name in plain},
    )
