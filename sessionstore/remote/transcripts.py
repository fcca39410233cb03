"""Send the sessions that have changed, the deletes, and whatever else the log should say and does not."""

import logging

from sessionstore.remote import conversations, cutting
from sessionstore.remote.changes import Changes
from sessionstore.remote.log import Log
from sessionstore.remote.vault import TRANSCRIPTS, Vault, packed
from sessionstore.store import naming
from sessionstore.store.catalogue import audit, remote_log, replicas, sessions
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.files.opened import Folder

logger = logging.getLogger(__name__)

_MOST_SESSIONS = 256
_BATCH_BYTES = 4 * 2**20


def send_some(folder: Folder, vault: Vault, log: Log) -> bool:
    """One entry's worth. False if nothing waited."""
    with folder.catalogue.read() as db:
        has_forks = replicas.displaced(db) and remote_log.has_work(db)
    if has_forks:
        with folder.catalogue.write() as db:
            naming.settle_changes(db)
    objects, damaged, size = dict[str, bytes](), [], 0
    with folder.catalogue.read() as db:
        entry = Changes.unstated(db)
        for replica in replicas.unsent(db, _MOST_SESSIONS):
            if size > _BATCH_BYTES:
                break
            if not (made := cutting.cut(db, replica, lambda: vault.key.new_name(TRANSCRIPTS))):
                damaged.append(replica.id)
            for piece, document in made:
                objects[piece.object] = data = packed(document)
                entry.pieces.append(piece._replace(size=len(data)))
                size += len(data)
    if objects or damaged:
        with folder.catalogue.write() as db:
            remote_log.add_trash(db, objects, may_be_named=True)
            for row in sessions.with_ids(db, damaged):
                _salvage(db, row)
    if entry == Changes():
        return bool(damaged)
    vault.write(objects)
    log.append(entry)
    return True


def _salvage(db: Db, row: sessions.Row) -> None:
    logger.warning("session %r of user %r is damaged, and is mended from the remote", row.name, row.user)
    audit.keep_what_reads(db, row)
    conversations.reconcile(db, [replicas.of_session(db, row.id).conversation])
