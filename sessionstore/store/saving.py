"""Save: write the missing rows and checkpoints, sync them, and then commit."""

import logging
from dataclasses import dataclass, field

from sessionstore.store import (
    branching,
    editing,
    naming,
    planning,
    prefix,
    removal,
    retention,
    thinning,
    tokens,
)
from sessionstore.store.catalogue import checkpoints, entries, geometries, ledger, segments, sessions
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.catalogue.ledger import Moment
from sessionstore.store.catalogue.segments import SHARED, Written
from sessionstore.store.files import reserve
from sessionstore.store.files.checkpoints import Place
from sessionstore.store.files.layout import File
from sessionstore.store.files.opened import Folder, Staging
from sessionstore.store.planning import Plan, SaveRequest
from sessionstore.store.prefix import Path
from sessionstore.store.removal import Remover, Tally
from sessionstore.store.results import Saved
from sessionstore.store.retention import Protected

log = logging.getLogger(__name__)

# Each lost race means that another writer made progress on this very path.
_ATTEMPTS = 8
_LOST_RACE = "other writers kept changing this prefix; save again"


@dataclass
class _Files:
    """What a save has written so far. A plan that is made again uses as much of it as it can."""

    rows: dict[tuple[int, int], Written] = field(default_factory=dict)
    checkpoints: dict[int, File] = field(default_factory=dict)

    def lacking(self, plan: Plan) -> tuple[list[tuple[int, int]], list[int]]:
        spans = [
            (piece.start, piece.stop) for piece in plan.pieces if (piece.start, piece.stop) not in self.rows
        ]
        return spans, [position for position in plan.checkpoints if position not in self.checkpoints]

    def write(self, staging: Staging, request: SaveRequest, plan: Plan) -> None:
        spans, positions = self.lacking(plan)
        if request.rows:
            self.rows.update(
                zip(spans, staging.write(request.ids, request.owner, spans, request.rows), strict=True)
            )
        placed = [
            (Place(request.geometry, request.owner, position, token_hash), request.checkpoints[position])
            for position, token_hash in zip(
                positions, tokens.prefix_hashes(request.ids, positions), strict=True
            )
        ]
        self.checkpoints.update(zip(positions, staging.write_checkpoints(placed), strict=True))


def save(folder: Folder, request: SaveRequest) -> Saved:
    with folder.catalogue.read() as db:
        plan = planning.plan(db, request, [], None)
    if request.transcript is not None:
        stored = (plan.session.message_count, plan.session.message_hash) if plan.session else (0, b"")
        request.transcript.check_new(*stored)

    files = _Files()
    with folder.staging() as staging:
        for attempts_left in reversed(range(_ATTEMPTS)):
            if any(files.lacking(plan)):
                _make_room_on_disk(folder, plan.path, plan.size(request))
                files.write(staging, request, plan)
            # No bulk I/O happens under the write lock, so the tree may have changed meanwhile.
            with staging.commit() as (db, used):
                plan = planning.plan(db, request, sorted(start for start, _ in files.rows), plan)
                if attempts_left and any(files.lacking(plan)):
                    continue
                saved, protected = _commit(db, request, plan, files, used)
                bounds = retention.bounds_of_limits(db, [request.owner])
                has_evicted_all = retention.evict_some(db, bounds, protected, Tally())
                is_unfinished = removal.is_unfinished(db)
                moved = sessions.find(db, request.user, saved.session) if saved.session else None
            break
    if moved and request.turn and request.turn.name == request.session:
        request.turn.places.append(branching.place_of(moved))
    with removal.best_effort():  # The save stands, whatever becomes of the tidying.
        if not has_evicted_all:
            retention.evict(folder, bounds, protected, Tally())
        elif is_unfinished:
            removal.finish(folder, wait=False)
    if saved.detail:
        log.info("kept state for %d of %d tokens: %s", saved.length, request.stop, saved.detail)
    return saved


def _make_room_on_disk(folder: Folder, path: Path, size: int) -> None:
    """The disk is a limit like any other. But nothing is evicted if even that would not make enough room."""
    with folder.catalogue.read() as db:
        totals = ledger.totals(db)
    growth = size if totals.max_bytes is None else min(size, totals.max_bytes - totals.bytes)
    while lacking := reserve.shortfall(folder.root, writing=size, growth=growth):
        with folder.catalogue.read() as db:
            if retention.held_bytes(db, None) - lacking < retention.unevictable_bytes(db, None, path):
                raise reserve.no_room(size, lacking)
        reserve.release_if_full(folder.root)
        if not retention.free_disk(folder, lacking, Protected(path.last_id, path.length)):
            raise reserve.no_room(size, lacking)
        growth = 0
    reserve.set_aside(folder.root)


def _commit(
    db: Db, request: SaveRequest, plan: Plan, files: _Files, used: list[File]
) -> tuple[Saved, Protected]:
    now, geometry = ledger.tick(db), geometries.register(db, request.geometry)
    path, one_off = plan.path, _is_one_off(db, request, now.clock)
    for piece in plan.pieces:
        written = files.rows.get((piece.start, piece.stop))
        if written is None:
            break
        used.append(written.file)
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
    added = [at for at in plan.checkpoints if at in files.checkpoints and at <= path.length]
    for position in added:
        used.append(files.checkpoints[position])
        checkpoints.put(db, path.up_to(position).last_id, position, used[-1], now.clock)
    if plan.meets_budget:
        ledger.note_budget_met(db)

    if not one_off:
        editing.note_conversation(db, path)
    if request.session is None:
        name, revision, entry = None, None, _record_unnamed(db, request, path, now)
    else:
        name = plan.session.name if plan.session else naming.free_name(db, request.user, request.session)
        row = plan.session or sessions.create(db, request.user, name, geometry, now)
        for earlier in entries.awaiting(db, request.user, request.session):
            entries.note_former_branch(db, row.id, earlier.segment)
            entries.delete(db, earlier)
        revision, entry = (
            _update_session(db, request, row, geometry, now),
            editing.record_end(db, path, request.user, row, now),
        )

    if added:  # The entries have moved by now, so the session's earlier end holds nothing.
        thinning.thin(db, path)
        if added[0] <= plan.path.length:
            thinning.thin_below(db, path.up_to(added[0]).segments[-1], spared_clock=now.clock)

    new_tokens, size = sum(file.rows for file in used), sum(file.size for file in used)
    reused = min(path.length, request.stop) - new_tokens if request.rows else 0
    amounts = {"tokens_written": new_tokens, "bytes_written": size}
    ledger.add_to_counters(
        db, amounts | {"bytes_not_rewritten": max(0, reused) * request.geometry.bytes_per_token}
    )
    length = prefix.resumable(db, path, request.owner, request.ids)
    detail = _LOST_RACE if any(files.lacking(plan)) else plan.detail
    is_whole = path.length >= request.stop and length >= max(request.checkpoints, default=0)
    saved = Saved(length, new_tokens, size, revision, "" if is_whole else detail, name)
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
    entry = editing.record_end(db, path, request.user, None, now, quotes=turn.quotes if turn else None)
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
