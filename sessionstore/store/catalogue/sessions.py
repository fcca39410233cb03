"""Named sessions: their rows, ids and messages."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sessionstore.common.checks import MAX_NAME_CHARS
from sessionstore.common.units import format_size
from sessionstore.errors import SessionConflict, SessionNotFound, StoreFull
from sessionstore.store import tokens
from sessionstore.store.catalogue import ledger, replicas, tombstones
from sessionstore.store.catalogue.database import IN_LIST, Db, as_list
from sessionstore.store.catalogue.ledger import Moment
from sessionstore.store.catalogue.pool import Catalogue
from sessionstore.store.results import Message, Transcripts
from sessionstore.store.transcript import MAX_MESSAGES, Transcript

PAGE = 500
_TRANSCRIPT_BYTES = f"message_bytes + {tokens.ID_BYTES} * length + octet_length(metadata)"
# For each order: what it sorts by, and whether the largest comes first.
ORDERS = {"used": ("last_use, id", True), "name": ("name, user", False), "user": ("user, name", False)}
ORDERS |= {"tokens": ("length, last_use", True)}


class Row(NamedTuple):
    id: int
    user: str
    name: str
    geometry: int
    length: int
    token_hash: bytes
    message_count: int
    message_hash: bytes
    revision: int
    pinned: int
    last_use: int
    created_at: float
    used_at: float
    metadata: str
    outlived_delete: int = 0

    @property
    def place(self) -> tuple[int, bytes]:
        """By this a turn knows the session again. It stays the same when the session is only renamed."""
        return self.id, self.token_hash + self.message_hash


def _select(db: Db, condition: str, parameters: Sequence[Any]) -> list[Row]:
    sql = f"SELECT {', '.join(Row._fields)} FROM sessions WHERE {condition}"
    return list(map(Row._make, db.execute(sql, parameters)))


def find(db: Db, user: str, name: str) -> Row | None:
    return next(iter(_select(db, "user = ? AND name = ?", (user, name))), None)


def get(db: Db, id_: int) -> Row:
    """One that this transaction has seen."""
    (row,) = _select(db, "id = ?", (id_,))
    return row


def find_by_id(db: Db, user: str, id_: int) -> Row | None:
    return next(iter(_select(db, "id = ? AND user = ?", (id_, user))), None)


def require(db: Db, user: str, name: str) -> Row:
    if row := find(db, user, name):
        return row
    raise SessionNotFound(f"user {user!r} has no session {name!r}; `sessionstore ls` lists the sessions")


def require_by_id(db: Db, user: str, id_: int) -> Row:
    if row := find_by_id(db, user, id_):
        return row
    raise SessionNotFound(f"user {user!r} has no session with this id")


def require_free(db: Db, user: str, name: str) -> None:
    if find(db, user, name):
        raise SessionConflict(f"user {user!r} already has a session {name!r}; choose another name")


def require_revision(row: Row | None, name: str, revision: int | None) -> None:
    """Revision 0 stands for a session that does not exist."""
    if revision is None or revision == (row.revision if row else 0):
        return
    if row is None:
        raise SessionConflict(f"session {name!r} was deleted or renamed meanwhile")
    if revision == 0:
        raise SessionConflict(f"session {name!r} already exists; choose another name")
    raise SessionConflict(f"session {name!r} is at revision {row.revision}, not {revision}; read it again")


def page(db: Db, user: str | None, last: Row | None, limit: int) -> list[Row]:
    """The sessions after `last`, by user and name."""
    if user is None:
        after = (last.user, last.name) if last else ("", "")
        return _select(db, "(user, name) > (?, ?) ORDER BY user, name LIMIT ?", (*after, limit))
    return _select(
        db, "user = ? AND name > ? ORDER BY name LIMIT ?", (user, last.name if last else "", limit)
    )


def in_pages(catalogue: Catalogue, user: str | None) -> Iterator[tuple[Db, list[Row]]]:
    """Each page in a read of its own: one long read would keep the WAL from being reused."""
    last = None
    while True:
        with catalogue.read() as db:
            rows = page(db, user, last, PAGE)
            yield db, rows
        if len(rows) < PAGE:
            return
        last = rows[-1]


def listed(
    db: Db,
    *,
    user: str | None,
    prefix: str,
    without_prefix: str,
    geometries: list[int] | None,
    pinned: bool,
    order: str,
    reverse: bool,
    limit: int | None,
    after: tuple[int, int] | None,
) -> list[int]:
    """The ids of the sessions that pass the filters. `after` is the `last_use` and the id of one to follow."""
    columns, is_descending = ORDERS[order]
    direction, beyond = ("DESC", "<") if is_descending != reverse else ("ASC", ">")
    filters: list[tuple[str, Sequence[Any]]] = [("pinned" if pinned else "1", ())]
    if user is not None:
        filters.append(("user = ?", (user,)))
    if prefix:
        filters.append(("name BETWEEN ? AND ?", (prefix, prefix + "\U0010ffff")))
    if without_prefix:
        filters.append(("name NOT BETWEEN ? AND ?", (without_prefix, without_prefix + "\U0010ffff")))
    if geometries is not None:
        filters.append((f"geometry {IN_LIST}", (as_list(geometries),)))
    if after is not None:
        filters.append((f"(last_use, id) {beyond} (?, ?)", after))
    sql = f"""SELECT id FROM sessions WHERE {" AND ".join(condition for condition, _ in filters)}
              ORDER BY {columns.replace(",", f" {direction},")} {direction} LIMIT ?"""
    values = [value for _, values in filters for value in values]
    return [id_ for (id_,) in db.execute(sql, (*values, -1 if limit is None else limit))]


def with_ids(db: Db, ids: list[int]) -> list[Row]:
    """In this order, but for those that have gone."""
    rows = {row.id: row for row in _select(db, f"id {IN_LIST}", (as_list(ids),))}
    return [rows[id_] for id_ in ids if id_ in rows]


def latest_lengths(db: Db, label: str, user: str, among: int) -> list[tuple[int, int]]:
    """The id and the length of those with this model, among the user's latest."""
    sql = """SELECT id, length FROM (SELECT * FROM sessions WHERE user = ?2 ORDER BY last_use DESC LIMIT ?3)
             WHERE geometry IN (SELECT id FROM geometries WHERE label = ?1) ORDER BY last_use DESC"""
    return list(db.execute(sql, (label, user, among)))


def oldest_first(db: Db) -> list[Row]:
    return _select(db, "1 ORDER BY last_use", ())


def transcript_bytes(db: Db, user: str) -> int:
    return int(db.execute(f"SELECT total({_TRANSCRIPT_BYTES}) FROM sessions WHERE user = ?", (user,)).get)


def transcripts(db: Db) -> tuple[Transcripts, ...]:
    sql = f"SELECT user, count(*), sum({_TRANSCRIPT_BYTES}) FROM sessions GROUP BY user"
    return tuple(Transcripts(*row) for row in db.execute(sql))


def count(db: Db) -> int:
    return int(db.execute("SELECT count(*) FROM sessions").get)


def create(db: Db, user: str, name: str, geometry: int, now: Moment) -> Row:
    identity = replicas.new_conversation(), tombstones.known_erasures(db, user)
    db.execute(
        """INSERT INTO sessions (user, name, geometry, length, token_hash, revision, last_use, created_at, used_at,
                                 conversation, known_erasures)
           SELECT ?1, ?2, ?3, 0, ?4, revision_floor, ?5, ?6, ?6, ?7, ?8 FROM store""",
        (user, name, geometry, tokens.token_hash(b""), *now, *identity),
    )
    return require(db, user, name)


def update(
    db: Db,
    row: Row,
    geometry: int,
    ids: bytes,
    transcript: Transcript | None,
    metadata: str | None,
    now: Moment,
) -> int:
    """Write what differs, which for an ordinary turn is only its end. Returns the new revision."""
    length = tokens.count(ids)
    old_part_hash, token_hash = tokens.prefix_hashes(ids, [min(row.length, length), length])
    kept = row.length
    if old_part_hash != row.token_hash:
        kept = tokens.common_length(ids, read_ids(db, row.id))
        db.execute("DELETE FROM session_tokens WHERE session = ? AND start >= ?", (row.id, kept))
        sql = f"""UPDATE session_tokens SET tokens = substr(tokens, 1, {tokens.ID_BYTES} * (?2 - start))
                  WHERE session = ?1 AND start = (SELECT max(start) FROM session_tokens WHERE session = ?1)"""
        db.execute(sql, (row.id, kept))
    if kept < length:
        db.execute(
            "INSERT INTO session_tokens VALUES (?, ?, ?)", (row.id, kept, tokens.cut(ids, kept, length))
        )
    messages = (row.message_count, row.message_hash)
    if transcript is not None:
        messages = _write_messages(db, row, transcript)
    db.execute(
        """UPDATE sessions SET geometry = ?, length = ?, token_hash = ?, message_count = ?, message_hash = ?,
               metadata = coalesce(?, metadata), last_use = ?, used_at = ?, revision = revision + 1 WHERE id = ?""",
        (geometry, length, token_hash, *messages, metadata, *now, row.id),
    )
    return row.revision + 1


def set_dates(db: Db, session: int, created_at: float, used_at: float) -> None:
    db.execute("UPDATE sessions SET created_at = ?, used_at = ? WHERE id = ?", (created_at, used_at, session))


def read_ids(db: Db, session: int) -> bytes:
    sql = "SELECT tokens FROM session_tokens WHERE session = ? ORDER BY start"
    return b"".join(part for (part,) in db.execute(sql, (session,)))


def read_many_ids(db: Db, sessions: list[int]) -> dict[int, bytes]:
    """Those of each session, in one query."""
    parts: dict[int, list[bytes]] = {session: [] for session in sessions}
    sql = f"SELECT session, tokens FROM session_tokens WHERE session {IN_LIST} ORDER BY session, start"
    for session, part in db.execute(sql, (as_list(sessions),)):
        parts[session].append(part)
    return {session: b"".join(its_parts) for session, its_parts in parts.items()}


def ids_from(db: Db, session: int, position: int) -> bytes:
    sql = f"""SELECT substr(tokens, 1 + {tokens.ID_BYTES} * max(0, ?2 - start)) FROM session_tokens
              WHERE session = ?1 AND start >= (
                  SELECT coalesce(max(start), 0) FROM session_tokens WHERE session = ?1 AND start <= ?2)
              ORDER BY start"""
    return b"".join(part for (part,) in db.execute(sql, (session, position)))


def messages_from(db: Db, session: int, first: int, before: int = MAX_MESSAGES) -> list[tuple[int, str]]:
    """The position where each ends, and its JSON."""
    sql = "SELECT stop, body FROM messages WHERE session = ? AND number >= ? AND number < ? ORDER BY number"
    return list(db.execute(sql, (session, first, before)))


def read_messages(db: Db, session: int) -> list[Message]:
    return _parsed(_message_rows(db, session))


def read_transcript(db: Db, session: int, *, up_to: int | None) -> Transcript:
    """The messages, or only those before the first that ends after position `up_to`."""
    rows = list(itertools.takewhile(lambda row: up_to is None or row[0] <= up_to, _message_rows(db, session)))
    return Transcript(_parsed(rows), tokens.MAX_TOKENS, rows)


def first_messages(db: Db, session: int, count: int) -> list[Message]:
    """It gives none where they are damaged, so that a delete still works."""
    sql = "SELECT body FROM messages WHERE session = ? ORDER BY number LIMIT ?"
    try:
        return [dict(json.loads(body)) for (body,) in db.execute(sql, (session, count))]
    except (ValueError, TypeError):
        return []


def message_stops(db: Db, session: int) -> list[int]:
    return [
        stop
        for (stop,) in db.execute("SELECT stop FROM messages WHERE session = ? ORDER BY number", (session,))
    ]


def set_message_stops(db: Db, session: int, stops: Sequence[int]) -> None:
    """In a copy, messages without an `end` of their own keep the position at which they were first saved."""
    sql = "UPDATE messages SET stop = ?3 WHERE session = ?1 AND number = ?2 AND stop != ?3"
    db.executemany(sql, [(session, *pair) for pair in enumerate(stops)])


def rename(db: Db, row: Row, name: str, *, user: str) -> None:
    _retire_name(db, row)
    sql = "UPDATE sessions SET name = ?, user = ?, revision = (SELECT revision_floor + 1 FROM store) WHERE id = ?"
    db.execute(sql, (name, user, row.id))
    if user != row.user:
        sql = "UPDATE sessions SET known_erasures = ? WHERE id = ?"
        db.execute(sql, (tombstones.known_erasures(db, user), row.id))


def touch(db: Db, session: int, now: Moment) -> None:
    db.execute("UPDATE sessions SET last_use = ?, used_at = ? WHERE id = ?", (*now, session))


def users(db: Db) -> list[str]:
    return [user for (user,) in db.execute("SELECT DISTINCT user FROM sessions")]


def set_pinned(db: Db, session: int, pinned: bool) -> None:
    db.execute("UPDATE sessions SET pinned = ? WHERE id = ?", (pinned, session))
    db.execute("UPDATE entries SET pinned = ? WHERE session = ?", (pinned, session))


def delete(db: Db, row: Row) -> None:
    _retire_name(db, row)
    db.execute("DELETE FROM sessions WHERE id = ?", (row.id,))


def require_room(db: Db, user: str) -> None:
    """Under the limit of the user's transcripts."""
    limit = ledger.totals(db).max_user_transcript_bytes
    if limit is not None and transcript_bytes(db, user) > limit:
        raise StoreFull(
            f"the transcripts of user {user!r} have no more room under their limit of {format_size(limit)}; "
            "delete some sessions, or raise it with `sessionstore limits`"
        )


def temporary_name() -> str:
    """For a session until its name is settled, in the same transaction."""
    return os.urandom(16).hex()


def free_name(db: Db, user: str, name: str) -> str:
    return branch_name(db, user, name, temporary_name(), None) if find(db, user, name) else name


def branch_name(db: Db, user: str, name: str, seed: str, session: int | None) -> str:
    """For the loser of a conflict: a name that is free, or that this session has already."""
    digest = hashlib.sha256(seed.encode()).hexdigest()
    name = re.sub(r"(?<=.) \(fork [0-9a-f]+\)$", "", name)
    endings = (f" (fork {digest[:digits]})" for digits in range(4, len(digest)))
    names = (name[: MAX_NAME_CHARS - len(ending)] + ending for ending in endings)
    return next(name for name in names if not (row := find(db, user, name)) or row.id == session)


def _write_messages(db: Db, row: Row, transcript: Transcript) -> tuple[int, bytes]:
    kept = row.message_count
    if not transcript.starts_with(kept, row.message_hash):
        kept = 0
        for _, body in _message_rows(db, row.id):
            if kept == len(transcript) or body != transcript.entry(kept)[1]:
                break
            kept += 1
        db.execute("DELETE FROM messages WHERE session = ? AND number >= ?", (row.id, kept))
    db.executemany(
        "INSERT INTO messages VALUES (?, ?, ?, ?)",
        [(row.id, number, *transcript.entry(number)) for number in range(kept, len(transcript))],
    )
    return len(transcript), transcript.digest


def _message_rows(db: Db, session: int) -> Iterator[tuple[int, str]]:
    yield from db.execute("SELECT stop, body FROM messages WHERE session = ? ORDER BY number", (session,))


def _parsed(rows: Iterable[tuple[int, str]]) -> list[Message]:
    """As one array, which takes half the time."""
    return list(json.loads(f"[{','.join(body for _, body in rows)}]"))


def _retire_name(db: Db, row: Row) -> None:
    """Whoever holds this revision must never take a later session of the same name for it."""
    db.execute("UPDATE store SET revision_floor = max(revision_floor, ?)", (row.revision,))
