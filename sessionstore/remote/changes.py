"""What an entry of the remote's log says, and how it changes the catalogue.

Merging gives the same result in any order and any number of times, so boards need no lock.
"""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from sessionstore.remote import conversations
from sessionstore.store import erasure
from sessionstore.store.catalogue import geometries, pieces, remote_log, remote_state, tombstones
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.catalogue.pieces import Piece
from sessionstore.store.catalogue.remote_log import IN_LIST, as_list
from sessionstore.store.catalogue.remote_state import Record
from sessionstore.store.catalogue.tombstones import Erasure, Tombstone
from sessionstore.store.geometry import Geometry


@dataclass
class Changes:
    pieces: list[Piece] = field(default_factory=list)
    tombstones: list[Tombstone] = field(default_factory=list)
    erasures: list[Erasure] = field(default_factory=list)
    state: list[tuple[Record, list[int]]] = field(default_factory=list)
    """Each with its marks. A record's geometry is a key of `geometries`."""
    geometries: dict[int, Geometry] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    """Objects that the writer cannot read. Whoever knows what they held writes that again."""
    covers: list[str] = field(default_factory=list)
    """The entries that this one replaces. All that still holds of them is then in a snapshot of its own."""
    covers_all: bool = False
    """No earlier entry is left that could name a removed object, so the snapshot does not list those."""

    @classmethod
    def unstated(cls, db: Db) -> Self:
        return cls._select(db, "entry = ''", ())

    @classmethod
    def stated_by(cls, db: Db, entries: Iterable[str]) -> Self:
        return cls._select(db, f"entry {IN_LIST}", (as_list(entries),))

    @classmethod
    def _select(cls, db: Db, *chosen: Any) -> Self:
        state = remote_state.with_marks(db, *chosen)
        return cls(
            pieces.select(db, *chosen),
            tombstones.select(db, *chosen),
            tombstones.erasures(db, *chosen),
            state,
            {id_: geometries.get(db, id_) for id_ in {record.geometry for record, _ in state}},
            remote_log.removals(db, *chosen),
        )

    @property
    def deletes(self) -> "Changes":
        return Changes(tombstones=self.tombstones, erasures=self.erasures)

    def to_json(self) -> dict[str, Any]:
        state = [
            (*record, base64.b64encode(np.array(marks, "<i8").data).decode()) for record, marks in self.state
        ]
        described = [(id_, each.to_json(), each.label) for id_, each in self.geometries.items()]
        return {
            name: value
            for name, value in (vars(self) | {"state": state, "geometries": described}).items()
            if value
        }

    @classmethod
    def from_json(cls, given: dict[str, Any]) -> Self:
        fields = vars(cls()) | given
        return cls(
            list(map(Piece._make, fields["pieces"])),
            list(map(Tombstone._make, fields["tombstones"])),
            list(map(Erasure._make, fields["erasures"])),
            [
                (Record._make(row[:-1]), np.frombuffer(base64.b64decode(row[-1]), "<i8").tolist())
                for row in fields["state"]
            ],
            {id_: Geometry.from_json(text, label=label) for id_, text, label in fields["geometries"]},
            fields["removed"],
            fields["lost"],
            fields["covers"],
            fields["covers_all"],
        )


def merge(db: Db, entries: Mapping[str, Changes], snapshots: Mapping[str, Changes]) -> list[Record]:
    """An entry that covers others waits for its snapshot, unless all of those have been merged.

    Returns the state that is new here.
    """
    merged, touched, state = set(remote_log.merged(db)), set[str](), list[Record]()
    plain = {name: changes for name, changes in entries.items() if not changes.covers and name not in merged}
    for name, changes in plain.items():
        touched |= add(db, name, changes, state)
    remote_log.note_merged(db, plain)
    merged |= set(plain)
    for name, changes in entries.items():
        is_known = merged.issuperset(changes.covers)
        if not changes.covers or name in merged or not (is_known or name in snapshots):
            continue
        if not is_known:
            touched |= add(db, name, snapshots[name], state)
        if changes.covers_all:
            remote_log.forget_removals(db, changes.covers)
        if is_known or not changes.covers_all:
            remote_log.restate(db, changes.covers, name)
        else:  # What the snapshot lacks was removed by an entry that this store has missed.
            remote_log.forget(db, changes.covers)
        merged |= {name, *changes.covers}
        remote_log.note_merged(db, [name, *changes.covers])
    for changes in plain.values():
        remote_log.note_lost(db, changes.lost)
        touched.update(pieces.mark_lost(db, changes.lost))
    conversations.reconcile(db, touched)
    return state


def add(db: Db, entry: str, changes: Changes, new_state: list[Record]) -> set[str]:
    """Returns the conversations that may have changed."""
    named = [*(record.object for record, _ in changes.state), *(piece.object for piece in changes.pieces)]
    gone = remote_log.removed_among(db, named)
    remote_log.forget_trash(db, set(named) - gone)
    ids = {theirs: geometries.register(db, geometry) for theirs, geometry in changes.geometries.items()}
    for record, marks in changes.state:
        record = record._replace(geometry=ids[record.geometry])
        if record.object not in gone and remote_state.add(db, record, marks, entry):
            new_state.append(record)
    pieces.add(db, (piece for piece in changes.pieces if piece.object not in gone), entry)
    for tombstone in changes.tombstones:
        if tombstones.add(db, tombstone, entry):
            erasure.obey_delete(db, tombstone.conversation)
    for each in changes.erasures:
        if tombstones.add_erasure(db, each, entry):
            erasure.obey_erasure(db, each)
    remote_log.note_removed(db, changes.removed, entry)
    remote_log.add_trash(db, changes.removed)
    remote_state.drop(db, changes.removed)
    touched = {each.conversation for each in changes.pieces} | {
        each.conversation for each in changes.tombstones
    }
    return touched.union(pieces.drop(db, changes.removed))


def doubt_if_deleted(db: Db, state: list[Record]) -> None:
    """For state that was sent by a board that may not have heard of a delete."""
    for origin in {(record.owner, record.known_erasures, record.whose_words) for record in state}:
        owner, known, conversation = origin
        if tombstones.is_erased(db, owner, known):
            remote_state.doubt(
                db, (each.object for each in state if (each.owner, each.known_erasures) == origin[:2])
            )
        elif conversation and tombstones.of_conversation(db, conversation):
            remote_state.doubt_conversation(db, conversation)
