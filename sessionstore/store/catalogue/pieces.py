"""The pieces of transcripts that the remote holds. Each adds to its base, so a version is a chain of them."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sessionstore.store.catalogue import remote_log
from sessionstore.store.catalogue.database import IN_LIST, Db, as_list


class Kind(enum.IntEnum):
    VERSION = 0
    PART = 1
    """Only the beginning of its version, which a later piece completes."""
    FORMAT_1 = 2
    """A whole version, whose object does not say which it is. It is replaced, and never built on."""


class Fate(enum.IntEnum):
    STAYS = 0
    IS_WANTED = 1
    GOES = 2


class Piece(NamedTuple):
    object: str
    conversation: str
    base: str
    kind: Kind
    changes: str
    """The counts in which its version differs from its base's."""
    depth: int
    first_message: int
    """Its messages take the place of its base's from here on, and its ids from `first_token`."""
    message_count: int
    first_token: int
    length: int
    words: str
    used_at: float
    size: int
    is_lost: bool = False


_COLUMNS = ", ".join(Piece._fields)


def _select(db: Db, condition: str, parameters: Sequence[Any] = ()) -> list[Piece]:
    return list(map(Piece._make, db.execute(f"SELECT {_COLUMNS} FROM pieces WHERE {condition}", parameters)))


def get(db: Db, name: str) -> Piece | None:
    return next(iter(_select(db, "object = ?", (name,))), None)


def stated_by(db: Db, entries: list[str]) -> list[Piece]:
    return _select(db, *remote_log.among_entries(entries))


def tips(db: Db, conversation: str) -> list[Piece]:
    return _select(db, "conversation = ? AND is_tip", (conversation,))


def at_depth(db: Db, conversation: str, depth: int) -> list[Piece]:
    return _select(db, "conversation = ? AND depth = ?", (conversation, depth))


def with_fate(db: Db, fate: Fate) -> list[Piece]:
    return _select(db, "fate AND fate = ? ORDER BY used_at", (fate,))


def is_wanted(db: Db, piece: Piece) -> bool:
    return bool(_select(db, "object = ? AND +fate = ?", (piece.object, Fate.IS_WANTED)))


def chain(db: Db, last: Piece) -> list[Piece]:
    """From the first piece, or from where a base is missing."""
    if not last.base:
        return [last]
    sql = f"""WITH RECURSIVE up(name, steps) AS (
        SELECT ?, 0 UNION ALL SELECT base, steps + 1 FROM pieces JOIN up ON object = name
    ) SELECT {_COLUMNS} FROM up JOIN pieces ON object = name ORDER BY steps DESC"""
    return list(map(Piece._make, db.execute(sql, (last.object,))))


def built_on(db: Db, piece: Piece) -> list[str]:
    sql = "SELECT object FROM pieces WHERE base = ? AND base != ''"
    return [name for (name,) in db.execute(sql, (piece.object,))]


def broken(db: Db, conversation: str) -> set[str]:
    """Those whose chain has a piece that is lost or missing."""
    sql = """WITH RECURSIVE down(name) AS (
        SELECT object FROM pieces INDEXED BY breaks WHERE conversation = ? AND (is_lost OR lacks_base)
        UNION SELECT object FROM down JOIN pieces ON base = name AND base != ''
    ) SELECT name FROM down"""
    return {name for (name,) in db.execute(sql, (conversation,))}


def add(db: Db, added: Iterable[Piece], entry: str) -> None:
    sql = f"""INSERT INTO pieces ({_COLUMNS}, entry) VALUES ({", ".join("?" * len(Piece._fields))}, ?)
              ON CONFLICT DO UPDATE SET entry = excluded.entry, is_lost = is_lost OR excluded.is_lost"""
    db.executemany(sql, [(*piece, entry) for piece in added])


def set_fate(db: Db, piece: Piece, fate: Fate) -> None:
    db.execute("UPDATE pieces SET fate = ?1 WHERE object = ?2 AND fate != ?1", (fate, piece.object))


def mark_lost(db: Db, objects: Iterable[str]) -> list[str]:
    """Returns their conversations."""
    sql = f"UPDATE pieces SET is_lost = 1 WHERE object {IN_LIST} RETURNING conversation"
    return [row[0] for row in db.execute(sql, (as_list(objects),))]


def drop(db: Db, objects: Iterable[str]) -> list[str]:
    """Returns their conversations."""
    sql = f"DELETE FROM pieces WHERE object {IN_LIST} RETURNING conversation"
    return [row[0] for row in db.execute(sql, (as_list(objects),))]
