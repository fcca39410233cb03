"""Load: read the longest stored prefix into the caller's arrays, verified."""

import logging

from sessionstore import tokens
from sessionstore.catalogue import entries, geometries, ledger, segments
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.segments import Segment
from sessionstore.errors import InvalidInput
from sessionstore.folder.opened import Folder
from sessionstore.geometry import Geometry, difference
from sessionstore.operations import editing, prefix
from sessionstore.operations.prefix import Path
from sessionstore.payload import reading
from sessionstore.payload.layout import Damage, Place
from sessionstore.payload.rows import Rows
from sessionstore.results import Hit, Reason

log = logging.getLogger(__name__)

# A file may be evicted, trimmed or compacted between the lookup and the read.
_LOOKUPS = 16


def load(folder: Folder, geometry: Geometry, ids: bytes, user: str, start: int, into: Rows | None) -> Hit:
    for _ in range(_LOOKUPS):
        with folder.catalogue.read() as db:
            found = prefix.walk(db, geometries.find(db, geometry), user, ids)
            path = found.sound()
            if into and path.length > into.stop:
                path, reason, detail = path.up_to(into.stop), Reason.COMPLETE, "the arrays are full"
            else:
                reason, detail = _why_no_longer(db, geometry, ids, user, found)
        rows = into or Rows.allocate(geometry, start, max(start, path.length))
        failures = _read(folder, path, ids, rows)
        if not failures:
            break
        first, damage = failures[0]
        path = path.up_to(first.start)
        with folder.catalogue.read() as db:
            failures = [(segment, why) for segment, why in failures if segments.is_current(db, segment)]
        if failures and failures[0][0] is first:
            reason, detail = (
                Reason.DAMAGED,
                f"the state from token {first.start:,} is lost: {first.path} {damage}",
            )
            log.warning("%s", detail)
            break
        reason, detail = (
            Reason.NOT_STORED,
            f"the state from token {first.start:,} was removed during the load",
        )

    def record(db: Db) -> None:
        for segment, _ in failures:
            segments.mark(db, segment, damaged=True)
        _record_use(db, path, user, start, reason)

    folder.catalogue.note(record)
    log.debug("loaded %d of %d tokens: %s", path.length, tokens.count(ids), detail)
    arrays = rows.arrays if into else [array[: max(0, path.length - start)] for array in rows.arrays]
    state = {plane.name: array for plane, array in zip(geometry.planes, arrays, strict=True)}
    return Hit(path.length, state, reason, detail)


def _read(folder: Folder, path: Path, ids: bytes, rows: Rows) -> list[tuple[Segment, Damage]]:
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


def _read_segment(folder: Folder, segment: Segment, place: Place, rows: Rows, stop: int) -> None:
    """The checksum runs over the caller's arrays. So a file is called damaged only if it also fails by itself."""
    for is_last_try in (False, True):
        try:
            return reading.read(folder.root, segment.file, place, rows, stop)
        except Damage:
            start = max(segment.start, rows.start)
            reading.read(folder.root, segment.file, place, Rows.allocate(rows.geometry, start, stop), stop)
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
        return (
            Reason.OTHER_GEOMETRY,
            f"the stored state is for another geometry: {difference(other, geometry)}",
        )
    return Reason.NOT_STORED, "nothing is stored for these tokens"


def _record_use(db: Db, path: Path, user: str, start: int, reason: Reason) -> None:
    loaded = max(0, path.length - start)
    ledger.add_to_counters(
        db, {"hits" if loaded else "misses": 1, f"reason:{reason}": 1, "tokens_loaded": loaded}
    )
    if path.segments:
        now = ledger.tick(db)
        editing.note_use(db, path, now)
        if reason is not Reason.DIVERGED:  # Another conversation with the same opening is no use of this one.
            entries.touch(db, user, path.last_id, path.length, now)
            editing.note_conversation(db, path)
