"""Clear up after a process that died: its uncommitted files, its evictions and its removals."""

from sessionstore.store import removal, retention
from sessionstore.store.catalogue import ledger
from sessionstore.store.files import disk, writer
from sessionstore.store.files.opened import Folder


def recover(folder: Folder) -> None:
    """The payloads are listed only if there is a dead writer."""
    with removal.best_effort():
        folder.catalogue.index_left_over()
    with writer.dead_writers(folder.root) as dead:
        with folder.catalogue.read() as db:
            if not dead and not removal.is_unfinished(db):
                return
            owners = ledger.owners(db)
        paths = writer.payload_paths(folder.root) if dead else ()
        folder.discard_files([path for path in paths if writer.writer_of(path) in dead])
        for name in dead:
            disk.unlink(folder.root / writer.WRITERS / name)
    if dead:  # It may have died between a save and that save's evictions.
        retention.keep_limits(folder, owners)
    else:
        removal.finish(folder, wait=False)
