"""Put another board's or a backup's version of a session into the store, and make a salvaged one whole with it."""

import json
from dataclasses import dataclass, replace

from sessionstore.store import editing, erasure, naming, tokens
from sessionstore.store.catalogue import geometries, ledger, replicas, sessions, versions
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.catalogue.replicas import Replica
from sessionstore.store.geometry import Geometry
from sessionstore.store.removal import Tally
from sessionstore.store.results import Message
from sessionstore.store.transcript import Transcript, without_positions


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


def _holds(messages: list[Message], wanted: list[Message]) -> bool:
    rest = map(without_positions, messages)
    return all(without_positions(message) in rest for message in wanted)


def read(db: Db, replica: Replica) -> Copy:
    (row,) = sessions.with_ids(db, [replica.id])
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


def write(db: Db, copy: Copy, over: Replica | None) -> sessions.Row:
    """Move that session on to this version, or without one, make a new session."""
    now, geometry = ledger.tick(db), geometries.register(db, copy.geometry)
    if over:
        (before,) = sessions.with_ids(db, [over.id])
    else:
        before = sessions.create(db, copy.user, naming.unused(), geometry, now._replace(time=copy.created_at))
    if before.user != copy.user:
        erasure.erase_state_of(db, before, Tally())
        sessions.rename(db, before, naming.unused(), user=copy.user)
    elif (before.geometry, before.token_hash) != (geometry, *tokens.prefix_hashes(copy.ids, [before.length])):
        # A delete finds state by the session's ids, so the state of those that it loses is noted first.
        editing.record_stored_state(db, before, sessions.read_ids(db, before.id))
    (row,) = sessions.with_ids(db, [before.id])
    transcript = Transcript(copy.messages, tokens.MAX_TOKENS)
    sessions.update(db, row, geometry, copy.ids, transcript, copy.metadata, now._replace(time=copy.used_at))
    sessions.set_message_stops(db, row.id, copy.stops)
    editing.record_stored_state(db, row._replace(geometry=geometry), copy.ids)
    wanted_name = None if copy.name == row.name else copy.name
    identity = copy.conversation, copy.version, copy.known_erasures
    replicas.put(db, Replica(row.id, *identity, wanted_name, None, bool(before.outlived_delete)))
    naming.settle(db, [(copy.user, copy.name), (before.user, before.name)])
    return sessions.with_ids(db, [row.id])[0]


def mend(db: Db, salvaged: Replica, other: Copy) -> bool:
    """False if the salvaged session has something that the other version lacks, and cannot be joined to it."""
    own = read(db, salvaged)
    is_behind = own.version != versions.NONE and versions.includes(other.version, own.version)
    whole = other if is_behind or other.holds_all_of(own) else _filled_in(own, salvaged.salvaged or "", other)
    if whole:
        write(db, whole, salvaged)
    return whole is not None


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


def set_apart(db: Db, salvaged: Replica) -> None:
    """Nothing has made it whole. It goes on as a branch that replaces no version, in case a whole one turns up."""
    replicas.put_as_change(db, salvaged._replace(version=versions.NONE, salvaged=None))
