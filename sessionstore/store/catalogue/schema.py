"""Create a catalogue, recognise one, and bring it up to this version's format."""

import contextlib
import functools
from pathlib import Path

import apsw

from sessionstore.errors import StoreError
from sessionstore.store.catalogue.connections import (
    WAIT_SECONDS,
    Db,
    configure,
    connect,
    copy_in_memory,
    patience,
    transaction,
)
from sessionstore.store.files import disk

APPLICATION_ID = 0x53455353  # "SESS"


@functools.cache
def migrations() -> tuple[Path, ...]:
    """Migration N makes format N."""
    import sessionstore.migrations

    return tuple(sorted(Path(sessionstore.migrations.__file__).parent.glob("[0-9]*.sql")))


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
        migrate(db)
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
            migrate(configure(db))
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
    with contextlib.ExitStack() as opened:
        db = apsw.Connection(
            f"{path.as_uri()}?{options}", flags=apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
        )
        opened.callback(db.close)
        db.set_busy_handler(patience(WAIT_SECONDS))
        if options == "vfs=unix-none":
            db.pragma("locking_mode", "EXCLUSIVE")
        if refuse_unless_ours(db, path) == len(migrations()):
            opened.pop_all()
            return configure(db)
        copy = copy_in_memory(db)
    migrate(copy)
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


def migrate(db: Db) -> None:
    """All steps or none. The version is read under the write lock, so a racing process finds them done."""
    with transaction(db):
        version = db.pragma("user_version")
        for number, script in enumerate(migrations()[version:], start=version + 1):
            db.execute(script.read_text(encoding="utf-8")).fetchall()
            db.pragma("user_version", number)
