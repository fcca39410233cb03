"""Which remote the store shares, how much of its log has been merged, and what waits to be done there."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from sessionstore.catalogue.connections import Db
from sessionstore.results import RemoteStatus

IN_LIST = "IN (SELECT value FROM json_each(?))"


class Settings(NamedTuple):
    url: str
    key_file: str


def as_list(values: Iterable[str | int]) -> str:
    """The parameter of `IN_LIST`."""
    return json.dumps(list(values))


def settings(db: Db) -> Settings | None:
    row = db.execute("SELECT url, key_file FROM remote").get
    return None if row is None else Settings(*row)


def connect(db: Db, chosen: Settings) -> None:
    """Everything counts as unsent, until the remote's log shows that it is there."""
    db.execute("REPLACE INTO remote (id, url, key_file) VALUES (1, ?, ?)", chosen)
    db.execute(
        """UPDATE replicas SET is_unsent = 1; UPDATE tombstones SET entry = NULL; DELETE FROM remote_log;
           INSERT OR IGNORE INTO replicas (session) SELECT id FROM sessions;
           INSERT OR IGNORE INTO unsent_segments (segment) SELECT id FROM segments"""
    )


def disconnect(db: Db) -> None:
    """Replicas and tombstones stay, so that connecting again neither doubles a session nor undoes a delete."""
    for table in ("remote", "remote_log", "heads", "remote_state", "unsent_segments", "remote_trash"):
        db.execute(f"DELETE FROM {table}")


def set_error(db: Db, error: str) -> None:
    db.execute("UPDATE remote SET last_error = ?1 WHERE last_error != ?1", (error,))


def status(db: Db) -> RemoteStatus | None:
    sql = """SELECT url, key_file, last_error,
        (SELECT count(*) FROM replicas WHERE is_unsent),
        (SELECT count(*) FROM tombstones WHERE entry IS NULL),
        (SELECT coalesce(sum(size), 0) FROM unsent_segments JOIN segments ON id = segment),
        (SELECT count(*) FROM heads WHERE is_wanted),
        (SELECT count(*) FROM remote_trash) + (SELECT count(*) FROM remote_state WHERE fate),
        (SELECT count(*) FROM heads), (SELECT coalesce(sum(size), 0) FROM heads),
        (SELECT coalesce(sum(size), 0) FROM remote_state)
    FROM remote"""
    row = db.execute(sql).get
    return None if row is None else RemoteStatus(*row)


def has_work(db: Db) -> bool:
    sql = """SELECT EXISTS (SELECT 1 FROM replicas WHERE is_unsent) OR EXISTS (SELECT 1 FROM unsent_segments)
        OR EXISTS (SELECT 1 FROM tombstones WHERE entry IS NULL) OR EXISTS (SELECT 1 FROM remote_trash)
        OR EXISTS (SELECT 1 FROM remote_state WHERE fate) OR EXISTS (SELECT 1 FROM remote_log WHERE is_lost)"""
    return bool(db.execute(sql).get)


def merged(db: Db) -> dict[str, bool]:
    """The entries' names, each with whether some board cannot read it."""
    return dict(db.execute("SELECT name, is_lost FROM remote_log"))


def note_merged(db: Db, names: Iterable[str]) -> None:
    db.executemany("REPLACE INTO remote_log VALUES (?, 0)", [(name,) for name in names])


def note_lost(db: Db, names: Iterable[str]) -> None:
    db.execute(f"UPDATE remote_log SET is_lost = 1 WHERE name {IN_LIST}", (as_list(names),))


def restate(db: Db, names: Iterable[str], snapshot: str) -> None:
    """What those entries stated, the snapshot now does."""
    listed = as_list(names)
    for table in ("heads", "tombstones", "remote_state"):
        db.execute(f"UPDATE {table} SET entry = ? WHERE entry {IN_LIST}", (snapshot, listed))


def forget(db: Db, names: Iterable[str]) -> list[str]:
    """Drop what only these entries stated, but for deletes, which are sent again. Returns the conversations."""
    listed = (as_list(names),)
    db.execute(f"DELETE FROM remote_log WHERE name {IN_LIST}", listed)
    db.execute(f"DELETE FROM remote_state WHERE entry {IN_LIST}", listed)
    db.execute(f"UPDATE tombstones SET entry = NULL WHERE entry {IN_LIST}", listed)
    return [
        row[0]
        for row in db.execute(f"DELETE FROM heads WHERE entry {IN_LIST} RETURNING conversation", listed)
    ]


def trash(db: Db) -> dict[str, bool]:
    """The objects, each with whether an entry that has not been read may name it."""
    return dict(db.execute("SELECT object, may_be_named FROM remote_trash"))


def add_trash(db: Db, objects: Iterable[str], *, may_be_named: bool = False) -> None:
    db.executemany("REPLACE INTO remote_trash VALUES (?, ?)", [(name, may_be_named) for name in objects])


def forget_trash(db: Db, objects: Iterable[str]) -> None:
    db.execute(f"DELETE FROM remote_trash WHERE object {IN_LIST}", (as_list(objects),))
