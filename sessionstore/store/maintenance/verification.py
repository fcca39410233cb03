"""Compare the catalogue and the payloads both ways, and mend what differs."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from sessionstore.errors import CatalogueDamaged
from sessionstore.store import removal, tokens
from sessionstore.store.catalogue import (
    checkpoints,
    database,
    geometries,
    ledger,
    repairs,
    segments,
    sessions,
)
from sessionstore.store.catalogue.checkpoints import Checkpoint
from sessionstore.store.catalogue.segments import ROOT, SHARED, Segment
from sessionstore.store.files import disk, reading, writer
from sessionstore.store.files.folder import Folder
from sessionstore.store.files.layout import Damage, File, Place
from sessionstore.store.maintenance import recovery
from sessionstore.store.removal import Remover, Tally
from sessionstore.store.results import Problem, Progress, Report

_BATCH = 64


@dataclass
class _Findings:
    problems: list[Problem] = field(default_factory=list)
    bad_segments: list[Segment] = field(default_factory=list)
    wrongly_marked: list[Segment] = field(default_factory=list)
    bad_checkpoints: list[Checkpoint] = field(default_factory=list)
    wrongly_marked_checkpoints: list[Checkpoint] = field(default_factory=list)
    bad_sessions: list[int] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)

    def add_file(self, path: str, damage: str) -> None:
        detail = f"the file {damage}" if damage else "a load once failed on this file, but it reads well now"
        self.problems.append(Problem("missing" if damage == "is missing" else "damaged", path, detail))


def unreadable(error: CatalogueDamaged) -> Report:
    return Report(False, (Problem("catalogue", database.FILE_NAME, str(error)),), False, 0, 0, 0)


def verify(folder: Folder, *, repair: bool, progress: Progress | None) -> Report:
    """Raises CatalogueDamaged if SQLite itself finds fault: that takes a rebuild."""
    found = _Findings()
    # In this order: a file whose writer has no marker by now was committed, if ever, before the rows are read.
    files = list(writer.payload_paths(folder.root))
    writers = set(disk.names(folder.root / writer.WRITERS))
    with folder.catalogue.read() as db:
        if complaint := repairs.corruption(db):
            raise CatalogueDamaged(f"the catalogue is corrupt: {complaint}")
        totals_agree = repairs.totals_agree(db)
        rows = segments.parents_first(db)
        held = checkpoints.every(db)
        named = {each.path for each in rows} | {each.path for each in held} | set(ledger.trash(db))
        described = {id_: geometries.get(db, id_) for id_ in {segment.geometry for segment in rows}}
    for path in files:
        is_file = disk.exists(folder.root / path) and not disk.is_folder(folder.root / path)
        if path not in named and writer.writer_of(path) not in writers and is_file:
            found.orphans.append(path)
            found.problems.append(Problem("orphan", path, "no row of the catalogue names this file"))

    placed = [
        (segment, segment.place(described[segment.geometry], prefix_hash))
        for segment, prefix_hash in _prefix_hashes(rows, found)
    ]
    if not totals_agree and not found.bad_segments:  # A misplaced row also spoils what is derived from it.
        found.problems.append(Problem("wrong_totals", "catalogue", "its totals differ from its rows"))
    done, total = 0, sum(segment.size for segment, _ in placed) + sum(checkpoint.size for checkpoint in held)
    for size in itertools.chain(_check_files(folder, placed, found), _check_checkpoints(folder, held, found)):
        done += size
        if progress:
            progress(done, total)
    _check_sessions(folder, found)
    if repair:
        _mend(folder, found)
    with folder.catalogue.read() as db:
        counts = sessions.count(db), segments.count(db), ledger.totals(db).bytes
    return Report(
        repair or not found.problems, tuple(found.problems), repair and bool(found.problems), *counts
    )


def _prefix_hashes(rows: list[Segment], found: _Findings) -> Iterator[tuple[Segment, bytes]]:
    """Each well-attached segment, with the hash of the ids before it."""
    by_id = {segment.id: segment for segment in rows}
    parents = {segment.parent for segment in rows}
    before: dict[int, hashlib._Hash] = {}
    for segment in rows:
        parent = by_id.get(segment.parent)
        if not _is_attached(segment, parent):
            found.bad_segments.append(segment)
            found.problems.append(Problem("misplaced", segment.path, "its row does not continue its parent"))
            continue
        running = hashlib.sha256()
        if parent:
            if parent.id not in before:
                continue  # It is removed together with its misplaced ancestor.
            running = before[parent.id].copy()
            running.update(tokens.cut(parent.tokens, 0, segment.start - parent.start))
        if segment.id in parents:
            before[segment.id] = running
        yield segment, running.digest()


def _is_attached(segment: Segment, parent: Segment | None) -> bool:
    if len(segment.tokens) != segment.length * tokens.ID_BYTES:
        return False
    if parent is None:
        return segment.parent == ROOT and segment.start == 0
    same_tree = parent.geometry == segment.geometry and parent.owner in (segment.owner, SHARED)
    return same_tree and parent.start < segment.start <= parent.stop


def _check_files(folder: Folder, placed: list[tuple[Segment, Place]], found: _Findings) -> Iterator[int]:
    """Yields the bytes that each step has read."""

    def damage_of(item: tuple[Segment, Place]) -> str:
        return _damage_of(folder, item[0].file, item[1])

    for first in range(0, len(placed), _BATCH):
        batch = placed[first : first + _BATCH]
        size = sum(segment.size for segment, _ in batch)
        for (segment, _), damage in zip(batch, folder.threads.each(damage_of, batch, size=size), strict=True):
            if not (damage or segment.damaged):
                continue
            with folder.catalogue.read() as db:
                if not segments.is_current(db, segment):  # It was evicted or rewritten meanwhile.
                    continue
            (found.bad_segments if damage else found.wrongly_marked).append(segment)
            found.add_file(segment.path, damage)
        yield size


def _check_checkpoints(folder: Folder, held: list[Checkpoint], found: _Findings) -> Iterator[int]:
    for checkpoint in held:
        with folder.catalogue.read() as db:
            current = checkpoints.get(db, checkpoint.id)
            place = checkpoints.place_of(db, current) if current else None
        damage = _damage_of(folder, checkpoint.file, place) if place else ""
        with folder.catalogue.read() as db:
            if (damage or checkpoint.damaged) and checkpoints.is_current(db, checkpoint):
                (found.bad_checkpoints if damage else found.wrongly_marked_checkpoints).append(checkpoint)
                found.add_file(checkpoint.path, damage)
        yield checkpoint.size


def _damage_of(folder: Folder, file: File, place: Place) -> str:
    try:
        reading.verify(folder.root, file, place)
    except Damage as damage:
        return str(damage)
    return ""


def _check_sessions(folder: Folder, found: _Findings) -> None:
    for db, page in sessions.in_pages(folder.catalogue, None):
        for row in page:
            if fault := repairs.session_fault(db, row):
                found.bad_sessions.append(row.id)
                found.problems.append(Problem("damaged_session", f"{row.user}/{row.name}", fault))


def _mend(folder: Folder, found: _Findings) -> None:
    recovery.recover(folder)
    if not found.problems:
        return
    with folder.catalogue.write() as db:
        remover = Remover(db, "repair", Tally())
        for segment in found.bad_segments:
            if segments.is_current(db, segment):
                remover.from_position(segment, segment.start)
        for segment in found.wrongly_marked:
            segments.mark(db, segment, damaged=False)
        for checkpoint in found.bad_checkpoints:
            remover.checkpoint(checkpoint)
        for checkpoint in found.wrongly_marked_checkpoints:
            checkpoints.mark(db, checkpoint, damaged=False)
        for row in sessions.with_ids(db, found.bad_sessions):
            repairs.keep_what_reads(db, row)
        repairs.recount(db)
    if found.orphans:
        recovery.adopt(folder, found.orphans)
    removal.finish(folder)
