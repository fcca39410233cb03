"""Take state out of the store. `eviction` and `erasure` decide which; this is the one way for it to go.

A `Remover` changes the tree inside a transaction. The catalogue then says which files are left to unlink or to
write again shorter, and `finish` does that after the commit. So any process can finish another's removal.
"""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from sessionstore.store import tokens
from sessionstore.store.catalogue import checkpoints, entries, geometries, ledger, segments
from sessionstore.store.catalogue.checkpoints import Checkpoint
from sessionstore.store.catalogue.database import DISK_ERRORS, LEFT_BY_REBUILD, Db
from sessionstore.store.catalogue.segments import SHARED, Segment
from sessionstore.store.files import disk, layout, reading, reserve, writer
from sessionstore.store.files.folder import Folder
from sessionstore.store.files.layout import Damage, File
from sessionstore.store.files.rows import PlaneRows
from sessionstore.store.results import Removed

log = logging.getLogger(__name__)

_WAIT_FOR_READERS_SECONDS = 2.0


@dataclass
class Tally:
    segments: int = 0
    tokens: int = 0
    bytes: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.segments + other.segments, self.tokens + other.tokens, self.bytes + other.bytes)

    def result(self, detail: str = "") -> Removed:
        return Removed(self.segments, self.tokens, self.bytes, detail)


@dataclass(frozen=True)
class Remover:
    """Removes rows for one cause, and keeps count."""

    db: Db
    cause: str
    tally: Tally
    is_eviction: bool = False

    def from_position(self, segment: Segment, position: int) -> None:
        """The segment's rows from `position` on, and all that hangs from them."""
        if position <= segment.start:
            # This is no recursion, as chains run thousands deep.
            for leaf in segments.subtree(self.db, segment.id):
                self._cut(leaf, leaf.start)
        elif position < segment.stop:
            for child in segments.children_past(self.db, segment, position):
                self.from_position(child, child.start)
            self._cut(segment, position)

    def unneeded_from(self, id_: int) -> None:
        """Going up from a segment, the private rows that no entry or child needs."""
        while (segment := segments.get(self.db, id_)) and segment.owner != SHARED:
            needed = entries.needed_stop(self.db, segment)
            self.from_position(segment, needed)
            if needed > segment.start:
                return
            id_ = segment.parent

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoints.delete(self.db, checkpoint)
        self.tally.bytes += checkpoint.size
        log.info(
            "removing the checkpoint at %d of segment %d: %s",
            checkpoint.position,
            checkpoint.segment,
            self.cause,
        )

    def checkpoints_past(self, segment: Segment, position: int) -> None:
        if segment.last_checkpoint is not None:
            for checkpoint in checkpoints.past(self.db, segment.id, position):
                self.checkpoint(checkpoint)

    def _cut(self, segment: Segment, stop: int) -> None:
        """No child hangs from the rows that go."""
        db, is_whole = self.db, stop == segment.start
        heir = segments.get(db, segment.parent) if is_whole else segment
        others = (
            not heir
            or heir.owner == SHARED
            or entries.is_needed_by_others(db, heir.id, stop, beside=segment.id)
        )
        entries.move_back(db, segment, stop, heir, is_needed_by_others=others)
        self.checkpoints_past(segment, -1 if is_whole else stop)
        if is_whole:
            segments.delete(db, segment.id)
            self.tally.segments += 1
        else:
            segments.shorten(db, segment, stop)
        self.tally.tokens += segment.stop - stop
        self.tally.bytes += segment.size * (segment.stop - stop) // segment.file_rows
        if self.is_eviction:
            ledger.add_to_counters(db, {f"evicted:{self.cause}": 1})
        log.info("removing rows %d-%d of segment %d: %s", stop, segment.stop, segment.id, self.cause)


@contextlib.contextmanager
def best_effort() -> Iterator[None]:
    try:
        yield
    except DISK_ERRORS as error:
        log.warning("tidying the store is put off: %s", error)


def is_unfinished(db: Db) -> bool:
    totals = ledger.totals(db)
    return totals.erasures_begun > totals.erasures_done or bool(
        ledger.trash(db) or segments.pending_trims(db)
    )


def finish(folder: Folder, *, wait: bool = True) -> str:
    """Carry out what the catalogue says is still to do. Returns a sentence if an erasure must wait."""
    folder.writer.empty_trash()
    with folder.catalogue.read() as db:
        totals = ledger.totals(db)
    is_erasing = totals.erasures_begun > totals.erasures_done
    _write_trims(folder, is_erasing=is_erasing)
    if wait:  # This is long after a large delete, so it is not left to a save that comes by.
        with best_effort():
            folder.catalogue.shrink()
    if is_erasing:
        writer.unlink_durably(
            folder.root, (name for name in disk.names(folder.root) if name.startswith(LEFT_BY_REBUILD))
        )
        if not folder.catalogue.empty_wal(_WAIT_FOR_READERS_SECONDS if wait else 0):
            return "another reader holds the catalogue's log, so the deleted text stays there until the next write"
        folder.catalogue.note(lambda db: ledger.end_erasures(db, totals.erasures_begun))
    elif wait:  # A save has ended the erasure, but the file gets shorter only when the WAL is copied back.
        folder.catalogue.empty_wal(0)
    reserve.take_back(folder.root)
    return ""


def rewrite(folder: Folder, run: list[Segment], codec: str) -> File | None:
    """Put the live rows of a run of segments, each the continuation of the one before, into one file.

    None if the run changed meanwhile. Loads that race this find the old file gone, and look again.
    """
    first = run[0]
    with folder.catalogue.read() as db:
        if not all(segments.is_current(db, segment) for segment in run):
            return None
        geometry = geometries.get(db, first.geometry)
        ids = segments.ids_before(db, first) + b"".join(segment.tokens for segment in run)

    rows = PlaneRows.allocate(geometry, first.start, run[-1].stop)
    for segment, prefix_hash in zip(run, tokens.prefix_hashes(ids, [s.start for s in run]), strict=True):
        try:
            reading.read_segment(
                folder.root, segment.file, segment.place(geometry, prefix_hash), rows, segment.stop
            )
        except Damage:
            with folder.catalogue.write() as db:
                if not segments.is_current(db, segment):
                    return None
                segments.mark(db, segment, damaged=True)
            raise

    with folder.writer.staging() as staging:
        (written,) = staging.write(
            layout.segment_drafts(ids, first.owner, [(rows.start, rows.stop)], rows, codec)
        )
        only_compresses = len(run) == 1 and first.codec == layout.RAW != codec
        if only_compresses and written.file.size >= first.size:
            return None  # This state does not compress.
        with staging.commit() as (db, used):
            if not all(segments.is_current(db, segment) for segment in run):
                return None
            for segment in run[1:]:
                segments.absorb(db, first.id, segment.id)
            segments.replace_file(db, first.id, written)
            used.append(written.file)
    return written.file


def _write_trims(folder: Folder, *, is_erasing: bool) -> None:
    """A segment that was shortened keeps its old file until this writes the shorter one."""
    while True:
        with folder.catalogue.read() as db:
            pending = segments.pending_trims(db)
        if not pending:
            return
        for segment in pending:
            try:
                rewrite(folder, [segment], segment.codec)
            except (Damage, *DISK_ERRORS) as error:
                if not is_erasing and not isinstance(error, Damage):
                    raise
                # Others can compute these rows again, and deleted text must not stay.
                with folder.catalogue.write() as db:
                    if segments.is_current(db, segment):
                        remover = Remover(db, f"its trim failed ({error})", Tally())
                        remover.from_position(segment, segment.start)
            folder.writer.empty_trash()
