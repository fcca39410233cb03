"""Send the segments and checkpoints that the remote lacks."""

import time
from typing import NamedTuple

from sessionstore import tokens
from sessionstore.catalogue import checkpoints, geometries, ledger, remote_log, remote_state, segments
from sessionstore.catalogue.checkpoints import Checkpoint
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.remote_state import Fate, Match, Record
from sessionstore.catalogue.segments import SHARED, Segment
from sessionstore.folder.opened import Folder
from sessionstore.operations import prefix
from sessionstore.payload import checkpoints as checkpoint_files
from sessionstore.payload import reading
from sessionstore.payload.layout import Damage, Place
from sessionstore.payload.rows import Rows
from sessionstore.remote import objects
from sessionstore.remote.bucket import each
from sessionstore.remote.changes import Changes
from sessionstore.remote.log import Log
from sessionstore.remote.vault import MAX_PLAIN_BYTES, STATE, Vault

# An entry follows this many bytes, so that a store which is open only briefly still gets on.
_BATCH_BYTES = 16 * 2**20
_MOST_SEGMENTS = 64


class _Upload(NamedTuple):
    record: Record
    ids: bytes
    """From position 0 to the record's stop."""
    source: Segment | Checkpoint


class _Plan:
    def __init__(self, db: Db, vault: Vault) -> None:
        self._db, self._vault = db, vault
        self.uploads: dict[str, _Upload] = {}
        """By the path of their file."""
        self.serials: list[int] = []
        self.erasures = ledger.totals(db).erasures_begun
        waiting = remote_state.unsent(db, _MOST_SEGMENTS)
        parents = {segment.parent for _, segment in waiting}
        finished: set[int] = set()
        for _, segment in waiting:
            if segment.id not in parents and not self._add_path(segment, finished):
                break
        self.serials = [serial for serial, segment in waiting if segment.id in finished]
        self.geometries = {
            id_: geometries.get(db, id_) for id_ in {u.record.geometry for u in self.uploads.values()}
        }

    def _add_path(self, last: Segment, finished: set[int]) -> bool:
        """All of it, since the remote may have lost the beginning. False if the batch is full first."""
        db, path = self._db, prefix.ending_in(self._db, last.id)
        if (conversation := remote_state.conversation_below(db, last.id)) is None:
            finished.update(segment.id for segment in path.segments)  # The end of the turn sends them.
            return True
        ids, parent = segments.ids_before(db, last) + last.tokens, ""
        on_path = remote_state.matches(db, last.geometry, last.owner, ids)
        for segment, used_to in zip(path.segments, path.stops(), strict=True):
            own_ids, found = tokens.cut(ids, 0, segment.start) + segment.tokens, on_path
            if used_to < segment.stop:  # The path leaves it, and the rest belongs to another.
                found = remote_state.matches(db, last.geometry, segment.owner, own_ids, segment.start)
            found = [match for match in found if match.record.owner in (segment.owner, SHARED)]
            label = (
                conversation if used_to == segment.stop else remote_state.conversation_below(db, segment.id)
            )
            record = Record(
                "", segment.geometry, segment.owner, segment.start, segment.stop, 0, parent, label or "", 0
            )
            parent = _holder(found, segment) or self._add(record, own_ids, segment)
            held = {match.reach for match in found if match.record.is_checkpoint}
            for checkpoint in checkpoints.past(db, segment.id, 0) if path.is_checkpointed else ():
                if (at := checkpoint.position) not in held:
                    self._add(
                        record._replace(start=at, stop=at, parent=parent),
                        tokens.cut(own_ids, 0, at),
                        checkpoint,
                    )
            finished.add(segment.id)
            if sum(upload.source.size for upload in self.uploads.values()) > _BATCH_BYTES:
                return False
        return True

    def _add(self, record: Record, ids: bytes, source: Segment | Checkpoint) -> str:
        if source.damaged or source.size > MAX_PLAIN_BYTES:
            return ""
        named = record._replace(object=self._vault.key.new_name(STATE), sent_at=time.time())
        return self.uploads.setdefault(source.path, _Upload(named, ids, source)).record.object


def _holder(found: list[Match], segment: Segment) -> str:
    """The object with the segment's last row, if the remote has all of its rows."""
    covered = segment.start
    for record, reach in found:
        if not record.is_checkpoint and record.start <= covered < reach:
            covered = reach
            if covered >= segment.stop:
                return record.object
    return ""


def send_some(folder: Folder, vault: Vault, log: Log) -> bool:
    """One entry's worth. False if nothing waited."""
    with folder.catalogue.read() as db:
        plan = _Plan(db, vault)
    if not plan.uploads:
        if plan.serials:
            with folder.catalogue.write() as db:
                remote_state.forget_unsent(db, plan.serials)
        return bool(plan.serials)
    uploads = {upload.record.object: upload for upload in plan.uploads.values()}
    with folder.catalogue.write() as db:
        remote_log.add_trash(db, uploads, may_be_named=True)
    entry, sealed, unreadable = Changes(geometries=plan.geometries), {}, []
    for name, (record, ids, source) in uploads.items():
        geometry = plan.geometries[record.geometry]
        try:
            if isinstance(source, Checkpoint):
                place = checkpoint_files.Place(geometry, record.owner, record.stop, tokens.token_hash(ids))
                data = objects.pack_checkpoint(checkpoint_files.read(folder.root, source.file, place))
            else:
                rows, before = (
                    Rows.allocate(geometry, record.start, record.stop),
                    tokens.cut(ids, 0, record.start),
                )
                where = Place(geometry, record.owner, record.start, tokens.token_hash(before), source.tokens)
                reading.read(folder.root, source.file, where, rows, record.stop)
                data = objects.pack_rows(ids, rows, record.stop)
        except Damage:
            unreadable.append(source)
            continue
        if len(data) <= MAX_PLAIN_BYTES:  # A compressed file may hold more than its size tells.
            sealed[name] = vault.key.seal(name, data, objects.place_of(record, geometry, ids))
            marks = remote_state.marks_of(ids, record.start, record.stop)
            entry.state.append((record._replace(size=len(sealed[name])), marks))
    each(lambda name: vault.bucket.put(name, sealed[name]), sealed)

    def note_sent(db: Db) -> None:
        remote_state.forget_unsent(db, plan.serials)
        for source in unreadable:  # A file that was merely replaced has no row by now.
            if isinstance(source, Checkpoint):
                checkpoints.mark(db, source, damaged=True)
            else:
                segments.mark(db, source, damaged=True)
        if ledger.totals(db).erasures_begun != plan.erasures:  # A delete could not see these objects yet.
            gone = [name for name, upload in uploads.items() if not _is_current(db, upload.source)]
            remote_state.set_fate(db, gone, Fate.GOES)

    log.append(entry, note_sent)
    return True


def _is_current(db: Db, source: Segment | Checkpoint) -> bool:
    return (
        checkpoints.is_current(db, source)
        if isinstance(source, Checkpoint)
        else segments.is_current(db, source)
    )
