"""An open store's work with its remote: the order in which it receives and sends."""

import contextlib
import threading
import time
from collections.abc import Iterator

from sessionstore import disk
from sessionstore.catalogue import ledger, remote_log, remote_state
from sessionstore.catalogue.remote_log import Settings
from sessionstore.catalogue.remote_state import Fate
from sessionstore.common.units import plural
from sessionstore.errors import RemoteError
from sessionstore.folder.opened import Folder
from sessionstore.geometry import Geometry
from sessionstore.operations import removal, retention
from sessionstore.remote import fetching, pruning, transcripts, uploading
from sessionstore.remote.changes import Changes
from sessionstore.remote.log import Log
from sessionstore.remote.vault import Vault
from sessionstore.remote.versions import Writer
from sessionstore.results import Removed

_LOCK_FILE = "remote.lock"


class Link:
    def __init__(self, folder: Folder, settings: Settings) -> None:
        self._folder, self.settings = folder, settings
        self._vault, self._writer, self._pace = Vault(settings), Writer(), fetching.Pace()
        self.log = Log(folder, self._vault, self._writer)
        self._receiving, self._closed = threading.Lock(), threading.Event()
        self._unreadable: list[str] = []
        self._reported: set[str] = set()
        self.is_current = False
        """Whether the last round went through. If not, a board receives before it sends."""

    @property
    def has_losses_to_report(self) -> bool:
        return not self._reported.issuperset(self._unreadable)

    def close(self) -> None:
        self._closed.set()
        self._vault.bucket.close()

    def fetch(self, geometry: Geometry, ids: bytes, user: str, tokens_a_second: float) -> int:
        return fetching.fetch(self._folder, self._vault, self._pace, geometry, ids, user, tokens_a_second)

    def sync(self) -> None:
        self.is_current = False
        self.send()
        self.require_all_read()

    def receive(self, *, quickly: bool = False) -> None:
        """`quickly` asks only the boards that were last heard from."""
        with self._receiving, self._noting_failure():
            if not self.is_current:
                self._vault.require_ours()
            elif quickly:
                self.log.catch_up()
                self._take_sessions()
                return
            unread, missing = self.log.receive(), self._take_sessions()
            if missing:  # They may just have been replaced.
                unread, missing = self.log.receive(), self._take_sessions()
            self._unreadable = unread + missing
            self.is_current = True

    def send(self) -> None:
        """Transcripts and deletes go first, also when they come up while state is being sent."""
        folder, vault, log = self._folder, self._vault, self.log
        with self._sending_alone(), self._noting_failure():
            with folder.catalogue.read() as db:
                was_cut_off = any(remote_log.trash(db).values())
            if was_cut_off or not self.is_current:
                self.receive()
            if lost := [name for name in self._unreadable if name not in self._reported]:
                log.append(Changes(lost=lost))
                self._reported.update(lost)
            pruning.empty_trash(folder, vault)  # A full remote needs the room.
            written_before = log.last_written
            while True:
                if not transcripts.send_some(folder, vault, log, self._writer):
                    pruning.remove_doubtful(folder, log)
                    if not uploading.send_some(folder, vault, log):
                        break
            log.compact_if_due(has_appended=log.last_written != written_before)
            pruning.empty_trash(folder, vault)

    def require_all_read(self) -> None:
        error = ""
        if self._unreadable:
            error = (
                f"{plural(len(self._unreadable), 'object')} of the remote, such as {self._unreadable[0]}, cannot be "
                "read; a board that has the contents sends them again when it next syncs"
            )
        self._note(error)
        if error:
            raise RemoteError(error)

    def prune(self, max_bytes: int | None, older_than: float | None, *, unreadable: bool) -> Removed:
        """It deletes before it writes, since the remote may be full."""
        folder = self._folder
        with self._sending_alone(), self._noting_failure():
            self.receive()
            with folder.catalogue.write() as db:
                chosen = pruning.choose(db, max_bytes, older_than)
                remote_state.set_fate(db, [record.object for record in chosen], Fate.GOES)
                remote_log.add_trash(db, [record.object for record in chosen])
            pruning.trash_orphans(folder, self._vault, self.log)
            pruning.empty_trash(folder, self._vault)
            if unreadable and (given_up := self._unreadable):
                self.log.append(Changes(removed=given_up))
                self._unreadable = []
            pruning.remove_doubtful(folder, self.log)
            pruning.empty_trash(folder, self._vault)
        return Removed(
            len(chosen), sum(r.stop - r.start for r in chosen), sum(record.size for record in chosen)
        )

    def _take_sessions(self) -> list[str]:
        """Returns the objects of those that cannot be read."""
        folder = self._folder
        missing = transcripts.receive(folder, self._vault, self._writer)
        with folder.catalogue.read() as db:
            is_unfinished, totals = removal.is_unfinished(db), ledger.totals(db)
        if is_unfinished or (totals.max_sessions is not None and totals.entries > totals.max_sessions):
            removal.finish(folder)
            retention.keep_limits(folder, [])
        return [head.object for head in missing]

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.is_current = False
            if isinstance(error, RemoteError) and not self._closed.is_set():
                self._note(str(error))
            raise

    def _note(self, error: str) -> None:
        self._folder.catalogue.note(lambda db: remote_log.set_error(db, error))

    @contextlib.contextmanager
    def _sending_alone(self) -> Iterator[None]:
        """Otherwise one sender would take for trash what another is about to name."""
        path = self._folder.root / _LOCK_FILE
        with contextlib.suppress(FileExistsError):
            disk.close(disk.create(path))
        with disk.closing(disk.open_existing(path)) as lock:
            while not disk.try_lock(lock, exclusive=True):
                if self._closed.is_set():
                    raise RemoteError("the store was closed or disconnected")
                time.sleep(0.02)
            yield
