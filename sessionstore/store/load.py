"""Load: read the longest stored prefix into the caller's arrays, verified."""

import logging
from dataclasses import dataclass, field

from sessionstore.errors import InvalidInput
from sessionstore.store import holding, prefix, tokens
from sessionstore.store.catalogue import checkpoints, entries, geometries, ledger, segments
from sessionstore.store.catalogue.checkpoints import Checkpoint
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.segments import Segment
from sessionstore.store.files import reading
from sessionstore.store.files.folder import Folder
from sessionstore.store.files.layout import CheckpointArrays, Damage, Place
from sessionstore.store.files.rows import PlaneRows
from sessionstore.store.geometry import Geometry, State, describe_arrays, difference, shapes_of
from sessionstore.store.prefix import Path
from sessionstore.store.results import Hit, Reason, no_checkpoint

log = logging.getLogger(__name__)

# A file may be evicted, trimmed or compacted between the lookup and the read.
_LOOKUPS = 16


@dataclass
class _Attempt:
    """One lookup and the read that follows it. Each failure shortens `path`, and gives the reason."""

    path: Path
    matched: int
    reason: Reason
    detail: str
    candidates: list[Checkpoint] | None = None
    """None if rows need no checkpoint."""
    checkpoint: State | None = None
    is_stale: bool = False
    bad_segments: list[Segment] = field(default_factory=list)
    bad_checkpoints: list[Checkpoint] = field(default_factory=list)

    def lose(self, what: str, file: str, damage: Damage, *, is_current: bool) -> None:
        if is_current:
            self.reason, self.detail = Reason.DAMAGED, f"{what} is lost: {file} {damage}"
            log.warning("%s", self.detail)
        else:
            self.reason, self.detail = Reason.NOT_STORED, f"{what} was removed during the load"
            self.is_stale = True


def load(
    folder: Folder,
    geometry: Geometry,
    ids: bytes,
    user: str,
    start: int,
    into: PlaneRows | None,
    *,
    rows_only: bool = False,
    is_use: bool = True,
    checkpoint_into: CheckpointArrays | None = None,
) -> Hit:
    """`rows_only` is for copying state, and gives the rows whether or not they end in a checkpoint.

    The hit has only the arrays that were made for it, and none of those that were given to be filled.
    """
    for _ in range(_LOOKUPS):
        with folder.catalogue.read() as db:
            attempt = _look_up(db, geometry, ids, user, into)
            diverged = attempt.reason is Reason.DIVERGED
            if geometry.checkpointed and not rows_only:
                _end_at_checkpoint(db, attempt, user, ids)
        rows = into or PlaneRows.allocate(geometry, start, max(start, attempt.path.length))
        _read_rows(folder, attempt, ids, rows)
        if attempt.candidates is not None:
            _read_checkpoint(folder, attempt, geometry, ids, checkpoint_into)
        if not attempt.is_stale:
            break
    length = attempt.path.length
    if is_use:
        folder.catalogue.note(lambda db: _record(db, attempt, user, start, diverged=diverged))
    log.debug("loaded %d of %d tokens: %s", length, tokens.count(ids), attempt.detail)
    made = () if into else geometry.planes
    state = {plane.name: rows.plane_rows(at, start, max(start, length)) for at, plane in enumerate(made)}
    matched = length if attempt.candidates is None else attempt.matched
    return Hit(length, state, attempt.reason, attempt.detail, attempt.checkpoint, matched)


def _look_up(db: Db, geometry: Geometry, ids: bytes, user: str, into: PlaneRows | None) -> _Attempt:
    found = prefix.walk(db, geometries.find(db, geometry), user, ids)
    path = found.sound()
    if into and path.length > into.stop:
        return _Attempt(path.up_to(into.stop), path.length, Reason.COMPLETE, "the arrays are full")
    return _Attempt(path, path.length, *_why_no_longer(db, geometry, ids, user, found))


def _end_at_checkpoint(db: Db, attempt: _Attempt, user: str, ids: bytes) -> None:
    found = prefix.checkpoints_along(db, attempt.path, user, ids)
    attempt.candidates = [checkpoint for checkpoint in found if not checkpoint.damaged]
    length = attempt.candidates[-1].position if attempt.candidates else 0
    if found and found[-1].position > length:
        attempt.reason = Reason.DAMAGED
        attempt.detail = f"the checkpoint at token {found[-1].position:,} is damaged"
    elif length < attempt.path.length and attempt.reason is not Reason.DAMAGED:
        attempt.reason, attempt.detail = Reason.NO_CHECKPOINT, no_checkpoint(attempt.path.length, length)
    attempt.path = attempt.path.up_to(length)


def _read_checkpoint(
    folder: Folder, attempt: _Attempt, geometry: Geometry, ids: bytes, into: CheckpointArrays | None
) -> None:
    """The deepest sound one that the rows reach."""
    reached = [found for found in attempt.candidates or () if found.position <= attempt.path.length]
    for found in reversed(reached):
        token_hash = tokens.token_hash(tokens.cut(ids, 0, found.position))
        place = Place(geometry, found.owner, found.position, token_hash)
        try:
            attempt.checkpoint = reading.read_checkpoint(folder.root, found.file, place, into)
        except Damage as damage:
            with folder.catalogue.read() as db:
                is_current = checkpoints.is_current(db, found)
            attempt.bad_checkpoints.append(found)
            attempt.lose(
                f"the checkpoint at token {found.position:,}", found.path, damage, is_current=is_current
            )
        else:
            if into and attempt.checkpoint:
                theirs, ours = (describe_arrays(shapes_of(each)) for each in (attempt.checkpoint, into))
                raise InvalidInput(
                    f"the checkpoint at {found.position:,} has {theirs}, and checkpoint_into has {ours}; "
                    "the names must agree too, or leave checkpoint_into out"
                )
            attempt.path = attempt.path.up_to(found.position)
            return
    attempt.path = prefix.EMPTY


def _read_rows(folder: Folder, attempt: _Attempt, ids: bytes, rows: PlaneRows) -> None:
    if failures := _read(folder, attempt.path, ids, rows):
        with folder.catalogue.read() as db:
            attempt.bad_segments = [segment for segment, _ in failures if segments.is_current(db, segment)]
        first, damage = failures[0]
        attempt.path, attempt.matched = attempt.path.up_to(first.start), first.start
        what = f"the state from token {first.start:,}"
        attempt.lose(what, first.path, damage, is_current=first in attempt.bad_segments)


def _read(folder: Folder, path: Path, ids: bytes, rows: PlaneRows) -> list[tuple[Segment, Damage]]:
    """The segments that failed, in order. Segments fill disjoint rows, so any order of reads will do."""
    wanted = [pair for pair in zip(path.segments, path.stops(), strict=True) if pair[1] > rows.start]
    # From the request's own ids, so that a wrong catalogue cannot vouch for a file.
    hashes = tokens.prefix_hashes(ids, [segment.start for segment, _ in wanted])

    def read_one(index: int) -> tuple[Segment, Damage] | None:
        segment, stop = wanted[index]
        place = Place(
            rows.geometry, segment.owner, segment.start, hashes[index], tokens.cut(ids, segment.start, stop)
        )
        try:
            _read_segment(folder, segment, place, rows, stop)
        except Damage as damage:
            return segment, damage
        return None

    size = sum(segment.size for segment, _ in wanted)
    return [failure for failure in folder.threads.each(read_one, range(len(wanted)), size=size) if failure]


def _read_segment(folder: Folder, segment: Segment, place: Place, rows: PlaneRows, stop: int) -> None:
    """The checksum runs over the caller's arrays. So a file is called damaged only if it also fails by itself."""
    for is_last_try in (False, True):
        try:
            return reading.read_segment(folder.root, segment.file, place, rows, stop)
        except Damage:
            start = max(segment.start, rows.start)
            reading.read_segment(
                folder.root, segment.file, place, PlaneRows.allocate(rows.geometry, start, stop), stop
            )
            if is_last_try:
                raise InvalidInput("the arrays in into were changed while they were being filled") from None


def _why_no_longer(db: Db, geometry: Geometry, ids: bytes, user: str, path: Path) -> tuple[Reason, str]:
    if damaged := path.first_damaged():
        return Reason.DAMAGED, f"the state from token {damaged.start:,} is damaged; the next save replaces it"
    if path.length == tokens.count(ids):
        return Reason.COMPLETE, f"all {path.length:,} tokens are stored"
    if path.segments:
        last = path.segments[-1]
        if path.length < last.stop or segments.has_child_at(db, last, user, path.length):
            return Reason.DIVERGED, f"the stored tokens differ from these at position {path.length:,}"
        return Reason.NOT_STORED, f"nothing is stored past token {path.length:,}"
    lengths = {id_: prefix.walk(db, id_, user, ids).length for id_ in geometries.with_state_for(db, user)}
    if any(lengths.values()):
        other = geometries.get(db, max(lengths, key=lengths.__getitem__))
        detail = f"the stored state is for another geometry: {difference(other, geometry)}"
        return Reason.OTHER_GEOMETRY, detail
    return Reason.NOT_STORED, "nothing is stored for these tokens"


def _record(db: Db, attempt: _Attempt, user: str, start: int, *, diverged: bool) -> None:
    for segment in attempt.bad_segments:
        segments.mark(db, segment, damaged=True)
    for checkpoint in attempt.bad_checkpoints:
        checkpoints.mark(db, checkpoint, damaged=True)
    path, loaded = attempt.path, max(0, attempt.path.length - start)
    is_hit = bool(loaded or (attempt.candidates and path.length))
    ledger.add_to_counters(
        db, {"hits" if is_hit else "misses": 1, f"reason:{attempt.reason}": 1, "tokens_loaded": loaded}
    )
    if path.segments:
        now = ledger.tick(db)
        holding.note_use(db, path, now)
        if not diverged:  # Another conversation with the same opening is no use of this one.
            entries.touch(db, user, path.last_id, path.length, now)
            holding.note_conversation(db, path)
