"""Timing, memory, and the form in which every suite gives its results."""

import functools
import os
import random
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sessionstore import Geometry

SMALL, LARGER, LARGEST = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
GEOMETRIES = {
    "SmolLM2-135M": Geometry.gqa("smol", layers=30, kv_heads=3, head_dim=64),
    "Qwen3-VL-2B": Geometry.gqa("qwen", layers=28, kv_heads=8, head_dim=128),
    "GLM-5.2": Geometry.mla("glm", layers=78, kv_lora=512, qk_rope=64),
}
HISTORY, NEW = 2056, 24
MIB, THREADS = 2**20, os.cpu_count()
CAPABLE = "HuggingFaceTB/SmolLM3-3B"


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values):
        return cls(statistics.median(values), min(values), max(values))

    def __truediv__(self, other):
        return self.median / other.median


@dataclass
class Results:
    tables: list = field(default_factory=list)
    targets: list = field(default_factory=list)

    def table(self, title, method, columns, rows):
        """A Spread is in seconds, and is shown in milliseconds."""
        self.tables.append({"title": title, "method": method, "columns": columns, "rows": rows})
        print(title, *rows, sep="\n  ", flush=True)

    def at_most(self, measure, value, bound, unit="×"):
        self._target(measure, value, f"at most {bound}{unit}", unit, value <= bound)

    def at_least(self, measure, value, bound, unit="×"):
        self._target(measure, value, f"at least {bound}{unit}", unit, value >= bound)

    def _target(self, measure, value, target, unit, met):
        self.targets.append(
            {"measure": measure, "value": value, "unit": unit, "target": target, "met": bool(met)}
        )
        print(f"{'met   ' if met else 'MISSED'} {measure}: {value:.2f}{unit}, {target}", flush=True)


def label_of(model):
    return model.split("/")[1].removesuffix("-Instruct")


def seconds(work, *arguments, **options):
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def in_turn(rounds, contenders):
    """Each returns its own seconds. They alternate, so that a slow spell of the machine hits them all."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(contender())
    return {name: Spread.of(values) for name, values in times.items()}


def compared(rounds, measure, contenders):
    """Like `in_turn`, where one function measures each contender."""
    return in_turn(rounds, {each: functools.partial(measure, each) for each in contenders})


def random_ids(count, seed=0):
    return random.Random(seed).choices(range(100, 40_000), k=count)


def random_state(geometry, tokens):
    state, noise = geometry.allocate(tokens), np.random.default_rng(0)
    for rows in state.values():
        noise.random(out=rows, dtype=np.float32)
    return state


def files_in(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def folder_bytes(folder):
    return sum(path.stat().st_blocks * 512 for path in files_in(folder))


def drop_from_page_cache(folder):
    for path in files_in(folder):
        if path.name.startswith(("catalogue", "cache.db")):
            continue  # Closing one of SQLite's files would release this process's locks on it.
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def proc_number(file, name, pid="self"):
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def bytes_written(pid="self"):
    """What the process has sent to the disk's layer, in whole pages."""
    return proc_number("io", "write_bytes", pid)


def added_mib(work, *arguments, **options):
    """How far resident memory rises during the call."""
    Path("/proc/self/clear_refs").write_text("5")
    before = proc_number("status", "VmRSS")
    work(*arguments, **options)
    return max(0, proc_number("status", "VmHWM") - before) / 1024


_WITH_PEAK = """
import atexit, sys
atexit.register(lambda: print(next(l for l in open("/proc/self/status") if "VmHWM" in l).split()[1], file=sys.stderr))
"""


def in_process(program, *arguments):
    """The seconds and the peak MiB of a Python program."""
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _WITH_PEAK + program, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    assert done.returncode == 0, done.stderr.decode()
    return time.perf_counter() - began, int(done.stderr.split()[-1]) / 1024


def command(*arguments):
    return in_process("from sessionstore.cli import main; main()", *arguments)
