"""Find what is wrong in a catalogue, and keep what can be read of one that is damaged, or of a backup.

What a catalogue derives, such as totals and hashes, is checked against what it derives them from. What cannot be
computed again is copied out row by row, so that a bad page costs only its own rows.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import apsw

from sessionstore.common import checks
from sessionstore.common.checks import stored_json
from sessionstore.errors import InvalidInput
from sessionstore.store import tokens
from sessionstore.store.catalogue import (
    database,
    geometries,
    ledger,
    remote_log,
    replicas,
    search_index,
    sessions,
    tombstones,
    versions,
)
from sessionstore.store.catalogue.database import PAGE_BYTES, UNREADABLE, Db
from sessionstore.store.catalogue.replicas import Replica
from sessionstore.store.catalogue.segments import SIZE_WITH_CHECKPOINTS
from sessionstore.store.files import disk
from sessionstore.store.geometry import Geometry, Plane
from sessionstore.store.transcript import Transcript, without_positions

_HAS_GUESSED_ENDS = """
SELECT has_guessed_ends(CAST(g.description AS BLOB), CAST(s.metadata AS BLOB))
FROM sessions s JOIN geometries g ON g.id = s.geometry WHERE s.id = ?
"""
_USAGE = """SELECT owner, geometry, count(*), sum(length), sum(size) + coalesce(sum(held_bytes), 0),
                   coalesce(sum(held), 0), coalesce(sum(held_bytes), 0)
    FROM segments LEFT JOIN (SELECT segment, count(*) AS held, sum(size) AS held_bytes FROM checkpoints GROUP BY 1)
    ON segment = id GROUP BY owner, geometry"""
_LAST_BRANCH = "(SELECT coalesce(max(start), 0) FROM segments c WHERE c.parent = segments.id)"
_LAST_CHECKPOINT = "(SELECT coalesce(max(position), 0) FROM checkpoints WHERE segment = segments.id)"
_BYTES_AND_ENTRIES = (
    f"((SELECT coalesce(sum({SIZE_WITH_CHECKPOINTS}), 0) FROM segments s), (SELECT count(*) FROM entries))"
)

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


def corruption(db: Db) -> str | None:
    """SQLite's first complaint about the file."""
    try:
        if (verdict := db.execute("PRAGMA integrity_check(1)").fetchall()[0][0]) != "ok":
            return " ".join(str(verdict).split())
        if broken := db.execute("PRAGMA foreign_key_check").fetchall():
            return f"a row of {broken[0][0]} refers to a missing row of {broken[0][2]}"
        if db.execute("SELECT count(*) FROM store").get != 1:
            return "its limits are missing"
        if not search_index.is_sound(db):
            return "its search index fails a checksum"
    except UNREADABLE as error:
        return str(error)
    return None


def totals_agree(db: Db) -> bool:
    sql = f"""SELECT (bytes, entries) = {_BYTES_AND_ENTRIES}
        AND NOT EXISTS (SELECT 1 FROM segments
                        WHERE last_branch != {_LAST_BRANCH} OR last_checkpoint != {_LAST_CHECKPOINT})
        AND NOT EXISTS ({_USAGE} EXCEPT SELECT * FROM usage) AND NOT EXISTS (SELECT * FROM usage EXCEPT {_USAGE})
        FROM store"""
    return bool(db.execute(sql).get)


def recount(db: Db) -> None:
    db.execute(
        f"""UPDATE store SET (bytes, entries) = {_BYTES_AND_ENTRIES};
            UPDATE segments SET last_branch = {_LAST_BRANCH} WHERE last_branch != {_LAST_BRANCH};
            UPDATE segments SET last_checkpoint = {_LAST_CHECKPOINT} WHERE last_checkpoint != {_LAST_CHECKPOINT};
            DELETE FROM usage; INSERT INTO usage {_USAGE}"""
    )


def session_fault(db: Db, row: sessions.Row) -> str | None:
    if not _has_readable_version(db, row):
        return "its version cannot be read"
    if tokens.token_hash(sessions.read_ids(db, row.id)) != row.token_hash:
        return "its token ids fail their hash"
    messages = [_message(body) for _, body in _raw_messages(db, row.id)]
    if len(messages) != row.message_count or None in messages:
        return f"{sum(map(bool, messages)):,} of its {row.message_count:,} messages can be read"
    if not Transcript(list(filter(None, messages)), 0).starts_with(row.message_count, row.message_hash):
        return "its messages fail their hash"
    metadata = _raw_metadata(db, row.id)
    return (
        None if stored_json(_object(metadata) or {}).encode() == metadata else "its metadata cannot be read"
    )


def keep_what_reads(db: Db, row: sessions.Row) -> None:
    """Make a session usable again from its readable parts. Ids that fail their hash go: messages give new ones.

    That is no new version of it. It counts as salvaged, so that a whole copy on a remote or in a backup mends it.
    """
    if not _has_readable_version(db, row):
        db.execute("UPDATE sessions SET version = ? WHERE id = ?", (versions.branched(versions.NONE), row.id))
    replica = replicas.of_session(db, row.id)
    if tokens.token_hash(sessions.read_ids(db, row.id)) != row.token_hash:
        db.execute("DELETE FROM session_tokens WHERE session = ?", (row.id,))
        db.execute(
            "UPDATE sessions SET length = 0, token_hash = ? WHERE id = ?", (tokens.token_hash(b""), row.id)
        )
    kept = [(stop, message) for stop, body in _raw_messages(db, row.id) if (message := _message(body))]
    if db.execute(_HAS_GUESSED_ENDS, (row.id,)).get:
        kept = [(stop, without_positions(message)) for stop, message in kept]
    db.execute("DELETE FROM messages WHERE session = ?", (row.id,))
    db.executemany(
        "INSERT INTO messages VALUES (?, ?, ?, ?)",
        [(row.id, number, stop, stored_json(message)) for number, (stop, message) in enumerate(kept)],
    )
    digest = Transcript([message for _, message in kept], 0).digest
    db.execute(
        "UPDATE sessions SET message_count = ?, message_hash = ?, metadata = ?, revision = revision + 1 WHERE id = ?",
        (len(kept), digest, stored_json(_object(_raw_metadata(db, row.id)) or {}), row.id),
    )
    count, message_hash, missing = json.loads(
        replica.salvaged or replicas.salvage_note(row.message_count, row.message_hash)
    )
    note = replicas.salvage_note(count, bytes.fromhex(message_hash), missing + row.message_count - len(kept))
    replicas.forget_sent(db, row.id)
    replicas.put(db, replica._replace(salvaged=note))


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


def has_remote(source: Db) -> bool:
    return any(_rows(source, "remote", "url"))


def copy_deletes(source: Db, target: Db) -> None:
    """In format 2, a tombstone without a version is no session's."""
    for columns in ("conversation, id, version, unused_since", "conversation, id, version, NULL"):
        for row in _scanned(source, f"SELECT {columns} FROM tombstones WHERE version != ''"):
            with contextlib.suppress(apsw.ConstraintError, AttributeError):
                if versions.is_readable(row[2].encode()):
                    tombstones.add(target, tombstones.Tombstone._make(row))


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
            id_ = None if sessions.with_ids(target, [row.id]) else row.id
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
    database.drop_guessed_ends(target)
    return [id_ for id_ in new_ids.values() if id_], len(lost)


@contextlib.contextmanager
def open_damaged(path: Path) -> Iterator[Db]:
    """The old catalogue, as far as SQLite can be made to read it. The file is left as it is."""
    with contextlib.closing(database.connect(path)) as db:
        db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, int(database.has_wal(path)))
        try:
            db.pragma("writable_schema", True)  # This also makes SQLite tolerate a file that was cut short.
            db.execute("SELECT count(*) FROM sqlite_schema").fetchall()
            database.refuse_unless_ours(db, path)
            opens = True
        except database.UNREADABLE:
            opens = False
        if opens:
            yield db
            return
    with disk.closing(disk.open_existing(path)) as descriptor:
        image = bytearray(disk.read_bytes(descriptor, 0, disk.size(descriptor) or 0))
    with contextlib.closing(_behind_ruined_schema(image)) as db:
        yield db


@contextlib.contextmanager
def open_backup(path: Path) -> Iterator[Db]:
    try:
        db = apsw.Connection(
            f"{path.as_uri()}?immutable=1", flags=apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
        )
        if db.pragma("application_id") != database.APPLICATION_ID:
            raise InvalidInput(f"{path} is not a backup; `sessionstore backup` writes one")
        database.refuse_unless_ours(db, path)
    except (apsw.CantOpenError, *database.UNREADABLE) as error:
        raise InvalidInput(f"{path} is not a backup that can be read: {error}") from None
    with contextlib.closing(db):
        yield db


def _has_readable_version(db: Db, row: sessions.Row) -> bool:
    return versions.is_readable(
        db.execute("SELECT CAST(version AS BLOB) FROM sessions WHERE id = ?", (row.id,)).get
    )


def _raw_messages(db: Db, session: int) -> list[tuple[int, bytes]]:
    sql = "SELECT stop, CAST(body AS BLOB) FROM messages WHERE session = ? ORDER BY number"
    return list(db.execute(sql, (session,)))


def _raw_metadata(db: Db, session: int) -> bytes:
    return bytes(db.execute("SELECT CAST(metadata AS BLOB) FROM sessions WHERE id = ?", (session,)).get)


def _object(text: bytes) -> dict[str, object] | None:
    """What can be read of a JSON object, in a form that can be stored again. A number that is not finite is null."""
    try:
        value = json.loads(text.decode(errors="replace"), parse_constant=lambda _: None, parse_float=_finite)
        value = json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        checks.json_value(value, "it")
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _message(text: bytes) -> dict[str, object] | None:
    """Later calls rely on a role, and on an `end` that is a position."""
    message = _object(text)
    if message is None or not isinstance(message.get("role"), str):
        return None
    end = message.get("end", 0)
    if type(end) is not int or not 0 <= end <= tokens.MAX_TOKENS:
        del message["end"]
    return message


def _finite(number: str) -> float | None:
    return float(number) if math.isfinite(float(number)) else None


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


def _copy_limits(source: Db, target: Db, columns: str) -> bool:
    for row in _rows(source, "store", columns):
        with contextlib.suppress(apsw.ConstraintError):
            target.execute(f"UPDATE store SET ({columns}) = ({', '.join('?' * len(row))})", row)
            return True
    return False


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
            version = versions.unsure(version)
            note = replicas.salvage_note(row.message_count, row.message_hash)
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


def _behind_ruined_schema(image: bytearray) -> Db:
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
