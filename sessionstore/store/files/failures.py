"""Turn errors of the operating system and of SQLite into the store's own."""

import contextlib
import errno
import json
from collections.abc import Iterator
from pathlib import Path

import apsw

from sessionstore.errors import CatalogueDamaged, StoreError, StoreFull
from sessionstore.store.catalogue.connections import WAIT_SECONDS
from sessionstore.store.files import disk, reserve

DISK_ERRORS = (OSError, apsw.Error)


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
            cause, advice = (
                "its file system is read-only",
                "copy the folder elsewhere, or use `backup` and `export`",
            )
        raise StoreError(f"{failed}: {cause}; {advice}") from error
