"""Copy all that cannot be computed again: a catalogue with the sessions and settings, and no tree."""

import contextlib
from pathlib import Path

from sessionstore import atomic
from sessionstore.catalogue import connections, segments, sessions
from sessionstore.errors import InvalidInput
from sessionstore.folder import Folder


def write(folder: Folder, path: Path, *, overwrite: bool) -> int:
    """Returns the number of sessions."""
    if path.parent.resolve().is_relative_to(folder.root.resolve()):
        raise InvalidInput(f"{path} lies inside the store; a backup belongs elsewhere")
    with (
        atomic.new_file(path, overwrite=overwrite) as draft,
        contextlib.closing(connections.connect(draft)) as copy,
    ):
        with folder.catalogue.read() as db:
            connections.copy(db, copy)
        segments.forget_tree(connections.configure(copy))
        copy.execute("VACUUM")
        return sessions.count(copy)
