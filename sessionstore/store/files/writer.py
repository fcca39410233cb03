"""Name payload files so that whatever a crash leaves behind can be found.

A writer holds a locked, synced marker file, and its id starts the names of its payloads. A marker
that nobody holds therefore names a dead writer's files, and a held one protects a live writer's.
"""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from sessionstore.store.files import disk

PAYLOADS = "payloads"
WRITERS = "writers"
_FOLDERS = 256
_FILES_BEFORE_NEXT_FOLDER = 256


class Writer:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._marker: int | None = None
        self._id = ""
        self._serial = 0
        self._folder: str | None = None
        self._files_in_folder = 0
        self.uncommitted: set[str] = set()
        """Paths handed out and neither committed nor known to be gone."""

    def new_paths(self, count: int) -> list[str]:
        """Never-used paths in one folder, so that one sync of it covers them."""
        with self._lock:
            if self._marker is None:
                self._marker = self._place_marker()
            if self._folder is None or self._files_in_folder >= _FILES_BEFORE_NEXT_FOLDER:
                self._folder, self._files_in_folder = self._make_folder(), 0
            serials = range(self._serial, self._serial + count)
            self._serial += count
            self._files_in_folder += count
            paths = [f"{self._folder}/{self._id}-{serial:x}.safetensors" for serial in serials]
            self.uncommitted.update(paths)
            return paths

    def close(self) -> None:
        """The marker stays if any file is unaccounted for; the next open then reclaims it."""
        if self._marker is not None:
            with disk.closing(self._marker), contextlib.suppress(OSError):
                if not self.uncommitted:
                    disk.unlink(self._root / WRITERS / self._id)
            self._marker = None

    def _place_marker(self) -> int:
        disk.make_folder(self._root / WRITERS)
        disk.make_folder(self._root / PAYLOADS)
        disk.sync_folder(self._root)
        while True:
            self._id = os.urandom(8).hex()
            path = self._root / WRITERS / self._id
            with contextlib.ExitStack() as on_failure:
                descriptor = disk.create(path)
                on_failure.callback(disk.close, descriptor)
                # Before the lock is taken, another process may mistake the marker for a dead writer's.
                if disk.try_lock(descriptor, exclusive=True) and disk.exists(path):
                    disk.sync_folder(path.parent)
                    on_failure.pop_all()
                    return descriptor

    def _make_folder(self) -> str:
        folder = f"{PAYLOADS}/{os.urandom(1)[0] % _FOLDERS:02x}"
        disk.make_folder(self._root / folder)
        # An existing folder is synced too, since its maker may have died before doing so.
        disk.sync_folder(self._root / PAYLOADS)
        return folder


def payload_paths(root: Path) -> Iterator[str]:
    for entry in sorted(disk.names(root / PAYLOADS)):
        if disk.is_folder(root / PAYLOADS / entry):
            yield from (f"{PAYLOADS}/{entry}/{name}" for name in disk.names(root / PAYLOADS / entry))
        else:
            yield f"{PAYLOADS}/{entry}"


def writer_of(path: str) -> str:
    return path.rpartition("/")[2].partition("-")[0]


def unlink_durably(root: Path, paths: Iterable[str]) -> None:
    folders = set()
    for path in paths:
        disk.unlink(root / path)
        folders.add((root / path).parent)
    for folder in folders:
        if disk.exists(folder):
            disk.sync_folder(folder)


@contextlib.contextmanager
def dead_writers(root: Path) -> Iterator[set[str]]:
    """The ids of writers that ended without closing. Their markers stay locked inside the block."""
    dead = set()
    with contextlib.ExitStack() as held:
        for name in disk.names(root / WRITERS):
            with contextlib.suppress(FileNotFoundError):
                descriptor = held.enter_context(disk.closing(disk.open_existing(root / WRITERS / name)))
                if disk.try_lock(descriptor, exclusive=True):
                    dead.add(name)
        yield dead
