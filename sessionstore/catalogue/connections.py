"""One connection to the catalogue: its settings, how it waits, and its transactions."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import apsw

from sessionstore import words
from sessionstore.catalogue import versions

Db: TypeAlias = apsw.Connection


FILE_NAME = "catalogue.db"
SET_ASIDE = "catalogue.damaged-"
"""How the names of the files begin that a rebuild has replaced."""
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
    # The triggers that fill the search index call these.
    db.create_scalar_function("name_terms", _name_terms, 2)
    db.create_scalar_function("message_terms", _message_terms, 2)
    return db


def _name_terms(*values: Any) -> str:
    user, name = values
    return " ".join(words.terms_of_text(user, name))


def _message_terms(*values: Any) -> str:
    user, body = values
    return _name_terms(user, words.text_of(body))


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
