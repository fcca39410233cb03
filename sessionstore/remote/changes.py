"""What an entry of the remote's log says, and how it changes the catalogue.

Merging gives the same result in any order and any number of times, so boards need no lock.
"""

import base64
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from sessionstore.catalogue import geometries, ledger, remote_log, remote_state, replicas
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.remote_log import IN_LIST, as_list
from sessionstore.catalogue.remote_state import Record
from sessionstore.catalogue.replicas import Head, Tombstone
from sessionstore.geometry import Geometry
from sessionstore.operations import erasure
from sessionstore.operations.removal import Tally
from sessionstore.remote import conversations


@dataclass
class Changes:
    heads: list[Head] = field(default_factory=list)
    tombstones: list[Tombstone] = field(default_factory=list)
    state: list[tuple[Record, list[int]]] = field(default_factory=list)
    """Each with its marks. A record's geometry is a key of `geometries`."""
    geometries: dict[int, Geometry] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    """Objects that the writer cannot read. Whoever knows what they held writes that again."""
    covers: list[str] = field(default_factory=list)
    """The entries that this one replaces. All that still holds of them is then in a snapshot of its own."""

    @classmethod
    def snapshot(cls, db: Db) -> Self:
        described = {id_: geometries.get(db, id_) for id_ in remote_state.geometries_of(db)}
        return cls(
            replicas.heads(db, "1"), replicas.tombstones(db, "1"), remote_state.with_marks(db), described
        )

    def to_json(self) -> dict[str, Any]:
        state = [
            (*record, base64.b64encode(np.array(marks, "<i8").data).decode()) for record, marks in self.state
        ]
        described = [(id_, each.to_json(), each.label) for id_, each in self.geometries.items()]
        return vars(self) | {"state": state, "geometries": described}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(
            list(map(Head._make, fields["heads"])),
            list(map(Tombstone._make, fields["tombstones"])),
            [
                (Record._make(row[:-1]), np.frombuffer(base64.b64decode(row[-1]), "<i8").tolist())
                for row in fields["state"]
            ],
            {id_: Geometry.from_json(text, label=label) for id_, text, label in fields["geometries"]},
            fields["removed"],
            fields["lost"],
            fields["covers"],
        )


def merge(db: Db, entries: Mapping[str, Changes], snapshots: Mapping[str, Changes]) -> None:
    """An entry that covers others waits for its snapshot, unless all of those have been merged."""
    merged, touched = set(remote_log.merged(db)), set[str]()
    plain = {name: changes for name, changes in entries.items() if not changes.covers and name not in merged}
    for name, changes in plain.items():
        touched |= _add(db, name, changes)
    merged |= set(plain)
    for name, changes in entries.items():
        if not changes.covers or name in merged:
            continue
        if merged.issuperset(changes.covers):
            remote_log.restate(db, changes.covers, name)
        elif name in snapshots:
            touched |= _add(db, name, snapshots[name])
            touched.update(remote_log.forget(db, changes.covers))
        else:
            continue
        merged |= {name, *changes.covers}
        remote_log.note_merged(db, [name, *changes.covers])
    remote_log.note_merged(db, plain)
    for changes in plain.values():  # These come last, as an object may be added and removed in one round.
        remote_state.drop(db, changes.removed)
        remote_log.add_trash(db, changes.removed)
        remote_log.note_lost(db, changes.lost)
        touched.update(replicas.drop_heads(db, changes.removed), replicas.mark_lost(db, changes.lost))
    conversations.reconcile(db, touched)


def _add(db: Db, entry: str, changes: Changes) -> set[str]:
    """Returns the conversations that may have changed."""
    ids = {theirs: geometries.register(db, geometry) for theirs, geometry in changes.geometries.items()}
    for record, marks in changes.state:
        remote_state.add(db, record._replace(geometry=ids[record.geometry]), marks, entry)
    replicas.add_heads(db, changes.heads, entry)
    objects = [record.object for record, _ in changes.state]
    remote_log.forget_trash(db, [*objects, *(head.object for head in changes.heads)])
    touched = {head.conversation for head in changes.heads}
    for tombstone in changes.tombstones:
        is_new = replicas.add_tombstone(db, tombstone, entry)
        if tombstone.version:
            touched.add(tombstone.conversation)
        if is_new and tombstone.version:
            remote_state.doubt(db, "conversation = ?", (tombstone.conversation,))
        elif is_new:
            _erase_user(db, tombstone.conversation)
    # A board that had not heard of a delete may have sent more of that conversation.
    remote_state.doubt(db, f"object {IN_LIST} AND {erasure.OF_A_DELETED_CONVERSATION}", (as_list(objects),))
    return touched


def _erase_user(db: Db, name_hash: str) -> None:
    with contextlib.suppress(StopIteration):
        known = (*ledger.owners(db), *remote_state.owners(db))
        user = next(user for user in known if ledger.name_hash(user).hex() == name_hash)
        erasure.erase_user(db, user, Tally(), anonymous_only=True, is_news=False)
