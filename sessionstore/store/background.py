"""Saves that their caller does not wait for. One thread makes them, in the order of their calls."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from sessionstore.errors import StoreError
from sessionstore.store.results import Saved
from sessionstore.store.save import SaveRequest

log = logging.getLogger(__name__)

MAX_WAITING = 64
"""Each holds on to its arrays, so a caller that is further ahead of the disk waits."""
_TELLING = "sessionstore-callbacks"


class BackgroundSaves:
    """A second thread ends the futures, so that a callback can wait for other saves like any caller."""

    def __init__(self, save: Callable[[SaveRequest], Saved]) -> None:
        self._save, self._pid = save, os.getpid()
        self._saving = ThreadPoolExecutor(1, "sessionstore-save")
        self._telling = ThreadPoolExecutor(1, _TELLING)
        self._waiting: dict[Future[Saved], SaveRequest] = {}
        self._changed = threading.Condition()

    def add(self, request: SaveRequest) -> Future[Saved]:
        future = Future[Saved]()
        with self._changed:
            self._changed.wait_for(lambda: len(self._waiting) < MAX_WAITING)
            try:
                self._saving.submit(self._make, future, request)
            except RuntimeError:
                raise StoreError("the store is closed") from None
            self._waiting[future] = request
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
                self._changed.wait_for(lambda: self._waiting.keys().isdisjoint(earlier))

    def close(self) -> None:
        self._saving.shutdown()
        self._telling.shutdown(wait=not threading.current_thread().name.startswith(_TELLING))

    def _make(self, future: Future[Saved], request: SaveRequest) -> None:
        tell: Callable[[], None] | None = None
        if future.set_running_or_notify_cancel():
            try:
                tell = partial(future.set_result, self._save(request))
            except Exception as error:
                log.warning("a save in the background has failed: %s", error)
                tell = partial(future.set_exception, error)
        with self._changed:
            del self._waiting[future]
            self._changed.notify_all()
        if tell:
            try:
                self._telling.submit(tell)
            except RuntimeError:  # Python is exiting.
                tell()
