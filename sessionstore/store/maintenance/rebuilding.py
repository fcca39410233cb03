"""Replace a lost or corrupt catalogue with one that holds all that can still be read.

The new one starts without a tree; a repair then adopts the payloads. Cut off anywhere, it can be run again.
"""

import contextlib
import itertools
import time
from collections import Counter
from pathlib import Path

from sessionstore.common.units import plural
from sessionstore.errors import StoreError
from sessionstore.store.catalogue import database, ledger, remote_log, repairs, sessions
from sessionstore.store.catalogue.database import Db
from sessionstore.store.files import disk, folder, reserve, writer
from sessionstore.store.maintenance.backup import restore
from sessionstore.store.results import Problem

_WAIT_SECONDS = 2.0


def replace_catalogue(root: Path, backup: Path | None) -> list[Problem]:
    path = root / database.FILE_NAME
    rebuilt = path.with_suffix(".rebuilt")
    with disk.closing(disk.open_existing(root)) as lock:
        _lock_alone(root, lock)
        reserve.release_if_full(root)
        is_interrupted = disk.exists(rebuilt) and not disk.size(path)
        if not is_interrupted:
            outcome, damaged = _build(path, backup)
            disk.rename(path.with_suffix(".draft"), rebuilt)
        else:
            outcome, damaged = "an interrupted rebuild was finished", []
        # The new catalogue names no file yet, so a marker would condemn all that its writer ever wrote.
        markers = [f"{writer.WRITERS}/{name}" for name in disk.names(root / writer.WRITERS)]
        writer.unlink_durably(root, markers)
        aside = _set_aside(path)
        disk.rename(rebuilt, path)  # SQLite syncs the folder at the repair's first commit.
    if is_interrupted and backup:
        return replace_catalogue(root, backup)
    if aside:
        outcome += (
            f"; the old file is now {aside.name}, which the next delete removes, so copy it if you need it"
        )
    return [Problem("catalogue", path.name, f"rebuilt: {outcome}"), *damaged]


def _lock_alone(root: Path, lock: int) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not disk.try_lock(lock, exclusive=True):
        if time.monotonic() > deadline:
            raise StoreError(f"another process has the store at {root} open; stop it, then repair again")
        time.sleep(0.01)


def _build(path: Path, backup: Path | None) -> tuple[str, list[Problem]]:
    """A sentence on the outcome, and the sessions that were salvaged only in part."""
    draft, counts = path.with_suffix(".draft"), Counter[str]()
    with contextlib.ExitStack() as stack:
        own = stack.enter_context(repairs.open_damaged(path)) if disk.size(path) else None
        saved = stack.enter_context(repairs.open_backup(backup)) if backup else None
        sources = [source for source in (own, saved) if source]
        target = stack.enter_context(contextlib.closing(database.start_file(draft)))
        with database.transaction(target):
            copied, lost = list[int](), 0
            if own:
                copied, lost = repairs.copy_sessions(own, target, lambda row, _: row.name, is_backup=False)
            counts.update(copied=len(copied), lost=lost)
            damaged = _keep_what_reads(target, copied)
            # A store in use keeps its settings: an old backup must not bring back a key that was taken away.
            is_in_use = (
                folder.needs_keys(path.parent) or counts.total() > 0 or (own and repairs.has_remote(own))
            )
            preferred = sources if is_in_use else sources[::-1]
            settled_by = next((source for source in preferred if repairs.copy_settings(source, target)), None)
            for source in sources:
                repairs.copy_deletes(source, target)
            if saved:
                counts += restore(saved, target)
            if remote := remote_log.settings(target):
                remote_log.connect(target, remote)
            if ledger.key_holders(target):
                folder.require_keys(path.parent)
        database.finish_file(target, draft)
    outcome = f"{plural(counts['copied'], 'session')} salvaged"
    if counts["lost"]:
        outcome += f", at least {counts['lost']:,} unreadable"
    if counts["deleted"]:
        outcome += (
            f"; {plural(counts['deleted'], 'session')} of the backup had been deleted on some board, "
            "and stay so"
        )
    if counts["undeleted"]:
        outcome += (
            f"; the backup has brought back {plural(counts['undeleted'], 'session')} that had been deleted"
        )
    if settled_by is None:
        outcome += "; the limits are lost, so set them again"
    elif backup and settled_by is not saved:
        outcome += "; this store is in use, so it keeps its own limits and keys"
    return outcome, damaged


def _keep_what_reads(db: Db, ids: list[int]) -> list[Problem]:
    """Before anything can open the new catalogue, and take a part of a session for the whole."""
    problems = []
    for row in sessions.with_ids(db, ids):
        if fault := repairs.session_fault(db, row):
            repairs.keep_what_reads(db, row)
            problems.append(Problem("damaged_session", f"{row.user}/{row.name}", fault))
    return problems


def _set_aside(path: Path) -> Path | None:
    """The file before its WAL: without that, it would open again and lack its last commits."""
    taken = disk.names(path.parent)
    names = (f"{database.SET_ASIDE}{number}.db" for number in itertools.count(1))
    name = next(name for name in names if name not in taken)
    moved = disk.exists(path)
    for suffix in ("", "-wal"):
        disk.sync_folder(path.parent)
        if disk.exists(source := path.with_name(path.name + suffix)):
            disk.rename(source, path.with_name(name + suffix))
    disk.unlink(path.with_name(path.name + "-shm"))
    disk.sync_folder(path.parent)
    return path.with_name(name) if moved else None
