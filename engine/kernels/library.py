"""Load the compiled kernels, from the cache folder if they are there.

Numba's own cache is pickled, and reading it needs Numba, whose import takes longer than a resumed chat's
whole first token. So the machine code is kept as an object file, which llvmlite alone can load.
"""

import contextlib
import ctypes
import functools
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import xxhash
from llvmlite import binding

from sessionstore.engine.kernels.target import Target
from sessionstore.runtime import caches
from sessionstore.store.files import atomic

log = logging.getLogger(__name__)

Entry = Callable[[int, int, int, int, tuple[Any, ...], int, int, float], None]

_ENTRY = "sessionstore_kernels"
_CHECKSUM_BYTES = 16
_INT = ctypes.c_int64
_SIGNATURE = ctypes.CFUNCTYPE(None, _INT, _INT, _INT, _INT, ctypes.py_object, _INT, _INT, ctypes.c_double)


def load(target: Target, *, write_cache: bool) -> Entry:
    path = cached_at(target)
    code = _read(path)
    if code is None:
        code = _compile(target)
        if write_cache:
            with contextlib.suppress(OSError):
                compile_into(path, target)
    return _link(code, target)


def cached_at(target: Target) -> Path:
    return caches.folder() / caches.KERNELS / f"{_key(target)}.o"


def compile_into(path: Path, target: Target) -> None:
    code = _compile(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    atomic.write(path, code + xxhash.xxh3_128_digest(code), overwrite=True)


@functools.cache
def _key(target: Target) -> str:
    here = Path(__file__).parent
    digest = xxhash.xxh3_128(
        repr((target, llvmlite.__version__, sys.implementation.cache_tag, sys.abiflags)).encode()
    )
    for source in [
        here / "layout.py",
        here / "forms.py",
        here / "target.py",
        *sorted(here.glob("source/*.py")),
    ]:
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    code = data[:-_CHECKSUM_BYTES]
    return code if xxhash.xxh3_128_digest(code) == data[-_CHECKSUM_BYTES:] else None


@functools.cache
def _compile(target: Target) -> bytes:
    log.info("compiling the kernels for this CPU", extra={"notice": True})
    from sessionstore.engine.kernels.source import build

    return build.object_file(_ENTRY, target)


@functools.cache
def _link(code: bytes, target: Target) -> Entry:
    linker = binding.create_mcjit_compiler(binding.parse_assembly(""), target.machine())
    linker.add_object_file(binding.ObjectFileRef.from_data(code))
    linker.finalize_object()
    address = linker.get_function_address(_ENTRY)
    linker.detach()  # The code is never unmapped, since worker threads may run in it until the process ends.
    entry: Entry = _SIGNATURE(address)
    return entry
