"""The SQLite file: how it is made, recognised, migrated and connected to, and its transactions."""

import contextlib
import functools
import json
import random
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import apsw

from sessionstore.errors import StoreError
from sessionstore.store import transcript, words
from sessionstore.store.catalogue import versions
from sessionstore.store.files import disk

Db: TypeAlias = apsw.Connection

APPLICATION_ID = 0x53455353  # "SESS"
FILE_NAME = "catalogue.db"
SET_ASIDE = "catalogue.damaged-"
"""How the names of the files begin that a rebuild has replaced."""
LEFT_BY_REBUILD = (SET_ASIDE, "catalogue.draft", "catalogue.rebuilt")
"""Those, and what one leaves if it is cut off. None is in use while the store is open."""
WAIT_SECONDS = 60.0
WAL_PAGES = 256
"""A WAL of so many pages is copied back into the file."""
PAGE_BYTES = 4096
UNREADABLE = (apsw.CorruptError, apsw.NotADBError, apsw.SQLError, UnicodeDecodeError)
"""What reading a damaged catalogue raises."""
DISK_ERRORS = (OSError, apsw.Error)

IN_LIST = "IN (SELECT value FROM json_each(?))"


def as_list(values: Iterable[str | int]) -> str:
    """The parameter of `IN_LIST`."""
    return json.dumps(list(values))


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
        f"PRAGMA journal_size_limit = {2 * WAL_PAGES * PAGE_BYTES}"
    ).fetchall()
    db.create_scalar_function("next_version", versions.Writer().next_version, 2)
    db.create_scalar_function("upgraded_version", versions.upgraded, 6)
    # The triggers that fill the search index call these.
    db.create_scalar_function("terms_of", _terms_of, 1)
    db.create_scalar_function("crc32", _crc32, 1)
    db.create_scalar_function("has_guessed_ends", _has_guessed_ends, 2)
    db.create_scalar_function("hash_of_messages", _hash_of_messages, 1)
    # Migration 6 fills an index with these, and migration 7 drops it.
    for name in ("name_terms", "message_terms"):
        db.create_scalar_function(name, lambda *_: "", 2)
    return db


def copy_in_memory(db: Db) -> Db:
    copy = apsw.Connection(":memory:")
    with copy.backup("main", db, "main") as backup:
        backup.step()
    return configure(copy)


def image_of(copy: Db) -> bytearray:
    """A copy in memory as the bytes of a file, without what has been deleted from it."""
    copy.execute("VACUUM")
    image = bytearray(copy.serialize("main"))
    image[18:20] = b"\2\2"  # WAL mode, so that the file also serves as a catalogue as it is
    return image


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


@functools.cache
def migrations() -> tuple[Path, ...]:
    """Migration N makes format N."""
    import sessionstore.migrations

    return tuple(sorted(Path(sessionstore.migrations.__file__).parent.glob("[0-9]*.sql")))


def drop_guessed_ends(db: Db) -> None:
    """Migration 9 again, for sessions that were copied from a backup or a ruin, which are never migrated."""
    db.execute(migrations()[8].read_text(encoding="utf-8")).fetchall()


def start_file(path: Path) -> Db:
    """A new catalogue that nobody else can see yet. `finish_file` makes it fit to publish."""
    disk.unlink(path)
    disk.close(disk.create(path))
    db = configure(connect(path))
    try:
        db.execute(
            "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF"
        ).fetchall()
        db.pragma("application_id", APPLICATION_ID)
        _migrate(db)
    except BaseException:
        db.close(force=True)
        raise
    return db


def finish_file(db: Db, path: Path) -> None:
    db.pragma("journal_mode", "WAL")
    db.close()
    with disk.closing(disk.open_existing(path)) as descriptor:
        disk.sync(descriptor)


def open_file(path: Path) -> Db:
    """Connect and migrate. A foreign or newer file is refused untouched."""
    had_wal = has_wal(path)
    db = connect(path)
    try:
        if refuse_unless_ours(db, path) < len(migrations()):
            _migrate(configure(db))
        return configure(db)
    except BaseException:
        db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, int(had_wal))
        db.close(force=True)
        raise


def open_read_only(path: Path) -> Db:
    """Connect without writing a byte. A catalogue of an older format is migrated in a copy in memory."""
    options = "immutable=1"
    if disk.size(path.with_name(path.name + "-shm")):  # Another process may be using it.
        options = "readonly_shm=1"
    elif has_wal(path):  # Without locks, SQLite builds the index of the WAL in memory.
        options = "vfs=unix-none"
    with contextlib.ExitStack() as stack:
        db = apsw.Connection(
            f"{path.as_uri()}?{options}", flags=apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
        )
        stack.callback(db.close)
        db.set_busy_handler(patience(WAIT_SECONDS))
        if options == "vfs=unix-none":
            db.pragma("locking_mode", "EXCLUSIVE")
        if refuse_unless_ours(db, path) == len(migrations()):
            stack.pop_all()
            return configure(db)
        copy = copy_in_memory(db)
    _migrate(copy)
    return copy


def has_wal(path: Path) -> bool:
    return bool(disk.size(path.with_name(path.name + "-wal")))


def refuse_unless_ours(db: Db, path: Path) -> int:
    """The file's format version."""
    if db.pragma("application_id") != APPLICATION_ID:
        raise StoreError(f"{path} is another program's database; choose another folder for the store")
    version: int = db.pragma("user_version")
    if version > len(migrations()):
        raise StoreError(
            f"{path} has format {version}, and this sessionstore reads up to {len(migrations())}; upgrade it"
        )
    return version


# A damaged row must stop neither a migration nor a repair.
_DAMAGED_JSON = (ValueError, TypeError, KeyError, RecursionError)


def _terms_of(*values: Any) -> bytes:
    return words.listed(words.terms_of_text(*values))


def _crc32(*values: Any) -> int:
    return zlib.crc32(*values)


def _has_guessed_ends(*values: Any) -> bool:
    with contextlib.suppress(*_DAMAGED_JSON):
        geometry, metadata = map(json.loads, values)
        return transcript.has_guessed_ends(geometry["model"], metadata)
    return False


def _hash_of_messages(*values: Any) -> bytes | None:
    with contextlib.suppress(*_DAMAGED_JSON):
        return transcript.Transcript(json.loads(b"[" + values[0] + b"]"), 0).digest
    return None


def _migrate(db: Db) -> None:
    """All steps or none. The version is read under the write lock, so a racing process finds them done."""
    with transaction(db):
        version = db.pragma("user_version")
        for number, script in enumerate(migrations()[version:], start=version + 1):
            db.execute(script.read_text(encoding="utf-8")).fetchall()
            db.pragma("user_version", number)
