"""What a server does while nobody is waiting. Any request interrupts it, and it then goes on later."""

import asyncio
import contextlib
import datetime
import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial

from sessionstore import Store, StoreError
from sessionstore.runtime import loading, warming
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.registry import OfferedModel, Registry
from sessionstore.runtime.requests import Policy

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.2
_IDLE_SECONDS_TO_RENEW = 5  # An agent leaves shorter gaps between its requests.


class Chores:
    def __init__(self, registry: Registry, store: Store | None, policy: Policy) -> None:
        self._registry, self._store, self._policy = registry, store, policy
        self._idle_since: float | None = -math.inf
        self._working, self._stop = asyncio.Lock(), threading.Event()
        self._read_for: dict[OfferedModel, int] = {}
        """The load of each model after which its latest conversations were read."""
        self._renewed_for: dict[OfferedModel, datetime.date] = {}

    def pause(self) -> None:
        self._idle_since = None
        self._stop.set()

    def resume(self) -> None:
        self._idle_since = time.monotonic()

    async def interrupt(self) -> None:
        """Pause, and return once the chore under way has let go of its slot."""
        self.pause()
        async with self._working:
            pass

    async def end(self) -> None:
        await self.interrupt()
        self._store = None

    async def run(self) -> None:
        await self._load_the_latest_model()
        while self._store:
            for model in sorted(self._registry.models, key=lambda each: -each.used_at):
                if model.backend and self._read_for.get(model) != (loads := model.loads):
                    if await self._done(model, warming.read_ahead, 0):
                        self._read_for[model] = loads
                elif model.backend and self._renewed_for.get(model) != (today := self._policy.today):
                    renew = partial(warming.renew, today=today)
                    if await self._done(model, renew, _IDLE_SECONDS_TO_RENEW):
                        self._renewed_for[model] = today
            await asyncio.sleep(_LOOK_SECONDS)

    async def _done(self, model: OfferedModel, chore: Callable[..., None], idle_seconds: float) -> bool:
        if self._idle_since is None or time.monotonic() - self._idle_since < idle_seconds:
            return False
        self._stop = stop = threading.Event()

        def job(backend: Backend) -> bool:
            try:
                chore(backend, self._store, cancel=stop)
            except (StoreError, OSError, MemoryError) as error:
                # The request that needs it then does the work.
                log.warning("%s", error)
            return not stop.is_set()

        async with self._working:
            return bool(await asyncio.to_thread(self._registry.run_if_loaded, model, job))

    async def _load_the_latest_model(self) -> None:
        """That of the latest conversation, which is the likeliest to go on."""
        with contextlib.suppress(StoreError):
            if self._store and self._registry.has_several:
                latest = await asyncio.to_thread(self._store.latest, limit=1)
                places = [loading.model_of(each.geometry) for each in latest]
                model = next(
                    (each for each in self._registry.models if each.offer.options.model in places), None
                )
                if model and not self._stop.is_set():
                    await asyncio.to_thread(self._registry.load_unasked, model, self._stop)
