"""Send and receive on two threads of their own, so that a long upload holds no news back."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from sessionstore.errors import StoreError
from sessionstore.remote.changes import Changes
from sessionstore.remote.link import Link
from sessionstore.store.catalogue import remote_log
from sessionstore.store.files.opened import Folder

log = logging.getLogger(__name__)

CATCH_UP_SECONDS = 0.5
FIRST_ROUND_SECONDS = 2.0
_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS, _BUSY_FOR_SECONDS = 2, 15, 120
_RETRY_SECONDS = 5
_LOOK_SECONDS = 1  # Other processes change the store too.


class Background:
    def __init__(self, folder: Folder, link: Link) -> None:
        self._folder, self._link = folder, link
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
        if self._link.is_current and self._link.log.knows_others:
            with self._progress:
                self._asked = asked = self._asked + 1
                self._has_question.set()
                self._progress.wait_for(lambda: self._answered >= asked, CATCH_UP_SECONDS)

    def stop(self, seconds: float) -> None:
        """Send what waits for at most so long. The link is closed after it."""
        self._stopping.set()
        self._has_change.set()
        self._has_question.set()
        self._threads[1].join(seconds)
        self._link.close()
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
                self._attempt(lambda: self._link.receive(quickly=True))
            with self._progress:
                self._answered = asked
                self._progress.notify_all()
            self._has_question.wait(_LOOK_SECONDS)

    def _receive_all(self) -> None:
        self._link.receive()
        if not self._has_work():  # Otherwise the sender knows better whether all is well.
            self._link.require_all_read()

    def _send(self) -> None:
        # An empty entry tells the others whom to ask before their next turn.
        has_greeted = False
        while True:
            is_last = self._stopping.is_set()
            self._has_change.clear()
            is_through = (has_greeted and not self._has_work()) or self._attempt(self._link.send)
            if is_last:
                return
            if is_through and not has_greeted:
                has_greeted = self._attempt(lambda: self._link.log.append(Changes()))
            (self._has_change if is_through else self._stopping).wait(
                _LOOK_SECONDS if is_through else _RETRY_SECONDS
            )

    def _has_work(self) -> bool:
        with contextlib.suppress(StoreError), self._folder.reading() as db:
            return remote_log.has_work(db) or self._link.has_losses_to_report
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
