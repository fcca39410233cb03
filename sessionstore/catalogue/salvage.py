"""Copy what cannot be computed again out of a damaged catalogue or a backup, row by row."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import apsw

from sessionstore.catalogue import geometries, ledger, replicas, sessions
from sessionstore.catalogue.connections import PAGE_BYTES, Db
from sessionstore.errors import InvalidInput
from sessionstore.geometry import Geometry, Plane

UNREADABLE = (apsw.CorruptError, apsw.NotADBError, apsw.SQLError, UnicodeDecodeError)

_MOST_FAILED_SEEKS = 4000
_UNKNOWN = Geometry("unknown", [Plane("unknown", ())])
_SETTINGS = (
    "max_bytes, max_sessions, max_tokens, max_user_bytes, revision_floor, erasures_begun, erasures_done"
)
# Each of these came with a later format, and an older catalogue lacks it.
_LATER_SETTINGS = ("max_user_pinned_bytes, max_user_transcript_bytes", "max_daily_write_bytes")
_SMALL_TABLES = ("quotas", "counters", "trash", "keys", "remote", "tombstones")
_TABLES = "|".join(
    ("store", "geometries", "sessions", "session_tokens", "messages", "replicas", *_SMALL_TABLES)
)
_TABLE_RECORD = re.compile(
    rf"table({_TABLES})\1(.{{1,4}}?)(CREATE TABLE \1 \(.{{1,2000}}?\) STRICT(?:, WITHOUT ROWID)?)".encode(),
    re.DOTALL,
)


def copy_settings(source: Db, target: Db) -> bool:
    """False if the limits cannot be read."""
    for table in _SMALL_TABLES:
        with contextlib.suppress(*UNREADABLE):
            for row in source.execute(f"SELECT * FROM {table}"):
                _insert(target, table, row)
    for columns in _LATER_SETTINGS:
        _copy_limits(source, target, columns)
    return _copy_limits(source, target, _SETTINGS)


def _copy_limits(source: Db, target: Db, columns: str) -> bool:
    for row in _rows(source, "store", columns):
        with contextlib.suppress(apsw.ConstraintError):
            target.execute(f"UPDATE store SET ({columns}) = ({', '.join('?' * len(row))})", row)
            return True
    return False


def copy_sessions(source: Db, target: Db) -> Counter[str]:
    """Add the sessions whose names `target` lacks. Counts those `copied`, and those `lost` but for some rows."""
    known = {}
    for id_, description, label in _rows(source, "geometries", "id, description, label"):
        with contextlib.suppress(InvalidInput):
            known[id_] = Geometry.from_json(description, label=label)
    new_ids: dict[int, int | None] = {}
    for values in _rows(source, "sessions", ", ".join(sessions.Row._fields)):
        row = sessions.Row._make(values)
        geometry = geometries.register(target, known.get(row.geometry, _UNKNOWN))
        id_is_free = not sessions.select(target, "id = ?", (row.id,))
        values = (row.id if id_is_free else None, *row._replace(geometry=geometry)[1:])
        added = _insert(target, f"sessions ({', '.join(sessions.Row._fields)})", values)
        new_ids[row.id] = target.last_insert_rowid() if added else None
    lost = set()
    for table, columns in {
        "session_tokens": "session, start, tokens",
        "messages": "session, number, stop, body",
        "replicas": ", ".join(replicas.Replica._fields),
    }.items():
        for session, *rest in _rows(source, table, columns):
            if session not in new_ids:
                lost.add(session)
            elif new_ids[session]:
                _insert(target, table, (new_ids[session], *rest))
    ledger.catch_up_clock(target)
    return Counter(copied=sum(map(bool, new_ids.values())), lost=len(lost))


def _insert(db: Db, table: str, row: tuple[Any, ...]) -> bool:
    try:
        db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
    except (apsw.ConstraintError, apsw.MismatchError):
        return False
    return True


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
