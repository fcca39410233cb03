"""Merge the versions of a session from other boards, or from a backup, into the store: one session for each.

Two versions that were made concurrently are a conflict. One keeps the name, and the other is kept as a branch. Every
board comes to the same answer by itself.

A version is judged against the sessions and the deletes here, and never against another on the remote. So a piece is
removed only by a board that holds its successor whole, or that knows of its delete.
"""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

from sessionstore.store import erasure, holding, tokens
from sessionstore.store.catalogue import (
    geometries,
    ledger,
    pieces,
    remote_state,
    replicas,
    sessions,
    tombstones,
    versions,
)
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.pieces import Fate, Kind, Piece
from sessionstore.store.catalogue.replicas import Replica, Sent
from sessionstore.store.geometry import Geometry
from sessionstore.store.removal import Tally
from sessionstore.store.results import Message
from sessionstore.store.transcript import Transcript, without_positions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Copy:
    """One version of a session, whole."""

    conversation: str
    version: str
    known_erasures: str
    user: str
    name: str
    geometry: Geometry
    ids: bytes
    messages: list[Message]
    stops: list[int]
    metadata: str
    created_at: float
    used_at: float

    def holds_all_of(self, other: "Copy") -> bool:
        """Messages give new ids, so ids count only where there are no messages."""
        return _holds(self.messages, other.messages) and (
            bool(other.messages) or self.ids.startswith(other.ids)
        )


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
            row, covering = sessions.get(db, replica.id), tombstones.covering(deletes, replica.version)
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
    _settle_names(db, freed)


def take(db: Db, copy: Copy) -> None:
    """Move on the session that this version continues. If there is none, it becomes a session of its own."""
    conversation = copy.conversation
    salvaged = (each for each in replicas.of_conversation(db, conversation) if each.salvaged)
    if earlier := Standing(db, conversation).before(copy.version):
        write_copy(db, copy, earlier)
    elif not any(mend(db, each, copy) for each in salvaged):
        row = write_copy(db, copy, None)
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


def read_copy(db: Db, replica: Replica) -> Copy:
    row = sessions.get(db, replica.id)
    return Copy(
        replica.conversation,
        replica.version,
        replica.known_erasures,
        row.user,
        replica.wanted_name or row.name,
        geometries.get(db, row.geometry),
        sessions.read_ids(db, row.id),
        sessions.read_messages(db, row.id),
        sessions.message_stops(db, row.id),
        row.metadata,
        row.created_at,
        row.used_at,
    )


def write_copy(db: Db, copy: Copy, over: Replica | None) -> sessions.Row:
    """Move that session on to this version, or without one, make a new session."""
    now, geometry = ledger.tick(db), geometries.register(db, copy.geometry)
    if over:
        before = sessions.get(db, over.id)
    else:
        before = sessions.create(
            db, copy.user, sessions.temporary_name(), geometry, now._replace(time=copy.created_at)
        )
    if before.user != copy.user:
        erasure.erase_state_of(db, before, Tally())
        sessions.rename(db, before, sessions.temporary_name(), user=copy.user)
    elif (before.geometry, before.token_hash) != (geometry, *tokens.prefix_hashes(copy.ids, [before.length])):
        # A delete finds state by the session's ids, so the state of those that it loses is noted first.
        holding.record_stored_state(db, before.id)
    row = sessions.get(db, before.id)
    transcript = Transcript(copy.messages, tokens.MAX_TOKENS)
    sessions.update(db, row, geometry, copy.ids, transcript, copy.metadata, now._replace(time=copy.used_at))
    sessions.set_message_stops(db, row.id, copy.stops)
    holding.record_stored_state(db, row.id)
    wanted_name = None if copy.name == row.name else copy.name
    identity = copy.conversation, copy.version, copy.known_erasures
    replicas.put(db, Replica(row.id, *identity, wanted_name, None, bool(before.outlived_delete)))
    _settle_names(db, [(copy.user, copy.name), (before.user, before.name)])
    return sessions.get(db, row.id)


def mend(db: Db, salvaged: Replica, other: Copy) -> bool:
    """False if the salvaged session has something that the other version lacks, and cannot be joined to it."""
    own = read_copy(db, salvaged)
    is_behind = own.version != versions.NONE and versions.includes(other.version, own.version)
    whole = other if is_behind or other.holds_all_of(own) else _filled_in(own, salvaged.salvaged or "", other)
    if whole:
        write_copy(db, whole, salvaged)
    return whole is not None


def set_apart(db: Db, salvaged: Replica) -> None:
    """Nothing has made it whole. It goes on as a branch that replaces no version, in case a whole one turns up."""
    replicas.put_as_change(db, salvaged._replace(version=versions.NONE, salvaged=None))


def settle_branch_names(db: Db) -> None:
    """After changes that were made here. A branch keeps its name for good once its rival has gone."""
    for replica in replicas.displaced(db):
        row, name = sessions.get(db, replica.id), replica.wanted_name or ""
        if sessions.find(db, row.user, name):
            _settle_names(db, [(row.user, name)])
        else:
            # A piece with only this change could not be told from a deleted one.
            replicas.forget_sent(db, row.id)
            version = versions.tidied(replica.version)
            replicas.put(db, replicas.of_session(db, row.id)._replace(version=version, wanted_name=None))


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
            is_as_long = (piece.message_count, piece.length) == (row.message_count, row.length)
            is_equal = is_as_long and piece.kind == Kind.VERSION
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


def _holds(messages: list[Message], wanted: list[Message]) -> bool:
    rest = map(without_positions, messages)
    return all(without_positions(message) in rest for message in wanted)


def _filled_in(own: Copy, salvaged: str, earlier: Copy) -> Copy | None:
    """The session had turns that the other version lacks. The hash from before the damage proves the result."""
    count, digest, missing = json.loads(salvaged)
    known = len(earlier.messages) - missing
    if known < 0 or not _holds(earlier.messages, own.messages[:known]):
        return None
    whole = replace(
        own,
        messages=earlier.messages + own.messages[known:],
        stops=earlier.stops + own.stops[known:],
        metadata=earlier.metadata if own.metadata == "{}" else own.metadata,
    )
    if not Transcript(whole.messages, 0).starts_with(count, bytes.fromhex(digest)):
        return None
    if versions.includes(own.version, earlier.version):
        return replace(whole, version=versions.branched(own.version))
    if own.user == earlier.user and whole.holds_all_of(earlier):
        return replace(whole, version=versions.branched(earlier.version))
    return None


def _settle_names(db: Db, names: Iterable[tuple[str, str]]) -> None:
    """The session with the most changes keeps the name, so going on with it never costs it that name."""
    for user, name in names:
        rivals = replicas.rivals(db, user, name)
        rivals.sort(
            key=lambda replica: (versions.depth(replica.version), replica.conversation, replica.version)
        )
        for loser in rivals[:-1]:
            other = sessions.branch_name(db, user, name, loser.conversation + loser.version, loser.id)
            _rename(db, loser._replace(wanted_name=name), other)
        for winner in rivals[-1:]:
            _rename(db, winner._replace(wanted_name=None), name)


def _rename(db: Db, replica: Replica, name: str) -> None:
    row = sessions.get(db, replica.id)
    if row.name != name:
        sessions.rename(db, row, name, user=row.user)
    replicas.put(db, replica)
