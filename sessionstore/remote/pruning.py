"""Take state off the remote: what a delete has left without a use, and what a prune chooses."""

import time

from sessionstore.catalogue import remote_log, remote_state, replicas, sessions
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.remote_state import Fate, Record
from sessionstore.folder.opened import Folder
from sessionstore.operations import prefix
from sessionstore.remote.bucket import each
from sessionstore.remote.changes import Changes
from sessionstore.remote.log import Log, snapshot_of
from sessionstore.remote.vault import LOG, SNAPSHOTS, STATE, TRANSCRIPTS, Vault

_ORPHAN_SECONDS = 86400


def remove_doubtful(folder: Folder, log: Log) -> None:
    """An object stays only if a session needs all of it. Where one needs a part, that part is sent again."""
    with folder.catalogue.read() as db:
        going, doubtful = (
            remote_state.select(db, "fate AND fate = ?", (fate,))
            for fate in (Fate.GOES, Fate.STAYS_IF_NEEDED)
        )
        if not going and not doubtful:
            return
        needed, resent, affected = set(), set(), {record.object for record in doubtful}
        for owner in {record.owner for record in doubtful}:
            for row in sessions.select(db, "user = ?", (owner,)):
                ids = sessions.read_ids(db, row.id)
                found = remote_state.matches(db, row.geometry, owner, ids, doubtful=True)
                needed |= {record.object for record, reach in found if reach == record.stop}
                if any(r.object in affected and reach < r.stop for r, reach in found):
                    resent.add(row.id)
    removed = [record.object for record in going] + list(affected - needed)

    def settle(db: Db) -> None:
        remote_state.set_fate(db, affected & needed, Fate.STAYS)
        for row in sessions.with_ids(db, list(resent)):
            path = prefix.walk(db, row.geometry, row.user, sessions.read_ids(db, row.id))
            remote_state.note_unsent(db, [segment.id for segment in path.segments[-1:]])

    if removed:
        log.append(Changes(removed=removed), settle)
    else:
        with folder.catalogue.write() as db:
            settle(db)


def choose(db: Db, max_bytes: int | None, older_than: float | None) -> list[Record]:
    """The state that was sent longest ago, where rows count as new as the newest that are built on them."""
    records = sorted(remote_state.select(db, "1"), key=lambda record: (-record.start, -record.is_checkpoint))
    latest = {record.object: record.sent_at for record in records}
    for record in records:
        if record.parent in latest:
            latest[record.parent] = max(latest[record.parent], latest[record.object])
    held, chosen = sum(record.size for record in records), []
    for record in sorted(records, key=lambda record: latest[record.object]):
        is_old = older_than is not None and latest[record.object] <= time.time() - older_than
        if is_old or (max_bytes is not None and held > max_bytes):
            held -= record.size
            chosen.append(record)
    return chosen


def trash_orphans(folder: Folder, vault: Vault, log: Log) -> None:
    """Objects that no entry names, left by a board that died while sending. Newer ones may still get their entry."""
    found = [each for kind in (STATE, TRANSCRIPTS, SNAPSHOTS) for each in vault.bucket.listing(kind)]
    now = max((each.written_at for each in (*found, *vault.bucket.listing(LOG))), default=0)
    if log.receive():  # An entry that cannot be read may name any of them.
        return
    with folder.catalogue.write() as db:
        named = {record.object for record in remote_state.select(db, "1")} | {
            h.object for h in replicas.heads(db, "1")
        }
        named.update(map(snapshot_of, remote_log.merged(db)))
        old = (each.name for each in found if each.written_at < now - _ORPHAN_SECONDS)
        remote_log.add_trash(db, (name for name in old if name not in named))


def empty_trash(folder: Folder, vault: Vault) -> None:
    with folder.catalogue.read() as db:
        trash = list(remote_log.trash(db))
    if trash:
        each(vault.bucket.delete, trash)
        with folder.catalogue.write() as db:
            remote_log.forget_trash(db, trash)
