"""Decide what a save writes: the rows and checkpoints that the store lacks, as far as the limits have room."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sessionstore.common.units import format_size
from sessionstore.errors import SessionConflict
from sessionstore.store import branching, erasure, prefix, retention, thinning, tokens
from sessionstore.store.catalogue import geometries, ledger, sessions
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.catalogue.segments import Segment
from sessionstore.store.files import checkpoints as checkpoint_files
from sessionstore.store.files import layout
from sessionstore.store.files.rows import Rows
from sessionstore.store.geometry import Geometry, State
from sessionstore.store.prefix import Path
from sessionstore.store.results import TurnStart
from sessionstore.store.transcript import Transcript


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
    checkpoints: Mapping[int, State] = field(default_factory=dict)
    if_erasures: int | None = None
    """Refuse the save if anything was deleted since the store counted so many deletes."""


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
    checkpoints: dict[int, int]
    """The size of each one that needs a file, by position."""
    detail: str
    meets_budget: bool = False
    """Whether the daily write budget has cut it short."""

    def size(self, request: SaveRequest) -> int:
        return _rows_size(request, self.pieces) + sum(self.checkpoints.values())


def plan(db: Db, request: SaveRequest, written_starts: list[int], earlier: Plan | None) -> Plan:
    if request.turn:
        erasure.require_not_erased(db, request.user, request.turn, names_session=request.session is not None)
    session = None
    if request.session is not None:
        session = branching.session_to_move(
            db, request.user, request.session, request.if_revision, request.turn
        )
    totals = ledger.totals(db)
    if request.if_erasures not in (None, totals.erasures_begun):
        raise SessionConflict("something was deleted meanwhile")
    path = earlier.path if earlier and earlier.tree_version == totals.tree_version else _path(db, request)

    stop, detail = request.stop, ""
    if totals.max_tokens is not None and stop > totals.max_tokens:
        stop, detail = totals.max_tokens, f"the store keeps {totals.max_tokens:,} tokens of a session at most"
    pieces = _missing(request.geometry, path, stop, written_starts) if request.rows else []
    if pieces and request.rows and pieces[0].start < request.rows.start:
        pieces, detail = [], f"the rows before position {request.rows.start:,} are not stored; offer them too"
    reach = stop if pieces else min(stop, path.sound().length)
    if not detail and max(request.checkpoints, default=0) > reach:
        detail = f"the rows from position {reach:,} are not stored; offer them too"
    whole = Plan(
        totals.tree_version, path, session, pieces, _new_checkpoints(db, request, path, reach), detail
    )
    return _within_limits(db, request, whole, totals.max_daily_write_bytes) if whole.size(request) else whole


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
        at: checkpoint_files.raw_size(request.geometry, request.owner, at, request.checkpoints[at])
        for at in thinning.worth_writing(db, path, request.owner, offered)
    }


def _within_limits(db: Db, request: SaveRequest, whole: Plan, budget: int | None) -> Plan:
    wanted, is_pinned = whole.size(request), bool(whole.session and whole.session.pinned)
    room, why = retention.room_for_save(db, request.owner, whole.path, wanted, pinned=is_pinned)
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
        return replace(whole, pieces=_fitting(request, whole.pieces, room), detail=why)
    # Rows serve only up to a checkpoint. So the deepest one that fits with its rows comes first.
    pieces: list[Piece] = []
    kept: dict[int, int] = {}
    for position, size in reversed(whole.checkpoints.items()):
        needed = (
            pieces
            if kept
            else [p._replace(stop=min(p.stop, position)) for p in whole.pieces if p.start < position]
        )
        if _rows_size(request, needed) + sum(kept.values()) + size <= room:
            pieces, kept = needed, {position: size} | kept
    return replace(whole, pieces=pieces, checkpoints=kept, detail=why)


def _row_bytes(request: SaveRequest) -> int:
    return request.geometry.bytes_per_token + tokens.ID_BYTES


def _rows_size(request: SaveRequest, pieces: list[Piece]) -> int:
    overhead = layout.overhead(request.geometry, request.owner) if pieces else 0
    return sum(overhead + _row_bytes(request) * (piece.stop - piece.start) for piece in pieces)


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
