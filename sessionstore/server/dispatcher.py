"""The turns under way: how many are let in, one at a time on a session, and how they end."""

import asyncio
import contextlib
import logging
from weakref import WeakValueDictionary

from sessionstore import SessionNotFound, Store, StoreError
from sessionstore.engine.conversation import erase_unclaimed
from sessionstore.server.errors import Refusal, refusal_of
from sessionstore.server.metrics import Metrics
from sessionstore.server.turn import Accepted, Backend, Outcome, Turn

log = logging.getLogger(__name__)

MAX_TURNS = 64
MAX_TURNS_OF_A_USER = 16
_GRACE_SECONDS = 10
_ERASURE_CHECK_SECONDS = 1


class Dispatcher:
    def __init__(self, backend: Backend, store: Store | None, metrics: Metrics) -> None:
        self._store = store
        self._backend = backend
        self._metrics = metrics
        self._running: dict[Turn, asyncio.Task[None]] = {}
        self._session_locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._closing = False
        metrics.queue.set_function(lambda: len(self._running))

    def __len__(self) -> int:
        return len(self._running)

    def start(self, turn: Turn) -> None:
        """It runs as a task of its own, so that its work is saved also when its client has gone."""
        if self._closing:
            raise _shutting_down()
        if (
            len(self) >= MAX_TURNS
            or sum(other.user == turn.user for other in self._running) >= MAX_TURNS_OF_A_USER
        ):
            limits = f"{MAX_TURNS} requests at once, and {MAX_TURNS_OF_A_USER} from one user"
            raise Refusal(429, "queue_full", f"the server takes {limits}; try again shortly")
        self._running[turn] = asyncio.create_task(self._run(turn))

    def session_lock(self, user: str, name: str) -> asyncio.Lock:
        return self._session_locks.setdefault((user, name), asyncio.Lock())

    def stop(self, user: str, name: str) -> None:
        for turn in self._running:
            if turn.user == user and turn.session and turn.session.name == name:
                turn.cancelled.set()

    async def watch_store(self) -> None:
        """For what other processes do: deletes, and keys taken away."""
        while True:
            await asyncio.sleep(_ERASURE_CHECK_SECONDS)
            try:
                for turn in self._running:
                    if not turn.is_allowed():
                        turn.cancelled.set()
                await self._backend.forget_erased()
            except StoreError as error:
                log.info("could not look for deletes: %s", error)

    async def finish(self) -> None:
        """Let replies end if they soon will; stop and save the others."""
        self._closing = True
        if self._running:
            await asyncio.wait(self._running.values(), timeout=_GRACE_SECONDS)
        for turn in self._running:
            turn.cancelled.set()
        await asyncio.gather(*self._running.values())

    async def _run(self, turn: Turn) -> None:
        last: Outcome | Refusal
        try:
            lock = self.session_lock(turn.user, turn.session.name) if turn.session else None
            if lock and lock.locked():
                turn.emit(Accepted())  # its checks must wait for the turn before it
            async with lock or contextlib.nullcontext():
                erasures = self._erasures()
                try:
                    last = await self._backend.run(turn)
                finally:
                    await asyncio.to_thread(self._erase_if_unwanted, turn, erasures)
            if not turn.is_allowed():
                raise Refusal(401, "invalid_api_key", "this key is no longer valid")
            self._metrics.record(turn, last)
            if last.finish_reason == "cancelled" and self._closing:
                last = _shutting_down()
        except Exception as error:
            last = refusal_of(error)
            self._metrics.requests.labels("error").inc()
        del self._running[turn]
        turn.emit(last)

    def _erasures(self) -> int:
        """-1 if it cannot be told, which passes for a delete later."""
        with contextlib.suppress(StoreError):
            return self._store.erasures() if self._store else 0
        return -1

    def _erase_if_unwanted(self, turn: Turn, erasures: int) -> None:
        """A turn stores its history as it goes, also if its session or its user was erased meanwhile."""
        if self._store is None or (footprint := turn.footprint) is None:
            return
        with contextlib.suppress(StoreError):
            try:
                if turn.session and footprint.had_session:
                    self._store.session(turn.session.name, user=turn.user)
                is_wanted = turn.is_allowed()
            except SessionNotFound:
                is_wanted = False
            if not is_wanted:
                erase_unclaimed(self._store, footprint.geometry, footprint.ids, turn.user, erasures)


def _shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "the server is shutting down; the work so far is saved")
