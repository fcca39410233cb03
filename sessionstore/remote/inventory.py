"""Compare what the log names with what the remote holds. The transcripts and the deletes need no log to be found."""

from sessionstore.remote import changes, conversations
from sessionstore.remote.changes import Changes
from sessionstore.remote.vault import DELETES, LOG, STATE, TRANSCRIPTS, Vault, beside, packed
from sessionstore.store.catalogue import ledger, pieces, remote_log, remote_state
from sessionstore.store.catalogue.pieces import Piece
from sessionstore.store.catalogue.remote_log import UNSTATED
from sessionstore.store.files.opened import Folder

_MOST_AT_ONCE = 64


def take(folder: Folder, vault: Vault) -> None:
    """What is there and unnamed is added to the log. What is named and gone is dropped from it, and sent again."""
    with (
        folder.catalogue.read() as db
    ):  # An object is written before it is named, so the listings come second.
        named, merged = remote_log.objects(db), remote_log.merged(db)
    listed = {
        kind: [each.name for each in vault.bucket.listing(kind)] for kind in (DELETES, TRANSCRIPTS, STATE)
    }
    unnamed = [name for name in listed[DELETES] if beside(name, LOG) not in merged]
    unnamed += [name for name in listed[TRANSCRIPTS] if name not in named]
    for first in range(0, len(unnamed), _MOST_AT_ONCE):
        documents = vault.read(unnamed[first : first + _MOST_AT_ONCE])
        with folder.catalogue.write() as db:
            # Those in the trash are this store's own, which it has failed to name or has removed.
            trash, touched = remote_log.trash(db), set[str]()
            remote_log.add_trash(db, remote_log.removed_among(db, documents))
            for name, document in documents.items():
                if name.startswith(DELETES):
                    touched |= changes.add(db, UNSTATED, Changes.from_json(document), [])
                elif name not in trash and not pieces.get(db, name):
                    piece = Piece._make(document["piece"])._replace(size=len(packed(document)))
                    touched |= changes.add(db, UNSTATED, Changes([piece]), [])
            conversations.reconcile(db, touched)
    gone = named.difference(listed[TRANSCRIPTS], listed[STATE])
    with folder.catalogue.write() as db:
        unstated = remote_log.objects(db, [UNSTATED]) & gone
        remote_state.drop(db, unstated)
        remote_state.set_fate(db, gone, remote_state.Fate.GOES)
        conversations.reconcile(db, pieces.drop(db, unstated) + pieces.mark_lost(db, gone))
        if doubted := remote_log.take_doubted_users(db):
            for owner in remote_state.owners(db):
                if doubted.intersection(ledger.hashes_of_user(owner)):
                    remote_state.doubt_owner(db, owner, "", anonymous_only=True)
        remote_log.note_inventory(db, vault.key.id)
