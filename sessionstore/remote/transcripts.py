"""Send and receive sessions. Each version is one object with its whole transcript, so it needs no other."""

from sessionstore.catalogue import remote_log, replicas
from sessionstore.catalogue.replicas import Head
from sessionstore.folder.opened import Folder
from sessionstore.remote import conversations, naming
from sessionstore.remote.changes import Changes
from sessionstore.remote.log import Log
from sessionstore.remote.vault import TRANSCRIPTS, Vault, packed
from sessionstore.remote.versions import Writer

_MOST_SESSIONS = 256
_BATCH_BYTES = 4 * 2**20


def send_some(folder: Folder, vault: Vault, log: Log, writer: Writer) -> bool:
    """One entry's worth of deletes and sessions. False if there were none."""
    entry, objects, size = Changes(), {}, 0
    with folder.catalogue.read() as db:
        if not replicas.select(db, "is_unsent LIMIT 1") and not replicas.tombstones(
            db, "entry IS NULL LIMIT 1"
        ):
            return False
    with folder.catalogue.write() as db:
        for replica in replicas.select(db, "is_unsent LIMIT ?", (_MOST_SESSIONS,)):
            conversations.with_own_version(db, replica, writer)
        naming.settle_changes(db)
        entry.tombstones = replicas.tombstones(db, "entry IS NULL")
        for replica in replicas.select(db, "is_unsent LIMIT ?", (_MOST_SESSIONS,)):
            if size > _BATCH_BYTES:
                break
            replica = conversations.with_own_version(db, replica, writer)
            name, document = vault.key.new_name(TRANSCRIPTS), conversations.document_of(db, replica)
            objects[name] = data = packed(document)
            entry.heads.append(
                Head(name, replica.conversation, replica.version, document["used_at"], len(data))
            )
            size += len(data)
        remote_log.add_trash(db, objects, may_be_named=True)
    vault.write(objects)
    log.append(entry)
    return True


def receive(folder: Folder, vault: Vault, writer: Writer) -> list[Head]:
    """Take every version that is wanted, oldest first. Returns those that cannot be read."""
    with folder.catalogue.read() as db:
        wanted = replicas.heads(db, "is_wanted ORDER BY used_at DESC")
    unread = []
    while wanted:
        batch = [wanted.pop()]
        while wanted and len(batch) < _MOST_SESSIONS and sum(head.size for head in batch) < _BATCH_BYTES:
            batch.append(wanted.pop())
        documents = vault.read([head.object for head in batch])
        unread += [head for head in batch if head.object not in documents]
        if documents:
            with folder.catalogue.write() as db:
                for head in batch:
                    if head.object in documents:
                        conversations.take(db, head, documents[head.object], writer)
    with folder.catalogue.read() as db:
        return [
            found
            for head in unread
            for found in replicas.heads(db, "object = ? AND is_wanted", (head.object,))
        ]
