"""The deletes that other boards and restored backups must obey: of one version, and of all that a user owns."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sessionstore.store.catalogue import ledger, remote_log, versions
from sessionstore.store.catalogue.database import IN_LIST, Db, as_list
from sessionstore.store.catalogue.remote_log import UNSTATED


class Tombstone(NamedTuple):
    conversation: str
    id: str
    version: str
    unused_since: float | None = None
    """None unless the session only expired. A board that has used it since then, or pins it, keeps it."""

    def spares(self, used_at: float, *, pinned: bool) -> bool:
        return self.unused_since is not None and (pinned or used_at > self.unused_since)


class Erasure(NamedTuple):
    user_hash: str
    id: str
    anonymous_only: bool


def _select(db: Db, condition: str, parameters: Sequence[Any] = ()) -> list[Tombstone]:
    sql = f"SELECT {', '.join(Tombstone._fields)} FROM tombstones WHERE {condition}"
    return list(map(Tombstone._make, db.execute(sql, parameters)))


def of_conversation(db: Db, conversation: str, *, only_stated: bool = False) -> list[Tombstone]:
    return _select(db, "conversation = ? AND (entry != '' OR NOT ?)", (conversation, only_stated))


def stated_by(db: Db, entries: list[str]) -> list[Tombstone]:
    return _select(db, *remote_log.among_entries(entries))


def erasures_stated_by(db: Db, entries: list[str]) -> list[Erasure]:
    return _select_erasures(db, *remote_log.among_entries(entries))


def covering(found: Iterable[Tombstone], version: str) -> list[Tombstone]:
    """A delete takes what its board had seen, and no more."""
    return [
        tombstone for tombstone in found if versions.includes(tombstone.version, versions.by_people(version))
    ]


def new(conversation: str, version: str, unused_since: float | None = None) -> Tombstone:
    return Tombstone(conversation, _new_id(), version, unused_since)


def add(db: Db, tombstone: Tombstone, entry: str = UNSTATED, *, session: int | None = None) -> bool:
    """Whether it is new here. `session` is the one of this store that a person has deleted."""
    is_new = not _select(db, "conversation = ? AND id = ?", tombstone[:2])
    sql = """INSERT INTO tombstones VALUES (?, ?, ?, ?, ?, ?)
             ON CONFLICT DO UPDATE SET entry = excluded.entry WHERE excluded.entry != ''"""
    db.execute(sql, (*tombstone, session, entry))
    return is_new


def is_deleted_here(db: Db, session: int) -> bool:
    return bool(_select(db, "session = ? LIMIT 1", (session,)))


def has_own(db: Db, conversation: str) -> bool:
    """Whether a person has deleted a session of it in this store."""
    return bool(_select(db, "conversation = ? AND +session IS NOT NULL LIMIT 1", (conversation,)))


def _select_erasures(db: Db, condition: str, parameters: Sequence[Any] = ()) -> list[Erasure]:
    sql = f"SELECT {', '.join(Erasure._fields)} FROM erasures WHERE {condition}"
    return list(map(Erasure._make, db.execute(sql, parameters)))


def new_erasure(user_hash: bytes, *, anonymous_only: bool) -> Erasure:
    return Erasure(user_hash.hex(), _new_id(), anonymous_only)


def add_erasure(db: Db, erasure: Erasure, entry: str = UNSTATED) -> bool:
    """Whether it is new here."""
    is_new = not _select_erasures(db, "user_hash = ? AND id = ?", erasure[:2])
    sql = """INSERT INTO erasures VALUES (?, ?, ?, ?)
             ON CONFLICT DO UPDATE SET entry = excluded.entry WHERE excluded.entry != ''"""
    db.execute(sql, (*erasure, entry))
    return is_new


def forget_unsent_erasures(db: Db) -> None:
    """For a backup. Sent when that is restored, they would take all that their users had said since."""
    db.execute("DELETE FROM erasures WHERE entry = ''")


def concerns(erasure: Erasure, user: str) -> bool:
    return erasure.user_hash in _hashes_of(user)


def known_erasures(db: Db, user: str) -> str:
    """What is made for the user now carries this list, and so is spared by the erasures in it."""
    found = _select_erasures(
        db, f"user_hash {IN_LIST} AND NOT anonymous_only ORDER BY id", (as_list(_hashes_of(user)),)
    )
    return as_list(erasure.id for erasure in found)


def is_erased(db: Db, user: str, known: str) -> bool:
    return not set(json.loads(known_erasures(db, user))) <= set(json.loads(known))


def _hashes_of(user: str) -> list[str]:
    return [user_hash.hex() for user_hash in ledger.hashes_of_user(user)]


def _new_id() -> str:
    return os.urandom(6).hex()
