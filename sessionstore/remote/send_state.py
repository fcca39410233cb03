"""Send the segments and checkpoints that the remote lacks."""

import hashlib
import time
from typing import NamedTuple

from sessionstore.remote.bucket import each
from sessionstore.remote.log import Changes, Log, doubt_if_deleted
from sessionstore.remote.vault import MAX_PLAIN_BYTES, STATE, Vault, pack_checkpoint, pack_rows, place_of
from sessionstore.store import tokens
from sessionstore.store.catalogue import (
    checkpoints,
    geometries,
    ledger,
    remote_log,
    remote_state,
    segments,
    tombstones,
)
from sessionstore.store.catalogue.checkpoints import Checkpoint
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.remote_state import MARK_EVERY, Fate, Match, Record
from sessionstore.store.catalogue.segments import Segment
from sessionstore.store.files import reading
from sessionstore.store.files.folder import Folder
from sessionstore.store.files.layout import Damage, Place
from sessionstore.store.files.rows import PlaneRows
from sessionstore.store.geometry import Geometry

# An entry follows this many bytes, so that a store which is open only briefly still gets on.
_BATCH_BYTES = 16 * 2**20
_MOST_SEGMENTS = 256
_MOST_HASHES = 1024


class Hashes:
    """The running hash of the ids before each of the latest segments, so that a turn need not read its history."""

    def __init__(self) -> None:
        self._known: dict[int, hashlib._Hash] = {}

    def before(self, db: Db, segment: Segment) -> "hashlib._Hash":
        if segment.id not in self._known:
            if segment.parent in self._known and (parent := segments.get(db, segment.parent)):
                running = self._known[parent.id].copy()
                running.update(tokens.cut(parent.tokens, 0, segment.start - parent.start))
            else:
                running = hashlib.sha256(segments.ids_before(db, segment))
            if len(self._known) >= _MOST_HASHES:
                del self._known[next(iter(self._known))]
            self._known[segment.id] = running
        return self._known[segment.id]


class _Upload(NamedTuple):
    record: Record
    prefix_hash: bytes
    marks: list[int]
    source: Segment | Checkpoint


class _Plan:
    def __init__(self, db: Db, vault: Vault, hashes: Hashes) -> None:
        self._db, self._vault, self._hashes = db, vault, hashes
        self.uploads: list[_Upload] = []
        self.sent: dict[tuple[int, int], str] = {}
        """The object of each segment that was looked at, and of each of its checkpoints."""
        self.erasures = ledger.totals(db).erasures_begun
        self._bytes = 0
        waiting = remote_state.unsent(db, _MOST_SEGMENTS)
        self._waiting = {segment.id for _, segment in waiting}
        parents = {segment.parent for _, segment in waiting}
        for _, segment in waiting:
            if segment.id not in parents and self._bytes <= _BATCH_BYTES:
                self._add_path(segment)
        self.serials = [serial for serial, segment in waiting if segment.id not in self._waiting]
        self.geometries = {id_: geometries.get(db, id_) for id_ in {u.record.geometry for u in self.uploads}}

    def _add_path(self, last: Segment) -> None:
        """From the last segment that the remote is known to have, until the batch is full."""
        db, path = self._db, [last]
        while (above := path[-1].parent) and (above in self._waiting or self._object_of(above) is None):
            path.append(segments.require(db, above))
        if (conversation := remote_state.conversation_below(db, last.id)) is None:
            # A later turn that goes on from them sends them.
            self._waiting -= {segment.id for segment in path}
            return
        while path and self._bytes <= _BATCH_BYTES:
            segment = path.pop()
            if path and path[-1].start < segment.stop:  # The path leaves it, and the rest belongs to another.
                label = remote_state.conversation_below(db, segment.id)
                self._add_segment(segment, conversation if label is None else label)
            else:
                self._add_segment(segment, conversation)

    def _object_of(self, segment: int) -> str | None:
        return self.sent[segment, 0] if (segment, 0) in self.sent else remote_state.sent_as(self._db, segment)

    def _add_segment(self, segment: Segment, conversation: str) -> None:
        db, owner, start = self._db, segment.owner, segment.start
        before = self._hashes.before(db, segment)
        # An object that goes on past the segment may have its next mark among the first ids of the child.
        child = segments.first_child_at_end(db, segment)
        after = tokens.hashes_after(
            before, segment.tokens + (tokens.cut(child.tokens, 0, MARK_EVERY) if child else b"")
        )
        found = remote_state.matches_of_hashes(db, segment.geometry, owner, after, start)
        hashes = dict(enumerate([before.digest(), *after], start=start))
        parent, known = self._object_of(segment.parent) or "", tombstones.known_erasures(db, owner)
        record = Record(
            "", segment.geometry, owner, start, segment.stop, 0, parent, conversation, time.time(), known
        )
        self.sent[segment.id, 0] = holder = _holder(found, segment) or self._add(record, hashes, segment)
        held = {match.reach: match.record.object for match in found if match.record.is_checkpoint}
        for checkpoint in checkpoints.past(db, segment.id, 0) if segment.last_checkpoint else ():
            at = checkpoint.position
            own = record._replace(start=at, stop=at, parent=holder)
            self.sent[segment.id, at] = held.get(at) or self._add(own, hashes, checkpoint)
        self._waiting.discard(segment.id)

    def _add(self, record: Record, hashes: dict[int, bytes], source: Segment | Checkpoint) -> str:
        if source.damaged or source.size > MAX_PLAIN_BYTES:
            return ""
        marks = [
            remote_state.mark_of(hashes[at])
            for at in remote_state.marked_positions(record.start, record.stop)
        ]
        name = self._vault.key.new_name(STATE)
        self.uploads.append(_Upload(record._replace(object=name), hashes[record.start], marks, source))
        self._bytes += source.size
        return name


def send_some(folder: Folder, vault: Vault, log: Log, hashes: Hashes) -> bool:
    """One entry's worth. False if nothing waited."""
    with folder.catalogue.read() as db:
        plan = _Plan(db, vault, hashes)
    entry, sealed, unreadable = Changes(geometries=plan.geometries), {}, []
    for record, prefix_hash, marks, source in plan.uploads:
        geometry = plan.geometries[record.geometry]
        try:
            data = _read(folder, geometry, prefix_hash, source)
        except Damage:
            unreadable.append(source)
            continue
        if len(data) <= MAX_PLAIN_BYTES:  # A compressed file may hold more than its size tells.
            sealed[record.object] = vault.key.seal(
                record.object, data, place_of(record, geometry, prefix_hash)
            )
            entry.state.append((record._replace(size=len(sealed[record.object])), marks))

    def note_sent(db: Db) -> None:
        remote_state.forget_unsent(db, plan.serials)
        remote_state.note_sent(db, plan.sent)
        for source in unreadable:  # A file that was merely replaced has no row by now.
            if isinstance(source, Checkpoint):
                checkpoints.mark(db, source, damaged=True)
            else:
                segments.mark(db, source, damaged=True)
        # Thinning and deletes could not see these objects yet.
        has_erased = ledger.totals(db).erasures_begun != plan.erasures
        suspects = (upload for upload in plan.uploads if has_erased or upload.record.is_checkpoint)
        remote_state.set_fate(
            db, [u.record.object for u in suspects if not _is_current(db, u.source)], Fate.GOES
        )
        if has_erased:
            doubt_if_deleted(db, [record for record, _ in entry.state])

    if sealed:
        with folder.catalogue.write() as db:
            remote_log.add_trash(db, sealed, may_be_named=True)
        each(lambda name: vault.bucket.put(name, sealed[name]), sealed)
        log.append(entry, note_sent)
    elif plan.serials:
        with folder.catalogue.write() as db:
            note_sent(db)
    return bool(sealed or plan.serials)


def _holder(found: list[Match], segment: Segment) -> str:
    """The object with the segment's last row, if the remote has all of its rows."""
    covered = segment.start
    for record, reach in found:
        if not record.is_checkpoint and record.start <= covered < reach:
            covered = reach
            if covered >= segment.stop:
                return record.object
    return ""


def _read(folder: Folder, geometry: Geometry, prefix_hash: bytes, source: Segment | Checkpoint) -> bytes:
    if isinstance(source, Checkpoint):
        place = Place(geometry, source.owner, source.position, prefix_hash)
        return pack_checkpoint(reading.read_checkpoint(folder.root, source.file, place))
    rows = PlaneRows.allocate(geometry, source.start, source.stop)
    reading.read_segment(folder.root, source.file, source.place(geometry, prefix_hash), rows, source.stop)
    return pack_rows(source.tokens, rows)


def _is_current(db: Db, source: Segment | Checkpoint) -> bool:
    if isinstance(source, Checkpoint):
        return checkpoints.is_current(db, source)
    return segments.is_current(db, source)
