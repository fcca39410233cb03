"""One connection to the catalogue: its settings, how it waits, and its transactions."""

import contextlib
import random
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import apsw

from sessionstore.store import words
from sessionstore.store.catalogue import versions

Db: TypeAlias = apsw.Connection


FILE_NAME = "catalogue.db"
SET_ASIDE = "catalogue.damaged-"
"""How the names of the files begin that a rebuild has replaced."""
LEFT_BY_REBUILD = (SET_ASIDE, "catalogue.draft", "catalogue.rebuilt")
"""Those, and what one leaves if it is cut off. None is in use while the store is open."""
WAIT_SECONDS = 60.0
CHECKPOINT_PAGES = 256
PAGE_BYTES = 4096
UNREADABLE = (apsw.CorruptError, apsw.NotADBError, apsw.SQLError, UnicodeDecodeError)
"""What reading a damaged catalogue raises."""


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
        f"PRAGMA journal_size_limit = {2 * CHECKPOINT_PAGES * PAGE_BYTES}"
    ).fetchall()
    db.create_scalar_function("next_version", versions.Writer().next_version, 2)
    db.create_scalar_function("upgraded_version", versions.upgraded, 6)
    # The triggers that fill the search index call these.
    db.create_scalar_function("terms_of", _terms_of, 1)
    db.create_scalar_function("crc32", _crc32, 1)
    # Migration 6 fills an index with these, and migration 7 drops it.
    for name in ("name_terms", "message_terms"):
        db.create_scalar_function(name, lambda *_: "", 2)
    return db


def _terms_of(*values: Any) -> bytes:
    return words.listed(words.terms_of_text(*values))


def _crc32(*values: Any) -> int:
    return zlib.crc32(*values)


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
            with contextlib.suppress(apsw.Error):  # The first error is the one to report.
                db.execute("ROLLBACK")
