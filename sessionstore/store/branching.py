"""Decide which session a save moves. A turn never replaces what it has not seen, and becomes a branch instead."""

from sessionstore.store.catalogue import sessions
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.results import TurnStart


def place_of(row: sessions.Row) -> tuple[int, bytes]:
    """It stays the same when the session is only renamed."""
    return row.id, row.token_hash + row.message_hash


def session_to_move(
    db: Db, user: str, name: str, if_revision: int | None, turn: TurnStart | None
) -> sessions.Row | None:
    """None if the save makes a new one."""
    if turn is None or turn.name != name or if_revision is not None:
        row = sessions.find(db, user, name)
        sessions.require_revision(row, name, if_revision)
        return row
    for place in turn.places[-1:]:
        for row in sessions.with_ids(db, [place[0]]):
            if row.user == user and place_of(row) == place:
                return row
    return None
