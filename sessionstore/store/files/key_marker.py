"""The sign that the server needs keys. A file, so that a lost catalogue cannot open it to everyone."""

from pathlib import Path

from sessionstore.store.files import disk

_NAME = "keys-required"


def is_set(root: Path) -> bool:
    return disk.exists(root / _NAME)


def put(root: Path) -> None:
    if not is_set(root):
        disk.close(disk.create(root / _NAME))
    disk.sync_folder(root)


def remove(root: Path) -> None:
    disk.unlink(root / _NAME)
    disk.sync_folder(root)
