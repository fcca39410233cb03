"""Work that follows a commit: evictions, trims, unlinks and erasures. Any process can finish another's."""

import contextlib
import logging
from collections.abc import Iterator

from sessionstore import disk
from sessionstore.catalogue import ledger, segments
from sessionstore.catalogue.connections import Db
from sessionstore.folder import writer
from sessionstore.folder.failures import DISK_ERRORS
from sessionstore.folder.opened import Folder
from sessionstore.operations import retention, rewriting
from sessionstore.operations.retention import Goal, Spared
from sessionstore.operations.tree import Remover, Tally
from sessionstore.payload.layout import Damage

log = logging.getLogger(__name__)

_WAIT_FOR_READERS_SECONDS = 2.0


@contextlib.contextmanager
def best_effort() -> Iterator[None]:
    try:
        yield
    except DISK_ERRORS as error:
        log.warning("tidying the store is put off: %s", error)


def evict(folder: Folder, goals: list[Goal], tally: Tally, spared: Spared) -> None:
    finished = False
    while not finished:
        with folder.catalogue.write() as db:
            finished = retention.evict_some(db, goals, spared, tally)
        folder.empty_trash()  # on a full disk, the next transaction needs this room


def is_due(db: Db) -> bool:
    totals = ledger.totals(db)
    return totals.erasures_begun > totals.erasures_done or bool(
        ledger.trash(db) or segments.pending_trims(db)
    )


def settle(folder: Folder, *, wait: bool = True) -> str:
    """Carry out what the catalogue says is still to do. Returns a sentence if an erasure must wait."""
    folder.empty_trash()
    with folder.catalogue.read() as db:
        totals = ledger.totals(db)
    erasing = totals.erasures_begun > totals.erasures_done
    _write_trims(folder, erasing=erasing)
    if erasing:
        if not folder.catalogue.empty_wal(_WAIT_FOR_READERS_SECONDS if wait else 0):
            return "another reader holds the catalogue's log, so the deleted text stays there until the next write"
        folder.catalogue.note(lambda db: ledger.end_erasures(db, totals.erasures_begun))
    return ""


def _write_trims(folder: Folder, *, erasing: bool) -> None:
    while True:
        with folder.catalogue.read() as db:
            pending = segments.pending_trims(db)
        if not pending:
            return
        for segment in pending:
            try:
                rewriting.rewrite(folder, [segment], segment.codec)
            except (Damage, *DISK_ERRORS) as error:
                if not erasing and not isinstance(error, Damage):
                    raise
                # Others can compute these rows again; deleted text must not stay.
                with folder.catalogue.write() as db:
                    if segments.is_current(db, segment):
                        Remover(db, f"its trim failed ({error})", Tally()).from_position(
                            segment, segment.start
                        )
            folder.empty_trash()


def reclaim(folder: Folder) -> None:
    """At open: clear up after writers that died. The payloads are listed only if there is one."""
    with writer.dead_writers(folder.root) as dead:
        with folder.catalogue.read() as db:
            due = is_due(db)
        if dead or due:
            paths = writer.payload_paths(folder.root) if dead else ()
            folder.discard_files([path for path in paths if writer.writer_of(path) in dead])
        for name in dead:
            disk.unlink(folder.root / writer.WRITERS / name)
    if dead:  # it may have died between a save and that save's evictions
        with folder.catalogue.read() as db:
            goals = retention.goals_of_limits(db, ledger.owners(db))
        evict(folder, goals, Tally(), Spared())
    if dead or due:
        settle(folder, wait=False)
