"""Which remote the store shares, how much of its log has been merged, and what waits to be done there."""

from collections import Counter
from collections.abc import Iterable
from typing import Final, NamedTuple

from sessionstore.store.catalogue import database, ledger
from sessionstore.store.catalogue.database import IN_LIST, Db, as_list
from sessionstore.store.results import RemoteStatus

UNSTATED: Final = ""
"""The entry of a row that the log does not have, and that is therefore to be sent."""

_STATED_TABLES = ("pieces", "remote_state", "tombstones", "erasures", "removals")


class Settings(NamedTuple):
    url: str
    key_file: str


def settings(db: Db) -> Settings | None:
    row = db.execute("SELECT url, key_file FROM remote").get
    return None if row is None else Settings(*row)


def connect(db: Db, chosen: Settings) -> None:
    """Everything counts as unsent, until the remote's log shows that it is there.

    The erasure of a user binds the boards of one remote. On another, the same name may be somebody else.
    """
    is_new = db.execute("SELECT remote_url FROM store").get != chosen.url
    was_joining = is_joining(db)
    _forget_remote(db)
    db.execute(
        "INSERT INTO remote (id, url, key_file, is_joining) VALUES (1, ?, ?, ?)",
        (*chosen, is_new or was_joining),
    )
    db.execute("UPDATE store SET (remote_url, remote_key_file) = (?, ?)", chosen)
    db.execute("DELETE FROM erasures WHERE ?", (is_new,))
    db.execute(
        """UPDATE tombstones SET entry = ''; UPDATE erasures SET entry = '';
           INSERT INTO unsent_sessions SELECT id FROM sessions;
           INSERT INTO unsent_segments (segment) SELECT id FROM segments"""
    )


def note_key(db: Db, key_id: str) -> None:
    """With another key, it is another remote, also at the same URL."""
    if db.execute("SELECT remote_key_id FROM store").get not in (None, key_id):
        db.execute("DELETE FROM erasures; UPDATE remote SET is_joining = 1")
    db.execute("UPDATE store SET remote_key_id = ?", (key_id,))


def disconnect(db: Db) -> None:
    """Versions and deletes stay, so that connecting again neither doubles a session nor undoes a delete."""
    db.execute(
        "UPDATE store SET remote_key_file = NULL, remote_url = iif(?, NULL, remote_url)", (is_joining(db),)
    )
    _forget_remote(db)


def _forget_remote(db: Db) -> None:
    for (owner,) in db.execute("SELECT DISTINCT owner FROM remote_state WHERE fate = 1").fetchall():
        db.execute("INSERT OR IGNORE INTO doubted_users VALUES (?)", (ledger.name_hash(str(owner)),))
    tables = ("remote", "remote_log", "pieces", "remote_state", "removals", "remote_trash")
    for table in (*tables, "sent_sessions", "unsent_sessions", "unsent_segments"):
        db.execute(f"DELETE FROM {table}")


def note_delete(db: Db, user_hash: bytes) -> None:
    """Without a copy of the log, a delete cannot find the remote's anonymous state. An inventory then doubts it."""
    sql = """INSERT OR IGNORE INTO doubted_users SELECT ? FROM store WHERE remote_url IS NOT NULL
             AND NOT EXISTS (SELECT 1 FROM remote_log) AND coalesce((SELECT needs_inventory FROM remote), 1)"""
    db.execute(sql, (user_hash,))


def take_doubted_users(db: Db) -> set[bytes]:
    return {user_hash for (user_hash,) in db.execute("DELETE FROM doubted_users RETURNING user_hash")}


def has_had_remote(db: Db) -> bool:
    return db.execute("SELECT remote_url FROM store").get is not None


def is_joining(db: Db) -> bool:
    return bool(db.execute("SELECT is_joining FROM remote").get)


def needs_inventory(db: Db) -> bool:
    return bool(db.execute("SELECT needs_inventory FROM remote").get)


def ask_for_inventory(db: Db) -> None:
    db.execute("UPDATE remote SET needs_inventory = 1")


def note_inventory(db: Db, key_id: str) -> None:
    """The store now knows all that the remote holds. One that connected in format 2 learns its key's id here."""
    db.execute("UPDATE store SET remote_key_id = ?", (key_id,))
    db.execute("UPDATE remote SET needs_inventory = 0, is_joining = 0")


def set_error(db: Db, error: str) -> None:
    db.execute("UPDATE remote SET last_error = ?1 WHERE last_error != ?1", (error,))


def status(db: Db) -> RemoteStatus | None:
    sql = """SELECT url, key_file, last_error,
        (SELECT count(*) FROM unsent_sessions),
        (SELECT count(*) FROM tombstones WHERE entry = '') + (SELECT count(*) FROM erasures WHERE entry = ''),
        (SELECT coalesce(sum(size), 0) FROM unsent_segments CROSS JOIN segments ON id = segment),
        (SELECT count(*) FROM pieces WHERE fate AND fate = 1),
        (SELECT count(*) FROM remote_trash) + (SELECT count(*) FROM remote_state WHERE fate)
            + (SELECT count(*) FROM pieces WHERE fate AND fate = 2),
        (SELECT count(*) FROM pieces WHERE is_tip), transcript_bytes, state_bytes
    FROM remote"""
    row = db.execute(sql).get
    return None if row is None else RemoteStatus(*row)


def has_work(db: Db) -> bool:
    waiting = ["unsent_sessions", "unsent_segments", "remote_trash", "remote_log WHERE is_lost"]
    waiting += ["remote_state WHERE fate", "pieces WHERE fate AND fate = 2"]
    waiting += [f"{table} WHERE entry = ''" for table in _STATED_TABLES]
    return bool(db.execute("SELECT " + " OR ".join(f"EXISTS (SELECT 1 FROM {each})" for each in waiting)).get)


def merged(db: Db) -> dict[str, bool]:
    """The entries' names, each with whether it must be replaced, as when some board cannot read it."""
    return dict(db.execute("SELECT name, is_lost FROM remote_log"))


def note_merged(db: Db, names: Iterable[str]) -> None:
    db.executemany("REPLACE INTO remote_log VALUES (?, 0)", [(name,) for name in names])


def note_lost(db: Db, names: Iterable[str]) -> None:
    db.execute(f"UPDATE remote_log SET is_lost = 1 WHERE name {IN_LIST}", (database.as_list(names),))


def rows_by_entry(db: Db) -> Counter[str]:
    counts = Counter[str]()
    for table in _STATED_TABLES:
        counts.update(
            dict(db.execute(f"SELECT entry, count(*) FROM {table} WHERE entry != '' GROUP BY entry"))
        )
    return counts


def restate(db: Db, names: Iterable[str], entry: str) -> bool:
    """What those entries stated, this one now does. Returns whether there was anything."""
    listed, before = database.as_list(names), db.total_changes()
    for table in _STATED_TABLES:
        db.execute(f"UPDATE {table} SET entry = ? WHERE entry {IN_LIST}", (entry, listed))
    return db.total_changes() > before


def forget(db: Db, names: Iterable[str]) -> None:
    """These entries are gone. What only they stated is sent again, once an inventory has shown that it is there."""
    names = list(names)
    db.execute(f"DELETE FROM remote_log WHERE name {IN_LIST}", (database.as_list(names),))
    # What covered these pieces may be gone too, so they are judged anew.
    db.execute(
        f"DELETE FROM removals WHERE entry {IN_LIST} AND object GLOB 'transcripts/*'",
        (database.as_list(names),),
    )
    if restate(db, names, UNSTATED):
        ask_for_inventory(db)


def objects(db: Db, entries: Iterable[str] | None = None) -> set[str]:
    """The pieces and the state that these entries name, or that any row does."""
    condition, listed = ("1", ()) if entries is None else (f"entry {IN_LIST}", (database.as_list(entries),))
    found = (
        db.execute(f"SELECT object FROM {table} WHERE {condition}", listed) for table in _STATED_TABLES[:2]
    )
    return {name for rows in found for (name,) in rows}


def among_entries(entries: list[str]) -> tuple[str, tuple[str, ...]]:
    """The condition for the rows that these entries state, and its parameters.

    The indexes of the rows that are `UNSTATED` serve only a query that repeats their condition.
    """
    return ("entry = ''", ()) if entries == [UNSTATED] else (f"entry {IN_LIST}", (as_list(entries),))


def removals_stated_by(db: Db, entries: list[str]) -> list[str]:
    return _removals(db, *among_entries(entries))


def _removals(db: Db, condition: str, parameters: tuple[str, ...] = ()) -> list[str]:
    return [name for (name,) in db.execute(f"SELECT object FROM removals WHERE {condition}", parameters)]


def removed_among(db: Db, names: Iterable[str]) -> set[str]:
    return set(_removals(db, f"object {IN_LIST}", (database.as_list(names),)))


def note_removed(db: Db, names: Iterable[str], entry: str) -> None:
    db.executemany("REPLACE INTO removals VALUES (?, ?)", [(name, entry) for name in names])


def forget_removals(db: Db, entries: Iterable[str]) -> None:
    db.execute(f"DELETE FROM removals WHERE entry {IN_LIST}", (database.as_list(entries),))


def trash(db: Db) -> dict[str, bool]:
    """The objects, each with whether an entry that has not been read may name it."""
    return dict(db.execute("SELECT object, may_be_named FROM remote_trash"))


def add_trash(db: Db, names: Iterable[str], *, may_be_named: bool = False) -> None:
    db.executemany("REPLACE INTO remote_trash VALUES (?, ?)", [(name, may_be_named) for name in names])


def forget_trash(db: Db, names: Iterable[str]) -> None:
    db.execute(f"DELETE FROM remote_trash WHERE object {IN_LIST}", (database.as_list(names),))
