"""The threads that run compiled kernels, and how many there should be."""

import contextlib
import math
import os
import sys
import threading
import weakref
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sessionstore.engine.kernels import layout

if TYPE_CHECKING:
    from sessionstore.engine.kernels.library import Entry

MAX_THREADS = 256

_LITTLE = 0.7  # A core with less than this share of the fastest one's capacity is a little core.


class WorkerPool:
    """Serves one caller at a time. `run(kernel, tasks, arrays, start, first_span, factor)` returns when all is done."""

    def __init__(self, entry: "Entry", threads: int) -> None:
        self.threads = threads
        self._work_queue = work_queue = aligned(8 * layout.QUEUE_SIZE).view(np.int64)
        work_queue[:] = 0
        work_queue[[layout.WAKE_READ, layout.WAKE_WRITE]] = os.pipe()
        self._scratch_bytes = 0
        self.run = partial(entry, work_queue.ctypes.data, 0)
        helpers = [
            threading.Thread(
                target=entry,
                args=(work_queue.ctypes.data, n, 0, 0, (), 0, 0, 0.0),
                name="sessionstore-kernels",
                daemon=True,
            )
            for n in range(1, threads)
        ]
        for helper in helpers:
            helper.start()
        weakref.finalize(self, _close, work_queue, helpers, os.getpid())

    def need_scratch(self, size: int) -> None:
        """Give each thread at least `size` bytes."""
        if size > self._scratch_bytes:
            self._scratch_bytes = size + -size % layout.CACHE_LINE
            self._scratch = aligned(self.threads * self._scratch_bytes)
            self._work_queue[[layout.SCRATCH, layout.SCRATCH_BYTES]] = (
                self._scratch.ctypes.data,
                self._scratch_bytes,
            )


def aligned(size: int) -> NDArray[np.uint8]:
    """Bytes that start on a cache line."""
    memory = np.empty(size + layout.CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % layout.CACHE_LINE :][:size]


def _close(work_queue: NDArray[np.int64], helpers: list[threading.Thread], owner: int) -> None:
    if os.getpid() == owner:
        work_queue[layout.CLOSED] = 1
        os.write(work_queue[layout.WAKE_WRITE], bytes(len(helpers)))
        for helper in helpers:
            if helper is not threading.current_thread():
                helper.join()
    os.close(work_queue[layout.WAKE_READ])
    os.close(work_queue[layout.WAKE_WRITE])


def default_threads(system: Path = Path("/sys")) -> int:
    """One for each big core that this process may use. A little core would make the others wait for it."""
    if sys.platform == "darwin":
        import subprocess

        answer = subprocess.run(["sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True, text=True)
        return int(answer.stdout.strip() or os.cpu_count() or 1)
    cpus = [system / f"devices/system/cpu/cpu{number}" for number in os.sched_getaffinity(0)]
    speeds = {
        cpu: int(_text(cpu / "cpu_capacity") or _text(cpu / "cpufreq/cpuinfo_max_freq") or 1) for cpu in cpus
    }
    big = [cpu for cpu in cpus if speeds[cpu] >= _LITTLE * max(speeds.values())]
    cores = {_text(cpu / "topology/thread_siblings_list") or cpu for cpu in big}
    threads = max(len(cores), min(2, len(big)))  # A lone core does gain from its second hardware thread.
    with contextlib.suppress(ValueError):
        # A container or a service may be limited to a share of the cores' time.
        group = _text(Path("/proc/self/cgroup")).removeprefix("0::")
        quota, period = _text(system / f"fs/cgroup{group}/cpu.max").split()
        threads = min(threads, math.ceil(int(quota) / int(period)))
    return min(threads, MAX_THREADS)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
