"""The segments and checkpoints that the remote holds, and the segments here that it may lack."""

import enum
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sessionstore.store import tokens
from sessionstore.store.catalogue import remote_log, segments
from sessionstore.store.catalogue.database import IN_LIST, Db, as_list
from sessionstore.store.catalogue.entries import ANY_CONVERSATION
from sessionstore.store.catalogue.segments import SHARED, Segment

MARK_EVERY = 16
QUOTING = "~"
"""It stands before the conversation of anonymous state that holds that conversation's words."""

_MOST_WITNESSES = 8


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
    known_erasures: str

    @property
    def is_checkpoint(self) -> bool:
        return self.start == self.stop

    @property
    def whose_words(self) -> str:
        return self.conversation.removeprefix(QUOTING)


class Match(NamedTuple):
    record: Record
    reach: int
    """The ids agree up to here, and perhaps for some tokens more, short of the next mark."""


_COLUMNS = ", ".join(Record._fields)


def mark_of(token_hash: bytes) -> int:
    return int.from_bytes(token_hash[:8], signed=True)


def marked_positions(start: int, stop: int) -> list[int]:
    inner = range(start - start % MARK_EVERY + MARK_EVERY, stop, MARK_EVERY)
    return sorted({min(start + 1, stop), *inner, stop})


def anchor_of(ids: bytes) -> int:
    """Any object with the last rows of these ids has this mark, or else its parent has."""
    return mark_of(tokens.token_hash(tokens.cut(ids, 0, tokens.count(ids) // MARK_EVERY * MARK_EVERY or 1)))


def _select(db: Db, condition: str, parameters: Sequence[Any] = ()) -> list[Record]:
    return list(
        map(Record._make, db.execute(f"SELECT {_COLUMNS} FROM remote_state WHERE {condition}", parameters))
    )


def with_fate(db: Db, fate: Fate) -> list[Record]:
    return _select(db, "fate AND fate = ?", (fate,))


def following(db: Db, record: Record) -> list[Record]:
    """Those that need all of its rows."""
    return _select(db, "parent = ? AND start >= ?", (record.object, record.stop))


def every(db: Db) -> list[Record]:
    return _select(db, "1")


def stated_by(db: Db, entries: list[str]) -> list[tuple[Record, list[int]]]:
    """Each with its marks."""
    condition, parameters = remote_log.among_entries(entries)
    sql = f"""SELECT {_COLUMNS}, (SELECT group_concat(hash) FROM marks WHERE state = id) FROM remote_state
              WHERE {condition}"""
    return [
        (Record._make(row[:-1]), list(map(int, row[-1].split(",")))) for row in db.execute(sql, parameters)
    ]


def matches(
    db: Db, geometry: int | None, user: str, ids: bytes, start: int = 0, *, doubtful: bool = False
) -> list[Match]:
    """What the user may have of the state of these ids past position `start`, by where it starts."""
    if not db.execute("SELECT 1 FROM remote_state LIMIT 1").get:
        return []
    before = hashlib.sha256(tokens.cut(ids, 0, start))
    hashes = tokens.hashes_after(before, tokens.cut(ids, start, tokens.count(ids)))
    return matches_of_hashes(db, geometry, user, hashes, start, doubtful=doubtful)


def matches_of_hashes(
    db: Db, geometry: int | None, user: str, hashes: Iterable[bytes], start: int, *, doubtful: bool = False
) -> list[Match]:
    """The token hashes are those at each position after `start`. A geometry of None stands for any."""
    sql = f"""SELECT {_COLUMNS}, ?1 + max(asked.key) FROM (SELECT key, value FROM json_each(?2)) asked
              CROSS JOIN marks ON hash = asked.value CROSS JOIN remote_state s ON s.id = marks.state
              WHERE (geometry = ?3 OR ?3 IS NULL) AND +owner IN (?4, ?5) AND fate <= ?6
              GROUP BY s.id ORDER BY start, sent_at"""
    fate = Fate.STAYS_IF_NEEDED if doubtful else Fate.STAYS
    rows = db.execute(sql, (start + 1, as_list(map(mark_of, hashes)), geometry, user, SHARED, fate))
    return [Match(Record._make(row[:-1]), row[-1]) for row in rows]


def add(db: Db, record: Record, marks: Iterable[int], entry: str) -> bool:
    """Whether it is new here."""
    if db.execute(
        "UPDATE remote_state SET entry = ? WHERE object = ? RETURNING id", (entry, record.object)
    ).get:
        return False
    sql = f"INSERT INTO remote_state ({_COLUMNS}, entry) VALUES ({'?, ' * len(record)}?) RETURNING id"
    id_ = db.execute(sql, (*record, entry)).get
    db.executemany("INSERT OR IGNORE INTO marks VALUES (?, ?)", [(id_, mark) for mark in marks])
    return True


def drop(db: Db, objects: Iterable[str]) -> None:
    """Where this leaves a hole in a path, the owner's next turns look at all of their paths again."""
    sql = f"DELETE FROM remote_state WHERE object {IN_LIST} RETURNING object, owner"
    dropped = db.execute(sql, (as_list(objects),)).fetchall()
    for owner in {owner for name, owner in dropped if _select(db, "parent = ? LIMIT 1", (name,))}:
        sql = """DELETE FROM sent_state
                 WHERE position = 0 AND ?1 IN ('', (SELECT owner FROM segments WHERE id = segment))"""
        db.execute(sql, (owner,))


def owners(db: Db) -> list[str]:
    return [owner for (owner,) in db.execute("SELECT DISTINCT owner FROM remote_state")]


def set_fate(db: Db, objects: Iterable[str], fate: Fate) -> None:
    sql = f"UPDATE remote_state SET fate = ? WHERE fate != {Fate.GOES} AND object {IN_LIST}"
    db.execute(sql, (fate, as_list(objects)))


def doubt(db: Db, objects: Iterable[str]) -> None:
    _doubt(db, f"object {IN_LIST}", (as_list(objects),))


def doubt_conversation(db: Db, conversation: str) -> None:
    _doubt(db, "conversation IN (?1, ?2 || ?1)", (conversation, QUOTING))


def doubt_owner(db: Db, owner: str, erasure: str, *, anonymous_only: bool) -> None:
    """But for what was sent with knowledge of that erasure."""
    condition = """owner = ? AND NOT instr(known_erasures, json_quote(?))
                   AND (NOT ? OR substr(conversation, 1, 1) IN ('', ?))"""
    _doubt(db, condition, (owner, erasure, anonymous_only, QUOTING))


def _doubt(db: Db, condition: str, parameters: Sequence[Any]) -> None:
    """No delete takes shared state."""
    sql = f"UPDATE remote_state SET fate = {Fate.STAYS_IF_NEEDED} WHERE NOT fate AND owner != '' AND {condition}"
    db.execute(sql, parameters)


def keep_for(db: Db, record: Record, conversation: str) -> None:
    """The delete of that conversation doubts it again."""
    sql = f"UPDATE remote_state SET fate = {Fate.STAYS}, conversation = ? WHERE object = ? AND fate != {Fate.GOES}"
    db.execute(sql, (conversation, record.object))


def likely_holders(db: Db, record: Record) -> list[int]:
    """A few sessions that may need it: those that computed it, that go on from it, or that end near it."""
    sql = """
    SELECT id FROM sessions WHERE conversation = ?1
    UNION ALL SELECT * FROM (
        SELECT s.id FROM remote_state r CROSS JOIN sessions s USING (conversation)
        WHERE r.parent = ?2 AND r.start >= ?4 LIMIT ?5)
    UNION ALL SELECT * FROM (
        SELECT session FROM remote_state r CROSS JOIN marks ON state = r.id CROSS JOIN sent_sessions ON anchor = hash
        WHERE r.object IN (?2, ?3) LIMIT ?5)"""
    values = (record.whose_words, record.object, record.parent, record.stop, _MOST_WITNESSES)
    return [id_ for (id_,) in db.execute(sql, values)]


def unsent(db: Db, limit: int) -> list[tuple[int, Segment]]:
    """The oldest, each with its serial number."""
    sql = f"""SELECT serial, {segments.COLUMNS} FROM unsent_segments JOIN segments s ON id = segment
              ORDER BY serial LIMIT ?"""
    return [(row[0], Segment._make(row[1:])) for row in db.execute(sql, (limit,))]


def note_unsent(db: Db, ids: Iterable[int]) -> None:
    sql = "REPLACE INTO unsent_segments (segment) SELECT id FROM segments WHERE id = ?"
    db.executemany(sql, [(id_,) for id_ in ids])


def forget_unsent(db: Db, serials: Iterable[int]) -> None:
    db.execute(f"DELETE FROM unsent_segments WHERE serial {IN_LIST}", (as_list(serials),))


def sent_as(db: Db, segment: int, position: int = 0) -> str | None:
    """The object with the segment's last row, or with its checkpoint at this position."""
    found: str | None = db.execute(
        "SELECT object FROM sent_state WHERE segment = ? AND position = ?", (segment, position)
    ).get
    return found


def segments_sent_as(db: Db, record: Record) -> list[int]:
    return [id_ for (id_,) in db.execute("SELECT segment FROM sent_state WHERE object = ?", (record.object,))]


def note_sent(db: Db, sent: dict[tuple[int, int], str]) -> None:
    """By segment and position. Either side may have gone meanwhile."""
    sql = """REPLACE INTO sent_state SELECT s.id, ?2, object FROM segments s, remote_state
             WHERE s.id = ?1 AND object = ?3"""
    db.executemany(sql, [(*place, name) for place, name in sent.items()])


def conversation_below(db: Db, segment: int) -> str | None:
    """That of a session that holds or has left the segment, or that an anonymous prompt on it quotes.

    It is None where no delete could find the rows on the remote: during a first turn, and after a repair.
    """
    sql = """WITH RECURSIVE down(id) AS (
        SELECT ?1 UNION ALL SELECT s.id FROM segments s JOIN down ON s.parent = down.id)
    SELECT conversation FROM (
        SELECT coalesce(
            (SELECT conversation FROM sessions WHERE id IN (
                SELECT session FROM entries WHERE segment = down.id
                UNION ALL SELECT session FROM former_branches WHERE segment = down.id)),
            (SELECT iif(awaits IS NOT NULL OR quotes = ?2, ?2, ?3 || quotes) FROM entries
             WHERE segment = down.id AND (awaits IS NOT NULL OR +quotes IS NOT NULL))
        ) AS conversation FROM down
    ) WHERE conversation IS NOT NULL LIMIT 1"""
    found: str = db.execute(sql, (segment, ANY_CONVERSATION, QUOTING)).get or ""
    return None if found == ANY_CONVERSATION else found
