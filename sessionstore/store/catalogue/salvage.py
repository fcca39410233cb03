"""Copy what cannot be computed again out of a damaged catalogue or a backup, row by row."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import apsw

from sessionstore.errors import InvalidInput
from sessionstore.store.catalogue import (
    geometries,
    ledger,
    remote_log,
    replicas,
    sessions,
    tombstones,
    versions,
)
from sessionstore.store.catalogue.connections import PAGE_BYTES, UNREADABLE, Db
from sessionstore.store.catalogue.replicas import Replica
from sessionstore.store.geometry import Geometry, Plane

_MOST_FAILED_SEEKS = 4000
_UNKNOWN = Geometry("unknown", [Plane("unknown", ())])
_SETTINGS = (
    "max_bytes, max_sessions, max_tokens, max_user_bytes, revision_floor, erasures_begun, erasures_done"
)
# Each of these came with a later format, and an older catalogue lacks it.
_LATER_SETTINGS = ("max_user_pinned_bytes, max_user_transcript_bytes", "max_daily_write_bytes")
_SMALL_TABLES = ("quotas", "counters", "trash", "keys")
_SHARING_TABLES = ("remote", "replicas", "tombstones", "erasures")
_TABLES = "|".join(
    ("store", "geometries", "sessions", "session_tokens", "messages", *_SMALL_TABLES, *_SHARING_TABLES)
)
_SESSION_COLUMNS = ", ".join(sessions.Row._fields[:-1])
_TABLE_RECORD = re.compile(
    rf"table({_TABLES})\1(.{{1,4}}?)(CREATE TABLE \1 \(.{{1,2000}}?\) STRICT(?:, WITHOUT ROWID)?)".encode(),
    re.DOTALL,
)


def copy_settings(source: Db, target: Db) -> bool:
    """False if the limits cannot be read."""
    for table in _SMALL_TABLES:
        for row in _scanned(source, f"SELECT * FROM {table}"):
            _insert(target, table, row)
    if not remote_log.settings(target):
        _copy_remote(source, target)
    for columns in _LATER_SETTINGS:
        _copy_limits(source, target, columns)
    return _copy_limits(source, target, _SETTINGS)


def _copy_remote(source: Db, target: Db) -> None:
    copies = (
        *_rows(source, "remote", "url, key_file"),
        *_rows(source, "store", "remote_url, remote_key_file"),
    )
    # In format 2, only these rows tell of a remote that was disconnected.
    if not copies and (
        any(_rows(source, "replicas", "1")) or any(_scanned(source, "SELECT 1 FROM tombstones"))
    ):
        copies = (("", None),)
    for url, key_file in copies[:1]:
        if not any(is_joining for (is_joining,) in _rows(source, "remote", "is_joining")):
            target.execute("UPDATE store SET remote_url = ?", (url,))
        _copy_limits(source, target, "remote_key_id")
        if key_file:
            remote_log.connect(target, remote_log.Settings(url, key_file))
        for row in _scanned(source, "SELECT user_hash, id, anonymous_only FROM erasures"):
            _insert(target, "erasures", (*row, remote_log.UNSTATED))


def has_remote(source: Db) -> bool:
    return any(_rows(source, "remote", "url"))


def copy_deletes(source: Db, target: Db) -> None:
    """In format 2, a tombstone without a version is no session's."""
    for columns in ("conversation, id, version, unused_since", "conversation, id, version, NULL"):
        for row in _scanned(source, f"SELECT {columns} FROM tombstones WHERE version != ''"):
            with contextlib.suppress(apsw.ConstraintError, AttributeError):
                if versions.is_readable(row[2].encode()):
                    tombstones.add(target, tombstones.Tombstone._make(row))


def _copy_limits(source: Db, target: Db, columns: str) -> bool:
    for row in _rows(source, "store", columns):
        with contextlib.suppress(apsw.ConstraintError):
            target.execute(f"UPDATE store SET ({columns}) = ({', '.join('?' * len(row))})", row)
            return True
    return False


def copy_sessions(
    source: Db, target: Db, name_for: Callable[[sessions.Row, Replica], str | None], *, is_backup: bool
) -> tuple[list[int], int]:
    """Add each session that is given a name. Returns their ids, and how many are lost but for some rows."""
    known = {}
    for id_, description, label in _rows(source, "geometries", "id, description, label"):
        with contextlib.suppress(InvalidInput):
            known[id_] = Geometry.from_json(description, label=label)
    new_ids: dict[int, int | None] = {}
    for row, replica in _sessions(source, is_backup=is_backup):
        new_ids[row.id] = None
        if (name := name_for(row, replica)) is not None:
            geometry = geometries.register(target, known.get(row.geometry, _UNKNOWN))
            id_ = None if sessions.select(target, "id = ?", (row.id,)) else row.id
            values = (id_, *row._replace(name=name, geometry=geometry)[1:-1], *replica[1:])
            if _insert(target, f"sessions ({_SESSION_COLUMNS}, {', '.join(Replica._fields[1:])})", values):
                new_ids[row.id] = target.last_insert_rowid()
    lost = set()
    for table, columns in {
        "session_tokens": "session, start, tokens",
        "messages": "session, number, stop, body",
    }.items():
        for session, *rest in _rows(source, table, columns):
            if session not in new_ids:
                lost.add(session)
            elif new_ids[session]:
                _insert(target, table, (new_ids[session], *rest))
    ledger.catch_up_clock(target)
    return [id_ for id_ in new_ids.values() if id_], len(lost)


def _sessions(source: Db, *, is_backup: bool) -> Iterator[tuple[sessions.Row, Replica]]:
    width = len(sessions.Row._fields) - 1
    if "conversation" in {column for _, column, *_ in _scanned(source, "PRAGMA table_info(sessions)")}:
        for values in _rows(source, "sessions", f"{_SESSION_COLUMNS}, {', '.join(Replica._fields)}"):
            yield sessions.Row(*values[:width]), Replica._make(values[width:])
        return
    # Before format 3, a session got its conversation and its version only when it met a remote.
    met = {
        row[0]: row[1:]
        for row in _rows(source, "replicas", "session, conversation, version, is_changed, wanted_name")
    }
    for row in (sessions.Row(*values) for values in _rows(source, "sessions", _SESSION_COLUMNS)):
        unmet = str(int(row.created_at * 1e6)), versions.NONE, True, None
        conversation, version, is_changed, wanted_name = met.get(row.id, unmet)
        if not (isinstance(version, str) and versions.is_readable(version.encode())):
            version, is_changed = versions.NONE, True
        note = None
        if is_changed and is_backup:  # Its store may have sent these changes afterwards.
            version, note = (
                versions.unsure(version),
                replicas.salvage_note(row.message_count, row.message_hash),
            )
        elif is_changed:
            version = versions.upgraded(
                version, row.user, row.name, row.token_hash, row.message_hash, row.metadata
            )
        yield row, Replica(row.id, conversation, version, "[]", wanted_name, note)


def _insert(db: Db, table: str, row: tuple[Any, ...]) -> bool:
    try:
        db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
    except (apsw.ConstraintError, apsw.MismatchError):
        return False
    return True


def _scanned(db: Db, sql: str) -> Iterator[tuple[Any, ...]]:
    """The rows before the first bad page."""
    with contextlib.suppress(*UNREADABLE):
        yield from db.execute(sql)


def _rows(db: Db, table: str, columns: str) -> Iterator[tuple[Any, ...]]:
    """A scan stops at the first bad page, so seek past it and go on."""
    sql = f"SELECT rowid, {columns} FROM {table} NOT INDEXED WHERE rowid >= ? ORDER BY rowid"
    next_id = failures = 0
    while failures < _MOST_FAILED_SEEKS:
        try:
            for rowid, *row in db.execute(sql, (next_id,)):
                if rowid >= next_id:
                    next_id, failures = rowid + 1, 0
                    yield tuple(row)
            return
        except apsw.SQLError:  # The table or a column is unknown.
            return
        except UNREADABLE:
            failures += 1
            next_id += 1 + failures // 200


def behind_ruined_schema(image: bytearray) -> Db:
    """Open the bytes of a catalogue whose first page is lost. That page only leads to the list of tables.

    The list itself lies in other pages, and each of its records names a table twice, then its first page, then its SQL.
    """
    found: dict[str, tuple[int, str]] = {}
    for name, page, sql in _TABLE_RECORD.findall(image):
        definition = " ".join(re.sub("--.*", "", sql.decode(errors="replace")).split())
        found.setdefault(name.decode(), (int.from_bytes(page), definition))
    with contextlib.closing(apsw.Connection(":memory:")) as first:
        first.pragma("writable_schema", True)
        rows = [(name, name, *table) for name, table in found.items()]
        first.executemany("INSERT INTO sqlite_schema VALUES ('table', ?, ?, ?, ?)", rows)
        image[:PAGE_BYTES] = (first.serialize("main") or b"")[:PAGE_BYTES].ljust(PAGE_BYTES, b"\0")
    image[28:32] = bytes(4)  # Without a count of pages, SQLite takes the image's own.
    db = apsw.Connection(":memory:")
    db.deserialize("main", bytes(image))
    db.pragma("writable_schema", True)
    return db
