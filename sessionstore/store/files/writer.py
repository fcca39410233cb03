"""Write payload files durably, commit them, and remove those that no commit names.

A writer holds a locked, synced marker file, and its id starts the names of its payloads. A marker that nobody holds
therefore names the files that a crash has left behind, and a held one protects a live writer's.
"""

import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import xxhash

from sessionstore.store import tokens
from sessionstore.store.catalogue import ledger
from sessionstore.store.catalogue.database import DISK_ERRORS, Db
from sessionstore.store.catalogue.pool import Catalogue
from sessionstore.store.files import disk
from sessionstore.store.files.layout import Draft, File, Written
from sessionstore.store.files.rows import BATCH_BYTES
from sessionstore.store.files.threads import Threads

log = logging.getLogger(__name__)

PAYLOADS = "payloads"
WRITERS = "writers"
_FOLDERS = 256
_FILES_BEFORE_NEXT_FOLDER = 256


class Staging:
    """The files of one change, from their writing to the commit that names them."""

    def __init__(self, writer: "Writer") -> None:
        self._writer = writer
        self._paths: set[str] = set()
        self._offered = False

    def write(self, drafts: Sequence[Draft]) -> list[Written]:
        """The files are synced when this returns, and so is their folder."""
        writer = self._writer
        paths = writer.new_paths(len(drafts))
        self._paths.update(paths)
        jobs = list(zip(paths, drafts, strict=True))
        written = writer.threads.each(self._write_file, jobs, size=sum(draft.size for draft in drafts))
        disk.sync_folder((writer.root / paths[0]).parent)
        return written

    def _write_file(self, job: tuple[str, Draft]) -> Written:
        path, draft = job
        checksum = xxhash.xxh3_128()
        batch: disk.Buffers = []
        offset = waiting = 0
        with disk.closing(disk.create(self._writer.root / path)) as descriptor:
            for chunk in itertools.chain([memoryview(draft.head)], draft.chunks):
                checksum.update(chunk)
                batch.append(chunk)
                waiting += len(chunk)
                if waiting >= BATCH_BYTES:
                    offset = disk.write(descriptor, batch, offset)
                    batch, waiting = [], 0
            size = disk.write(descriptor, [*batch, memoryview(checksum.digest())], offset)
            disk.sync(descriptor)
        file = File(path, tokens.count(draft.place.tokens), size, checksum.digest(), draft.codec)
        return Written(draft.place, file, draft.token_hash)

    @contextlib.contextmanager
    def commit(self) -> Iterator[tuple[Db, list[File]]]:
        """A write transaction, and a list for the files that it puts into the tree."""
        used: list[File] = []
        with self._writer.catalogue.write() as db:
            yield db, used
            if used:
                self._offered = True
                ledger.note_written(db, sum(file.size for file in used))
        paths = {file.path for file in used}
        self._paths -= paths
        self._writer.uncommitted -= paths

    def abandon_unused(self) -> None:
        if not self._paths:
            return
        try:
            if self._offered:
                self._writer.discard(list(self._paths))
            else:
                unlink_durably(self._writer.root, self._paths)
                self._writer.uncommitted -= self._paths
        except DISK_ERRORS as error:
            log.warning("unused files stay until the store is next opened: %s", error)


class Writer:
    """One opening of a store, whose id keeps the names of its files apart from those of others."""

    def __init__(self, root: Path, catalogue: Catalogue, threads: Threads) -> None:
        self.root, self.catalogue, self.threads = root, catalogue, threads
        self._lock = threading.Lock()
        self._marker: int | None = None
        self._id = ""
        self._serial = 0
        self._folder: str | None = None
        self._files_in_folder = 0
        self.uncommitted: set[str] = set()
        """Paths handed out and neither committed nor known to be gone."""

    @contextlib.contextmanager
    def staging(self) -> Iterator[Staging]:
        """New files. Those that no committed row names when the block ends are removed."""
        staging = Staging(self)
        try:
            yield staging
        finally:
            staging.abandon_unused()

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

    def empty_trash(self) -> None:
        with self.catalogue.read() as db:
            paths = ledger.trash(db)
        if paths:
            unlink_durably(self.root, paths)
            self.uncommitted.difference_update(paths)
            self.catalogue.note(lambda db: ledger.forget_trash(db, paths))

    def discard(self, paths: Sequence[str]) -> None:
        """Remove files that a failed or interrupted commit may have named.

        Such a commit can still surface from the WAL after a power cut. A later synced one rules that out.
        """
        with self.catalogue.write() as db:
            ledger.tick(db)
            ledger.trash_unless_used(db, paths)
        self.uncommitted.difference_update(paths)
        self.empty_trash()

    def close(self) -> None:
        """The marker stays if any file is unaccounted for; the next open then reclaims it."""
        if self._marker is not None:
            with disk.closing(self._marker), contextlib.suppress(OSError):
                if not self.uncommitted:
                    disk.unlink(self.root / WRITERS / self._id)
            self._marker = None

    def _place_marker(self) -> int:
        disk.make_folder(self.root / WRITERS)
        disk.make_folder(self.root / PAYLOADS)
        disk.sync_folder(self.root)
        while True:
            self._id = os.urandom(8).hex()
            path = self.root / WRITERS / self._id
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
        disk.make_folder(self.root / folder)
        # An existing folder is synced too, since its maker may have died before doing so.
        disk.sync_folder(self.root / PAYLOADS)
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
