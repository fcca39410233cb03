"""Describe the whole store. Nothing here changes anything or counts as use."""

import json
from collections.abc import Iterable
from typing import Any

from sessionstore.store.catalogue import checkpoints, ledger, segments, sessions
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.segments import HAS_TAIL, SIZE_WITH_CHECKPOINTS
from sessionstore.store.results import CheckpointInfo, SegmentInfo, Stats, Usage


def usage(db: Db) -> tuple[Usage, ...]:
    """Only shared segments and those on an anonymous prompt's path can be anonymous, so only those are looked at."""
    sql = f"""
    WITH RECURSIVE candidates(id) AS (
        SELECT segment FROM entries WHERE session IS NULL
        UNION SELECT id FROM segments WHERE owner = '' AND {HAS_TAIL}
        UNION SELECT parent FROM segments JOIN candidates USING (id) WHERE parent
    ), named(id) AS (
        SELECT id FROM candidates c
        WHERE EXISTS (SELECT 1 FROM entries WHERE segment = c.id AND +session IS NOT NULL)
           OR EXISTS (SELECT 1 FROM former_branches WHERE segment = c.id)
           OR EXISTS (SELECT 1 FROM segments WHERE parent = c.id AND +id NOT IN candidates)
        UNION SELECT parent FROM segments JOIN named USING (id)
    ), unanswered(id) AS (
        SELECT segment FROM entries WHERE awaits IS NOT NULL
        UNION SELECT parent FROM segments JOIN unanswered USING (id) WHERE parent
    ), anonymous AS (
        SELECT owner, geometry, sum(length) AS tokens, sum({SIZE_WITH_CHECKPOINTS}) AS bytes,
               sum(iif(id IN unanswered, {SIZE_WITH_CHECKPOINTS}, 0)) AS unanswered_bytes
        FROM candidates CROSS JOIN segments s USING (id) WHERE id NOT IN named GROUP BY owner, geometry
    )
    SELECT nullif(u.owner, ''), label, fingerprint, segments, u.tokens, u.bytes,
           coalesce(a.tokens, 0), coalesce(a.bytes, 0), checkpoints, checkpoint_bytes, coalesce(a.unanswered_bytes, 0)
    FROM usage u JOIN geometries g ON g.id = u.geometry LEFT JOIN anonymous a USING (owner, geometry)
    ORDER BY u.owner, label"""
    return tuple(Usage(*row) for row in db.execute(sql))


def segment_infos(db: Db, *, user: str | None = None, ids: Iterable[int] | None = None) -> list[SegmentInfo]:
    """Parents before children. With `user`, what that user can see."""
    sql = f"""
    SELECT s.id, nullif(parent, 0), nullif(owner, ''), label, start, length, lower(hex(token_hash)), path, size,
           lower(hex(checksum)), codec, damaged,
           (SELECT json_group_array(json_array(n.user, n.name)) FROM entries t JOIN sessions n ON n.id = t.session
            WHERE t.segment = s.id AND (?1 IS NULL OR n.user = ?1)),
           (SELECT json_group_array(json_array(position, c.path, c.size, c.codec, c.damaged)) FROM checkpoints c
            WHERE c.segment = s.id)
    FROM segments s JOIN geometries g ON g.id = s.geometry
    WHERE (?1 IS NULL OR owner IN (?1, ''))
      AND {"?2 IS NULL" if ids is None else "s.id IN (SELECT value FROM json_each(?2))"}
    ORDER BY start, s.id"""
    infos = []
    for *row, damaged, ends, held in db.execute(sql, (user, None if ids is None else json.dumps(list(ids)))):
        found = [
            CheckpointInfo(position, path, size, codec, bool(is_damaged))
            for position, path, size, codec, is_damaged in sorted(json.loads(held))
        ]
        fields: list[Any] = [*row, bool(damaged), tuple(map(tuple, json.loads(ends))), tuple(found)]
        infos.append(SegmentInfo(*fields))
    return infos


def stats(db: Db) -> Stats:
    parts, counters = usage(db), ledger.counters(db)
    written_today, is_spent = ledger.written_today(db)

    def group(kind: str) -> dict[str, int]:
        return {name.removeprefix(kind): value for name, value in counters.items() if name.startswith(kind)}

    plain = ("hits", "misses", "tokens_loaded", "tokens_written", "bytes_written", "bytes_not_rewritten")
    return Stats(
        sessions=sessions.count(db),
        segments=sum(part.segments for part in parts),
        tokens=sum(part.tokens for part in parts),
        bytes=sum(part.bytes for part in parts),
        pinned_bytes=_pinned_bytes(db),
        limits=ledger.limits(db),
        usage=parts,
        transcripts=sessions.transcripts(db),
        checkpoints=sum(part.checkpoints for part in parts),
        checkpoint_bytes=sum(part.checkpoint_bytes for part in parts),
        bytes_written_today=written_today,
        write_budget_spent=is_spent,
        reasons=group("reason:"),
        evictions=group("evicted:"),
        **{name: counters.get(name, 0) for name in plain},
    )


def _pinned_bytes(db: Db) -> int:
    rows = sum(segment.size for segment, _ in segments.pinned(db))
    return rows + sum(checkpoint.size for checkpoint in checkpoints.pinned(db))
