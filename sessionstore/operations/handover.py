"""Give a session to another user. A payload names its owner, so the state is copied, and the old rows are erased."""

from sessionstore import tokens
from sessionstore.catalogue import geometries, sessions
from sessionstore.folder.opened import Folder
from sessionstore.operations import editing, erasure, loading, removal, saving
from sessionstore.operations.removal import Tally
from sessionstore.payload import layout
from sessionstore.payload.rows import Rows


def hand_over(folder: Folder, user: str, name: str, new_user: str) -> None:
    """The session itself moves in one transaction, so a crash leaves it whole with one of the two."""
    with folder.catalogue.read() as db:
        row = sessions.require(db, user, name)
        sessions.require_free(db, new_user, name)
        ids, geometry = sessions.read_ids(db, row.id), geometries.get(db, row.geometry)
    step = layout.segment_tokens(geometry)
    for start in range(0, tokens.count(ids), step):
        rows = Rows.allocate(geometry, start, start + step)
        stop = loading.load(folder, geometry, ids, user, start, rows).length
        if stop <= start:
            break
        saving.save(
            folder, saving.SaveRequest(geometry, tokens.cut(ids, 0, stop), rows, stop, new_user, new_user)
        )
    with folder.catalogue.write() as db:
        row = sessions.require(db, user, name)
        sessions.require_free(db, new_user, name)
        erasure.erase_state_of(db, row, Tally())
        sessions.rename(db, row, name, user=new_user)
        editing.require_transcripts_fit(db, new_user)
        editing.hold_stored_state(db, row._replace(user=new_user), sessions.read_ids(db, row.id))
    removal.finish(folder)
