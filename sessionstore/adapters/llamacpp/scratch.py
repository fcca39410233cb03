"""The file through which one slot's state passes. It lives in memory where it can, and never outlives its use."""

import contextlib
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_NAME = re.compile(r"sessionstore-(\d+)-[0-9a-f]+\.slot")


class Scratch:
    def __init__(self, descriptor: int, name: str, *, is_in_memory: bool) -> None:
        self._descriptor, self._is_in_memory = descriptor, is_in_memory
        self.name = name

    def map_new(self, size: int) -> mmap.mmap:
        """Memory is left to the threads that fill it, which get its pages sooner than one call here would."""
        os.ftruncate(self._descriptor, size)
        if not self._is_in_memory and hasattr(
            os, "posix_fallocate"
        ):  # A full disk would cause a SIGBUS later.
            os.posix_fallocate(self._descriptor, 0, size)
        return mmap.mmap(self._descriptor, size, mmap.MAP_SHARED)

    def map_written(self) -> mmap.mmap | bytes:
        return (
            mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
            if os.fstat(self._descriptor).st_size
            else b""
        )


@contextlib.contextmanager
def scratch_file(folder: Path, size: int, *, in_memory: bool) -> Iterator[Scratch]:
    """With `in_memory` and room for `size`, the name in `folder` is a link to anonymous memory of this process."""
    path = folder / f"sessionstore-{os.getpid()}-{os.urandom(8).hex()}.slot"
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(path.unlink, missing_ok=True)
        if in_memory and hasattr(os, "memfd_create") and 2 * size < psutil.virtual_memory().available:
            descriptor = os.memfd_create("slot")
            cleanup.callback(os.close, descriptor)
            path.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
        else:
            # The folder's group may be how a server under another account gets at it.
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            cleanup.callback(os.close, descriptor)
            os.fchmod(descriptor, 0o660 if folder.stat().st_mode & 0o2000 else 0o600)
        yield Scratch(descriptor, path.name, is_in_memory=path.is_symlink())


def remove_leftovers(folder: Path) -> None:
    """Those of processes that were killed."""
    for path in folder.iterdir():
        if (found := _NAME.fullmatch(path.name)) and not psutil.pid_exists(int(found[1])):
            path.unlink(missing_ok=True)
