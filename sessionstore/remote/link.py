"""An open store's work with its remote: the order in which it receives and sends."""

import contextlib
import threading
import time
from collections.abc import Iterator

from sessionstore.common.units import plural
from sessionstore.errors import RemoteError
from sessionstore.remote import (
    assembling,
    conversations,
    fetching,
    inventory,
    pruning,
    transcripts,
    uploading,
)
from sessionstore.remote.changes import Changes
from sessionstore.remote.log import Log
from sessionstore.remote.vault import Vault
from sessionstore.store import copies, removal, retention
from sessionstore.store.catalogue import ledger, remote_log, remote_state, replicas
from sessionstore.store.catalogue.remote_log import Settings
from sessionstore.store.catalogue.remote_state import Fate
from sessionstore.store.files import disk
from sessionstore.store.files.opened import Folder
from sessionstore.store.geometry import Geometry
from sessionstore.store.results import Removed

_LOCK_FILE = "remote.lock"


class Link:
    def __init__(self, folder: Folder, settings: Settings) -> None:
        self._folder, self.settings = folder, settings
        self._vault, self._pace, self._hashes = Vault(settings), fetching.Pace(), uploading.Hashes()
        self.log = Log(folder, self._vault)
        self._receiving, self._closed = threading.Lock(), threading.Event()
        self._unreadable: list[str] = []
        self._reported: dict[str, str] = {}
        """The entry in which each of those was reported."""
        self.is_current = False
        """Whether the last round went through. If not, a board receives before it sends."""

    @property
    def has_losses_to_report(self) -> bool:
        return any(name not in self._reported for name in self._unreadable)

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
            with self._folder.catalogue.read() as db:
                salvaged = replicas.salvaged(db)
            if salvaged:
                with self._folder.catalogue.write() as db:
                    conversations.reconcile(db, (replica.conversation for replica in salvaged))
            unreadable = self._receive_once()
            if not set(unreadable) <= set(self._unreadable):
                # They may just have been replaced. If not, the objects may tell what the log no longer does.
                with self._folder.catalogue.write() as db:
                    remote_log.ask_for_inventory(db)
                unreadable = self._receive_once()
            if salvaged:
                with self._folder.catalogue.write() as db:
                    for replica in replicas.salvaged(db):
                        if replica.id in {each.id for each in salvaged}:
                            copies.set_apart(db, replica)
            self._unreadable = unreadable
            self.is_current = True

    def send(self) -> None:
        with self._sending_alone(), self._noting_failure():
            self._send()

    def _send(self) -> None:
        """Transcripts and deletes go first, also when they come up while state is being sent."""
        folder, vault, log = self._folder, self._vault, self.log
        self._receive_if_unsure()
        self._report_losses()
        pruning.empty_trash(folder, vault)  # A full remote needs the room.
        written_before = log.last_written
        while True:
            self._send_transcripts()
            if not uploading.send_some(folder, vault, log, self._hashes):
                break
        log.compact_if_due(has_appended=log.last_written != written_before)
        pruning.empty_trash(folder, vault)

    def _report_losses(self) -> None:
        """A snapshot does not repeat a report, so one that has left the log is made again."""
        if not self._unreadable:
            return
        with self._folder.catalogue.read() as db:
            merged = remote_log.merged(db)
        self._reported = {name: entry for name, entry in self._reported.items() if entry in merged}
        if lost := [name for name in self._unreadable if name not in self._reported]:
            self.log.append(Changes(lost=lost))
            self._reported |= dict.fromkeys(lost, self.log.last_written)

    def _send_transcripts(self) -> None:
        self._receive_if_unsure()
        while transcripts.send_some(self._folder, self._vault, self.log):
            self._receive_if_unsure()
        pruning.remove_unneeded(self._folder, self.log)
        pruning.empty_trash(self._folder, self._vault)

    def _receive_if_unsure(self) -> None:
        with self._folder.catalogue.read() as db:
            was_cut_off = any(remote_log.trash(db).values())
            is_unsure = was_cut_off or remote_log.needs_inventory(db) or replicas.salvaged(db)
        if is_unsure or not self.is_current:
            self.receive()

    def require_all_read(self) -> None:
        error = ""
        if self._unreadable:
            error = (
                f"{plural(len(self._unreadable), 'object')} of the remote, such as {self._unreadable[0]}, cannot be "
                "read; a board that has the contents sends them again when it next syncs, and if none has, "
                "`sessionstore remote prune --unreadable` keeps all that can be read and gives up the rest"
            )
        self._note(error)
        if error:
            raise RemoteError(error)

    def prune(self, max_bytes: int | None, older_than: float | None, *, unreadable: bool) -> Removed:
        """It deletes state before it writes, since the remote may be full."""
        folder, vault = self._folder, self._vault
        with self._sending_alone(), self._noting_failure():
            with folder.catalogue.write() as db:
                remote_log.ask_for_inventory(db)
            self.receive()
            with folder.catalogue.write() as db:
                chosen = pruning.choose(db, max_bytes, older_than)
                remote_state.set_fate(db, [record.object for record in chosen], Fate.GOES)
                remote_log.add_trash(db, [record.object for record in chosen])
            pruning.empty_trash(folder, vault)
            with self._receiving:
                given_up = [*self._unreadable, *assembling.salvage(folder, vault)] if unreadable else []
            self._send_transcripts()
            if given_up:
                self.log.append(Changes(removed=given_up))
                pruning.empty_trash(folder, vault)
                self.receive()
                self._send_transcripts()
            pruning.trash_orphans(folder, vault, self.log, all_state=unreadable)
            pruning.empty_trash(folder, vault)
        return Removed(
            len(chosen), sum(r.stop - r.start for r in chosen), sum(record.size for record in chosen)
        )

    def _receive_once(self) -> list[str]:
        """Returns the objects that cannot be read."""
        unread = self.log.receive()
        with self._folder.catalogue.read() as db:
            needs_inventory = remote_log.needs_inventory(db)
        if needs_inventory:
            inventory.take(self._folder, self._vault)
        return unread + self._take_sessions()

    def _take_sessions(self) -> list[str]:
        folder = self._folder
        unreadable = assembling.receive(folder, self._vault)
        with folder.catalogue.read() as db:
            is_unfinished, totals = removal.is_unfinished(db), ledger.totals(db)
        if is_unfinished or (totals.max_sessions is not None and totals.entries > totals.max_sessions):
            removal.finish(folder)
            retention.keep_limits(folder, [])
        return unreadable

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
