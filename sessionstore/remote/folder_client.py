"""Objects as files in a folder that boards share. A put or a delete that has returned survives a power cut."""

import asyncio
import contextlib
import errno
import os
import posixpath
import re
import secrets
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from sessionstore.remote.client import PIECE_BYTES, Progress, Refused, Times
from sessionstore.store.files import disk

Outcome = TypeVar("Outcome")

_MOST_THREADS = 32
"""On a mount that hangs, a thread outlives the call that was given up."""

_STAGED = re.compile(r".*#\d+")
"""The names that obstore stages under. Boards that still use it for folders leave only these out of a listing."""
# The root may hold other people's files too, so a sweep keeps to these.
_OWN_FOLDERS, _OWN_PREFIX = ("log", "snapshots", "deletes", "transcripts", "state"), "sessionstore"
_NAMES_A_STEP = 100
_ABSENT = (FileNotFoundError, NotADirectoryError)


class _FileThreads:
    """Runs calls to a file system that may hang, so that nothing has to wait for them.

    The threads are daemons, since Python waits for an executor's threads when it exits.
    """

    def __init__(self) -> None:
        self._free = asyncio.Semaphore(_MOST_THREADS)

    async def run(self, job: Callable[[Progress], Outcome], progress: Progress = int) -> Outcome:
        """`job` reports its progress to its argument, which stops it if the call has been given up."""
        loop = asyncio.get_running_loop()
        waiting: asyncio.Future[Outcome] = loop.create_future()

        def tell(listener: Callable[..., object], news: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(lambda: waiting.done() or listener(news))

        def step(count: int) -> None:
            if waiting.done():
                raise InterruptedError
            if count:
                tell(progress, count)

        def work() -> None:
            try:
                tell(waiting.set_result, job(step))
            except Exception as error:
                tell(waiting.set_exception, error)
            finally:
                with contextlib.suppress(RuntimeError):
                    loop.call_soon_threadsafe(self._free.release)

        await self._free.acquire()
        threading.Thread(target=work, name="sessionstore-files", daemon=True).start()
        return await waiting


class FolderClient:
    def __init__(self, root: Path) -> None:
        self._root, self._threads = root, _FileThreads()
        self._synced_folders: set[Path] = set()
        self._has_read = False

    async def get(self, name: str, most_bytes: int, progress: Progress) -> bytes | None:
        return await self._threads.run(lambda step: self._get(name, most_bytes, step), progress)

    async def put(self, name: str, data: bytes) -> None:
        await self._threads.run(lambda step: self._put(name, data, step))

    async def delete(self, name: str) -> None:
        await self._threads.run(lambda _: self._delete(name))

    async def listing(self, folder: str, progress: Progress) -> Times:
        return await self._threads.run(
            lambda step: _objects(self._walk(posixpath.join(folder, ""), step)), progress
        )

    async def starting_with(self, prefix: str) -> Times:
        return await self._threads.run(lambda step: _objects(self._walk(prefix, step, deep=False)))

    async def sweep(self, before: float, progress: Progress) -> None:
        await self._threads.run(lambda step: self._sweep(before, step), progress)

    def _get(self, name: str, most_bytes: int, step: Progress) -> bytes | None:
        try:
            with open(self._root / name, "rb", buffering=0) as file:
                self._has_read, pieces = True, []
                if os.fstat(file.fileno()).st_size > most_bytes:
                    return b""
                while piece := file.read(PIECE_BYTES):
                    pieces.append(piece)
                    step(len(piece))
                return b"".join(pieces)
        except (*_ABSENT, IsADirectoryError):
            self._require_root(name)
            return None

    def _put(self, name: str, data: bytes, step: Progress) -> None:
        path = self._root / name
        self._make_folders(name)
        staged = path.with_name(f"{path.name}#{secrets.randbits(63)}")
        try:
            with disk.closing(disk.create_shared(staged)) as descriptor:
                disk.write(descriptor, [memoryview(data)], 0)
                disk.sync(descriptor)
            step(0)  # A put that was given up must not appear long afterwards.
            disk.rename(staged, path)
        except BaseException:
            with contextlib.suppress(OSError):
                disk.unlink(staged)
            raise
        _sync_folder(path.parent)

    def _make_folders(self, name: str) -> None:
        """Those that are there are synced once too, since their maker may not have got that far."""
        folder = self._root
        for part in name.split("/")[:-1]:
            folder /= part
            if not disk.exists(folder):
                self._require_root(name)
                self._synced_folders.discard(folder)
                disk.make_shared_folder(folder)
            if folder not in self._synced_folders:
                _sync_folder(folder.parent)
                self._synced_folders.add(folder)

    def _delete(self, name: str) -> None:
        path = self._root / name
        try:
            disk.unlink_existing(path)
        except _ABSENT:
            self._require_root(name)
        else:
            _sync_folder(path.parent)

    def _sweep(self, before: float, step: Progress) -> None:
        for prefix in (_OWN_PREFIX, *(f"{folder}/" for folder in _OWN_FOLDERS)):
            for name, written_at in list(self._walk(prefix, step, deep=False)):
                if _STAGED.fullmatch(name) and written_at < before:
                    disk.unlink(self._root / name)
                    step(1)

    def _walk(self, prefix: str, step: Progress, *, deep: bool = True) -> Iterator[tuple[str, float]]:
        folder = prefix.rpartition("/")[0]
        try:
            entries = os.scandir(self._root / folder)
        except _ABSENT:
            self._require_root(prefix)
            return
        with entries:
            for count, entry in enumerate(entries, 1):
                if count % _NAMES_A_STEP == 0:
                    step(_NAMES_A_STEP)
                name = posixpath.join(folder, entry.name)
                with contextlib.suppress(FileNotFoundError):  # Another board has just deleted it.
                    if entry.is_file() and name.startswith(prefix):
                        yield name, entry.stat().st_mtime
                    elif deep and entry.is_dir():
                        yield from self._walk(f"{name}/", step)

    def _require_root(self, missing: str) -> None:
        """A share that is unmounted leaves no root or an empty one. That must not pass for lost objects."""
        with os.scandir(self._root) as entries:
            if self._has_read and "/" in missing and not any(entries):
                raise Refused(f"there is no remote at {self._root} any more; is it mounted?")


def _objects(files: Iterator[tuple[str, float]]) -> Times:
    return {name: written_at for name, written_at in files if not _STAGED.fullmatch(name)}


def _sync_folder(path: Path) -> None:
    try:
        disk.sync_folder(path)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some shares have no such call, and leave it to their server.
            raise
