"""Keep free space, because removing anything first needs room to write the catalogue."""

import contextlib
from pathlib import Path

from sessionstore import disk
from sessionstore.common.units import format_size
from sessionstore.errors import StoreFull

FILE_NAME = "reserve"
FILE_BYTES = 2**20
_MOST_KEPT_FREE_BYTES = 64 * 2**20


def require_room(root: Path, *, writing: int, growth: int) -> None:
    """`growth` is what remains of `writing` after the evictions that will follow."""
    free, total = disk.space(root)
    kept_free = min(_MOST_KEPT_FREE_BYTES, total // 20)
    if total and (free - writing < FILE_BYTES or (growth > 0 and free - growth < kept_free)):
        raise StoreFull(
            f"the disk is nearly full: {format_size(free)} is free, this needs {format_size(writing)}, and "
            f"{format_size(kept_free)} is kept in reserve; free some space or lower `sessionstore limits --max-bytes`"
        )


def set_aside(root: Path) -> None:
    """Hold some blocks in a file, for the day when another program fills the disk."""
    if disk.size(root / FILE_NAME) != FILE_BYTES:
        disk.unlink(root / FILE_NAME)
        with contextlib.suppress(FileExistsError), disk.closing(disk.create(root / FILE_NAME)) as descriptor:
            disk.write(descriptor, [memoryview(bytes(FILE_BYTES))], 0)


def release_if_full(root: Path) -> None:
    free, total = disk.space(root)
    if total and free < FILE_BYTES:
        with contextlib.suppress(OSError):
            disk.unlink(root / FILE_NAME)
