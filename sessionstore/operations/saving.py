"""Save: write the missing rows, sync them, and then commit."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

from sessionstore import tokens
from sessionstore.catalogue import entries, geometries, ledger, segments, sessions
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.ledger import Moment
from sessionstore.catalogue.segments import SHARED, Segment, Written
from sessionstore.folder import reserve
from sessionstore.folder.opened import Folder
from sessionstore.geometry import Geometry
from sessionstore.operations import editing, erasure, prefix, removal, retention
from sessionstore.operations.prefix import Path
from sessionstore.operations.removal import Remover, Tally
from sessionstore.operations.retention import Bounds, Protected
from sessionstore.payload import layout
from sessionstore.payload.rows import Rows
from sessionstore.results import Saved, TurnStart
from sessionstore.transcript import Transcript

log = logging.getLogger(__name__)

# Each lost race means that another writer made progress on this very path.
_ATTEMPTS = 8


@dataclass(frozen=True)
class SaveRequest:
    """A save's checked arguments."""

    geometry: Geometry
    ids: bytes
    rows: Rows | None
    stop: int
    user: str
    owner: str
    session: str | None = None
    transcript: Transcript | None = None
    metadata: str | None = None
    if_revision: int | None = None
    turn: TurnStart | None = None


class Piece(NamedTuple):
    """Rows that need a file."""

    start: int
    stop: int
    mends: Segment | None = None


@dataclass(frozen=True)
class Plan:
    tree_version: int
    path: Path
    session: sessions.Row | None
    pieces: list[Piece]
    size: int
    growth: int
    detail: str


def save(folder: Folder, request: SaveRequest) -> Saved:
    with folder.catalogue.read() as db:
        plan = _plan(db, request, {}, None)
    if request.transcript is not None:
        stored = (plan.session.message_count, plan.session.message_hash) if plan.session else (0, b"")
        request.transcript.check_new(*stored)

    files: dict[tuple[int, int], Written] = {}
    with folder.staging() as staging:
        for attempts_left in reversed(range(_ATTEMPTS)):
            if (spans := _unwritten(plan, files)) and request.rows:
                _make_room_on_disk(folder, plan)
                files.update(
                    zip(spans, staging.write(request.ids, request.owner, spans, request.rows), strict=True)
                )
            # No bulk I/O happens under the write lock, so the tree may have changed meanwhile.
            with staging.commit() as (db, used):
                plan = _plan(db, request, files, plan)
                if attempts_left and _unwritten(plan, files):
                    continue
                saved, protected = _commit(db, request, plan, files, used)
                bounds = retention.bounds_of_limits(db, [request.owner])
                has_evicted_all = retention.evict_some(db, bounds, protected, Tally())
                is_unfinished = removal.is_unfinished(db)
            break
    with removal.best_effort():  # The save stands, whatever becomes of the tidying.
        if not has_evicted_all:
            retention.evict(folder, bounds, protected, Tally())
        elif is_unfinished:
            removal.finish(folder, wait=False)
    if saved.detail:
        log.info("kept state for %d of %d tokens: %s", saved.length, request.stop, saved.detail)
    return saved


def _make_room_on_disk(folder: Folder, plan: Plan) -> None:
    """The disk is a limit like any other. But nothing is evicted if even that would not make enough room."""
    growth, protected = plan.growth, Protected(plan.path.last_id, plan.path.length)
    while lacking := reserve.shortfall(folder.root, writing=plan.size, growth=growth):
        with folder.catalogue.read() as db:
            target = retention.held_bytes(db, None) - lacking
            if target < retention.unevictable_bytes(db, None, plan.path):
                raise reserve.no_room(plan.size, lacking)
        reserve.release_if_full(folder.root)
        evicted, growth = Tally(), 0
        retention.evict(folder, [Bounds(max_bytes=target, cause="disk_full")], protected, evicted)
        if not evicted.tokens:
            raise reserve.no_room(plan.size, lacking)
    reserve.set_aside(folder.root)


def _unwritten(plan: Plan, files: dict[tuple[int, int], Written]) -> list[tuple[int, int]]:
    return [(piece.start, piece.stop) for piece in plan.pieces if (piece.start, piece.stop) not in files]


def _plan(db: Db, request: SaveRequest, files: dict[tuple[int, int], Written], earlier: Plan | None) -> Plan:
    if request.turn:
        erasure.require_not_erased(db, request.user, request.turn)
    session = None
    if request.session is not None:
        session = sessions.find(db, request.user, request.session)
        sessions.require_revision(session, request.session, request.if_revision)
    totals = ledger.totals(db)
    if earlier and earlier.tree_version == totals.tree_version:
        path = earlier.path
    else:
        path = prefix.walk(db, geometries.find(db, request.geometry), request.owner, request.ids)
        # Only the owner mends a segment. Past a damaged shared one, a user keeps rows of their own.
        foreign = (s.start for s in path.segments if s.damaged and s.owner != request.owner)
        path = path.up_to(next(foreign, path.length))

    stop, detail = request.stop, ""
    if totals.max_tokens is not None and stop > totals.max_tokens:
        stop, detail = totals.max_tokens, f"the store keeps {totals.max_tokens:,} tokens of a session at most"
    pieces = (
        _missing(request.geometry, path, stop, sorted(start for start, _ in files)) if request.rows else []
    )
    if pieces and request.rows and pieces[0].start < request.rows.start:
        pieces, detail = [], f"the rows before position {request.rows.start:,} are not stored; offer them too"

    sizes = [
        layout.overhead(request.geometry, request.owner) + _row_bytes(request) * (p.stop - p.start)
        for p in pieces
    ]
    if pieces:
        room, why = retention.room_for_save(
            db, request.owner, path, sum(sizes), pinned=bool(session and session.pinned)
        )
        if room < sum(sizes):
            pieces, detail, sizes = _fitting(request, pieces, room), why, [room]
    growth = sum(sizes) if totals.max_bytes is None else min(sum(sizes), totals.max_bytes - totals.bytes)
    return Plan(totals.tree_version, path, session, pieces, sum(sizes), growth, detail)


def _missing(geometry: Geometry, path: Path, stop: int, written_starts: list[int]) -> list[Piece]:
    """Damaged segments on the path, then the rows past its end, cut so that files already written still fit."""
    pieces = []
    if path.first_damaged():
        for segment, used_to in zip(path.segments, path.stops(), strict=True):
            if segment.damaged and segment.start < stop:
                pieces.append(Piece(segment.start, min(used_to, stop), segment))
    start, longest = path.length, layout.segment_tokens(geometry)
    edges = [edge for edge in written_starts if start < edge < stop]
    for edge in [*edges, stop]:
        pieces += [Piece(first, min(first + longest, edge)) for first in range(start, edge, longest)]
        start = max(start, edge)
    return pieces


def _row_bytes(request: SaveRequest) -> int:
    return request.geometry.bytes_per_token + tokens.ID_BYTES


def _fitting(request: SaveRequest, pieces: list[Piece], room: int) -> list[Piece]:
    kept = []
    for piece in pieces:
        room -= layout.overhead(request.geometry, request.owner)
        rows = min(piece.stop - piece.start, room // _row_bytes(request))
        if rows > 0:
            kept.append(piece._replace(stop=piece.start + rows))
        if rows < piece.stop - piece.start:
            break
        room -= rows * _row_bytes(request)
    return kept


def _commit(
    db: Db, request: SaveRequest, plan: Plan, files: dict[tuple[int, int], Written], used: list[Written]
) -> tuple[Saved, Protected]:
    now, geometry = ledger.tick(db), geometries.register(db, request.geometry)
    path, detail, one_off = plan.path, plan.detail, _is_one_off(db, request, now.clock)
    for piece in plan.pieces:
        written = files.get((piece.start, piece.stop))
        if written is None:
            detail = "other writers kept changing this prefix; save again"
            break
        used.append(written)
        if piece.mends:
            Remover(db, "damaged", Tally()).from_position(piece.mends, piece.stop)
            segments.replace_file(db, piece.mends.id, written)
        else:
            path = Path(
                [*path.segments, segments.insert(db, geometry, path.last_id, written, now, one_off=one_off)],
                piece.stop,
            )
    if path.first_damaged():
        path = prefix.walk(db, geometry, request.owner, request.ids).sound()

    if not one_off:
        editing.note_conversation(db, path)
    if request.session is None:
        revision, entry = None, _record_unnamed(db, request, path, now)
    else:
        row = plan.session or sessions.create(db, request.user, request.session, geometry, now)
        for earlier in entries.awaiting(db, request.user, request.session):
            entries.note_former_branch(db, row.id, earlier.segment)
            entries.delete(db, earlier)
        revision, entry = (
            _update_session(db, request, row, geometry, now),
            editing.record_end(db, path, request.user, row, now),
        )

    new_tokens, size = sum(w.file.rows for w in used), sum(w.file.size for w in used)
    reused = min(path.length, request.stop) - new_tokens if request.rows else 0
    amounts = {"tokens_written": new_tokens, "bytes_written": size}
    ledger.add_to_counters(
        db, amounts | {"bytes_not_rewritten": max(0, reused) * request.geometry.bytes_per_token}
    )
    saved = Saved(path.length, new_tokens, size, revision, detail if path.length < request.stop else "")
    return saved, Protected(path.last_id, path.length, entry)


def _is_one_off(db: Db, request: SaveRequest, clock: int) -> bool:
    """A turn's own earlier saves do not make its prompt a conversation."""
    turn = request.turn
    if request.session is not None or request.owner == SHARED or (turn and turn.continues):
        return False
    return not entries.extends_recent_prompt(
        db, request.user, request.ids, until=turn.clock if turn else clock
    )


def _record_unnamed(db: Db, request: SaveRequest, path: Path, now: Moment) -> int | None:
    """What a session's turn saves before its end belongs to that session, and does not count as another one."""
    turn = request.turn
    if turn and turn.session:
        for row in sessions.select(db, "id = ? AND user = ?", (turn.session.id, request.user)):
            return editing.record_end(db, path, request.user, row, now, moves_entry=False)
    if request.stop and request.owner != SHARED:
        entries.note_prompt(db, request.user, tokens.cut(request.ids, 0, request.stop), now)
    entry = editing.record_end(db, path, request.user, None, now)
    if entry and turn and turn.name is not None:
        entries.set_awaiting(db, entry, turn.name)
    return entry


def _update_session(db: Db, request: SaveRequest, row: sessions.Row, geometry: int, now: Moment) -> int:
    """A turn was let in under the limit of transcripts. It may pass that, so that no finished reply is lost."""
    is_limited = request.turn is None and ledger.totals(db).max_user_transcript_bytes is not None
    before = sessions.transcript_bytes(db, row.user) if is_limited else 0
    revision = sessions.update(db, row, geometry, request.ids, request.transcript, request.metadata, now)
    if is_limited and sessions.transcript_bytes(db, row.user) > before:
        editing.require_transcripts_fit(db, row.user)
    return revision
