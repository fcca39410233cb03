"""An open store: its folder's lock, its catalogue, its writer and its I/O threads. Every call works on one."""

import contextlib
import errno
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import apsw

from sessionstore.errors import CatalogueDamaged, StoreError, StoreFull
from sessionstore.store.catalogue import database
from sessionstore.store.catalogue.database import DISK_ERRORS, WAIT_SECONDS, Db
from sessionstore.store.catalogue.pool import Catalogue
from sessionstore.store.files import disk, reserve, writer
from sessionstore.store.files.threads import Threads

_KEYS_REQUIRED = "keys-required"
"""The sign that the server needs keys. It is a file, so that a lost catalogue cannot open it to everyone."""


class Folder:
    def __init__(self, root: Path, *, create: bool) -> None:
        self.root = root
        self.pid = os.getpid()
        if disk.exists(root) and not disk.is_folder(root):
            raise StoreError(f"{root} is a file; a store needs a folder")
        if create:
            disk.make_folders(root)
        elif not disk.exists(root):
            raise StoreError(f"there is no store at {root}")
        with contextlib.ExitStack() as stack:
            lock = stack.enter_context(disk.closing(disk.open_existing(root)))
            _await_catalogue(root, lock, create=create)
            path = root / database.FILE_NAME
            # Opening it for writing takes some room, and on a full disk the reserve is only for making more.
            read_only = not (disk.is_writable(root) and disk.is_writable(path)) or reserve.is_disk_full(root)
            self.catalogue = Catalogue(path, read_only=read_only)
            stack.callback(self.catalogue.close)
            threads = Threads()
            self.writer = stack.enter_context(
                contextlib.closing(writer.Writer(root, self.catalogue, threads))
            )
            self.threads = stack.enter_context(contextlib.closing(threads))
            self.close = stack.pop_all().close

    @contextlib.contextmanager
    def doing(self, action: str, *, removes: bool = False) -> Iterator["Folder"]:
        """Errors in the block become the store's own. What `removes` something may spend the reserve of a full disk."""
        if self.pid != os.getpid():
            raise StoreError("a Store cannot be used across fork(); open it again in the new process")
        with explained(action, self.root):
            if removes:
                reserve.release_if_full(self.root)
            yield self

    @contextlib.contextmanager
    def reading(self) -> Iterator[Db]:
        with self.doing("read"), self.catalogue.read() as db:
            yield db

    @contextlib.contextmanager
    def writing(self, *, removes: bool = False) -> Iterator[Db]:
        with self.doing("change", removes=removes), self.catalogue.write() as db:
            yield db


def has_lost_catalogue(root: Path) -> bool:
    """Whether a folder without a catalogue shows signs of having had one."""
    leftovers = any(
        name.startswith("catalogue.") and name.endswith(("-wal", ".rebuilt")) for name in disk.names(root)
    )
    return leftovers or next(writer.payload_paths(root), None) is not None


def is_for_lack_of_room(error: Exception, root: Path) -> bool:
    """SQLite reports a plain I/O error when it is the index of its WAL that cannot grow."""
    if getattr(error, "extendedresult", 0) == apsw.SQLITE_IOERR_SHMSIZE:
        return reserve.is_disk_full(root)
    return isinstance(error, apsw.FullError) or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT)


@contextlib.contextmanager
def explained(action: str, root: Path) -> Iterator[None]:
    """`action` completes "cannot … the store at …"."""
    try:
        yield
    except (apsw.CorruptError, apsw.NotADBError, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise CatalogueDamaged(
            f"the catalogue of the store at {root} is corrupt ({error}); run `sessionstore verify --repair`"
        ) from error
    except DISK_ERRORS as error:
        failed = f"cannot {action} the store at {root}"
        if is_for_lack_of_room(error, root):
            raise StoreFull(
                f"{failed}: the disk is full; free some space or run `sessionstore prune`"
            ) from error
        if isinstance(error, apsw.BusyError):
            raise StoreError(
                f"{failed}: another process has held it for {WAIT_SECONDS:.0f} seconds"
            ) from error
        cause = getattr(error, "strerror", None) or error
        denied = isinstance(error, PermissionError | apsw.ReadOnlyError | apsw.CantOpenError)
        advice = "check the folder's owner and permissions" if denied else "check the path and the disk"
        if disk.is_read_only(root):
            cause = "its file system is read-only"
            advice = "copy the folder elsewhere, or use `backup` and `export`"
        raise StoreError(f"{failed}: {cause}; {advice}") from error


def needs_keys(root: Path) -> bool:
    return disk.exists(root / _KEYS_REQUIRED)


def require_keys(root: Path) -> None:
    if not needs_keys(root):
        disk.close(disk.create(root / _KEYS_REQUIRED))
    disk.sync_folder(root)


def stop_requiring_keys(root: Path) -> None:
    disk.unlink(root / _KEYS_REQUIRED)
    disk.sync_folder(root)


def _await_catalogue(root: Path, lock: int, *, create: bool) -> None:
    """Return holding the folder's shared lock, with a catalogue in place.

    Making or replacing one takes the lock alone: racing first opens would get "database is locked",
    and a connection goes on committing into a file that was renamed.
    """
    path = root / database.FILE_NAME
    deadline = time.monotonic() + database.WAIT_SECONDS
    while time.monotonic() < deadline:
        if disk.size(path):
            if disk.try_lock(lock, exclusive=False) and disk.size(path):
                return
        elif has_lost_catalogue(root):
            # The size is asked for again, since another process may have made the store just now.
            if not disk.size(path):
                raise CatalogueDamaged(
                    f"the store at {root} has lost its catalogue; run `sessionstore verify --repair`"
                )
        elif not create:
            raise StoreError(f"there is no store at {root}")
        elif disk.try_lock(lock, exclusive=True):
            if not disk.size(path):
                draft = path.with_suffix(".draft")
                database.finish_file(database.start_file(draft), draft)
                disk.rename(draft, path)
                # Otherwise a power cut could leave only its WAL, which would look like a lost catalogue.
                disk.sync_folder(root)
            continue
        time.sleep(0.005)
    raise StoreError(f"the store at {root} is being repaired by another process; try again when that ends")
