"""Run the jobs that take many times the size of their input, such as parsing or tokenising megabytes."""

import gc
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from sessionstore.common import heap

Result = TypeVar("Result")

# On one thread their peaks never add up, and each reuses the memory of the one before.
_thread = ThreadPoolExecutor(1, "sessionstore-large-inputs")


def submit(job: Callable[[], Result]) -> Future[Result]:
    return _thread.submit(job)


def release_memory() -> None:
    """A refused input lingers in the cycle between its error and its frames, and glibc keeps what has been freed."""
    gc.collect()
    heap.trim()
