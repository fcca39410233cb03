"""Run calls to a file system that may hang, so that nothing has to wait for them."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from sessionstore.remote.client import Progress

Outcome = TypeVar("Outcome")

_MOST = 32
"""On a mount that hangs, a thread outlives the call that was given up."""


class FileThreads:
    """They are daemons, since Python waits for an executor's threads when it exits."""

    def __init__(self) -> None:
        self._free = asyncio.Semaphore(_MOST)

    async def run(self, job: Callable[[Progress], Outcome], progress: Progress = int) -> Outcome:
        """`job` reports its progress to its argument, which stops it if the call has been given up."""
        loop = asyncio.get_running_loop()
        waiting: asyncio.Future[Outcome] = loop.create_future()

        def tell(listener: Callable[..., object], news: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(lambda: waiting.done() or listener(news))

        def step(count: int) -> None:
            if waiting.done():
                raise InterruptedError
            if count:
                tell(progress, count)

        def work() -> None:
            try:
                tell(waiting.set_result, job(step))
            except Exception as error:
                tell(waiting.set_exception, error)
            finally:
                with contextlib.suppress(RuntimeError):
                    loop.call_soon_threadsafe(self._free.release)

        await self._free.acquire()
        threading.Thread(target=work, name="sessionstore-files", daemon=True).start()
        return await waiting
