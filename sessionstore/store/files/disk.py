"""The store's only file system calls, so that tests can fail or drop each one."""

import contextlib
import errno
import fcntl
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

Buffers = list[memoryview]

_IOV_MAX = 1024  # It is the same on Linux and macOS.


def _adopt(path: Path) -> None:
    """When root works in someone's store, what it makes must belong to that someone."""
    if os.geteuid() == 0 and (folder := os.stat(path.parent)).st_uid != 0:
        os.chown(path, folder.st_uid, folder.st_gid, follow_symlinks=False)


def make_folder(path: Path) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
        _adopt(path)


def make_folders(path: Path) -> None:
    """Make `path` and its missing parents, durably."""
    if not exists(path):
        make_folders(path.parent)
        make_folder(path)
        sync_folder(path.parent)


def make_shared_folder(path: Path) -> None:
    """On a share, where the umask decides which other boards' accounts may use it."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o777)


@contextlib.contextmanager
def undoing_folders(path: Path) -> Iterator[None]:
    """If the block fails, remove those of `path` and its parents that it made and left empty."""
    missing = [folder for folder in (path, *path.parents) if not exists(folder)]
    try:
        yield
    except BaseException:
        for folder in missing:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        raise


def create(path: Path) -> int:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        _adopt(path)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def create_shared(path: Path) -> int:
    """Like `make_shared_folder`."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)


def open_existing(path: Path | str) -> int:
    return os.open(path, os.O_RDONLY)


def close(descriptor: int) -> None:
    os.close(descriptor)


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write(descriptor: int, buffers: Buffers, offset: int) -> int:
    """Write all of the byte views at `offset`, and return the offset after them."""
    return _transfer(os.pwritev, descriptor, buffers, offset, OSError(errno.EIO, "the disk took no bytes"))


def read(descriptor: int, buffers: Buffers, offset: int) -> int:
    """Fill all of the byte views from `offset`, and return the offset after them."""
    return _transfer(os.preadv, descriptor, buffers, offset, EOFError())


def read_bytes(descriptor: int, offset: int, size: int) -> bytes:
    buffer = bytearray(size)
    read(descriptor, [memoryview(buffer)], offset)
    return bytes(buffer)


def _transfer(
    call: Callable[[int, Buffers, int], int],
    descriptor: int,
    buffers: Buffers,
    offset: int,
    stalled: Exception,
) -> int:
    end = offset + sum(map(len, buffers))
    while offset < end:
        moved = call(descriptor, buffers[:_IOV_MAX], offset)
        if moved == 0:
            raise stalled
        offset += moved
        if offset < end:
            first = 0
            while moved >= len(buffers[first]):
                moved -= len(buffers[first])
                first += 1
            buffers = [buffers[first][moved:], *buffers[first + 1 :]]
    return end


def sync(descriptor: int) -> None:
    """After a failure the kernel may have dropped the pages: abandon the file, never sync it again."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # On macOS, fsync stops at the drive's cache.
            return
        except OSError as error:
            if error.errno != errno.ENOTSUP:  # A network share may have only fsync.
                raise
    os.fsync(descriptor)


def sync_folder(path: Path) -> None:
    with closing(open_existing(path)) as descriptor:
        sync(descriptor)


def unlink(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def unlink_existing(path: Path) -> None:
    os.unlink(path)


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)


def names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def size(file: Path | int) -> int | None:
    """None if there is no such file."""
    try:
        return os.stat(file).st_size
    except (FileNotFoundError, NotADirectoryError):
        return None


def file_id(path: Path) -> tuple[int, int] | None:
    """It changes when another file takes this one's name. None if there is no such file."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


def is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK, effective_ids=True)


def is_read_only(path: Path) -> bool:
    """Whether the file system is mounted so, as it is after an SD card has failed."""
    with contextlib.suppress(OSError):
        return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
    return False


def exists(path: Path) -> bool:
    return size(path) is not None


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)


def space(path: Path) -> tuple[int, int]:
    """The free and the total bytes of the file system."""
    status = os.statvfs(path)
    return status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize


def try_lock(descriptor: int, *, exclusive: bool) -> bool:
    """Take an advisory lock that lasts until the descriptor closes or the process dies."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
