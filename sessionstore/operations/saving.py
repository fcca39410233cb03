"""Save: write the missing rows, sync them, and then commit."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

from sessionstore import tokens
from sessionstore.catalogue import geometries, ledger, segments, sessions
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.segments import Segment, Written
from sessionstore.folder import reserve
from sessionstore.folder.opened import Folder
from sessionstore.geometry import Geometry
from sessionstore.operations import erasure, prefix, retention, tree, upkeep
from sessionstore.operations.prefix import Path
from sessionstore.payload import layout
from sessionstore.payload.rows import Rows
from sessionstore.results import Saved, TurnStart
from sessionstore.transcript import Transcript

log = logging.getLogger(__name__)

# Each lost race means that another writer made progress on this very path.
_ATTEMPTS = 8


@dataclass(frozen=True)
class Offer:
    """A save's checked arguments."""

    geometry: Geometry
    ids: bytes
    rows: Rows | None
    stop: int
    user: str
    owner: str
    session: str | None
    transcript: Transcript | None
    metadata: str | None
    if_revision: int | None
    turn: TurnStart | None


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


def save(folder: Folder, offer: Offer) -> Saved:
    with folder.catalogue.read() as db:
        plan = _plan(db, offer, {}, None)
    if offer.transcript is not None:
        stored = (plan.session.message_count, plan.session.message_hash) if plan.session else (0, b"")
        offer.transcript.check_new(*stored)

    files: dict[tuple[int, int], Written] = {}
    with folder.staging() as staging:
        for attempts_left in reversed(range(_ATTEMPTS)):
            if (spans := _unwritten(plan, files)) and offer.rows:
                reserve.require_room(folder.root, writing=plan.size, growth=plan.growth)
                reserve.set_aside(folder.root)
                files.update(
                    zip(spans, staging.write(offer.ids, offer.owner, spans, offer.rows), strict=True)
                )
            # No bulk I/O happens under the write lock, so the tree may have changed meanwhile.
            with staging.commit() as (db, used):
                plan = _plan(db, offer, files, plan)
                if attempts_left and _unwritten(plan, files):
                    continue
                saved, spared = _commit(db, offer, plan, files, used)
                goals = retention.goals_of_limits(db, [offer.owner])
                evicted = tree.Tally()
                finished = retention.evict_some(db, goals, spared, evicted)
                untidy = upkeep.is_due(db)
            break
    if untidy or not finished:
        with upkeep.best_effort():  # the save stands, whatever becomes of the tidying
            if not finished:
                upkeep.evict(folder, goals, evicted, spared)
            upkeep.settle(folder, wait=False)
    if saved.detail:
        log.info("kept state for %d of %d tokens: %s", saved.length, offer.stop, saved.detail)
    return saved


def _unwritten(plan: Plan, files: dict[tuple[int, int], Written]) -> list[tuple[int, int]]:
    return [(piece.start, piece.stop) for piece in plan.pieces if (piece.start, piece.stop) not in files]


def _plan(db: Db, offer: Offer, files: dict[tuple[int, int], Written], earlier: Plan | None) -> Plan:
    if offer.turn:
        erasure.require_not_erased(db, offer.user, offer.turn)
    session = None
    if offer.session is not None:
        session = sessions.find(db, offer.user, offer.session)
        sessions.require_revision(session, offer.session, offer.if_revision)
    totals = ledger.totals(db)
    if earlier and earlier.tree_version == totals.tree_version:
        path = earlier.path
    else:
        path = prefix.walk(db, geometries.find(db, offer.geometry), offer.owner, offer.ids)
        # Only the owner mends a segment. Past a damaged shared one, a user keeps rows of their own.
        foreign = (s.start for s in path.segments if s.damaged and s.owner != offer.owner)
        path = path.up_to(next(foreign, path.length))

    stop, detail = offer.stop, ""
    if totals.max_tokens is not None and stop > totals.max_tokens:
        stop, detail = totals.max_tokens, f"the store keeps {totals.max_tokens:,} tokens of a session at most"
    pieces = _missing(offer.geometry, path, stop, sorted(start for start, _ in files)) if offer.rows else []
    if pieces and offer.rows and pieces[0].start < offer.rows.start:
        pieces, detail = [], f"the rows before position {offer.rows.start:,} are not stored; offer them too"

    sizes = [
        layout.overhead(offer.geometry, offer.owner) + _row_bytes(offer) * (p.stop - p.start) for p in pieces
    ]
    if pieces:
        room, why = retention.room_for_save(
            db, offer.owner, path, sum(sizes), pinned=bool(session and session.pinned)
        )
        if room < sum(sizes):
            pieces, detail, sizes = _fitting(offer, pieces, room), why, [room]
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


def _row_bytes(offer: Offer) -> int:
    return offer.geometry.bytes_per_token + tokens.ID_BYTES


def _fitting(offer: Offer, pieces: list[Piece], room: int) -> list[Piece]:
    kept = []
    for piece in pieces:
        room -= layout.overhead(offer.geometry, offer.owner)
        rows = min(piece.stop - piece.start, room // _row_bytes(offer))
        if rows > 0:
            kept.append(piece._replace(stop=piece.start + rows))
        if rows < piece.stop - piece.start:
            break
        room -= rows * _row_bytes(offer)
    return kept


def _commit(
    db: Db, offer: Offer, plan: Plan, files: dict[tuple[int, int], Written], used: list[Written]
) -> tuple[Saved, retention.Spared]:
    now, geometry, path, detail = (
        ledger.tick(db),
        geometries.register(db, offer.geometry),
        plan.path,
        plan.detail,
    )
    for piece in plan.pieces:
        written = files.get((piece.start, piece.stop))
        if written is None:
            detail = "other writers kept changing this prefix; save again"
            break
        used.append(written)
        if piece.mends:
            tree.Remover(db, "damaged", tree.Tally()).from_position(piece.mends, piece.stop)
            segments.replace_file(db, piece.mends.id, written)
        else:
            path = Path(
                [*path.segments, segments.insert(db, geometry, path.last_id, written, now)], piece.stop
            )
    if path.first_damaged():
        path = prefix.walk(db, geometry, offer.owner, offer.ids).sound()

    session = revision = None
    if offer.session is not None:
        row = plan.session or sessions.create(db, offer.user, offer.session, geometry, now)
        session = row.id
        revision = sessions.update(db, row, geometry, offer.ids, offer.transcript, offer.metadata, now)
    tip = tree.hold(db, path, offer.user, session, now)

    new_tokens, size = sum(w.file.rows for w in used), sum(w.file.size for w in used)
    reused = min(path.length, offer.stop) - new_tokens if offer.rows else 0
    amounts = {"tokens_written": new_tokens, "bytes_written": size}
    ledger.add_to_counters(
        db, amounts | {"bytes_not_rewritten": max(0, reused) * offer.geometry.bytes_per_token}
    )
    saved = Saved(path.length, new_tokens, size, revision, detail if path.length < offer.stop else "")
    return saved, retention.Spared(path.last_id, tip)
