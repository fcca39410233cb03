"""What can be made again and holds nobody's text: digests, paths, templates, packed weights and compiled kernels."""

import contextlib
import os
import time
from pathlib import Path

import platformdirs
import xxhash

from sessionstore.common.paths import expanded
from sessionstore.store.files import atomic, disk

DIGESTS, WEIGHTS, KERNELS, MODELS, TEMPLATES = "digests", "weights", "kernels", "models", "templates"

# A write within one tick of the file system's clock would leave the file's times as they are.
_SETTLED_NANOSECONDS = 2 * 10**9


def folder() -> Path:
    return expanded(os.environ.get("SESSIONSTORE_CACHE") or platformdirs.user_cache_dir("sessionstore"))


def _files() -> list[Path]:
    """Only what this package put there: the folder may be one that holds other things too."""
    patterns = {DIGESTS: "*[0-9]-[0-9]*", WEIGHTS: "[0-9a-f]" * 32 + ".*", KERNELS: "[0-9a-f]" * 32 + ".o"}
    patterns |= {MODELS: "[0-9a-f]" * 64, TEMPLATES: "[0-9a-f]" * 32}
    return [
        file
        for part, pattern in patterns.items()
        for names in (pattern, ".*.partial")
        for file in (folder() / part).glob(names)
    ]


def size() -> int:
    return sum(disk.size(file) or 0 for file in _files())


def clear() -> None:
    """A running engine keeps what it has mapped, and the next one makes it again."""
    for file in _files():
        disk.unlink(file)


def digest_of_file(path: Path) -> str:
    with disk.closing(disk.open_existing(path)) as descriptor:
        return digest_of_descriptor(descriptor)


def digest_of_descriptor(descriptor: int) -> str:
    digest, buffer, offset = xxhash.xxh3_128(), memoryview(bytearray(2**19)), 0
    while size := os.preadv(descriptor, [buffer], offset):
        digest.update(buffer[:size])
        offset += size
    return digest.hexdigest()


def stamp(status: os.stat_result) -> tuple[int, ...]:
    """It changes whenever the file's bytes may have."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def remembered_digest(path: Path, *, remember: bool) -> str:
    """The file's digest, read again only when its inode, size, mtime or ctime has changed."""
    status = path.stat()
    note = folder() / DIGESTS / f"{status.st_dev}-{status.st_ino}"
    now = " ".join(map(str, stamp(status)))
    with contextlib.suppress(OSError, ValueError):
        noted, _, digest = note.read_text().rpartition(" ")
        if noted == now and len(digest) == 32:
            return digest
    settled = abs(time.time_ns() - status.st_ctime_ns) > _SETTLED_NANOSECONDS
    digest = digest_of_file(path)
    if remember and settled:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            atomic.write(note, f"{now} {digest}".encode(), overwrite=True)
    return digest
