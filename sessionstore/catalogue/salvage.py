"""Copy what cannot be computed again out of a damaged catalogue or a backup, row by row."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import apsw

from sessionstore.catalogue import geometries, ledger, sessions
from sessionstore.catalogue.connections import Db
from sessionstore.errors import InvalidInput
from sessionstore.geometry import Geometry, Plane

UNREADABLE = (apsw.CorruptError, apsw.NotADBError, apsw.SQLError, UnicodeDecodeError)

_MOST_FAILED_SEEKS = 4000
_UNKNOWN = Geometry("unknown", [Plane("unknown", ())])
_SETTINGS = (
    "max_bytes, max_sessions, max_tokens, max_user_bytes, revision_floor, erasures_begun, erasures_done"
)
_SMALL_TABLES = ("quotas", "counters", "trash", "keys")


def copy_settings(source: Db, target: Db) -> bool:
    """False if the limits cannot be read."""
    for table in _SMALL_TABLES:
        with contextlib.suppress(*UNREADABLE):
            for row in source.execute(f"SELECT * FROM {table}"):
                _insert(target, table, row)
    for row in _rows(source, "store", _SETTINGS):
        with contextlib.suppress(apsw.ConstraintError):
            target.execute(f"UPDATE store SET ({_SETTINGS}) = (?, ?, ?, ?, ?, ?, ?)", row)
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
        added = _insert(
            target, "sessions", (row.id if id_is_free else None, *row._replace(geometry=geometry)[1:])
        )
        new_ids[row.id] = target.last_insert_rowid() if added else None
    lost = set()
    for table in ("session_tokens", "messages"):
        columns = "session, start, tokens" if table == "session_tokens" else "session, number, stop, body"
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
        except apsw.SQLError:  # the table itself is unknown
            return
        except UNREADABLE:
            failures += 1
            next_id += 1 + failures // 200
