"""The rows that tie sessions to the remote: their versions here, the versions there, and the deletes."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sessionstore.catalogue import ledger
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.remote_log import IN_LIST, as_list


class Replica(NamedTuple):
    session: int
    conversation: str
    version: str
    is_changed: bool = False
    is_unsent: bool = False
    wanted_name: str | None = None


class Head(NamedTuple):
    object: str
    conversation: str
    version: str
    used_at: float
    size: int
    is_lost: bool = False


class Tombstone(NamedTuple):
    conversation: str
    id: str
    version: str
    spared: str

    @property
    def spared_versions(self) -> list[str]:
        return list(json.loads(self.spared))


def select(db: Db, condition: str, parameters: Sequence[Any] = ()) -> list[Replica]:
    return list(map(Replica._make, db.execute(f"SELECT * FROM replicas WHERE {condition}", parameters)))


def of_session(db: Db, session: int) -> Replica | None:
    return next(iter(select(db, "session = ?", (session,))), None)


def put(db: Db, replica: Replica) -> None:
    db.execute("REPLACE INTO replicas VALUES (?, ?, ?, ?, ?, ?)", replica)


def forget(db: Db, replica: Replica) -> None:
    """Its session can then be deleted without a tombstone."""
    db.execute("DELETE FROM replicas WHERE session = ?", (replica.session,))


def heads(db: Db, condition: str, parameters: Sequence[Any] = ()) -> list[Head]:
    sql = f"SELECT {', '.join(Head._fields)} FROM heads WHERE {condition}"
    return list(map(Head._make, db.execute(sql, parameters)))


def add_heads(db: Db, added: Iterable[Head], entry: str) -> None:
    sql = """INSERT INTO heads VALUES (?, ?, ?, ?, ?, ?, ?, 0)
             ON CONFLICT DO UPDATE SET entry = excluded.entry, is_lost = is_lost OR excluded.is_lost"""
    db.executemany(sql, [(*head, entry) for head in added])


def set_wanted(db: Db, head: Head, is_wanted: bool) -> None:
    db.execute(
        "UPDATE heads SET is_wanted = ?1 WHERE object = ?2 AND is_wanted != ?1", (is_wanted, head.object)
    )


def mark_lost(db: Db, objects: Iterable[str]) -> list[str]:
    """Returns their conversations."""
    sql = f"UPDATE heads SET is_lost = 1 WHERE object {IN_LIST} RETURNING conversation"
    return [row[0] for row in db.execute(sql, (as_list(objects),))]


def drop_heads(db: Db, objects: Iterable[str]) -> list[str]:
    """Returns their conversations."""
    sql = f"DELETE FROM heads WHERE object {IN_LIST} RETURNING conversation"
    return [row[0] for row in db.execute(sql, (as_list(objects),))]


def tombstones(db: Db, condition: str, parameters: Sequence[Any] = ()) -> list[Tombstone]:
    sql = f"SELECT {', '.join(Tombstone._fields)} FROM tombstones WHERE {condition}"
    return list(map(Tombstone._make, db.execute(sql, parameters)))


def add_tombstone(db: Db, tombstone: Tombstone, entry: str) -> bool:
    """Whether it is new here."""
    is_new = not tombstones(db, "conversation = ? AND id = ?", tombstone[:2])
    db.execute("REPLACE INTO tombstones VALUES (?, ?, ?, ?, ?)", (*tombstone, entry))
    return is_new


def note_erased_user(db: Db, user: str) -> None:
    """Their sessions have tombstones of their own. This one is for their state that belongs to none."""
    sql = "INSERT INTO tombstones (conversation, version, spared) SELECT ?, '', '[]' FROM remote"
    db.execute(sql, (ledger.name_hash(user).hex(),))
