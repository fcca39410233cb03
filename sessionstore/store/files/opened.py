"""An open store folder: its lock, catalogue, writer and I/O threads. Every operation works on one."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from sessionstore.errors import CatalogueDamaged, StoreError
from sessionstore.store import tokens
from sessionstore.store.catalogue import connections, ledger, schema
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.catalogue.pool import Catalogue
from sessionstore.store.catalogue.segments import Written
from sessionstore.store.files import checkpoints, disk, layout, reserve, writer, writing
from sessionstore.store.files.failures import DISK_ERRORS, explained
from sessionstore.store.files.layout import File, Place
from sessionstore.store.files.rows import Rows
from sessionstore.store.files.threads import Threads
from sessionstore.store.geometry import State

log = logging.getLogger(__name__)

Outcome = TypeVar("Outcome")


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
        with contextlib.ExitStack() as opened:
            lock = opened.enter_context(disk.closing(disk.open_existing(root)))
            _await_catalogue(root, lock, create=create)
            path = root / connections.FILE_NAME
            # Opening it for writing takes some room, and on a full disk the reserve is only for making more.
            read_only = not (disk.is_writable(root) and disk.is_writable(path)) or reserve.is_disk_full(root)
            self.catalogue = Catalogue(path, read_only=read_only)
            opened.callback(self.catalogue.close)
            self.writer = opened.enter_context(contextlib.closing(writer.Writer(root)))
            self.threads = opened.enter_context(contextlib.closing(Threads()))
            self.close = opened.pop_all().close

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

    @contextlib.contextmanager
    def staging(self) -> Iterator["Staging"]:
        """New files. Those that no committed row names when the block ends are removed."""
        staging = Staging(self)
        try:
            yield staging
        finally:
            staging.abandon_unused()

    def empty_trash(self) -> None:
        with self.catalogue.read() as db:
            paths = ledger.trash(db)
        if paths:
            writer.unlink_durably(self.root, paths)
            self.writer.uncommitted.difference_update(paths)
            self.catalogue.note(lambda db: ledger.forget_trash(db, paths))

    def discard_files(self, paths: Sequence[str]) -> None:
        """Remove files that a failed or interrupted commit may have named.

        Such a commit can still surface from the WAL after a power cut. A later synced one rules that out.
        """
        with self.catalogue.write() as db:
            ledger.tick(db)
            ledger.trash_unless_used(db, paths)
        self.writer.uncommitted.difference_update(paths)
        self.empty_trash()


class Staging:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._paths: set[str] = set()
        self._offered = False

    def write(
        self, ids: bytes, owner: str, spans: Sequence[tuple[int, int]], rows: Rows, codec: str = layout.RAW
    ) -> list[Written]:
        """A file for each ascending span of positions."""
        hashes = tokens.prefix_hashes(ids, [position for span in spans for position in span])

        def write_one(index: int, path: str) -> Written:
            start, stop = spans[index]
            place = Place(rows.geometry, owner, start, hashes[2 * index], tokens.cut(ids, start, stop))
            return Written(
                place, writing.write(self._folder.root, path, place, rows, codec), hashes[2 * index + 1]
            )

        size = sum(stop - start for start, stop in spans) * rows.geometry.bytes_per_token
        return self._write_each(write_one, len(spans), size)

    def write_checkpoints(
        self, placed: Sequence[tuple[checkpoints.Place, State]], codec: str = layout.RAW
    ) -> list[File]:
        def write_one(index: int, path: str) -> File:
            return checkpoints.write(self._folder.root, path, *placed[index], codec)

        size = sum(array.nbytes for _, arrays in placed for array in arrays.values())
        return self._write_each(write_one, len(placed), size)

    def _write_each(self, write_one: Callable[[int, str], Outcome], count: int, size: int) -> list[Outcome]:
        """The files are synced when this returns, and so is their folder."""
        if not count:
            return []
        paths = self._folder.writer.new_paths(count)
        self._paths.update(paths)
        written = self._folder.threads.each(lambda at: write_one(at, paths[at]), range(count), size=size)
        disk.sync_folder((self._folder.root / paths[0]).parent)
        return written

    @contextlib.contextmanager
    def commit(self) -> Iterator[tuple[Db, list[File]]]:
        """A write transaction, and a list for the files that it puts into the tree."""
        used: list[File] = []
        with self._folder.catalogue.write() as db:
            yield db, used
            if used:
                self._offered = True
                ledger.note_written(db, sum(file.size for file in used))
        paths = {file.path for file in used}
        self._paths -= paths
        self._folder.writer.uncommitted -= paths

    def abandon_unused(self) -> None:
        if not self._paths:
            return
        try:
            if self._offered:
                self._folder.discard_files(list(self._paths))
            else:
                writer.unlink_durably(self._folder.root, self._paths)
                self._folder.writer.uncommitted -= self._paths
        except DISK_ERRORS as error:
            log.warning("unused files stay until the store is next opened: %s", error)


def _await_catalogue(root: Path, lock: int, *, create: bool) -> None:
    """Return holding the folder's shared lock, with a catalogue in place.

    Making or replacing one takes the lock alone: racing first opens would get "database is locked",
    and a connection goes on committing into a file that was renamed.
    """
    path = root / connections.FILE_NAME
    deadline = time.monotonic() + connections.WAIT_SECONDS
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
                schema.finish_file(schema.start_file(draft), draft)
                disk.rename(draft, path)
                # Otherwise a power cut could leave only its WAL, which would look like a lost catalogue.
                disk.sync_folder(root)
            continue
        time.sleep(0.005)
    raise StoreError(f"the store at {root} is being repaired by another process; try again when that ends")


def has_lost_catalogue(root: Path) -> bool:
    """Whether a folder without a catalogue shows signs of having had one."""
    leftovers = any(
        name.startswith("catalogue.") and name.endswith(("-wal", ".rebuilt")) for name in disk.names(root)
    )
    return leftovers or next(writer.payload_paths(root), None) is not None
