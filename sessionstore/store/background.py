"""Saves that their caller does not wait for. One thread makes them, in the order of their calls."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from sessionstore.errors import StoreError
from sessionstore.store.results import Saved
from sessionstore.store.save import SaveRequest

log = logging.getLogger(__name__)

MAX_WAITING = 64
"""Each holds on to its arrays, so a caller that is further ahead of the disk waits."""


class BackgroundSaves:
    def __init__(self, save: Callable[[SaveRequest], Saved]) -> None:
        self._save, self._pid = save, os.getpid()
        self._thread = ThreadPoolExecutor(1, "sessionstore-save", self._note_thread)
        self._thread_id: int | None = None
        self._waiting: dict[Future[Saved], SaveRequest] = {}
        self._changed = threading.Condition()

    def add(self, request: SaveRequest) -> Future[Saved]:
        with self._changed:
            self._wait_for(lambda: len(self._waiting) < MAX_WAITING)
            try:
                future = self._thread.submit(self._save, request)
            except RuntimeError:
                raise StoreError("the store is closed") from None
            self._waiting[future] = request
            future.add_done_callback(self._forget)
        return future

    def finish(self, user: str | None = None, session: str | None = None) -> None:
        """Wait for the saves so far, or for those of one user or one session, so that a call comes after them."""
        if self._waiting and self._pid == os.getpid():
            with self._changed:
                earlier = [
                    future
                    for future, request in self._waiting.items()
                    if user in (None, request.user) and session in (None, request.session)
                ]
                self._wait_for(lambda: self._waiting.keys().isdisjoint(earlier))

    def close(self) -> None:
        self._thread.shutdown(wait=threading.get_ident() != self._thread_id)

    def _wait_for(self, is_ready: Callable[[], bool]) -> None:
        """A future's callback runs on the saving thread, which cannot wait for itself."""
        if threading.get_ident() != self._thread_id:
            self._changed.wait_for(is_ready)

    def _note_thread(self) -> None:
        self._thread_id = threading.get_ident()

    def _forget(self, future: Future[Saved]) -> None:
        if not future.cancelled() and (error := future.exception()):
            log.warning("a save in the background has failed: %s", error)
        with self._changed:
            del self._waiting[future]
            self._changed.notify_all()
