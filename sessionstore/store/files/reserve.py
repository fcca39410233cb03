"""Keep free space, because removing anything first needs room to write the catalogue."""

import contextlib
from pathlib import Path

from sessionstore.common.units import format_size
from sessionstore.errors import StoreFull
from sessionstore.store.files import disk

FILE_NAME = "reserve"
FILE_BYTES = 2**20
_MOST_KEPT_FREE_BYTES = 64 * 2**20


def shortfall(root: Path, *, writing: int, growth: int) -> int:
    """The bytes that must be freed first. `growth` is what remains of `writing` after the evictions that follow."""
    free, total = disk.space(root)
    kept_free = min(_MOST_KEPT_FREE_BYTES, total // 20)
    return max(0, FILE_BYTES + writing - free, kept_free + growth - free if growth > 0 else 0) if total else 0


def no_room(writing: int, lacking: int) -> StoreFull:
    return StoreFull(
        f"the disk is nearly full: writing {format_size(writing)} needs {format_size(lacking)} more, with what is "
        "kept in reserve; free some space, or unpin sessions"
    )


def set_aside(root: Path) -> None:
    """Hold some blocks in a file, for the day when another program fills the disk."""
    if disk.size(root / FILE_NAME) != FILE_BYTES:
        disk.unlink(root / FILE_NAME)
        with contextlib.suppress(FileExistsError), disk.closing(disk.create(root / FILE_NAME)) as descriptor:
            disk.write(descriptor, [memoryview(bytes(FILE_BYTES))], 0)


def take_back(root: Path) -> None:
    """After a removal that may have spent it, so that the next one works too."""
    with contextlib.suppress(OSError):
        if not disk.exists(root / FILE_NAME) and FILE_BYTES <= disk.space(root)[0] < _MOST_KEPT_FREE_BYTES:
            set_aside(root)


def steps_that_fit(root: Path) -> int:
    """How many evictions one transaction has room for. The reserve is sized for one."""
    return max(1, disk.space(root)[0] // FILE_BYTES)


def is_disk_full(root: Path) -> bool:
    free, total = disk.space(root)
    return bool(total) and free < FILE_BYTES


def release_if_full(root: Path) -> None:
    if is_disk_full(root):
        with contextlib.suppress(OSError):
            disk.unlink(root / FILE_NAME)
