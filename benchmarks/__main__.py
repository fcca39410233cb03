"""Run the suites, and write the results into docs/."""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

import psutil

from benchmarks import report
from benchmarks.measure import Results
from benchmarks.report import RESULTS

# Each is a module with a `run`, or a module and another function.
SUITES = {
    "engine": "engine_speed",
    "llama": "beside_llama:at_16_bits",
    "llama-quantised": "beside_llama:quantised",
    "llama-hybrid": "hybrid:beside_llama",
    "llama-bench": "llama_bench",
    "gguf": "gguf_files",
    "gguf-3b": "gguf_files:capable",
    "kernels": "kernel_shares",
    "speculation": "speculation",
    "speculation-3b": "speculation:capable",
    "deep-restore": "engine_speed:deep_restore",
    "quantised": "quantised",
    "startup": "startup",
    "store": "store_io",
    "footprint": "footprint",
    "chat": "long_chat",
    "scale": "scale",
    "server": "serving",
    "swapping": "swapping",
    "swap-costs": "swapping:costs",
    "documents": "documents",
    "batching": "batching",
    "overload": "overload",
    "adapters": "adapters",
    "paged": "other_engines:paged",
    "mlx": "other_engines:mlx",
    "hybrid": "hybrid",
    "hybrid-server": "hybrid_server",
    "agents": "agents",
    "schemas": "agents:schemas",
    "real-agent": "real_agent",
    "remote": "remote",
    "growth": "growth",
}
PACKAGES = ("numpy", "numba", "llama-cpp-python", "safetensors", "transformers", "torch", "mlx-lm")


def machine(folder):
    cpu = dict(
        map(str.strip, line.split(":", 1))
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if ":" in line
    )
    vectors = next((name for name in ("avx512f", "avx2") if name in cpu.get("flags", "")), "neon").upper()
    disk = max(
        (part for part in psutil.disk_partitions() if folder.is_relative_to(part.mountpoint)),
        key=lambda part: len(part.mountpoint),
    )
    installed = {each.name.replace("_", "-"): each.version for each in distributions()}
    packages = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    return (
        f"Measured on {os.cpu_count()} cores of {cpu.get('model name', platform.machine())} ({vectors})"
        f"{' in a virtual machine' if 'hypervisor' in cpu.get('flags', '') else ''}, with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB and "
        f"{disk.fstype}. Python {platform.python_version()}, {packages}."
    )


def run_suite(name, parent):
    with tempfile.TemporaryDirectory(dir=parent) as work:
        results = Results()
        module, _, function = SUITES[name].partition(":")
        getattr(importlib.import_module(f"benchmarks.{module}"), function or "run")(results, Path(work))
        found = {"machine": machine(Path(work).resolve()), **dataclasses.asdict(results)}
    known = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | {name: found}
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.write_text(json.dumps({name: known[name] for name in SUITES if name in known}, indent=1) + "\n")
    report.write()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("--dir", default="/var/tmp", help="a folder on the disk to measure")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    if len(options.suites) == 1:
        return run_suite(options.suites[0], options.dir)
    # Each has its own process, so that none inherits another's memory or threads.
    for name in options.suites or (
        name for name in SUITES if name != "llama-bench" or "LLAMA_BENCH" in os.environ
    ):
        subprocess.run([sys.executable, "-m", "benchmarks", name, "--dir", options.dir], check=True)


main()
