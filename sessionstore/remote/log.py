"""The remote's log: what an entry says, and how it is read, merged into the catalogue, appended and compacted.

Each open store appends entries under a name of its own. What the remote holds is the union of all listed entries.
Merging gives the same result in any order and any number of times, so boards need no lock.
"""

import base64
import itertools
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from sessionstore.remote import merging
from sessionstore.remote.vault import DELETES, LOG, SNAPSHOTS, STATE, TRANSCRIPTS, Vault, beside, packed
from sessionstore.store import erasure
from sessionstore.store.catalogue import geometries, ledger, pieces, remote_log, remote_state, tombstones
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.pieces import Piece
from sessionstore.store.catalogue.remote_log import UNSTATED
from sessionstore.store.catalogue.remote_state import Record
from sessionstore.store.catalogue.tombstones import Erasure, Tombstone
from sessionstore.store.files.folder import Folder
from sessionstore.store.geometry import Geometry

MOST_ENTRIES = 100
_MOST_LISTINGS = 5
_WRITERS_TO_ASK = 8

_MOST_READ_AT_ONCE = 64


@dataclass
class Changes:
    """What one entry says."""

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
    def stated_by(cls, db: Db, entries: list[str]) -> Self:
        state = remote_state.stated_by(db, entries)
        return cls(
            pieces.stated_by(db, entries),
            tombstones.stated_by(db, entries),
            tombstones.erasures_stated_by(db, entries),
            state,
            {id_: geometries.get(db, id_) for id_ in {record.geometry for record, _ in state}},
            remote_log.removals_stated_by(db, entries),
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


class Log:
    def __init__(self, folder: Folder, vault: Vault) -> None:
        self._folder, self._vault, self._writer = folder, vault, f"{LOG}/{os.urandom(8).hex()}"
        self._serials = itertools.count()
        self.last_written = ""
        self._heard: dict[str, int] = {}
        """The last entry of each other writer, with the latest to be heard from at the end."""

    def receive(self) -> list[str]:
        """Merge every entry that is new. Returns those that cannot be read."""
        earlier = None
        for _ in range(_MOST_LISTINGS):
            before = self._merged()
            found = sorted(self._vault.bucket.listing(LOG), key=lambda each: each.written_at)
            listed = [each.name for each in found if each.name.rpartition("-")[2].isdecimal()]
            self._read([name for name in listed if name not in before])
            self._hear([name for name in listed if name not in before or not self._heard])
            merged = self._merged()
            unread, vanished = [name for name in listed if name not in merged], set(before).difference(listed)
            if not unread and not vanished:
                return []
            # A listing is no snapshot, and a compaction may have passed through it.
            if set(listed) == earlier:
                self._vault.require_ours()
                with self._folder.catalogue.write() as db:
                    remote_log.forget(db, vanished)
                return unread
            earlier = set(listed)
        return []

    @property
    def knows_others(self) -> bool:
        return bool(self._heard)

    def catch_up(self) -> None:
        """Ask the boards that were last heard from for their next entries. This needs no listing."""
        asked = list(self._heard.items())[-_WRITERS_TO_ASK:]
        while found := self._read([f"{writer}-{serial + 1}" for writer, serial in asked]):
            self._hear(found)
            asked = [(writer, self._heard[writer]) for writer in (name.rpartition("-")[0] for name in found)]

    def append(self, entry: Changes, then: Callable[[Db], object] = id) -> None:
        """All that it names is on the remote by now. `then` runs in the commit that notes it as sent."""
        name = self._next_name()
        self._write_deletes(name, entry)
        self._append(name, entry, then)

    def compact_if_due(self, *, has_appended: bool) -> None:
        """Any board may replace entries that it has merged with a snapshot, so a dead board leaves no log."""
        if not self._is_due(self._merged(), has_appended=has_appended):
            return
        self.receive()
        name = self._next_name()
        with self._folder.catalogue.write() as db:
            if not self._is_due(
                remote_log.merged(db), has_appended=has_appended
            ) or remote_log.needs_inventory(db):
                return
            remote_log.add_trash(db, [beside(name, SNAPSHOTS)], may_be_named=True)
        with self._folder.catalogue.read() as db:
            entry = _covering(db)
            snapshot = Changes.stated_by(db, entry.covers)
        if entry.covers_all:
            snapshot.removed = []
        self._vault.write({beside(name, SNAPSHOTS): packed(snapshot.to_json())})
        self._write_deletes(name, snapshot)
        companions = [each.name for kind in (SNAPSHOTS, DELETES) for each in self._vault.bucket.listing(kind)]
        replaced = [*entry.covers, *(each for each in companions if beside(each, LOG) in entry.covers)]

        def note_replaced(db: Db) -> None:
            remote_log.forget_trash(db, [beside(name, SNAPSHOTS)])
            remote_log.add_trash(db, replaced)

        self._append(name, entry, note_replaced)

    def _is_due(self, merged: dict[str, bool], *, has_appended: bool) -> bool:
        """The boards that only listen leave it to those that write, or all would send a snapshot at once."""
        return any(merged.values()) or (len(merged) > MOST_ENTRIES and has_appended)

    def _next_name(self) -> str:
        return f"{self._writer}-{next(self._serials)}"

    def _write_deletes(self, name: str, entry: Changes) -> None:
        """Nothing else could tell of them if the log were lost, and a board that was away would undo them."""
        if entry.deletes != Changes():
            self._vault.write({beside(name, DELETES): packed(entry.deletes.to_json())})

    def _append(self, name: str, entry: Changes, then: Callable[[Db], object]) -> None:
        self._vault.write({name: packed(entry.to_json())})
        self.last_written = name
        with self._folder.catalogue.write() as db:
            _merge(db, {name: entry}, {})
            if not all(each.anonymous_only for each in entry.erasures):  # Earlier entries name that user.
                remote_log.note_lost(db, [name])
            then(db)

    def _merged(self) -> dict[str, bool]:
        with self._folder.catalogue.read() as db:
            return remote_log.merged(db)

    def _hear(self, names: Collection[str]) -> None:
        for writer, _, serial in (name.rpartition("-") for name in names):
            if writer != self._writer:
                self._heard[writer] = max(int(serial), self._heard.pop(writer, 0))

    def _read(self, names: list[str]) -> list[str]:
        """Merge those that are there and sound, and return their names."""
        entries = self._documents({name: name for name in names})
        if entries:
            known = {*self._merged(), *(name for name, entry in entries.items() if not entry.covers)}
            needed = {
                name: beside(name, SNAPSHOTS)
                for name, entry in entries.items()
                if not known.issuperset(entry.covers)
            }
            snapshots = self._documents(needed)
            with self._folder.catalogue.write() as db:
                doubt_if_deleted(db, _merge(db, entries, snapshots))
                remote_log.forget_trash(db, [beside(name, SNAPSHOTS) for name in entries])
        return list(entries)

    def _documents(self, objects: Mapping[str, str]) -> dict[str, Changes]:
        found = self._vault.read(list(objects.values()))
        return {name: Changes.from_json(found[at]) for name, at in objects.items() if at in found}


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


def take_inventory(folder: Folder, vault: Vault) -> None:
    """Compare what the log names with what the remote holds. The transcripts and the deletes need no log to be found.

    What is there and unnamed is added to the log. What is named and gone is dropped from it, and sent again.
    """
    # An object is written before it is named, so the listings come second.
    with folder.catalogue.read() as db:
        named, merged = remote_log.objects(db), remote_log.merged(db)
    listed = {
        kind: [each.name for each in vault.bucket.listing(kind)] for kind in (DELETES, TRANSCRIPTS, STATE)
    }
    unnamed = [name for name in listed[DELETES] if beside(name, LOG) not in merged]
    unnamed += [name for name in listed[TRANSCRIPTS] if name not in named]
    for first in range(0, len(unnamed), _MOST_READ_AT_ONCE):
        documents = vault.read(unnamed[first : first + _MOST_READ_AT_ONCE])
        with folder.catalogue.write() as db:
            # Those in the trash are this store's own, which it has failed to name or has removed.
            trash, touched = remote_log.trash(db), set[str]()
            remote_log.add_trash(db, remote_log.removed_among(db, documents))
            for name, document in documents.items():
                if name.startswith(DELETES):
                    touched |= _add(db, UNSTATED, Changes.from_json(document), [])
                elif name not in trash and not pieces.get(db, name):
                    piece = Piece._make(document["piece"])._replace(size=len(packed(document)))
                    touched |= _add(db, UNSTATED, Changes([piece]), [])
            merging.reconcile(db, touched)
    gone = named.difference(listed[TRANSCRIPTS], listed[STATE])
    with folder.catalogue.write() as db:
        unstated = remote_log.objects(db, [UNSTATED]) & gone
        remote_state.drop(db, unstated)
        remote_state.set_fate(db, gone, remote_state.Fate.GOES)
        merging.reconcile(db, pieces.drop(db, unstated) + pieces.mark_lost(db, gone))
        if doubted := remote_log.take_doubted_users(db):
            for owner in remote_state.owners(db):
                if doubted.intersection(ledger.hashes_of_user(owner)):
                    remote_state.doubt_owner(db, owner, "", anonymous_only=True)
        remote_log.note_inventory(db, vault.key.id)


def _merge(db: Db, entries: Mapping[str, Changes], snapshots: Mapping[str, Changes]) -> list[Record]:
    """An entry that covers others waits for its snapshot, unless all of those have been merged.

    Returns the state that is new here.
    """
    merged, touched, state = set(remote_log.merged(db)), set[str](), list[Record]()
    plain = {name: changes for name, changes in entries.items() if not changes.covers and name not in merged}
    for name, changes in plain.items():
        touched |= _add(db, name, changes, state)
    remote_log.note_merged(db, plain)
    merged |= set(plain)
    for name, changes in entries.items():
        is_known = merged.issuperset(changes.covers)
        if not changes.covers or name in merged or not (is_known or name in snapshots):
            continue
        if not is_known:
            touched |= _add(db, name, snapshots[name], state)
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
    merging.reconcile(db, touched)
    return state


def _add(db: Db, entry: str, changes: Changes, new_state: list[Record]) -> set[str]:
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


def _covering(db: Db) -> Changes:
    """The largest entry is left as it is until sending the others again and again has cost as much as it would.

    So a turn's share of the snapshots grows only with the square root of what the remote holds.
    """
    merged, rows = remote_log.merged(db), remote_log.rows_by_entry(db)
    for largest, size in rows.most_common(1):
        if (rows.total() - size) ** 2 < 2 * MOST_ENTRIES * size and not any(merged.values()):
            return Changes(covers=[name for name in merged if name != largest])
    return Changes(covers=list(merged), covers_all=True)
