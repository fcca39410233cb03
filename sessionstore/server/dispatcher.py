"""Run each turn on a thread of its own: how many are let in, one at a time on a session, and how they end."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from sessionstore import Removed, Store
from sessionstore.conversation.events import Accepted, Emit, Event
from sessionstore.conversation.history import stored_session
from sessionstore.errors import LoadCancelled
from sessionstore.runtime import turn, warming
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.registry import OfferedModel, Registry
from sessionstore.runtime.requests import Reply, Request, Sampling
from sessionstore.server.chores import Chores
from sessionstore.server.errors import Refusal, refusal_of
from sessionstore.server.metrics import Metrics

MAX_TURNS = 64
MAX_TURNS_OF_A_USER = 16
_GRACE_SECONDS = 10
_WATCH_SECONDS = 1
_GIVE_WAY_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class StatedSampling(Sampling):
    """It knows what its request has said, since a model's defaults are certain only once that is loaded."""

    usual: Mapping[str, Any] = field(hash=False)
    stated: Mapping[str, Any] = field(hash=False)

    def under(self, defaults: Mapping[str, Any]) -> "StatedSampling":
        return StatedSampling(
            usual=self.usual, stated=self.stated, **{**self.usual, **defaults, **self.stated}
        )


class Done(NamedTuple):
    outcome: Any


@dataclass(eq=False)
class RunningTurn:
    request: Request
    has_valid_key: Callable[[], bool]
    model: OfferedModel
    keep_seconds: float | None = None
    job: Callable[[Backend], Any] | None = None
    """What it does in place of a turn."""
    events: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    """The last is a Refusal, or else a turn's Reply or a job's Done."""

    has_begun: bool = False

    @property
    def gives_way(self) -> bool:
        """It waits until nobody else does, and any other request stops it."""
        return bool(self.request.session and self.request.session.is_unsent)

    @property
    def session(self) -> tuple[str, str] | None:
        return (self.request.user, self.request.session.name) if self.request.session else None

    def require_valid_key(self) -> None:
        if not self.has_valid_key():
            raise Refusal(401, "invalid_api_key", "this key is no longer valid")


class Dispatcher:
    def __init__(self, registry: Registry, store: Store | None, metrics: Metrics, chores: Chores) -> None:
        self._registry, self._store, self._metrics, self._chores = registry, store, metrics, chores
        self._threads = ThreadPoolExecutor(MAX_TURNS, "sessionstore-turn")
        self._running: dict[RunningTurn, asyncio.Task[None]] = {}
        self._session_locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._to_preload: dict[str, str] = {}
        self._closing = False
        metrics.queue.set_function(lambda: len(self._running))

    def __len__(self) -> int:
        return len(self._running)

    def start(self, running: RunningTurn) -> RunningTurn:
        """It runs as a task of its own, so that its work is saved also when its client has gone."""
        if self._closing:
            raise _shutting_down()
        own = sum(other.request.user == running.request.user for other in self._running)
        if len(self) >= MAX_TURNS or own >= MAX_TURNS_OF_A_USER:
            limits = f"{MAX_TURNS} requests at once, and {MAX_TURNS_OF_A_USER} from one user"
            raise Refusal(429, "queue_full", f"the server takes {limits}; try again shortly")
        self._chores.pause()
        if not running.gives_way:
            self._cancel(lambda other: other.gives_way and other.has_begun)
        self._running[running] = asyncio.create_task(self._run(running))
        return running

    def session_lock(self, user: str, name: str) -> asyncio.Lock:
        return self._session_locks.setdefault((user, name), asyncio.Lock())

    def queued_model(self, user: str, name: str) -> OfferedModel | None:
        """That of the session's last turn that has not ended, and which the store does not know of yet."""
        own = (
            each for each in reversed(self._running) if each.session == (user, name) and not each.gives_way
        )
        return next((each.model for each in own), None)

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
            await self._chores.interrupt()  # One may hold the slot that this session needs.
            while wanted := self._to_preload[user]:
                self._to_preload[user] = ""
                if not (lock := self.session_lock(user, wanted)).locked():
                    async with lock:
                        await asyncio.to_thread(self._preload, store, user, wanted)
        finally:
            del self._to_preload[user]
            self._resume_chores_if_idle()

    def _preload(self, store: Store, user: str, name: str) -> None:
        """Looking at a conversation swaps no model."""
        registry = self._registry
        model = (
            registry.of_session(store.session(name, user=user))
            if registry.has_several
            else registry.models[0]
        )
        if model:
            job = partial(warming.preload, store=store, user=user, name=name)
            registry.run_if_loaded(model, job, gives_way=True)

    async def erase(self, store: Store, user: str, name: str, revision: int | None = None) -> Removed:
        """Stop the session's turn, and delete the session with all that the turn has saved.

        A `revision` must be the session's when the request arrives, so the stopped turn does not count.
        """
        if revision is not None and self.session_lock(user, name).locked():
            found = await asyncio.to_thread(stored_session, store, user, name)
            revision = None if revision == (found.revision if found else 0) else revision
        async with self._stopped(user, name):
            removed = await asyncio.to_thread(store.delete, name, user=user, if_revision=revision)
        await self.forget_deleted()
        return removed

    async def forget_deleted(self) -> None:
        for model in self._registry.models:
            if model.backend:
                await asyncio.to_thread(
                    self._registry.run_if_loaded, model, lambda backend: backend.slots.forget_deleted()
                )

    async def watch_store(self) -> None:
        """Notice what other processes do: deletes, keys that are taken away, and a remote that is connected."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            self._cancel(lambda running: not running.has_valid_key())
            await self.forget_deleted()
            await asyncio.to_thread(self._registry.unload_idle)
            if self._store:
                await asyncio.to_thread(self._store.remote.refresh)

    def _cancel(self, is_unwanted: Callable[[RunningTurn], object]) -> None:
        for running in filter(is_unwanted, self._running):
            running.request.cancel.set()

    async def finish(self) -> None:
        """Let replies end if they soon will, and stop and save the others."""
        self._closing = True
        self._chores.pause()
        if self._running:
            await asyncio.wait(self._running.values(), timeout=_GRACE_SECONDS)
        self._cancel(lambda running: True)
        await asyncio.gather(*self._running.values())
        await self._chores.end()

    @property
    def _has_waiting_people(self) -> bool:
        return not all(running.gives_way for running in self._running)

    async def _run(self, running: RunningTurn) -> None:
        loop = asyncio.get_running_loop()

        def emit(event: Event) -> None:
            if isinstance(event, Accepted):  # The user may have been erased while the request waited.
                running.require_valid_key()
            loop.call_soon_threadsafe(running.events.put_nowait, event)

        last: Reply | Done | Refusal
        try:
            while running.gives_way and not running.request.cancel.is_set() and self._has_waiting_people:
                await asyncio.sleep(_GIVE_WAY_SECONDS)
            running.has_begun = True
            lock = self.session_lock(*running.session) if running.session else None
            # Its checks must wait for the turn before it, but its stream need not.
            if lock and lock.locked():
                running.events.put_nowait(Accepted())
            try:
                async with lock or contextlib.nullcontext():
                    last = await loop.run_in_executor(self._threads, self._work, running, emit)
            finally:
                running.require_valid_key()
            if isinstance(last, Reply):
                if not running.gives_way:
                    self._metrics.record(last, running.model.name)
                if last.result.finish_reason == "cancelled" and self._closing:
                    last = _shutting_down()
        except Exception as error:
            last = (
                _shutting_down() if self._closing and isinstance(error, LoadCancelled) else refusal_of(error)
            )
            self._metrics.requests.labels("error").inc()
        del self._running[running]
        self._resume_chores_if_idle()
        running.events.put_nowait(last)

    def _resume_chores_if_idle(self) -> None:
        if not (self._running or self._to_preload or self._closing):
            self._chores.resume()

    def _work(self, running: RunningTurn, emit: Emit) -> Reply | Done:
        request, began = running.request, time.perf_counter()

        def on(backend: Backend) -> Reply | Done:
            if running.job:
                running.require_valid_key()
                return Done(running.job(backend))
            waited, sampling = time.perf_counter() - began, request.sampling
            if isinstance(sampling, StatedSampling):
                sampling = sampling.under(running.model.sampling_defaults)
            return replace(turn.run(backend, replace(request, sampling=sampling), emit), load_seconds=waited)

        try:
            return self._registry.run(
                running.model, on, user=request.user, cancel=request.cancel, keep_seconds=running.keep_seconds
            )
        finally:
            if running.keep_seconds == 0:
                self._registry.unload_idle()


def _shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "the server is shutting down; the work so far is saved")
