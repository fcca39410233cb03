"""Take off the remote what a delete or a later version has left without a use, and what a prune chooses."""

import time

from sessionstore.remote.bucket import each
from sessionstore.remote.log import Changes, Log
from sessionstore.remote.merging import Standing
from sessionstore.remote.vault import DELETES, LOG, SNAPSHOTS, STATE, TRANSCRIPTS, Vault, beside
from sessionstore.store.catalogue import pieces, remote_log, remote_state, replicas, sessions
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.pieces import Piece
from sessionstore.store.catalogue.remote_state import Fate, Record
from sessionstore.store.files.folder import Folder

ORPHAN_SECONDS = 86400
"""An object that is younger may still get its entry."""


def remove_unneeded(folder: Folder, log: Log) -> None:
    """The entry that says so goes up first. Merging it puts the objects into the trash."""
    with folder.catalogue.read() as db:
        removed = _spare_pieces(db) + [r.object for r in remote_state.with_fate(db, Fate.GOES)]
        needed, unneeded = _judge_doubtful(db)
        # What is still here of those rows has survived the delete, and is sent again.
        resent = [segment for record in unneeded for segment in remote_state.segments_sent_as(db, record)]
    removed += [record.object for record in unneeded]

    def settle(db: Db) -> None:
        for record, conversation in needed.items():
            remote_state.keep_for(db, record, conversation)
            if not replicas.of_conversation(db, conversation):  # It was deleted too, just now.
                remote_state.doubt(db, [record.object])
        remote_state.note_unsent(db, resent)

    if removed:
        log.append(Changes(removed=removed), settle)
    elif needed:
        with folder.catalogue.write() as db:
            settle(db)


def choose(db: Db, max_bytes: int | None, older_than: float | None) -> list[Record]:
    """The state that was sent longest ago, where rows count as new as the newest that are built on them."""
    records = sorted(remote_state.every(db), key=lambda record: (-record.start, -record.is_checkpoint))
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


def trash_orphans(folder: Folder, vault: Vault, log: Log, *, all_state: bool) -> None:
    """Objects that no entry names, left by a board that died while sending, or by an entry that was lost.

    Call it after an inventory has been sent. Even then, no transcript goes that can be read.
    """
    found = [each for kind in (STATE, TRANSCRIPTS, SNAPSHOTS, DELETES) for each in vault.bucket.listing(kind)]
    now = max((each.written_at for each in (*found, *vault.bucket.listing(LOG))), default=0)
    vault.bucket.sweep(now - ORPHAN_SECONDS)
    if log.receive():  # An entry that cannot be read may name any of them.
        return
    with folder.catalogue.read() as db:
        named = remote_log.objects(db)
        named.update(beside(entry, kind) for entry in remote_log.merged(db) for kind in (SNAPSHOTS, DELETES))
    orphans = {
        name
        for name, written_at in found
        if name not in named and (written_at < now - ORPHAN_SECONDS or (all_state and name.startswith(STATE)))
    }
    orphans -= set(vault.read([name for name in orphans if name.startswith(TRANSCRIPTS)]))
    with folder.catalogue.write() as db:
        remote_log.add_trash(db, orphans - remote_log.objects(db))


def empty_trash(folder: Folder, vault: Vault) -> None:
    with folder.catalogue.read() as db:
        trash = list(remote_log.trash(db))
    if trash:
        each(vault.bucket.delete, trash)
        with folder.catalogue.write() as db:
            remote_log.forget_trash(db, trash)


def _judge_doubtful(db: Db) -> tuple[dict[Record, str], list[Record]]:
    """An object stays only if a session needs all of it. Returns those with that conversation, and the others."""
    waiting = sorted(remote_state.with_fate(db, Fate.STAYS_IF_NEEDED), key=lambda record: record.start)
    holders, asked, seen = dict[str, str](), set[int](), set(waiting)
    needed, unneeded = {}, []
    while waiting:
        record = waiting.pop()
        for row in sessions.with_ids(db, remote_state.likely_holders(db, record)):
            if record.object not in holders and row.id not in asked:
                asked.add(row.id)
                found = remote_state.matches(
                    db, row.geometry, row.user, sessions.read_ids(db, row.id), doubtful=True
                )
                conversation = replicas.of_session(db, row.id).conversation
                holders |= {held.object: conversation for held, reach in found if reach == held.stop}
        if record.object in holders:
            needed[record] = holders[record.object]
            continue
        unneeded.append(record)
        if not remote_state.segments_sent_as(db, record):
            # Nothing mends the path, so what follows is of no use.
            following = [other for other in remote_state.following(db, record) if other not in seen]
            seen.update(following)
            waiting += following
    return needed, unneeded


def _spare_pieces(db: Db) -> list[str]:
    """Each tip that is to go, and the pieces that only it is built on."""
    going: dict[str, None] = {}
    for tip in pieces.with_fate(db, pieces.Fate.GOES):
        standing = Standing(db, tip.conversation)
        piece: Piece | None = tip
        while (
            piece and standing.can_spare(piece) and all(name in going for name in pieces.built_on(db, piece))
        ):
            going[piece.object] = None
            piece = pieces.get(db, piece.base)
    return list(going)
