"""Read, list, cut, fork, pin and hand over sessions."""

import json
from dataclasses import replace
from typing import Any

from sessionstore.common import checks
from sessionstore.common.units import format_size
from sessionstore.errors import StoreFull
from sessionstore.store import erasure, holding, load, prefix, removal, save, tokens
from sessionstore.store.catalogue import geometries, ledger, replicas, reports
from sessionstore.store.catalogue import sessions as session_rows
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.pool import Catalogue
from sessionstore.store.files import layout
from sessionstore.store.files.folder import Folder
from sessionstore.store.files.rows import PlaneRows
from sessionstore.store.geometry import Geometry
from sessionstore.store.removal import Tally
from sessionstore.store.results import SegmentInfo, Session, SessionSummary, TurnStart
from sessionstore.store.save import SaveRequest


def read(db: Db, row: session_rows.Row) -> Session:
    ids, geometry = session_rows.read_ids(db, row.id), geometries.get(db, row.geometry)
    messages = session_rows.read_messages(db, row.id)
    return Session(
        **_summary(db, row, geometry, ids), geometry=geometry, tokens=tokens.unpack(ids), messages=messages
    )


def begin_turn(db: Db, user: str, name: str | None, *, continues: bool, quotes: str | None) -> TurnStart:
    row, totals = None if name is None else session_rows.find(db, user, name), ledger.totals(db)
    if name is not None:
        session_rows.require_room(db, user)
    quoted = None if quotes is None else replicas.of_session(db, session_rows.require(db, user, quotes).id)
    return TurnStart(
        read(db, row) if row else None,
        name,
        continues or name is not None,
        totals.erasures_begun,
        totals.clock,
        quoted.conversation if quoted else None,
        [row.place] if row else [],
    )


def summaries(catalogue: Catalogue, ids: list[int]) -> list[SessionSummary]:
    """Each page has a read of its own, since one long read would keep the WAL from being reused."""
    found = []
    for first in range(0, len(ids), session_rows.PAGE):
        page = ids[first : first + session_rows.PAGE]
        with catalogue.read() as db:
            rows, token_ids = session_rows.with_ids(db, page), session_rows.read_many_ids(db, page)
            known = {id_: geometries.get(db, id_) for id_ in {row.geometry for row in rows}}
            found += [
                SessionSummary(**_summary(db, row, known[row.geometry], token_ids[row.id])) for row in rows
            ]
    return found


def segments_of(db: Db, row: session_rows.Row) -> list[SegmentInfo]:
    path = prefix.walk(db, row.geometry, row.user, session_rows.read_ids(db, row.id))
    stops = path.stops_by_segment()
    return [
        replace(
            info, checkpoints=tuple(found for found in info.checkpoints if found.position <= stops[info.id])
        )
        for info in reports.segment_infos(db, user=row.user, ids=stops)
    ]


def truncate(db: Db, row: session_rows.Row, length: int) -> None:
    _take_prefix(db, row, row, length)


def fork(db: Db, source: session_rows.Row, name: str, length: int | None) -> None:
    session_rows.require_free(db, source.user, name)
    target = session_rows.create(db, source.user, name, source.geometry, ledger.tick(db))
    _take_prefix(db, source, target, length)
    session_rows.require_room(db, source.user)


def pin(db: Db, row: session_rows.Row) -> None:
    """The session may have lost its entry while others kept its rows, so they are looked up again."""
    path = prefix.walk(db, row.geometry, row.user, session_rows.read_ids(db, row.id)).sound()
    path = prefix.through_checkpoint(db, path, row.user)
    if not holding.pins_fit(db, row.user, path):
        share = format_size(ledger.totals(db).max_user_pinned_bytes or 0)
        raise StoreFull(
            f"with session {row.name!r}, the pins of user {row.user!r} would pass their share of {share}; "
            "unpin another, or raise it with `sessionstore limits`"
        )
    session_rows.set_pinned(db, row.id, True)
    holding.record_end(db, path, row.user, row, ledger.tick(db))


def hand_over(folder: Folder, user: str, name: str, new_user: str) -> None:
    """A payload names its owner, so the state is copied, and the old rows are erased.

    The session itself moves in one transaction, so a crash leaves it whole with one of the two users.
    """
    try:
        _copy_state(folder, user, name, new_user)
        with folder.catalogue.write() as db:
            row = session_rows.require(db, user, name)
            session_rows.require_free(db, new_user, name)
            erasure.erase_state_of(db, row, Tally())
            session_rows.rename(db, row, name, user=new_user)
            session_rows.require_room(db, new_user)
            holding.record_stored_state(db, row.id)
    except BaseException:
        with folder.catalogue.write() as db:
            erasure.erase_first_turns(db, new_user, name, Tally())
        raise
    finally:
        removal.finish(folder)


def _summary(db: Db, row: session_rows.Row, geometry: Geometry, ids: bytes) -> dict[str, Any]:
    # This is a real lookup, since others may have stored these rows again after an eviction.
    path = prefix.walk(db, row.geometry, row.user, ids).sound()
    cached = prefix.resumable(db, path, row.user, ids)
    return {
        "id": row.id,
        "name": row.name,
        "user": row.user,
        "length": row.length,
        "message_count": row.message_count,
        "revision": row.revision,
        "last_use": row.last_use,
        "created_at": row.created_at,
        "used_at": row.used_at,
        "model": geometry.label,
        "fingerprint": geometry.fingerprint,
        "token_hash": row.token_hash.hex(),
        "cached_tokens": cached,
        "cached_bytes": cached * geometry.bytes_per_token + sum(found.size for found in path.checkpoints(db)),
        "metadata": json.loads(row.metadata),
        "pinned": bool(row.pinned),
        "outlived_delete": bool(row.outlived_delete),
    }


def _take_prefix(db: Db, source: session_rows.Row, target: session_rows.Row, length: int | None) -> None:
    ids = session_rows.read_ids(db, source.id)
    if length is not None:
        ids = tokens.cut(
            ids, 0, checks.integer(length, f"a length in session {source.name!r}", high=source.length)
        )
    transcript = session_rows.read_transcript(db, source.id, up_to=length)
    session_rows.update(db, target, source.geometry, ids, transcript, source.metadata, ledger.tick(db))
    holding.record_stored_state(db, target.id)


def _copy_state(folder: Folder, user: str, name: str, new_user: str) -> None:
    """The copy is saved as a first turn of the new user's session, which lets a failure find and erase it."""
    with folder.catalogue.read() as db:
        row = session_rows.require(db, user, name)
        session_rows.require_free(db, new_user, name)
        ids, geometry = session_rows.read_ids(db, row.id), geometries.get(db, row.geometry)
        totals = ledger.totals(db)
        held = prefix.walk(db, row.geometry, user, ids).checkpoints(db)
    turn = TurnStart(None, name, True, totals.erasures_begun, totals.clock)
    step = layout.segment_tokens(geometry)
    for start in range(0, tokens.count(ids), step):
        rows = PlaneRows.allocate(geometry, start, start + step)
        stop = load.load(folder, geometry, ids, user, start, rows, rows_only=True).length
        if stop <= start:
            break
        save.save(
            folder, SaveRequest(geometry, tokens.cut(ids, 0, stop), rows, stop, new_user, new_user, turn=turn)
        )
    for position in (checkpoint.position for checkpoint in held):
        hit = load.load(folder, geometry, tokens.cut(ids, 0, position), user, position, None)
        if hit.checkpoint:
            request = SaveRequest(geometry, ids, None, hit.length, new_user, new_user, turn=turn)
            save.save(folder, replace(request, checkpoints={hit.length: hit.checkpoint}))
