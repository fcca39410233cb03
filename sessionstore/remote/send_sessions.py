"""Send the sessions that have changed, the deletes, and whatever else the log should say and does not.

A turn gives one piece with what it adds. After an edit, the new piece is built on the last one whose words the session
still has, so that those with the replaced words can leave the remote.
"""

import base64
import json
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import xxhash

from sessionstore.common.checks import stored_json
from sessionstore.remote import merging
from sessionstore.remote.log import Changes, Log
from sessionstore.remote.vault import TRANSCRIPTS, Vault, packed
from sessionstore.store import tokens
from sessionstore.store.catalogue import geometries, pieces, remote_log, repairs, replicas, sessions, versions
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.pieces import Kind, Piece
from sessionstore.store.catalogue.remote_log import UNSTATED
from sessionstore.store.catalogue.replicas import Replica, Sent
from sessionstore.store.files.folder import Folder
from sessionstore.store.transcript import without_positions

logger = logging.getLogger(__name__)

_MOST_SESSIONS = 256
_BATCH_BYTES = 4 * 2**20

# More than this is given a piece of its own when it must be sent again, or every later edit would send it once more.
_MOST_BYTES_SENT_AGAIN = 2**14
_MOST_PIECE_BYTES = 64 * 2**20


class _Start(NamedTuple):
    """Where the new pieces begin."""

    base: str
    message: int
    token: int
    changes: str
    replaces: bool


def send_some(folder: Folder, vault: Vault, log: Log) -> bool:
    """One entry's worth. False if nothing waited."""
    with folder.catalogue.read() as db:
        has_branches = replicas.displaced(db) and remote_log.has_work(db)
    if has_branches:
        with folder.catalogue.write() as db:
            merging.settle_branch_names(db)
    objects, damaged, size = dict[str, bytes](), [], 0
    with folder.catalogue.read() as db:
        entry = Changes.stated_by(db, [UNSTATED])
        for replica in replicas.unsent(db, _MOST_SESSIONS):
            if size > _BATCH_BYTES:
                break
            if not (made := _cut(db, replica, lambda: vault.key.new_name(TRANSCRIPTS))):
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
    repairs.keep_what_reads(db, row)
    merging.reconcile(db, [replicas.of_session(db, row.id).conversation])


def _cut(db: Db, replica: Replica, new_name: Callable[[], str]) -> list[tuple[Piece, dict[str, Any]]]:
    """Each piece with its document. There are none if the session is damaged, which must never be published."""
    row, sent = sessions.get(db, replica.id), replicas.sent(db, replica.id)
    try:
        start = _start(db, row, replica, sent)
        stored = sessions.messages_from(db, row.id, start.message)
        ids = sessions.ids_from(db, row.id, start.token)
        messages = [json.loads(body) for _, body in stored]
    except ValueError:
        return []
    is_complete = (
        start.message + len(stored) == row.message_count and start.token + tokens.count(ids) == row.length
    )
    # Checking all of it costs as much as the session is long. Receivers check a mere addition, and it replaces nothing.
    if not is_complete or (start.replaces and repairs.session_fault(db, row)):
        return []

    geometry = geometries.get(db, row.geometry)
    heading = {
        "user": row.user,
        "name": replica.wanted_name or row.name,
        "known_erasures": replica.known_erasures,
        "geometry": geometry.to_json(),
        "label": geometry.label,
        "metadata": row.metadata,
        "created_at": row.created_at,
        "hashes": [row.token_hash.hex(), row.message_hash.hex()],
    }
    made, (base, first_message, first_token, changes, _) = [], start
    ends = _ends(row, sent, start, [len(body) for _, body in stored])
    for number, (message_count, length) in enumerate(ends, start=1):
        own = slice(first_message - start.message, message_count - start.message)
        kind = Kind.VERSION if number == len(ends) else Kind.PART
        extent = first_message, message_count, first_token, length
        version, words = (changes, versions.depth(replica.version)), _words(messages[own])
        piece = Piece(new_name(), replica.conversation, base, kind, *version, *extent, words, row.used_at, 0)
        added = base64.b64encode(tokens.cut(ids, first_token - start.token, length - start.token)).decode()
        contents = {"ids": added, "messages": messages[own], "stops": [stop for stop, _ in stored[own]]}
        made.append((piece, {"piece": piece, **heading, **contents}))
        base, first_message, first_token = piece.object, message_count, length
        changes = versions.difference(replica.version, sent.version) if sent else changes
    return made


def _start(db: Db, row: sessions.Row, replica: Replica, sent: Sent | None) -> _Start:
    whole = _Start("", 0, 0, replica.version, replaces=True)
    if sent is None:
        return whole
    base, changed = pieces.get(db, sent.piece), list[Piece]()
    while base and (base.message_count > sent.kept_messages or base.length > sent.kept_tokens):
        changed.append(base)
        base = pieces.get(db, base.base)
    # A template may spell the last reply anew once another message follows it. Its piece can stay.
    while changed and _keeps_words(db, row, changed[-1]):
        base = changed.pop()
    if base is None:
        return whole
    return _Start(
        base.object,
        min(sent.kept_messages, base.message_count, *(piece.first_message for piece in changed)),
        min(sent.kept_tokens, base.length, *(piece.first_token for piece in changed)),
        versions.joined(
            [*(piece.changes for piece in changed[::-1]), versions.difference(replica.version, sent.version)]
        ),
        replaces=bool(changed),
    )


def _keeps_words(db: Db, row: sessions.Row, piece: Piece) -> bool:
    if not piece.first_message < piece.message_count < row.message_count:
        return False
    stored = sessions.messages_from(db, row.id, piece.first_message, piece.message_count)
    return _words([json.loads(body) for _, body in stored]) == piece.words


def _words(messages: list[dict[str, Any]]) -> str:
    """It is short, since the log keeps it for a while after a delete."""
    return xxhash.xxh32_hexdigest(stored_json(list(map(without_positions, messages))).encode())


def _ends(row: sessions.Row, sent: Sent | None, start: _Start, sizes: list[int]) -> list[tuple[int, int]]:
    """The number of messages and of tokens after each piece."""
    ends, size = [], 0
    for number, more in enumerate(sizes, start=start.message):
        if size + more > _MOST_PIECE_BYTES:
            ends.append((number, start.token))
            size = 0
        size += more
    if sent and start.replaces:
        again = sum(sizes[: sent.kept_messages - start.message]) + tokens.ID_BYTES * (
            sent.kept_tokens - start.token
        )
        if again > _MOST_BYTES_SENT_AGAIN:
            ends = [end if end[0] < sent.kept_messages else (end[0], sent.kept_tokens) for end in ends]
            ends = sorted({*ends, (sent.kept_messages, sent.kept_tokens)})
    return [*ends, (row.message_count, row.length)]
