"""Write a file outside the store so that it appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from sessionstore.errors import InvalidInput
from sessionstore.store.files import disk


@contextlib.contextmanager
def new_file(path: Path, *, overwrite: bool) -> Iterator[int]:
    """The descriptor of a draft beside `path`, which takes that name, synced, if the block succeeds."""
    _refuse_existing(path, overwrite)
    draft = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with disk.closing(disk.create(draft)) as descriptor:
            yield descriptor
            disk.sync(descriptor)
        _refuse_existing(path, overwrite)
        disk.rename(draft, path)
        disk.sync_folder(path.parent)
    finally:
        disk.unlink(draft)


def write(path: Path, data: bytes | bytearray, *, overwrite: bool) -> None:
    with new_file(path, overwrite=overwrite) as descriptor:
        disk.write(descriptor, [memoryview(data)], 0)


def refuse_inside(store: Path, path: Path, what: str) -> None:
    if path.parent.resolve().is_relative_to(store.resolve()):
        raise InvalidInput(f"{path} lies inside the store; {what} belongs elsewhere")


def _refuse_existing(path: Path, overwrite: bool) -> None:
    if disk.is_folder(path):
        raise InvalidInput(f"{path} is a folder; give the name of a file")
    if not overwrite and os.path.lexists(path):
        raise InvalidInput(f"{path} already exists; choose another name, or ask to overwrite it (--force)")
