"""Copy all that cannot be computed again: a catalogue with the sessions and settings, and no tree."""

import contextlib
from pathlib import Path

from sessionstore.store.catalogue import connections, segments, sessions, tombstones
from sessionstore.store.files import atomic
from sessionstore.store.files.opened import Folder


def write(folder: Folder, path: Path, *, overwrite: bool) -> int:
    """Returns the number of sessions."""
    atomic.refuse_inside(folder.root, path, "a backup")
    with folder.catalogue.read() as db:
        copy = connections.copy_in_memory(db)
    with contextlib.closing(copy):
        segments.forget_tree(copy)
        tombstones.forget_unsent_erasures(copy)
        copy.execute("VACUUM")
        count, image = sessions.count(copy), bytearray(copy.serialize("main"))
    image[18:20] = b"\2\2"  # WAL mode, so that the file also serves as a catalogue as it is
    atomic.write(path, image, overwrite=overwrite)
    return count
