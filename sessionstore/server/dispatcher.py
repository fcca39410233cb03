"""Run each turn on a thread of its own: how many are let in, one at a time on a session, and how they end."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from sessionstore import Removed, Store, StoreError
from sessionstore.conversation.events import Accepted, Event
from sessionstore.runtime import turn, warming
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.requests import Policy, Reply, Request
from sessionstore.server.errors import Refusal, refusal_of
from sessionstore.server.metrics import Metrics

log = logging.getLogger(__name__)

MAX_TURNS = 64
MAX_TURNS_OF_A_USER = 16
_GRACE_SECONDS = 10
_WATCH_SECONDS = 1
_IDLE_SECONDS = 5  # An agent leaves shorter gaps between its requests.


@dataclass(eq=False)
class RunningTurn:
    request: Request
    has_valid_key: Callable[[], bool]
    events: asyncio.Queue[Event | Reply | Refusal] = field(default_factory=asyncio.Queue)
    """The last is a Reply or a Refusal."""

    @property
    def session(self) -> tuple[str, str] | None:
        return (self.request.user, self.request.session.name) if self.request.session else None

    def require_valid_key(self) -> None:
        if not self.has_valid_key():
            raise Refusal(401, "invalid_api_key", "this key is no longer valid")


class Dispatcher:
    def __init__(self, backend: Backend, store: Store | None, metrics: Metrics) -> None:
        self._backend, self._store = backend, store
        self._metrics = metrics
        self._threads = ThreadPoolExecutor(MAX_TURNS, "sessionstore-turn")
        self._running: dict[RunningTurn, asyncio.Task[None]] = {}
        self._session_locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._to_preload: dict[str, str] = {}
        self._closing = False
        self._busy_at = -math.inf
        self._renewal, self._stop_renewal = asyncio.Lock(), threading.Event()
        metrics.queue.set_function(lambda: len(self._running))

    def __len__(self) -> int:
        return len(self._running)

    def start(self, request: Request, has_valid_key: Callable[[], bool]) -> RunningTurn:
        """It runs as a task of its own, so that its work is saved also when its client has gone."""
        if self._closing:
            raise _shutting_down()
        own = sum(other.request.user == request.user for other in self._running)
        if len(self) >= MAX_TURNS or own >= MAX_TURNS_OF_A_USER:
            limits = f"{MAX_TURNS} requests at once, and {MAX_TURNS_OF_A_USER} from one user"
            raise Refusal(429, "queue_full", f"the server takes {limits}; try again shortly")
        self._stop_renewal.set()
        running = RunningTurn(request, has_valid_key)
        self._running[running] = asyncio.create_task(self._run(running))
        return running

    def session_lock(self, user: str, name: str) -> asyncio.Lock:
        return self._session_locks.setdefault((user, name), asyncio.Lock())

    async def stop(self, user: str, name: str) -> None:
        """It returns once the reply so far is saved."""
        async with self._stopped(user, name):
            pass

    def _stopped(self, user: str, name: str) -> asyncio.Lock:
        self._cancel(lambda running: running.session == (user, name))
        return self.session_lock(user, name)

    async def preload(self, store: Store, user: str, name: str) -> None:
        """A user loads one session at a time. Of those that they open meanwhile, only the last is loaded."""
        is_loading, self._to_preload[user] = user in self._to_preload, name
        if is_loading:
            return
        try:
            while wanted := self._to_preload[user]:
                self._to_preload[user] = ""
                if not (lock := self.session_lock(user, wanted)).locked():
                    async with lock:
                        await asyncio.to_thread(warming.preload, self._backend, store, user, wanted)
        finally:
            del self._to_preload[user]

    async def erase(self, store: Store, user: str, name: str, revision: int | None = None) -> Removed:
        """Stop the session's turn, and delete the session with all that the turn has saved.

        A `revision` must be the session's when the request arrives, so the stopped turn does not count.
        """
        is_running = revision is not None and self.session_lock(user, name).locked()
        if is_running and (await asyncio.to_thread(store.session, name, user=user)).revision == revision:
            revision = None
        async with self._stopped(user, name):
            removed = await asyncio.to_thread(store.delete, name, user=user, if_revision=revision)
        await self.forget_deleted()
        return removed

    async def forget_deleted(self) -> None:
        await asyncio.to_thread(self._backend.slots.forget_deleted)

    async def watch_store(self) -> None:
        """Notice what other processes do: deletes, keys that are taken away, and a remote that is connected."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            self._cancel(lambda running: not running.has_valid_key())
            await self.forget_deleted()
            if self._store:
                await asyncio.to_thread(self._store.remote.refresh)

    async def renew_preambles(self, policy: Policy) -> None:
        """Once a day, while nobody is waiting. Any request interrupts it, and it then goes on later."""
        renewed_for = None
        while self._store and not self._closing:
            is_idle = not self._running and time.monotonic() - self._busy_at > _IDLE_SECONDS
            if is_idle and renewed_for != (today := policy.today):
                self._stop_renewal = stop = threading.Event()
                try:
                    async with self._renewal:
                        await asyncio.to_thread(warming.renew, self._backend, self._store, today, stop)
                except StoreError as error:  # The day's first request then computes it.
                    log.warning("a warmed preamble was not renewed: %s", error)
                renewed_for = None if stop.is_set() else today
            await asyncio.sleep(_WATCH_SECONDS)

    def _cancel(self, is_unwanted: Callable[[RunningTurn], object]) -> None:
        for running in filter(is_unwanted, self._running):
            running.request.cancel.set()

    async def finish(self) -> None:
        """Let replies end if they soon will, and stop and save the others."""
        self._closing = True
        self._stop_renewal.set()
        if self._running:
            await asyncio.wait(self._running.values(), timeout=_GRACE_SECONDS)
        self._cancel(lambda running: True)
        async with self._renewal:
            await asyncio.gather(*self._running.values())

    async def _run(self, running: RunningTurn) -> None:
        request, loop = running.request, asyncio.get_running_loop()

        def emit(event: Event) -> None:
            if isinstance(event, Accepted):  # The user may have been erased while the request waited.
                running.require_valid_key()
            loop.call_soon_threadsafe(running.events.put_nowait, event)

        last: Reply | Refusal
        try:
            lock = self.session_lock(*running.session) if running.session else None
            # Its checks must wait for the turn before it, but its stream need not.
            if lock and lock.locked():
                running.events.put_nowait(Accepted())
            try:
                async with lock or contextlib.nullcontext():
                    last = await loop.run_in_executor(self._threads, turn.run, self._backend, request, emit)
            finally:
                running.require_valid_key()
            self._metrics.record(last)
            if last.result.finish_reason == "cancelled" and self._closing:
                last = _shutting_down()
        except Exception as error:
            last = refusal_of(error)
            self._metrics.requests.labels("error").inc()
        del self._running[running]
        self._busy_at = time.monotonic()
        running.events.put_nowait(last)


def _shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "the server is shutting down; the work so far is saved")
