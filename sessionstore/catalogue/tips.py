"""Who holds which state. A tip holds the path up to a position; a trail marks a branch that a session left."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.ledger import Moment
from sessionstore.catalogue.segments import SHARED, Segment

# Forks of one session end at the same place, and a load cannot tell them apart.
_MOST_TOUCHED = 16


class Tip(NamedTuple):
    id: int
    user: str
    session: int | None
    segment: int
    stop: int
    pinned: int


def _select(db: Db, condition: str, parameters: Sequence[Any]) -> list[Tip]:
    return list(
        map(Tip._make, db.execute(f"SELECT {', '.join(Tip._fields)} FROM tips WHERE {condition}", parameters))
    )


def of_session(db: Db, session: int) -> Tip | None:
    return next(iter(_select(db, "session = ?", (session,))), None)


def in_segments(db: Db, ids: Iterable[int]) -> list[Tip]:
    return _select(db, "segment IN (SELECT value FROM json_each(?))", (json.dumps(list(ids)),))


def anonymous_in(db: Db, ids: Iterable[int]) -> list[Tip]:
    condition = "segment IN (SELECT value FROM json_each(?)) AND +session IS NULL"
    return _select(db, condition, (json.dumps(list(ids)),))


def oldest(db: Db, *, user: str | None, spare: int | None, before: float | None = None) -> Tip | None:
    condition = """pinned = 0 AND (?1 IS NULL OR user = ?1) AND id IS NOT ?2 AND (?3 IS NULL OR used_at <= ?3)
                   ORDER BY last_use LIMIT 1"""
    return next(iter(_select(db, condition, (user, spare, before))), None)


def count(db: Db, *, user: str) -> int:
    return int(db.execute("SELECT count(*) FROM tips WHERE user = ?", (user,)).get)


def count_pinned(db: Db) -> int:
    return int(db.execute("SELECT count(*) FROM tips WHERE pinned = 1").get)


def needed_stop(db: Db, segment: Segment) -> int:
    """How far tips and children need the segment's rows; its start if nothing does."""
    sql = """SELECT max(coalesce((SELECT max(stop) FROM tips WHERE segment = ?1), ?2),
                        coalesce((SELECT max(start) FROM segments WHERE parent = ?1), ?2))"""
    return int(db.execute(sql, (segment.id, segment.start)).get)


def add(db: Db, user: str, session: int | None, segment: int, stop: int, now: Moment) -> int:
    """Add an anonymous tip, or put a session's one tip here."""
    sql = """INSERT INTO tips
             VALUES (NULL, ?1, ?2, ?3, ?4, coalesce((SELECT pinned FROM sessions WHERE id = ?2), 0), ?5, ?6)
             ON CONFLICT DO UPDATE SET segment = ?3, stop = ?4, last_use = ?5, used_at = ?6 RETURNING id"""
    return int(db.execute(sql, (user, session, segment, stop, *now)).get)


def delete(db: Db, tip: Tip) -> None:
    db.execute("DELETE FROM tips WHERE id = ?", (tip.id,))


def touch(db: Db, user: str, segment: int, stop: int, now: Moment) -> None:
    """Count a use for the entries that end at `stop` or just after it, in this segment."""
    touched = db.execute(
        """UPDATE tips SET last_use = ?, used_at = ? WHERE id IN (
               SELECT id FROM tips WHERE segment = ? AND stop >= ? AND user = ? ORDER BY stop LIMIT ?
           ) RETURNING session""",
        (*now, segment, stop, user, _MOST_TOUCHED),
    ).fetchall()
    db.executemany(
        "UPDATE sessions SET last_use = ?, used_at = ? WHERE id = ?", [(*now, *id_) for id_ in touched]
    )


def retreat(db: Db, leaf: Segment, parent: Segment | None) -> None:
    """Move the tips and trails of a leaf that is about to go back to where it began."""
    private_parent = parent is not None and parent.owner != SHARED
    if private_parent:
        db.execute("UPDATE OR IGNORE trails SET segment = ? WHERE segment = ?", (leaf.parent, leaf.id))
    # An anonymous entry lasts only while some rows are its alone.
    covered = """SELECT EXISTS (SELECT 1 FROM tips WHERE segment = ?1 AND stop >= ?2)
                     OR EXISTS (SELECT 1 FROM segments WHERE parent = ?1 AND id != ?3 AND start >= ?2)"""
    if not private_parent or db.execute(covered, (leaf.parent, leaf.start, leaf.id)).get:
        db.execute("DELETE FROM tips WHERE segment = ? AND +session IS NULL", (leaf.id,))
    if parent is None:
        db.execute("DELETE FROM tips WHERE segment = ?", (leaf.id,))
    else:
        db.execute(
            "UPDATE tips SET segment = ?, stop = ? WHERE segment = ?", (parent.id, leaf.start, leaf.id)
        )


def leave_trail(db: Db, tip: Tip) -> None:
    db.execute("INSERT OR IGNORE INTO trails VALUES (?, ?)", (tip.session, tip.segment))


def trails(db: Db, session: int) -> list[int]:
    return [segment for (segment,) in db.execute("SELECT segment FROM trails WHERE session = ?", (session,))]


def trailed_in(db: Db, ids: Iterable[int]) -> set[int]:
    sql = "SELECT segment FROM trails WHERE segment IN (SELECT value FROM json_each(?))"
    return {segment for (segment,) in db.execute(sql, (json.dumps(list(ids)),))}


def delete_anonymous(db: Db, user: str) -> None:
    db.execute("DELETE FROM tips WHERE user = ? AND session IS NULL", (user,))
