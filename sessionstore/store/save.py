"""Save: plan what the store lacks, write it to new files, sync them, and then commit.

The files are written outside the write lock, so the plan is made again under it. `files/writer.py` does the I/O.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sessionstore.common.units import format_size
from sessionstore.errors import SessionConflict
from sessionstore.store import erasure, eviction, holding, prefix, removal, tokens
from sessionstore.store.catalogue import checkpoints, entries, geometries, ledger, segments, sessions
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.ledger import Moment
from sessionstore.store.catalogue.segments import SHARED, Segment
from sessionstore.store.eviction import Protected
from sessionstore.store.files import layout, reserve
from sessionstore.store.files.folder import Folder
from sessionstore.store.files.layout import CheckpointArrays, Draft, File, Place, Written
from sessionstore.store.files.rows import PlaneRows
from sessionstore.store.geometry import Geometry
from sessionstore.store.prefix import Path
from sessionstore.store.removal import Remover, Tally
from sessionstore.store.results import Saved, TurnStart
from sessionstore.store.transcript import Transcript

log = logging.getLogger(__name__)

# Each lost race means that another writer made progress on this very path.
_ATTEMPTS = 8
_LOST_RACE = "other writers kept changing this prefix; save again"

_Files = dict[tuple[int, int], Written]
"""What a save has written so far, by start and stop. A checkpoint stops where it starts."""


@dataclass(frozen=True)
class SaveRequest:
    """A save's checked arguments."""

    geometry: Geometry
    ids: bytes
    rows: PlaneRows | None
    stop: int
    user: str
    owner: str
    session: str | None = None
    transcript: Transcript | None = None
    metadata: str | None = None
    if_revision: int | None = None
    turn: TurnStart | None = None
    checkpoints: Mapping[int, CheckpointArrays] = field(default_factory=dict)
    if_erasures: int | None = None
    """Refuse the save if anything was deleted since the store counted so many deletes."""
    beside: Geometry | None = None
    """The geometry whose state of these tokens comes first, if this is only a draft model's."""
    dates: tuple[float, float] | None = None


class _Span(NamedTuple):
    """Rows that need a file."""

    start: int
    stop: int
    mends: Segment | None = None


@dataclass(frozen=True)
class _Plan:
    tree_version: int
    path: Path
    session: sessions.Row | None
    spans: list[_Span]
    checkpoints: dict[int, int]
    """The size of each one that needs a file, by position."""
    detail: str
    meets_budget: bool = False
    """Whether the daily write budget has cut it short."""

    def unwritten(self, files: _Files) -> list[tuple[int, int]]:
        wanted = [*(span[:2] for span in self.spans), *((at, at) for at in self.checkpoints)]
        return [extent for extent in wanted if extent not in files]

    def size(self, request: SaveRequest) -> int:
        return _rows_size(request, self.spans) + sum(self.checkpoints.values())


def save(folder: Folder, request: SaveRequest) -> Saved:
    with folder.catalogue.read() as db:
        plan = _plan(db, request, [], None)
    if request.transcript is not None:
        stored = (plan.session.message_count, plan.session.message_hash) if plan.session else (0, b"")
        request.transcript.check_new(*stored)
    files: _Files = {}
    with folder.writer.staging() as staging:
        for attempts_left in reversed(range(_ATTEMPTS)):
            if unwritten := plan.unwritten(files):
                _make_room_on_disk(folder, plan.path, plan.size(request), may_evict=not request.beside)
                files.update(zip(unwritten, staging.write(_drafts(request, unwritten)), strict=True))
            with staging.commit() as (db, used):
                # The tree may have changed meanwhile. The new plan uses as many of the files as it can.
                plan = _plan(db, request, sorted(start for start, stop in files if start < stop), plan)
                if attempts_left and plan.unwritten(files):
                    continue
                saved, protected = _record(db, request, plan, files, used)
                bounds = eviction.bounds_of_limits(db, [request.owner])
                has_evicted_all = eviction.evict_some(db, bounds, protected, Tally())
                is_unfinished = removal.is_unfinished(db)
                moved = sessions.find(db, request.user, saved.session) if saved.session else None
            break
    if moved and request.turn and request.turn.name == request.session:
        request.turn.places.append(moved.place)
    with removal.best_effort():  # The save stands, whatever becomes of the tidying.
        if not has_evicted_all:
            eviction.evict(folder, bounds, protected, Tally())
        elif is_unfinished:
            removal.finish(folder, wait=False)
    if saved.detail:
        log.info("kept state for %d of %d tokens: %s", saved.length, request.stop, saved.detail)
    return saved


# The plan


def _plan(db: Db, request: SaveRequest, written_starts: list[int], earlier: _Plan | None) -> _Plan:
    if request.turn:
        erasure.require_not_erased(db, request.user, request.turn, names_session=request.session is not None)
    session = None if request.session is None else _session_to_move(db, request, request.session)
    totals = ledger.totals(db)
    if request.if_erasures not in (None, totals.erasures_begun):
        raise SessionConflict("something was deleted meanwhile")
    path = earlier.path if earlier and earlier.tree_version == totals.tree_version else _path(db, request)

    stop, detail = request.stop, ""
    if totals.max_tokens is not None and stop > totals.max_tokens:
        stop, detail = totals.max_tokens, f"the store keeps {totals.max_tokens:,} tokens of a session at most"
    spans = _missing(request.geometry, path, stop, written_starts) if request.rows else []
    if spans and request.rows and spans[0].start < request.rows.start:
        spans, detail = [], f"the rows before position {request.rows.start:,} are not stored; offer them too"
    reach = stop if spans else min(stop, path.sound().length)
    if not detail and max(request.checkpoints, default=0) > reach:
        detail = f"the rows from position {reach:,} are not stored; offer them too"
    whole = _Plan(
        totals.tree_version, path, session, spans, _new_checkpoints(db, request, path, reach), detail
    )
    if not whole.size(request):
        return whole
    if not request.beside:
        return _within_limits(db, request, whole, totals.max_daily_write_bytes)
    if _would_go_with_its_words(db, request) and _has_room_to_spare(
        db, request, whole, totals.max_daily_write_bytes
    ):
        return whole
    return replace(whole, spans=[], checkpoints={}, detail="a draft model has no room here")


def _main_path(db: Db, request: SaveRequest) -> Path:
    assert request.beside
    return prefix.walk(
        db,
        geometries.find(db, request.beside),
        request.owner,
        request.ids,
    )


def _would_go_with_its_words(db: Db, request: SaveRequest) -> bool:
    """A delete finds a draft model's state only through the session that its turn has saved or found."""
    turn = request.turn
    if turn is None or (turn.name is None and turn.quotes is None):
        return True
    return bool(turn.places and sessions.find_by_id(db, request.user, turn.places[-1][0]))


def _has_room_to_spare(db: Db, request: SaveRequest, whole: _Plan, budget: int | None) -> bool:
    """A draft model's state must fit whole beside the main one's, and leaves it half of the day's budget."""
    size, (written, is_spent) = whole.size(request), ledger.written_today(db)
    if budget is not None and (is_spent or 2 * (written + size) > budget):
        return False
    size += sum(segment.size for segment in whole.path.segments)
    size += sum(checkpoint.size for checkpoint in whole.path.checkpoints(db))
    return eviction.room_for_save(db, request.owner, _main_path(db, request), size, pinned=True)[0] >= size


def _session_to_move(db: Db, request: SaveRequest, name: str) -> sessions.Row | None:
    """None if the save makes a new one. A turn never replaces what it has not seen, and becomes a branch instead."""
    turn = request.turn
    if turn is None or turn.name != name or request.if_revision is not None:
        row = sessions.find(db, request.user, name)
        sessions.require_revision(row, name, request.if_revision)
        return row
    if not turn.places:
        return None
    row = sessions.find_by_id(db, request.user, turn.places[-1][0])
    return row if row and row.place == turn.places[-1] else None


def _path(db: Db, request: SaveRequest) -> Path:
    path = prefix.walk(db, geometries.find(db, request.geometry), request.owner, request.ids)
    # Only the owner mends a segment. Past a damaged shared one, a user keeps rows of their own.
    foreign = (s.start for s in path.segments if s.damaged and s.owner != request.owner)
    path = path.up_to(next(foreign, path.length))
    # A user's checkpoint needs a segment of theirs. Where they leave shared rows, it begins one token early.
    if (
        path.length in request.checkpoints
        and path.segments[-1].owner != request.owner
        and request.rows
        and request.rows.start < path.length
        and prefix.resumable(db, path, request.owner, request.ids) < path.length
    ):
        return path.up_to(path.length - 1)
    return path


def _missing(geometry: Geometry, path: Path, stop: int, written_starts: list[int]) -> list[_Span]:
    """Damaged segments on the path, then the rows past its end, cut so that files already written still fit."""
    spans = []
    if path.first_damaged():
        for segment, used_to in zip(path.segments, path.stops(), strict=True):
            if segment.damaged and segment.start < stop:
                spans.append(_Span(segment.start, min(used_to, stop), segment))
    start, longest = path.length, layout.segment_tokens(geometry)
    edges = [edge for edge in written_starts if start < edge < stop]
    for edge in [*edges, stop]:
        spans += [_Span(first, min(first + longest, edge)) for first in range(start, edge, longest)]
        start = max(start, edge)
    return spans


def _new_checkpoints(db: Db, request: SaveRequest, path: Path, reach: int) -> dict[int, int]:
    if not request.checkpoints:
        return {}
    own_start = next((s.start for s in path.segments if s.owner == request.owner), path.length)
    served = {
        found.position
        for found in prefix.checkpoints_along(db, path, request.owner, request.ids)
        if not found.damaged
    }
    offered = [at for at in request.checkpoints if own_start < at <= reach and at not in served]
    return {
        at: layout.checkpoint_size(request.geometry, request.owner, at, request.checkpoints[at])
        for at in eviction.checkpoints_worth_writing(db, path, request.owner, offered)
    }


def _within_limits(db: Db, request: SaveRequest, whole: _Plan, budget: int | None) -> _Plan:
    wanted, is_pinned = whole.size(request), bool(whole.session and whole.session.pinned)
    room, why = eviction.room_for_save(db, request.owner, whole.path, wanted, pinned=is_pinned)
    if budget is not None:
        written, is_spent = ledger.written_today(db)
        if (left := 0 if is_spent else budget - written) < room:
            room, whole = left, replace(whole, meets_budget=True)
            why = (
                f"today's write budget of {format_size(budget)} is spent; raise it with `sessionstore limits`"
            )
    if room >= wanted:
        return whole
    if not whole.checkpoints:
        return replace(whole, spans=_fitting(request, whole.spans, room), detail=why)
    # Rows serve only up to a checkpoint. So the deepest one that fits with its rows comes first.
    spans: list[_Span] = []
    kept: dict[int, int] = {}
    for position, size in reversed(whole.checkpoints.items()):
        needed = (
            spans
            if kept
            else [s._replace(stop=min(s.stop, position)) for s in whole.spans if s.start < position]
        )
        if _rows_size(request, needed) + sum(kept.values()) + size <= room:
            spans, kept = needed, {position: size} | kept
    return replace(whole, spans=spans, checkpoints=kept, detail=why)


def _row_bytes(request: SaveRequest) -> int:
    return request.geometry.bytes_per_token + tokens.ID_BYTES


def _rows_size(request: SaveRequest, spans: list[_Span]) -> int:
    overhead = layout.overhead(request.geometry, request.owner) if spans else 0
    return sum(overhead + _row_bytes(request) * (span.stop - span.start) for span in spans)


def _fitting(request: SaveRequest, spans: list[_Span], room: int) -> list[_Span]:
    kept = []
    for span in spans:
        room -= layout.overhead(request.geometry, request.owner)
        rows = min(span.stop - span.start, room // _row_bytes(request))
        if rows > 0:
            kept.append(span._replace(stop=span.start + rows))
        if rows < span.stop - span.start:
            break
        room -= rows * _row_bytes(request)
    return kept


# The files


def _make_room_on_disk(folder: Folder, path: Path, size: int, *, may_evict: bool) -> None:
    """The disk is a limit like any other. But nothing is evicted if even that would not make enough room."""
    with folder.catalogue.read() as db:
        totals = ledger.totals(db)
    growth = size if totals.max_bytes is None else min(size, totals.max_bytes - totals.bytes)
    while lacking := reserve.shortfall(folder.root, writing=size, growth=growth):
        with folder.catalogue.read() as db:
            evictable = eviction.held_bytes(db, None) - eviction.unevictable_bytes(db, None, path)
            if not may_evict or evictable < lacking:
                raise reserve.no_room(size, lacking)
        reserve.release_if_full(folder.root)
        if not eviction.free_disk(folder, lacking, Protected(path.last_id, path.length)):
            raise reserve.no_room(size, lacking)
        growth = 0
    reserve.set_aside(folder.root)


def _drafts(request: SaveRequest, extents: list[tuple[int, int]]) -> list[Draft]:
    """In the order of `extents`, which has the segments first."""
    spans = [(start, stop) for start, stop in extents if start < stop]
    positions = [start for start, stop in extents if start == stop]
    drafts = layout.segment_drafts(request.ids, request.owner, spans, request.rows) if request.rows else []
    for position, prefix_hash in zip(positions, tokens.prefix_hashes(request.ids, positions), strict=True):
        place = Place(request.geometry, request.owner, position, prefix_hash)
        drafts.append(layout.checkpoint_draft(place, request.checkpoints[position]))
    return drafts


# The commit


def _record(
    db: Db, request: SaveRequest, plan: _Plan, files: _Files, used: list[File]
) -> tuple[Saved, Protected]:
    """Put the files into the tree, and move the session or the anonymous entry to its end."""
    now, geometry = ledger.tick(db), geometries.register(db, request.geometry)
    if request.beside and request.turn:  # It is then evicted before the main model's state.
        now = now._replace(clock=request.turn.clock)
    path, one_off = plan.path, _is_one_off(db, request, now.clock)
    for span in plan.spans:
        written = files.get((span.start, span.stop))
        if written is None:
            break
        used.append(written.file)
        if span.mends:
            Remover(db, "damaged", Tally()).from_position(span.mends, span.stop)
            segments.replace_file(db, span.mends.id, written)
        else:
            segment = segments.insert(db, geometry, path.last_id, written, now, one_off=one_off)
            path = Path([*path.segments, segment], span.stop)
    if path.first_damaged():
        path = prefix.walk(db, geometry, request.owner, request.ids).sound()
    added = [at for at in plan.checkpoints if (at, at) in files and at <= path.length]
    for position in added:
        used.append(files[position, position].file)
        checkpoints.put(db, path.up_to(position).last_id, position, used[-1], now.clock)
    if plan.meets_budget:
        ledger.note_budget_met(db)

    if not one_off:
        holding.note_conversation(db, path)
    if request.beside:
        name = revision = entry = None
        holding.record_draft(db, path, request.user, request.turn, now)
    elif request.session is None:
        name, revision, entry = None, None, _record_unnamed(db, request, path, now)
    else:
        name = plan.session.name if plan.session else sessions.free_name(db, request.user, request.session)
        row = plan.session or sessions.create(db, request.user, name, geometry, now)
        for earlier in entries.awaiting(db, request.user, request.session):
            entries.note_former_branch(db, row.id, earlier.segment)
            entries.delete(db, earlier)
        revision = _update_session(db, request, row, geometry, now)
        entry = holding.record_end(db, path, request.user, row, now)
        if request.dates:
            sessions.set_dates(db, row.id, *request.dates)

    if added:  # The entries have moved by now, so the session's earlier end holds nothing.
        eviction.thin_checkpoints(db, path)
        if added[0] <= plan.path.length:
            eviction.thin_below(db, path.up_to(added[0]).segments[-1], spared_clock=now.clock)

    new_tokens, size = sum(file.rows for file in used), sum(file.size for file in used)
    reused = min(path.length, request.stop) - new_tokens if request.rows else 0
    amounts = {"tokens_written": new_tokens, "bytes_written": size}
    ledger.add_to_counters(
        db, amounts | {"bytes_not_rewritten": max(0, reused) * request.geometry.bytes_per_token}
    )
    length = prefix.resumable(db, path, request.owner, request.ids)
    detail = _LOST_RACE if plan.unwritten(files) else plan.detail
    is_whole = path.length >= request.stop and length >= max(request.checkpoints, default=0)
    saved = Saved(length, new_tokens, size, revision, "" if is_whole else detail, name)
    kept = _main_path(db, request) if request.beside else path
    return saved, Protected(kept.last_id, kept.length, entry)


def _is_one_off(db: Db, request: SaveRequest, clock: int) -> bool:
    """A turn's own earlier saves do not make its prompt a conversation."""
    turn = request.turn
    if request.beside:
        return all(segment.one_off for segment in _main_path(db, request).segments[-1:])
    if request.session is not None or request.owner == SHARED or (turn and turn.continues):
        return False
    return not entries.extends_recent_prompt(
        db, request.user, request.ids, until=turn.clock if turn else clock
    )


def _record_unnamed(db: Db, request: SaveRequest, path: Path, now: Moment) -> int | None:
    """What a session's turn saves before its end belongs to that session, and does not count as another one."""
    turn = request.turn
    if turn and turn.session and (row := sessions.find_by_id(db, request.user, turn.session.id)):
        return holding.record_end(db, path, request.user, row, now, moves_entry=False)
    if request.stop and request.owner != SHARED:
        entries.note_prompt(db, request.user, tokens.cut(request.ids, 0, request.stop), now)
    entry = holding.record_end(db, path, request.user, None, now, quotes=turn.quotes if turn else None)
    if entry and turn and turn.name is not None:
        entries.set_awaiting(db, entry, turn.name)
    return entry


def _update_session(db: Db, request: SaveRequest, row: sessions.Row, geometry: int, now: Moment) -> int:
    """A turn was let in under the limit of transcripts. It may pass that, so that no finished reply is lost."""
    is_limited = request.turn is None and ledger.totals(db).max_user_transcript_bytes is not None
    before = sessions.transcript_bytes(db, row.user) if is_limited else 0
    revision = sessions.update(db, row, geometry, request.ids, request.transcript, request.metadata, now)
    if is_limited and sessions.transcript_bytes(db, row.user) > before:
        sessions.require_room(db, row.user)
    return revision
