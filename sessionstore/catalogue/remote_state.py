"""The segments and checkpoints that the remote holds, and the segments here that it may lack."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sessionstore import tokens
from sessionstore.catalogue import segments
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.remote_log import IN_LIST, as_list
from sessionstore.catalogue.segments import SHARED, Segment

MARK_EVERY = 16


class Fate(enum.IntEnum):
    STAYS = 0
    STAYS_IF_NEEDED = 1
    GOES = 2


class Record(NamedTuple):
    object: str
    geometry: int
    owner: str
    start: int
    stop: int
    size: int
    parent: str
    conversation: str
    sent_at: float

    @property
    def is_checkpoint(self) -> bool:
        return self.start == self.stop


class Match(NamedTuple):
    record: Record
    reach: int
    """The ids agree up to here, and perhaps for some tokens more, short of the next mark."""


_COLUMNS = ", ".join(Record._fields)


def marks_of(ids: bytes, start: int, stop: int) -> list[int]:
    inner = range(start - start % MARK_EVERY + MARK_EVERY, stop, MARK_EVERY)
    return _hashes(ids, sorted({min(start + 1, stop), *inner, stop}))


def _hashes(ids: bytes, positions: Sequence[int]) -> list[int]:
    return [int.from_bytes(digest[:8], signed=True) for digest in tokens.prefix_hashes(ids, positions)]


def select(db: Db, condition: str, parameters: Sequence[Any] = ()) -> list[Record]:
    return list(
        map(Record._make, db.execute(f"SELECT {_COLUMNS} FROM remote_state WHERE {condition}", parameters))
    )


def with_marks(db: Db) -> list[tuple[Record, list[int]]]:
    sql = f"SELECT {_COLUMNS}, (SELECT group_concat(hash) FROM marks WHERE state = id) FROM remote_state"
    return [(Record._make(row[:-1]), list(map(int, row[-1].split(",")))) for row in db.execute(sql)]


def matches(
    db: Db, geometry: int | None, user: str, ids: bytes, start: int = 0, *, doubtful: bool = False
) -> list[Match]:
    """What the user may have of the state of these ids past position `start`, by where it starts."""
    sql = f"""SELECT {_COLUMNS}, ? + max(asked.key) FROM (SELECT key, value FROM json_each(?)) asked
              CROSS JOIN marks ON hash = asked.value CROSS JOIN remote_state s ON s.id = marks.state
              WHERE geometry = ? AND owner IN (?, ?) AND fate <= ? GROUP BY s.id ORDER BY start, sent_at"""
    asked = as_list(_hashes(ids, range(start + 1, tokens.count(ids) + 1)))
    fate = Fate.STAYS_IF_NEEDED if doubtful else Fate.STAYS
    rows = db.execute(sql, (start + 1, asked, geometry, user, SHARED, fate))
    return [Match(Record._make(row[:-1]), row[-1]) for row in rows]


def add(db: Db, record: Record, marks: Iterable[int], entry: str) -> None:
    sql = f"""INSERT INTO remote_state ({_COLUMNS}, entry) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
              ON CONFLICT DO UPDATE SET entry = excluded.entry RETURNING id"""
    id_ = db.execute(sql, (*record, entry)).get
    db.executemany("INSERT OR IGNORE INTO marks VALUES (?, ?)", [(id_, mark) for mark in marks])


def drop(db: Db, objects: Iterable[str]) -> None:
    db.execute(f"DELETE FROM remote_state WHERE object {IN_LIST}", (as_list(objects),))


def geometries_of(db: Db, owner: str | None = None) -> list[int]:
    sql = "SELECT DISTINCT geometry FROM remote_state" + ("" if owner is None else " WHERE owner = ?1")
    return [id_ for (id_,) in db.execute(sql, () if owner is None else (owner,))]


def owners(db: Db) -> list[str]:
    return [owner for (owner,) in db.execute("SELECT DISTINCT owner FROM remote_state")]


def set_fate(db: Db, objects: Iterable[str], fate: Fate) -> None:
    sql = f"UPDATE remote_state SET fate = ? WHERE fate != {Fate.GOES} AND object {IN_LIST}"
    db.execute(sql, (fate, as_list(objects)))


def doubt(db: Db, condition: str, parameters: Sequence[Any]) -> None:
    """No delete takes shared state."""
    sql = f"UPDATE remote_state SET fate = {Fate.STAYS_IF_NEEDED} WHERE NOT fate AND owner != '' AND {condition}"
    db.execute(sql, parameters)


def unsent(db: Db, limit: int) -> list[tuple[int, Segment]]:
    """The oldest, each with its serial number."""
    sql = f"""SELECT serial, {segments.COLUMNS} FROM unsent_segments JOIN segments s ON id = segment
              ORDER BY serial LIMIT ?"""
    return [(row[0], Segment._make(row[1:])) for row in db.execute(sql, (limit,))]


def note_unsent(db: Db, ids: Iterable[int]) -> None:
    db.executemany("REPLACE INTO unsent_segments (segment) VALUES (?)", [(id_,) for id_ in ids])


def forget_unsent(db: Db, serials: Iterable[int]) -> None:
    db.execute(f"DELETE FROM unsent_segments WHERE serial {IN_LIST}", (as_list(serials),))


def conversation_below(db: Db, segment: int) -> str | None:
    """That of a session that holds or has left the segment. It is None while a first turn has not ended."""
    sql = """WITH RECURSIVE down(id) AS (SELECT ? UNION ALL SELECT s.id FROM segments s JOIN down ON s.parent = down.id)
    SELECT conversation FROM (
        SELECT (SELECT conversation FROM replicas WHERE session IN (
                    SELECT session FROM entries WHERE segment = down.id
                    UNION ALL SELECT session FROM former_branches WHERE segment = down.id)) AS conversation,
               EXISTS (SELECT 1 FROM entries WHERE segment = down.id AND awaits IS NOT NULL) AS awaits
        FROM down
    ) WHERE conversation IS NOT NULL OR awaits LIMIT 1"""
    found: list[str | None] = [conversation for (conversation,) in db.execute(sql, (segment,))]
    return found[0] if found else ""
