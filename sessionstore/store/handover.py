"""Give a session to another user. A payload names its owner, so the state is copied, and the old rows are erased."""

from sessionstore.store import editing, erasure, loading, prefix, removal, saving, tokens
from sessionstore.store.catalogue import geometries, ledger, sessions
from sessionstore.store.files import layout
from sessionstore.store.files.opened import Folder
from sessionstore.store.files.rows import Rows
from sessionstore.store.planning import SaveRequest
from sessionstore.store.removal import Tally
from sessionstore.store.results import TurnStart


def hand_over(folder: Folder, user: str, name: str, new_user: str) -> None:
    """The session itself moves in one transaction, so a crash leaves it whole with one of the two."""
    try:
        _copy_state(folder, user, name, new_user)
        with folder.catalogue.write() as db:
            row = sessions.require(db, user, name)
            sessions.require_free(db, new_user, name)
            erasure.erase_state_of(db, row, Tally())
            sessions.rename(db, row, name, user=new_user)
            editing.require_transcripts_fit(db, new_user)
            editing.record_stored_state(db, row._replace(user=new_user), sessions.read_ids(db, row.id))
    except BaseException:
        with folder.catalogue.write() as db:
            erasure.erase_first_turns(db, new_user, name, Tally())
        raise
    finally:
        removal.finish(folder)


def _copy_state(folder: Folder, user: str, name: str, new_user: str) -> None:
    """The copy is saved as a first turn of the new user's session, which lets a failure find and erase it."""
    with folder.catalogue.read() as db:
        row = sessions.require(db, user, name)
        sessions.require_free(db, new_user, name)
        ids, geometry, totals = (
            sessions.read_ids(db, row.id),
            geometries.get(db, row.geometry),
            ledger.totals(db),
        )
        held = prefix.walk(db, row.geometry, user, ids).checkpoints(db)
    turn, step = (
        TurnStart(None, name, True, totals.erasures_begun, totals.clock),
        layout.segment_tokens(geometry),
    )
    for start in range(0, tokens.count(ids), step):
        rows = Rows.allocate(geometry, start, start + step)
        stop = loading.load(folder, geometry, ids, user, start, rows, rows_only=True).length
        if stop <= start:
            break
        saving.save(
            folder, SaveRequest(geometry, tokens.cut(ids, 0, stop), rows, stop, new_user, new_user, turn=turn)
        )
    for position in (checkpoint.position for checkpoint in held):
        hit = loading.load(folder, geometry, tokens.cut(ids, 0, position), user, position, None)
        if hit.checkpoint:
            taken = {hit.length: hit.checkpoint}
            saving.save(
                folder,
                SaveRequest(
                    geometry, ids, None, hit.length, new_user, new_user, turn=turn, checkpoints=taken
                ),
            )
