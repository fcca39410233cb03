"""Read the remote's log, append to it, and compact it.

Each open store appends entries under a name of its own. What the remote holds is the union of all listed entries.
"""

import itertools
import os
from collections.abc import Callable, Collection, Mapping

from sessionstore.remote import changes
from sessionstore.remote.changes import Changes
from sessionstore.remote.vault import DELETES, LOG, SNAPSHOTS, Vault, beside, packed
from sessionstore.store.catalogue import remote_log
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.files.opened import Folder

MOST_ENTRIES = 100
_MOST_LISTINGS = 5
_WRITERS_TO_ASK = 8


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
            changes.merge(db, {name: entry}, {})
            if not all(
                erasure.anonymous_only for erasure in entry.erasures
            ):  # Earlier entries name that user.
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
                changes.doubt_if_deleted(db, changes.merge(db, entries, snapshots))
                remote_log.forget_trash(db, [beside(name, SNAPSHOTS) for name in entries])
        return list(entries)

    def _documents(self, objects: Mapping[str, str]) -> dict[str, Changes]:
        found = self._vault.read(list(objects.values()))
        return {name: Changes.from_json(found[at]) for name, at in objects.items() if at in found}


def _covering(db: Db) -> Changes:
    """The largest entry is left as it is until sending the others again and again has cost as much as it would.

    So a turn's share of the snapshots grows only with the square root of what the remote holds.
    """
    merged, rows = remote_log.merged(db), remote_log.rows_by_entry(db)
    for largest, size in rows.most_common(1):
        if (rows.total() - size) ** 2 < 2 * MOST_ENTRIES * size and not any(merged.values()):
            return Changes(covers=[name for name in merged if name != largest])
    return Changes(covers=list(merged), covers_all=True)
