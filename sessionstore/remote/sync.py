"""The order in which a store receives and sends, and the threads that do so in the background."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from sessionstore.common.units import plural
from sessionstore.errors import RemoteError, StoreError
from sessionstore.remote import fetch_state, merging, pruning, receive_sessions, send_sessions, send_state
from sessionstore.remote.log import Changes, Log, take_inventory
from sessionstore.remote.vault import Vault
from sessionstore.store import eviction, removal
from sessionstore.store.catalogue import ledger, remote_log, remote_state, replicas
from sessionstore.store.catalogue.remote_log import Settings
from sessionstore.store.catalogue.remote_state import Fate
from sessionstore.store.files import disk
from sessionstore.store.files.folder import Folder
from sessionstore.store.geometry import Geometry
from sessionstore.store.results import Removed

log = logging.getLogger(__name__)

_LOCK_FILE = "remote.lock"

CATCH_UP_SECONDS = 0.5
FIRST_ROUND_SECONDS = 2.0
_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS, _BUSY_FOR_SECONDS = 2, 15, 120
_RETRY_SECONDS = 5
_LOOK_SECONDS = 1  # Other processes change the store too.


class Syncer:
    """An open store's work with its remote."""

    def __init__(self, folder: Folder, settings: Settings) -> None:
        self._folder, self.settings = folder, settings
        self._vault, self._pace, self._hashes = Vault(settings), fetch_state.Pace(), send_state.Hashes()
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
        return fetch_state.fetch(self._folder, self._vault, self._pace, geometry, ids, user, tokens_a_second)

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
                    merging.reconcile(db, (replica.conversation for replica in salvaged))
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
                            merging.set_apart(db, replica)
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
            if not send_state.send_some(folder, vault, log, self._hashes):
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
        while send_sessions.send_some(self._folder, self._vault, self.log):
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
                given_up = [*self._unreadable, *receive_sessions.salvage(folder, vault)] if unreadable else []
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
            take_inventory(self._folder, self._vault)
        return unread + self._take_sessions()

    def _take_sessions(self) -> list[str]:
        folder = self._folder
        unreadable = receive_sessions.receive(folder, self._vault)
        with folder.catalogue.read() as db:
            is_unfinished, totals = removal.is_unfinished(db), ledger.totals(db)
        if is_unfinished or (totals.max_sessions is not None and totals.entries > totals.max_sessions):
            removal.finish(folder)
            eviction.keep_limits(folder, [])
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


class Background:
    """Sends and receives on two threads of their own, so that a long upload holds no news back."""

    def __init__(self, folder: Folder, syncer: Syncer) -> None:
        self._folder, self._syncer = folder, syncer
        self._has_change, self._has_question, self._stopping = (threading.Event() for _ in range(3))
        self._progress = threading.Condition()
        self._asked = self._answered = 0
        self._received_at: float | None = None
        self._used_at = time.monotonic()
        self._error = ""
        self._threads = [
            threading.Thread(target=work, name="sessionstore-remote", daemon=True)
            for work in (self._receive, self._send)
        ]
        for thread in self._threads:
            thread.start()
        with self._progress:
            self._progress.wait_for(lambda: self._received_at is not None, FIRST_ROUND_SECONDS)

    def note_change(self) -> None:
        self._has_change.set()

    def catch_up(self) -> None:
        """Before a turn, whose last turn may have been on another board a moment ago."""
        self._used_at = time.monotonic()
        if self._syncer.is_current and self._syncer.log.knows_others:
            with self._progress:
                self._asked = asked = self._asked + 1
                self._has_question.set()
                self._progress.wait_for(lambda: self._answered >= asked, CATCH_UP_SECONDS)

    def stop(self, seconds: float) -> None:
        """Send what waits for at most so long. The syncer is closed after it."""
        self._stopping.set()
        self._has_change.set()
        self._has_question.set()
        self._threads[1].join(seconds)
        self._syncer.close()
        for thread in self._threads:
            thread.join()

    def _receive(self) -> None:
        while not self._stopping.is_set():
            self._has_question.clear()
            asked, now = self._asked, time.monotonic()
            pause = _BUSY_POLL_SECONDS if now < self._used_at + _BUSY_FOR_SECONDS else _IDLE_POLL_SECONDS
            if self._received_at is None or now >= self._received_at + pause:
                self._attempt(self._receive_all)
                self._received_at = time.monotonic()
            elif asked > self._answered:
                self._attempt(lambda: self._syncer.receive(quickly=True))
            with self._progress:
                self._answered = asked
                self._progress.notify_all()
            self._has_question.wait(_LOOK_SECONDS)

    def _receive_all(self) -> None:
        self._syncer.receive()
        if not self._has_work():  # Otherwise the sender knows better whether all is well.
            self._syncer.require_all_read()

    def _send(self) -> None:
        # An empty entry tells the others whom to ask before their next turn.
        has_greeted = False
        while True:
            is_last = self._stopping.is_set()
            self._has_change.clear()
            is_through = (has_greeted and not self._has_work()) or self._attempt(self._syncer.send)
            if is_last:
                return
            if is_through and not has_greeted:
                has_greeted = self._attempt(lambda: self._syncer.log.append(Changes()))
            (self._has_change if is_through else self._stopping).wait(
                _LOOK_SECONDS if is_through else _RETRY_SECONDS
            )

    def _has_work(self) -> bool:
        with contextlib.suppress(StoreError), self._folder.reading() as db:
            return remote_log.has_work(db) or self._syncer.has_losses_to_report
        return False

    def _attempt(self, work: Callable[[], object]) -> bool:
        try:
            with self._folder.doing("sync"):
                work()
        except StoreError as error:
            if str(error) != self._error and not self._stopping.is_set():
                log.warning("%s", error)
            self._error = str(error)
            return False
        return True
