"""A session as other boards know it, and how much of it the remote has."""

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from sessionstore.store.catalogue import versions
from sessionstore.store.catalogue.database import Db


class Replica(NamedTuple):
    id: int
    """The session's."""
    conversation: str
    version: str
    known_erasures: str = "[]"
    wanted_name: str | None = None
    """Its name in that version, if another session has won that name."""
    salvaged: str | None = None
    """Not None while it may lack some of what its version had. It is then neither sent nor taken for that version."""
    outlived_delete: bool = False


class Sent(NamedTuple):
    session: int
    piece: str
    version: str
    kept_messages: int
    """So many of the session's messages are still those of that version."""
    kept_tokens: int
    anchor: int


_COLUMNS = ", ".join(Replica._fields)


def new_conversation() -> str:
    return os.urandom(12).hex()


def salvage_note(message_count: int, message_hash: bytes, missing: int = 0) -> str:
    """What the session had when it was whole, and how many of those messages are gone."""
    return json.dumps([message_count, message_hash.hex(), missing])


def _select(db: Db, condition: str, parameters: Sequence[Any] = ()) -> list[Replica]:
    return list(
        map(Replica._make, db.execute(f"SELECT {_COLUMNS} FROM sessions WHERE {condition}", parameters))
    )


def of_session(db: Db, session: int) -> Replica:
    (replica,) = _select(db, "id = ?", (session,))
    return replica


def of_conversation(db: Db, conversation: str) -> list[Replica]:
    return _select(db, "conversation = ?", (conversation,))


def of_user(db: Db, user: str) -> list[Replica]:
    return _select(db, "user = ?", (user,))


def salvaged(db: Db) -> list[Replica]:
    return _select(db, "salvaged IS NOT NULL")


def displaced(db: Db) -> list[Replica]:
    return _select(db, "wanted_name IS NOT NULL")


def rivals(db: Db, user: str, name: str) -> list[Replica]:
    """The sessions that have or want this name."""
    return [
        *_select(db, "user = ? AND name = ?", (user, name)),
        *_select(db, "+user = ? AND wanted_name = ?", (user, name)),
    ]


def put(db: Db, replica: Replica) -> None:
    """Every change of a session gives it a new version, so this comes after one that is not a person's."""
    sql = f"UPDATE sessions SET ({', '.join(Replica._fields[1:])}) = (?2, ?3, ?4, ?5, ?6, ?7) WHERE id = ?1"
    db.execute(sql, replica)
    note_unsent(db, replica.id, not is_sent(db, replica))


def put_as_change(db: Db, replica: Replica) -> None:
    put(db, replica._replace(version=versions.branched(replica.version)))


def unsent(db: Db, limit: int) -> list[Replica]:
    condition = "id IN (SELECT session FROM unsent_sessions CROSS JOIN sessions s ON s.id = session"
    return _select(db, f"{condition} WHERE s.salvaged IS NULL LIMIT ?)", (limit,))


def note_unsent(db: Db, session: int, is_unsent: bool) -> None:
    if is_unsent:
        db.execute("INSERT OR IGNORE INTO unsent_sessions SELECT ? FROM remote", (session,))
    else:
        db.execute("DELETE FROM unsent_sessions WHERE session = ?", (session,))


def sent(db: Db, session: int) -> Sent | None:
    row = db.execute("SELECT * FROM sent_sessions WHERE session = ?", (session,)).get
    return row and Sent._make(row)


def is_sent(db: Db, replica: Replica) -> bool:
    found = sent(db, replica.id)
    return found is not None and found.version == replica.version and not replica.salvaged


def note_sent(db: Db, found: Sent) -> None:
    db.execute("REPLACE INTO sent_sessions VALUES (?, ?, ?, ?, ?, ?)", found)


def forget_sent(db: Db, session: int) -> None:
    db.execute("DELETE FROM sent_sessions WHERE session = ?", (session,))
