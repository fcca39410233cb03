"""An open catalogue, for any number of threads and processes."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import apsw

from sessionstore.errors import StoreError
from sessionstore.store.catalogue import database, search_index
from sessionstore.store.catalogue.database import (
    WAIT_SECONDS,
    WAL_PAGES,
    Db,
    configure,
    connect,
    patience,
    transaction,
)
from sessionstore.store.files import disk

log = logging.getLogger(__name__)

_BRIEF_WAIT_SECONDS = 0.25
_TURN_SECONDS = 0.003  # Longer than a waiting process sleeps between its tries.
_WAL_BOUND_PAGES = 4 * WAL_PAGES
_FREE_PAGES_TO_KEEP = 64
_MOST_PAGES_TO_VACUUM = 2**14  # VACUUM holds them all in memory, and other writers wait for it.


class Catalogue:
    """A pool of connections. No transaction or cursor outlives the `with` that borrowed one."""

    def __init__(self, path: Path, *, read_only: bool) -> None:
        """A read-only catalogue tries to become writable at its first write."""
        self.is_read_only = read_only
        self._path, self._wal = path, path.with_name(path.name + "-wal")
        self._wal_pages = 0
        self._writing = threading.Lock()  # Threads queue here instead of polling SQLite.
        self._closed = False
        self._idle: list[Db] = []
        self._open: set[Db] = set()
        self._file_id = disk.file_id(path)
        self._wal_id: tuple[int, int] | None = None
        if read_only:
            with self.borrow():  # A foreign or newer file is refused now.
                pass
        else:
            self._idle = [self._watched(database.open_file(path))]

    @contextlib.contextmanager
    def read(self) -> Iterator[Db]:
        with self.borrow() as db, transaction(db, "BEGIN"):
            yield db

    @contextlib.contextmanager
    def write(self) -> Iterator[Db]:
        """A transaction that is on the disk when the block ends, and whose messages are then in the search index."""
        with self._locked() as db, transaction(db):
            yield db
            claim = search_index.index_or_claim(db)
        if claim is not None:
            self._index(claim)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Db]:
        with self._writing:
            if self.is_read_only and not self._closed:
                self._require_same_files()
                self._idle, self.is_read_only = [self._watched(database.open_file(self._path))], False
            with self.borrow() as db:
                yield db
                self._require_same_files()
                self._bound_wal(db)

    def _index(self, claim: float) -> None:
        """Best effort: the commit stands, and a search reads the messages that the index lacks."""
        try:
            while True:
                with self.read() as db:
                    changes = search_index.claimed(db, claim)
                if not changes:
                    return
                runs = {change.session: search_index.runs_of(change) for change in changes}
                with self._locked() as db, transaction(db):
                    search_index.put(db, claim, runs)
        except (apsw.Error, OSError, StoreError) as error:
            log.warning("indexing for search is put off: %s", error)

    def index_left_over(self) -> None:
        with self.read() as db:
            sessions = search_index.left_over(db)
        if sessions:
            with self.write() as db:
                search_index.withdraw_claims(db, sessions)
            self.shrink()  # The index of an older format was larger.

    def note(self, change: Callable[[Db], object]) -> None:
        """Best effort, and unsynced: for what may be lost, such as recency and counters.

        NORMAL rather than OFF, under which copying the WAL back would sync nothing and risk other commits.
        """
        if self.is_read_only or not self._writing.acquire(timeout=_BRIEF_WAIT_SECONDS):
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

    def let_others_write(self) -> None:
        """Between the transactions of a long piece of work."""
        time.sleep(_TURN_SECONDS)

    def shrink(self, *, at_any_cost: bool = False) -> None:
        """Give the pages that deletes have freed back to the file system, a short transaction at a time."""
        while True:
            with self._writing, self.borrow() as db:
                if self.is_read_only or (free := db.pragma("freelist_count")) <= _FREE_PAGES_TO_KEEP:
                    return
                if db.pragma("auto_vacuum"):
                    with transaction(db):
                        db.execute(f"PRAGMA incremental_vacuum({WAL_PAGES // 2})").fetchall()
                elif at_any_cost or db.pragma("page_count") - free <= _MOST_PAGES_TO_VACUUM:
                    # The first format needs this once.
                    db.execute("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
                else:
                    return
                self._bound_wal(db)
            self.let_others_write()

    def empty_wal(self, wait_seconds: float) -> bool:
        """Truncate the WAL, where old versions of pages linger. False if a reader holds on to it."""
        deadline = time.monotonic() + wait_seconds
        while True:
            # Writers are shut out while it waits for readers, so they get a turn between the tries.
            with (
                self._writing,
                self.borrow() as db,
                _waiting_at_most(db, min(wait_seconds, _BRIEF_WAIT_SECONDS)),
                contextlib.suppress(apsw.BusyError),
            ):
                db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
                return True
            if time.monotonic() >= deadline:
                return False
            self.let_others_write()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Db]:
        if self._closed:
            raise StoreError("the store is closed")
        if self._has_lost_wal():  # The last connection to close copies what it held into the catalogue.
            self._close_idle()
        self._require_same_files()
        read_only = self.is_read_only
        try:
            db = self._idle.pop()
        except IndexError:
            db = (
                database.open_read_only(self._path)
                if read_only
                else self._watched(configure(connect(self._path)))
            )
        try:
            yield db
        finally:
            # A read-only connection is not kept, since it may not see what others write later.
            if self._closed or db.in_transaction or (read_only and (db.filename or not self.is_read_only)):
                self._open.discard(db)
                db.close(force=True)
            else:
                self._idle.append(db)

    def _require_same_files(self) -> None:
        """SQLite goes on committing into a file that was moved or removed, where nobody will ever read it."""
        if disk.file_id(self._path) != self._file_id or self._has_lost_wal():
            raise StoreError(
                f"{self._path} was moved, replaced or removed while in use; open the store again"
            )

    def _has_lost_wal(self) -> bool:
        return bool(self._open) and disk.file_id(self._wal) != self._wal_id

    def close(self) -> None:
        self._closed = True
        self._close_idle()

    def _close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                db = self._idle.pop()
                db.close(force=True)
                self._open.discard(db)

    def _watched(self, db: Db) -> Db:
        def record(_db: Db, _name: str, pages: int) -> int:
            self._wal_pages = pages
            return apsw.SQLITE_OK

        db.set_wal_hook(record)  # This replaces SQLite's own way of copying the WAL back.
        if not self._open:  # The WAL stays the same file for as long as any connection is open.
            self._wal_id = disk.file_id(self._wal)
        self._open.add(db)
        return db

    def _bound_wal(self, db: Db) -> None:
        """Overlapping readers keep a passive copy of the WAL from ever finishing, so at last wait for them."""
        pages, self._wal_pages = self._wal_pages, 0
        if pages < WAL_PAGES:
            return
        mode = apsw.SQLITE_CHECKPOINT_PASSIVE if pages < _WAL_BOUND_PAGES else apsw.SQLITE_CHECKPOINT_RESTART
        try:
            with _waiting_at_most(db, _BRIEF_WAIT_SECONDS):
                db.wal_checkpoint(mode=mode)
        except apsw.Error as error:  # The commit stands, and the next one tries again.
            log.info("put off copying the WAL back: %s", error)


@contextlib.contextmanager
def _waiting_at_most(db: Db, seconds: float) -> Iterator[None]:
    db.set_busy_handler(patience(seconds))
    try:
        yield
    finally:
        db.set_busy_handler(patience(WAIT_SECONDS))
