"""Share reads and writes of payloads among a few threads."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Two threads hide the checksum, and four fill the memory bus of a board.
_MOST = 4
# More threads than cores slow down a copy from the page cache, so the rest join only once the disk is waited for.
_AT_FIRST = min(_MOST, max(2, os.cpu_count() or 2))
_BUSY_SHARE = 0.7
_SMALLEST_SHARED_BYTES = 2**20


class Threads:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_MOST - 1, "sessionstore-io")

    def close(self) -> None:
        self._pool.shutdown()

    def each(self, job: Callable[[Item], Result], items: Sequence[Item], *, size: int) -> list[Result]:
        """Run `job` on every item, on several threads if `size` bytes of I/O pay for them.

        No job is still running when this returns or raises: they work on the caller's arrays.
        """
        if len(items) < 2 or size < _SMALLEST_SHARED_BYTES:
            return [job(item) for item in items]
        waiting = list(enumerate(items))[::-1]
        results: dict[int, Result] = {}
        helpers: list[Future[None]] = []

        def do_one() -> bool:
            try:
                index, item = waiting.pop()
            except IndexError:
                return False
            results[index] = job(item)
            return True

        def help_out() -> None:
            try:
                while do_one():
                    pass
            finally:
                waiting.clear()

        def grow_to(threads: int) -> None:
            for _ in range(min(threads - 1 - len(helpers), len(waiting))):
                with contextlib.suppress(RuntimeError):  # Python is exiting, and a save is still to be made.
                    helpers.append(self._pool.submit(help_out))

        try:
            grow_to(min(_AT_FIRST, len(items)))
            began, computed = time.perf_counter(), time.thread_time()
            while do_one():
                if time.thread_time() - computed < _BUSY_SHARE * (time.perf_counter() - began):
                    grow_to(_MOST)
        finally:
            waiting.clear()
            errors = [helper.exception() for helper in helpers if not helper.cancel()]
        for error in filter(None, errors):
            raise error
        return [results[index] for index in range(len(items))]
