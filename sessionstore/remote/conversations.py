"""Keep this store's sessions equal to the latest versions on the remote: one session for each.

Every version is judged against the sessions and the deletes here, and never against another on the remote. So a
piece is removed only by a board that holds its successor whole, or that knows of its delete.
"""

import logging
from collections.abc import Iterable

from sessionstore.store import copies, erasure, naming
from sessionstore.store.catalogue import pieces, remote_state, replicas, sessions, tombstones, versions
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.catalogue.pieces import Fate, Kind, Piece
from sessionstore.store.catalogue.replicas import Replica, Sent
from sessionstore.store.copies import Copy
from sessionstore.store.removal import Tally

log = logging.getLogger(__name__)


class Standing:
    """What this store knows of one conversation."""

    def __init__(self, db: Db, conversation: str) -> None:
        self.whole = [each for each in replicas.of_conversation(db, conversation) if not each.salvaged]
        self.broken = pieces.broken(db, conversation)
        self._deletes = tombstones.of_conversation(db, conversation)
        self._stated_deletes = self._deletes and tombstones.of_conversation(
            db, conversation, only_stated=True
        )
        self._sent = [sent for replica in self.whole if (sent := replicas.sent(db, replica.id))]

    def lacks(self, piece: Piece) -> bool:
        return not tombstones.covering(self._deletes, piece.changes) and not any(
            versions.includes(replica.version, piece.changes) for replica in self.whole
        )

    def can_spare(self, piece: Piece) -> bool:
        """Whether the remote itself has a delete or a whole successor that covers it."""
        is_inferior = piece.kind != Kind.VERSION or piece.object in self.broken
        return bool(tombstones.covering(self._stated_deletes, piece.changes)) or any(
            versions.includes(sent.version, piece.changes)
            and (is_inferior or piece.depth < versions.depth(sent.version))
            and sent.piece not in self.broken
            for sent in self._sent
        )

    def before(self, version: str) -> Replica | None:
        """The session that this version goes on from."""
        return next((each for each in self.whole if versions.includes(version, each.version)), None)


def reconcile(db: Db, conversations: Iterable[str]) -> None:
    """Carry out deletes, and note what must come down, go up or leave the remote."""
    freed = []
    for conversation in set(conversations):
        deletes, broken = tombstones.of_conversation(db, conversation), pieces.broken(db, conversation)
        for replica in replicas.of_conversation(db, conversation):
            (row,), covering = (
                sessions.with_ids(db, [replica.id]),
                tombstones.covering(deletes, replica.version),
            )
            if not all(tombstone.spares(row.used_at, pinned=bool(row.pinned)) for tombstone in covering):
                erasure.remove_session(db, row, Tally())
                freed.append((row.user, row.name))
                continue
            if covering:
                replicas.put_as_change(db, replica)
            _note_what_is_sent(db, replicas.of_session(db, row.id), row, deletes, broken)
        standing = Standing(db, conversation)
        for tip in pieces.tips(db, conversation):
            fate = Fate.GOES if standing.can_spare(tip) else Fate.STAYS
            pieces.set_fate(db, tip, Fate.IS_WANTED if standing.lacks(tip) else fate)
    naming.settle(db, freed)


def _note_what_is_sent(
    db: Db, replica: Replica, row: sessions.Row, deletes: list[tombstones.Tombstone], broken: set[str]
) -> None:
    sent = replicas.sent(db, replica.id)
    # Nothing is built on a piece that some board may be removing.
    if sent and (
        sent.piece in broken or not pieces.get(db, sent.piece) or tombstones.covering(deletes, sent.version)
    ):
        replicas.forget_sent(db, replica.id)
    if not replica.salvaged and not replicas.is_sent(db, replica):
        for piece in pieces.at_depth(db, replica.conversation, versions.depth(replica.version)):
            is_equal = (piece.kind, piece.message_count, piece.length) == (
                Kind.VERSION,
                row.message_count,
                row.length,
            )
            if is_equal and piece.object not in broken and versions.includes(replica.version, piece.changes):
                anchor = (
                    sent.anchor
                    if sent and piece.base
                    else remote_state.anchor_of(sessions.read_ids(db, row.id))
                )
                replicas.note_sent(
                    db, Sent(row.id, piece.object, replica.version, row.message_count, row.length, anchor)
                )
                break
    replicas.note_unsent(db, replica.id, not replicas.is_sent(db, replica))


def take(db: Db, copy: Copy) -> None:
    """Move on the session that this version continues. If there is none, it becomes a session of its own."""
    conversation = copy.conversation
    salvaged = (each for each in replicas.of_conversation(db, conversation) if each.salvaged)
    if earlier := Standing(db, conversation).before(copy.version):
        copies.write(db, copy, earlier)
    elif not any(copies.mend(db, each, copy) for each in salvaged):
        row = copies.write(db, copy, None)
        if tombstones.has_own(db, conversation):
            replicas.put(db, replicas.of_session(db, row.id)._replace(outlived_delete=True))
            log.warning(
                "session %r of user %r is back, since another board has turns of it that its delete had not seen; "
                "delete it again to erase those too",
                row.name,
                row.user,
                extra={"notice": True},
            )
    reconcile(db, [conversation])


def erase(db: Db, conversation: str, version: str) -> None:
    """For a version that its user's erasure covers, and that no board had deleted."""
    tombstones.add(db, tombstones.new(conversation, version))
    erasure.obey_delete(db, conversation)
    reconcile(db, [conversation])


def spare_pieces(db: Db) -> list[str]:
    """Each tip that is to go, and the pieces that only it is built on."""
    going: dict[str, None] = {}
    for tip in pieces.with_fate(db, Fate.GOES):
        standing = Standing(db, tip.conversation)
        piece: Piece | None = tip
        while (
            piece and standing.can_spare(piece) and all(name in going for name in pieces.built_on(db, piece))
        ):
            going[piece.object] = None
            piece = pieces.get(db, piece.base)
    return list(going)
