"""Watch, and fail, every file system call of the store: its own through `disk`, SQLite's through a VFS."""

import contextlib
import errno
import os
import sys
from pathlib import Path
from typing import NamedTuple

import apsw
import pytest

from sessionstore.store.files import disk


class Call(NamedTuple):
    kind: str  # mkdir, create, write, truncate, sync, unlink, rename or read
    path: Path
    argument: object = None
    """Of a write: (offset, bytes). Of a truncate: the size. Of a rename: the new path. Of a sync: who asked."""


class Observer:
    def before(self, call):
        """May raise OSError, or return True to make a write or a read short."""

    def after(self, call):
        pass


def _caller():
    """The line that asked for a sync, as `module:line`."""
    frame = sys._getframe(2)
    while frame.f_code.co_name in ("sync", "sync_folder"):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).stem}:{frame.f_lineno}"


class _Os:
    """Stands in for the `os` module inside `disk`."""

    def __init__(self, observer):
        self._observer = observer
        self._paths = {}

    def __getattr__(self, name):
        return getattr(os, name)

    def _do(self, call, function, *arguments):
        self._observer.before(call)
        result = function(*arguments)
        self._observer.after(call)
        return result

    def mkdir(self, path, mode):
        self._do(Call("mkdir", path), os.mkdir, path, mode)

    def open(self, path, flags, mode=0o777):
        if flags & os.O_CREAT:
            descriptor = self._do(Call("create", Path(path)), os.open, path, flags, mode)
        else:
            descriptor = os.open(path, flags)
        self._paths[descriptor] = Path(path)
        return descriptor

    def pwritev(self, descriptor, buffers, offset):
        path, data = self._paths[descriptor], b"".join(buffers)
        if self._observer.before(Call("write", path, (offset, data))):
            data = data[: len(data) // 2 + 1]
        written = os.pwrite(descriptor, data, offset)
        self._observer.after(Call("write", path, (offset, data[:written])))
        return written

    def preadv(self, descriptor, buffers, offset):
        if self._observer.before(Call("read", self._paths[descriptor])):
            buffers = [buffers[0][: len(buffers[0]) // 2 + 1]]
        return os.preadv(descriptor, buffers, offset)

    def sync(self, descriptor):
        self._do(Call("sync", self._paths[descriptor], _caller()), int)

    def unlink(self, path):
        self._do(Call("unlink", path), os.unlink, path)

    def replace(self, source, target):
        self._do(Call("rename", source, target), os.replace, source, target)


class _SqliteFile(apsw.VFSFile):
    def __init__(self, observer, name, flags):
        self._observer = observer
        self._path = Path(name.filename() if isinstance(name, apsw.URIFilename) else name)
        # SQLite's own VFS syncs the folder with the first sync of a journal that it may have created.
        self._syncs_folder = bool(flags[0] & (apsw.SQLITE_OPEN_WAL | apsw.SQLITE_OPEN_MAIN_JOURNAL))
        is_new = not self._path.exists()
        super().__init__("unix", name, flags)
        if is_new:
            observer.after(Call("create", self._path))

    def excepthook(self, *_):
        """Injected errors need no report."""

    def _do(self, call, function, *arguments):
        try:
            self._observer.before(call)
        except OSError as error:
            raise (apsw.FullError if error.errno == errno.ENOSPC else apsw.IOError)(error.strerror) from None
        function(*arguments)
        self._observer.after(call)

    def xWrite(self, data, offset):
        self._do(Call("write", self._path, (offset, bytes(data))), super().xWrite, data, offset)

    def xTruncate(self, size):
        self._do(Call("truncate", self._path, size), super().xTruncate, size)

    def xSync(self, _flags):
        self._do(
            Call("sync", self._path, "sqlite:wal" if self._path.name.endswith("-wal") else "sqlite:db"), int
        )
        if self._syncs_folder:
            self._syncs_folder = False
            self._observer.after(Call("sync", self._path.parent, "sqlite:folder"))


class _Vfs(apsw.VFS):
    def __init__(self, observer):
        self._observer = observer
        super().__init__("seam", "unix", makedefault=True)

    def xOpen(self, name, flags):
        return _SqliteFile(self._observer, name, flags)

    def xDelete(self, name, sync_folder):
        super().xDelete(name, sync_folder)
        self._observer.after(Call("unlink", Path(name)))


@contextlib.contextmanager
def observed(observer):
    """Stores must be opened and closed inside. Syncs are reported and not carried out: no real cut follows."""
    vfs, stand_in = _Vfs(observer), _Os(observer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk, "os", stand_in)
        patch.setattr(disk, "sync", stand_in.sync)
        try:
            yield observer
        finally:
            vfs.unregister()
            apsw.set_default_vfs("unix")
