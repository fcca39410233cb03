"""Cut, copy and pin sessions. None of this writes a payload."""

from sessionstore import tokens
from sessionstore.catalogue import ledger, sessions
from sessionstore.catalogue.connections import Db
from sessionstore.common import checks
from sessionstore.operations import prefix, tree
from sessionstore.transcript import Transcript


def truncate(db: Db, row: sessions.Row, length: int) -> None:
    _take_prefix(db, row, row, length)


def fork(db: Db, source: sessions.Row, name: str, length: int | None) -> None:
    sessions.require_free(db, source.user, name)
    target = sessions.create(db, source.user, name, source.geometry, ledger.tick(db))
    _take_prefix(db, source, target, length)
    sessions.copy_message_stops(db, source.id, target.id)


def _take_prefix(db: Db, source: sessions.Row, target: sessions.Row, length: int | None) -> None:
    ids = sessions.read_ids(db, source.id)
    if length is not None:
        ids = tokens.cut(
            ids, 0, checks.integer(length, f"a length in session {source.name!r}", high=source.length)
        )
    messages = sessions.read_messages(db, source.id, up_to=length)
    transcript = Transcript(messages, tokens.MAX_TOKENS)
    sessions.update(db, target, source.geometry, ids, transcript, source.metadata, ledger.tick(db))
    hold_state(db, target, ids)


def set_pinned(db: Db, row: sessions.Row, pinned: bool) -> None:
    sessions.set_pinned(db, row.id, pinned)
    if pinned:  # the session may have lost its tip while others kept its rows
        hold_state(db, row, sessions.read_ids(db, row.id))


def hold_state(db: Db, row: sessions.Row, ids: bytes) -> None:
    tree.hold(db, prefix.walk(db, row.geometry, row.user, ids).sound(), row.user, row.id, ledger.tick(db))
