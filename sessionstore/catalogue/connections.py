"""Connections and transactions, for any number of threads and processes."""

import contextlib
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import apsw

from sessionstore.errors import StoreError

Db: TypeAlias = apsw.Connection

log = logging.getLogger(__name__)

FILE_NAME = "catalogue.db"
WAIT_SECONDS = 60.0
_BRIEF_WAIT_SECONDS = 0.25
_CHECKPOINT_PAGES = 256
_WAL_BOUND_PAGES = 4 * _CHECKPOINT_PAGES
PAGE_BYTES = 4096


def patience(seconds: float) -> Callable[[int], bool]:
    """A busy handler. SQLite's own backs off to 100 ms, which lets quick writers starve a waiting one."""
    deadline = 0.0

    def wait(tries: int) -> bool:
        nonlocal deadline
        if tries == 0:
            deadline = time.monotonic() + seconds
        time.sleep(random.uniform(0.0002, 0.002))
        return time.monotonic() < deadline

    return wait


def connect(path: Path) -> Db:
    """Open an existing file, without reading it yet."""
    db = apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READWRITE)
    db.set_busy_handler(patience(WAIT_SECONDS))
    return db


def configure(db: Db) -> Db:
    db.execute(
        "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; PRAGMA synchronous = FULL;"
        "PRAGMA fullfsync = ON; PRAGMA checkpoint_fullfsync = ON; PRAGMA temp_store = MEMORY;"
        f"PRAGMA journal_size_limit = {2 * _CHECKPOINT_PAGES * PAGE_BYTES}"
    ).fetchall()
    return db


def copy_in_memory(db: Db) -> Db:
    copy = apsw.Connection(":memory:")
    with copy.backup("main", db, "main") as backup:
        backup.step()
    return configure(copy)


@contextlib.contextmanager
def transaction(db: Db, begin: str = "BEGIN IMMEDIATE") -> Iterator[Db]:
    db.execute(begin)
    try:
        yield db
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            with contextlib.suppress(apsw.Error):  # the first error is the one to report
                db.execute("ROLLBACK")


class Catalogue:
    """A pool of connections. No transaction or cursor outlives the `with` that borrowed one."""

    def __init__(self, first: Db, path: Path) -> None:
        self._path = path
        self._wal_pages = 0
        self._idle = [self._watched(first)]
        self._writing = threading.Lock()  # threads queue here instead of polling SQLite
        self._closed = False

    @contextlib.contextmanager
    def read(self) -> Iterator[Db]:
        with self.borrow() as db, transaction(db, "BEGIN"):
            yield db

    @contextlib.contextmanager
    def write(self) -> Iterator[Db]:
        """A transaction that is on the disk when the block ends."""
        with self._writing, self.borrow() as db:
            with transaction(db):
                yield db
            self._bound_wal(db)

    def note(self, change: Callable[[Db], object]) -> None:
        """Best effort, and unsynced: for what may be lost, such as recency and counters.

        NORMAL rather than OFF, under which a checkpoint would sync nothing and risk other commits.
        """
        if not self._writing.acquire(timeout=_BRIEF_WAIT_SECONDS):
            return
        try:
            with self.borrow() as db:
                db.execute("PRAGMA synchronous = NORMAL")
                try:
                    with _waiting_at_most(db, _BRIEF_WAIT_SECONDS), transaction(db):
                        change(db)
                finally:
                    db.execute("PRAGMA synchronous = FULL")
                self._bound_wal(db)
        except apsw.Error as error:
            log.info("skipped a note in the catalogue: %s", error)
        finally:
            self._writing.release()

    def empty_wal(self, wait_seconds: float) -> bool:
        """Truncate the WAL, where old versions of pages linger. False if a reader holds on to it."""
        with self._writing, self.borrow() as db, _waiting_at_most(db, wait_seconds):
            deadline = time.monotonic() + wait_seconds
            while True:
                try:
                    db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
                    return True
                except apsw.BusyError:  # comes without waiting while another process checkpoints
                    if time.monotonic() >= deadline:
                        return False
                    time.sleep(0.005)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Db]:
        if self._closed:
            raise StoreError("the store is closed")
        try:
            db = self._idle.pop()
        except IndexError:
            db = self._watched(configure(connect(self._path)))
        try:
            yield db
        finally:
            if self._closed or db.in_transaction:
                db.close(force=True)
            else:
                self._idle.append(db)

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().close(force=True)

    def _watched(self, db: Db) -> Db:
        def record(_db: Db, _name: str, pages: int) -> int:
            self._wal_pages = pages
            return apsw.SQLITE_OK

        db.set_wal_hook(record)  # replaces SQLite's automatic checkpoint
        return db

    def _bound_wal(self, db: Db) -> None:
        """Overlapping readers keep a passive checkpoint from ever finishing, so at last wait for them."""
        pages, self._wal_pages = self._wal_pages, 0
        if pages < _CHECKPOINT_PAGES:
            return
        mode = apsw.SQLITE_CHECKPOINT_PASSIVE if pages < _WAL_BOUND_PAGES else apsw.SQLITE_CHECKPOINT_RESTART
        try:
            with _waiting_at_most(db, _BRIEF_WAIT_SECONDS):
                db.wal_checkpoint(mode=mode)
        except apsw.Error as error:  # the commit stands, and the next one tries again
            log.info("put off a checkpoint: %s", error)


@contextlib.contextmanager
def _waiting_at_most(db: Db, seconds: float) -> Iterator[None]:
    db.set_busy_handler(patience(seconds))
    try:
        yield
    finally:
        db.set_busy_handler(patience(WAIT_SECONDS))
