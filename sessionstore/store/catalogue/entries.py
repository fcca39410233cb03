"""Who holds which state.

An entry holds a path up to a position, for a named session or for an anonymous prompt. A former branch is
state that a session computed and no longer ends in.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sessionstore.store import tokens
from sessionstore.store.catalogue.database import IN_LIST, Db, as_list
from sessionstore.store.catalogue.ledger import Moment, name_hash
from sessionstore.store.catalogue.segments import SHARED, Segment

# Forks of one session end at the same place, and a load cannot tell them apart.
_MOST_TOUCHED = 16
_RECENT_PROMPTS = 256
ANY_CONVERSATION = "*"
"""What an entry quotes that a repair has found, since nothing tells any more whose words it holds."""


class Entry(NamedTuple):
    id: int
    user: str
    session: int | None
    segment: int
    stop: int
    pinned: int
    last_use: int
    used_at: float
    quotes: str | None
    """The conversation whose words an anonymous entry holds."""


def _select(db: Db, condition: str, parameters: Sequence[Any]) -> list[Entry]:
    sql = f"SELECT {', '.join(Entry._fields)} FROM entries WHERE {condition}"
    return list(map(Entry._make, db.execute(sql, parameters)))


def of_session(db: Db, session: int) -> Entry | None:
    return next(iter(_select(db, "session = ?", (session,))), None)


def in_segments(db: Db, ids: Iterable[int]) -> list[Entry]:
    return _select(db, f"segment {IN_LIST}", (as_list(ids),))


def anonymous_in(db: Db, ids: Iterable[int]) -> list[Entry]:
    return _select(db, f"segment {IN_LIST} AND +session IS NULL", (as_list(ids),))


def oldest(db: Db, *, user: str | None, spare: int | None, before: float | None = None) -> Entry | None:
    condition = """pinned = 0 AND (?1 IS NULL OR user = ?1) AND id IS NOT ?2 AND (?3 IS NULL OR used_at <= ?3)
                   ORDER BY last_use LIMIT 1"""
    return next(iter(_select(db, condition, (user, spare, before))), None)


def latest(db: Db, geometry: int | None, limit: int, among: int) -> list[Entry]:
    """The latest first. It looks at so many that are pinned, and as many that are not."""
    of_kind = "SELECT * FROM (SELECT id FROM entries WHERE pinned = {} ORDER BY last_use DESC LIMIT ?3)"
    condition = f"""id IN ({of_kind.format(0)} UNION ALL {of_kind.format(1)})
                    AND (?1 IS NULL OR ?1 = (SELECT geometry FROM segments WHERE id = segment))
                    ORDER BY +last_use DESC LIMIT ?2"""
    return _select(db, condition, (geometry, limit, among))


def one_offs(db: Db) -> list[Entry]:
    """The anonymous prompts that no conversation has gone on from, oldest first."""
    condition = "segment IN (SELECT id FROM segments WHERE one_off) AND +session IS NULL ORDER BY +last_use"
    return _select(db, condition, ())


def outlasting(db: Db, segment: Segment) -> Entry | None:
    """Of those in the segment that are pinned or were used after its tail, the one that reaches furthest."""
    condition = """segment = ?1 AND stop > ?2 AND (pinned OR +last_use > (SELECT last_use FROM segments WHERE id = ?1))
                   ORDER BY stop DESC LIMIT 1"""
    return next(iter(_select(db, condition, (segment.id, segment.last_branch))), None)


def count(db: Db, *, user: str) -> int:
    return int(db.execute("SELECT count(*) FROM entries WHERE user = ?", (user,)).get)


def count_pinned(db: Db) -> int:
    return int(db.execute("SELECT count(*) FROM entries WHERE pinned = 1").get)


def needed_stop(db: Db, segment: Segment) -> int:
    """How far entries and children need the segment's rows. It is the segment's start if nothing does."""
    sql = """SELECT max(start, last_branch, (SELECT coalesce(max(stop), 0) FROM entries WHERE segment = ?1))
             FROM segments WHERE id = ?1"""
    return int(db.execute(sql, (segment.id,)).get)


def add(db: Db, user: str, session: int | None, segment: int, stop: int, now: Moment) -> int:
    """Add an anonymous entry, or move a session's one entry here."""
    sql = """INSERT INTO entries (user, session, segment, stop, pinned, last_use, used_at)
             VALUES (?1, ?2, ?3, ?4, coalesce((SELECT pinned FROM sessions WHERE id = ?2), 0), ?5, ?6)
             ON CONFLICT DO UPDATE SET segment = ?3, stop = ?4, last_use = ?5, used_at = ?6 RETURNING id"""
    return int(db.execute(sql, (user, session, segment, stop, *now)).get)


def set_awaiting(db: Db, entry: int, name: str) -> None:
    db.execute("UPDATE entries SET awaits = ? WHERE id = ?", (name_hash(name), entry))


def awaiting(db: Db, user: str, name: str) -> list[Entry]:
    """What first turns of this session have saved without reaching their end."""
    return _select(db, "user = ? AND awaits = ?", (user, name_hash(name)))


def set_quotes(db: Db, entry: int, conversation: str) -> None:
    db.execute("UPDATE entries SET quotes = ? WHERE id = ?", (conversation, entry))


def quoting(db: Db, conversation: str, user: str | None) -> list[Entry]:
    """Those that hold its words, or may. A user of None stands for any."""
    condition = "quotes IN (?1, ?2) AND (quotes = ?1 OR ?3 IS NULL OR +user = ?3)"
    return _select(db, condition, (conversation, ANY_CONVERSATION, user))


def delete(db: Db, entry: Entry) -> None:
    db.execute("DELETE FROM entries WHERE id = ?", (entry.id,))


def delete_anonymous(db: Db, user: str) -> None:
    db.execute("DELETE FROM entries WHERE user = ? AND session IS NULL", (user,))


def touch(db: Db, user: str, segment: int, stop: int, now: Moment) -> None:
    """Count a use for the entries that end at `stop`, or else for the next ones in this segment."""
    touched = db.execute(
        """UPDATE entries SET last_use = ?1, used_at = ?2 WHERE id IN (
               SELECT id FROM entries WHERE segment = ?3 AND user = ?5 AND stop = (
                   SELECT stop FROM entries WHERE segment = ?3 AND stop >= ?4 AND user = ?5 ORDER BY stop LIMIT 1
               ) LIMIT ?6
           ) RETURNING session""",
        (*now, segment, stop, user, _MOST_TOUCHED),
    ).fetchall()
    db.executemany(
        "UPDATE sessions SET last_use = ?, used_at = ? WHERE id = ?", [(*now, *id_) for id_ in touched]
    )


def move_back(
    db: Db, segment: Segment, stop: int, heir: Segment | None, *, is_needed_by_others: bool
) -> None:
    """The segment's rows from `stop` on are about to go, so what ended in them now ends there, in `heir`.

    An anonymous entry goes instead if `is_needed_by_others`: it lasts only while some rows are its alone.
    """
    if heir is None:
        db.execute("DELETE FROM entries WHERE segment = ?", (segment.id,))
        return
    past = stop if heir is segment else -1
    if is_needed_by_others:
        db.execute(
            "DELETE FROM entries WHERE segment = ? AND stop > ? AND +session IS NULL", (segment.id, past)
        )
    sql = "UPDATE entries SET segment = ?, stop = ? WHERE segment = ? AND stop > ?"
    db.execute(sql, (heir.id, stop, segment.id, past))
    if heir is not segment and heir.owner != SHARED:
        db.execute(
            "UPDATE OR IGNORE former_branches SET segment = ? WHERE segment = ?", (heir.id, segment.id)
        )


def is_needed_by_others(db: Db, segment: int, stop: int, *, beside: int) -> bool:
    """Whether the rows up to `stop` serve an entry that ends there, or a child other than `beside`."""
    sql = """SELECT EXISTS (SELECT 1 FROM entries WHERE segment = ?1 AND stop >= ?2 AND (?1 != ?3 OR stop = ?2))
                 OR EXISTS (SELECT 1 FROM segments WHERE parent = ?1 AND id != ?3 AND start >= ?2)"""
    return bool(db.execute(sql, (segment, stop, beside)).get)


def note_former_branch(db: Db, session: int, segment: int) -> None:
    db.execute("INSERT OR IGNORE INTO former_branches VALUES (?, ?)", (session, segment))


def former_branches(db: Db, session: int) -> list[int]:
    """The last segment of each."""
    return [id_ for (id_,) in db.execute("SELECT segment FROM former_branches WHERE session = ?", (session,))]


def forget_former_branches(db: Db, session: int) -> None:
    db.execute("DELETE FROM former_branches WHERE session = ?", (session,))


def former_branches_in(db: Db, ids: Iterable[int]) -> set[int]:
    sql = f"SELECT segment FROM former_branches WHERE segment {IN_LIST}"
    return {id_ for (id_,) in db.execute(sql, (as_list(ids),))}


def note_prompt(db: Db, user: str, ids: bytes, now: Moment) -> None:
    values = (user, tokens.count(ids), tokens.token_hash(ids), now.clock)
    newest = db.execute("INSERT INTO recent_prompts VALUES (NULL, ?, ?, ?, ?) RETURNING id", values).get
    db.execute("DELETE FROM recent_prompts WHERE id <= ?", (newest - _RECENT_PROMPTS,))


def extends_recent_prompt(db: Db, user: str, ids: bytes, *, until: int) -> bool:
    """Whether `ids` begin with all of an anonymous prompt that was saved by the time `until` of the store's clock."""
    sql = "SELECT length, token_hash FROM recent_prompts WHERE user = ? AND length <= ? AND clock <= ? ORDER BY 1"
    prompts = list(db.execute(sql, (user, tokens.count(ids), until)))
    hashes = tokens.prefix_hashes(ids, [length for length, _ in prompts])
    return any(ours == theirs for ours, (_, theirs) in zip(hashes, prompts, strict=True))


def forget_prompts(db: Db, user: str) -> None:
    db.execute("DELETE FROM recent_prompts WHERE user = ?", (user,))


def prompting_users(db: Db) -> list[str]:
    return [user for (user,) in db.execute("SELECT DISTINCT user FROM recent_prompts")]
