"""Bring down the versions that no session here has reached, and put each together from its pieces."""

import base64
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from sessionstore.remote import merging
from sessionstore.remote.merging import Copy, Standing
from sessionstore.remote.vault import Vault
from sessionstore.store import tokens
from sessionstore.store.catalogue import pieces, remote_log, tombstones, versions
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.pieces import Fate, Kind, Piece
from sessionstore.store.files.folder import Folder
from sessionstore.store.geometry import Geometry
from sessionstore.store.transcript import Transcript, without_positions

Documents = Mapping[str, dict[str, Any]]

_MOST_SESSIONS = 256
_BATCH_BYTES = 4 * 2**20


class _Wanted(NamedTuple):
    chain: list[Piece]
    held: int
    """So many of its pieces need not be read, since a session here has what they hold."""
    objects: list[str]


def receive(folder: Folder, vault: Vault) -> list[str]:
    """Take every version that is wanted, oldest first. Returns the objects that are in the way."""
    with folder.catalogue.read() as db:
        tips = pieces.with_fate(db, Fate.IS_WANTED)
    unreadable: dict[Piece, list[str]] = {}
    # A version that does not come out right on top of a session here is read again, from its first piece.
    for is_whole in (False, True):
        for batch in _batches(folder, [tip for tip in tips if not unreadable.get(tip)], is_whole=is_whole):
            documents = vault.read([name for wanted in batch for name in wanted.objects])
            with folder.catalogue.write() as db:
                for wanted in batch:
                    if pieces.is_wanted(db, wanted.chain[-1]):
                        unreadable[wanted.chain[-1]] = _take(db, wanted, documents)
    with folder.catalogue.read() as db:
        stuck = [tip for tip in unreadable if pieces.is_wanted(db, tip)]
    return list(dict.fromkeys(name for tip in stuck for name in unreadable[tip] or [tip.object]))


def salvage(folder: Folder, vault: Vault) -> list[str]:
    """Keep what reads of the versions that no board has sent again. Returns the pieces that this replaces.

    The result goes on from no version that it lacks a message of. So a whole one that turns up survives beside it.
    """
    with folder.catalogue.read() as db:
        chains = [pieces.chain(db, tip) for tip in pieces.with_fate(db, Fate.IS_WANTED)]
    replaced = []
    for chain in chains:
        documents = vault.read([piece.object for piece in chain])
        with folder.catalogue.write() as db:
            if not pieces.is_wanted(db, chain[-1]) or _is_erased(db, chain, documents):
                continue
            if documents:
                _keep_remains(db, _assembled(chain, 0, None, documents))
        damaged = (at for at, piece in enumerate(chain) if piece.object not in documents)
        replaced += [piece.object for piece in chain[0 if chain[0].base else next(damaged, -1) :]]
    return replaced


def _batches(folder: Folder, tips: list[Piece], *, is_whole: bool) -> Iterator[list[_Wanted]]:
    tips = tips[::-1]
    while tips:
        batch, size = list[_Wanted](), 0
        with folder.catalogue.read() as db:
            while tips and len(batch) < _MOST_SESSIONS and size < _BATCH_BYTES:
                if pieces.is_wanted(db, tip := tips.pop()):
                    batch.append(wanted := _wanted(db, tip, is_whole=is_whole))
                    size += sum(piece.size for piece in wanted.chain[wanted.held :])
        if batch:
            yield batch


def _wanted(db: Db, tip: Piece, *, is_whole: bool) -> _Wanted:
    chain, held = pieces.chain(db, tip), 0
    if not is_whole and (earlier := Standing(db, tip.conversation).before(_version(chain))):
        held = next(
            at for at, piece in enumerate(chain) if not versions.includes(earlier.version, piece.changes)
        )
    needed = chain[held:]
    # While nobody mends the damage, each round only looks whether it is still there, and whose session it is.
    if (needed[0].base and not held) or (needed[0].is_lost and not is_whole):
        needed = [needed[0], tip]
    return _Wanted(chain, held, list(dict.fromkeys(piece.object for piece in needed)))


def _take(db: Db, wanted: _Wanted, documents: Documents) -> list[str]:
    """Take the version, or else the last one before the damage. Returns the objects that cannot be read."""
    chain, held, tip = wanted.chain, wanted.held, wanted.chain[-1]
    unreadable = [name for name in wanted.objects if name not in documents]
    if _is_erased(db, chain, documents):
        return []
    if chain[0].base and not held:
        return [chain[0].base]
    if unreadable and tip.kind == Kind.FORMAT_1 and tombstones.of_conversation(db, tip.conversation):
        # A delete of format 1 removed the versions that it had not seen too.
        remote_log.note_removed(db, unreadable, remote_log.UNSTATED)
        pieces.drop(db, unreadable)
        return []
    sound = next((at for at in range(held, len(chain)) if chain[at].object not in documents), len(chain))
    while sound > held and chain[sound - 1].kind == Kind.PART:
        sound -= 1
    standing = Standing(db, tip.conversation)
    if sound > held and standing.lacks(chain[sound - 1]):
        earlier = standing.before(_version(chain[:sound])) if held else None
        copy = _assembled(chain[:sound], held, merging.read_copy(db, earlier) if earlier else None, documents)
        if _is_sound(copy, documents[chain[sound - 1].object]):
            merging.take(db, copy)
    return unreadable


def _is_erased(db: Db, chain: list[Piece], documents: Documents) -> bool:
    """All pieces of a chain are one user's."""
    for document in (documents[piece.object] for piece in reversed(chain) if piece.object in documents):
        if is_erased := tombstones.is_erased(db, document["user"], document["known_erasures"]):
            merging.erase(db, chain[-1].conversation, _version(chain))
        return is_erased
    return False


def _version(chain: list[Piece]) -> str:
    return versions.joined(piece.changes for piece in chain)


def _assembled(chain: list[Piece], held: int, earlier: Copy | None, documents: Documents) -> Copy:
    """A piece that cannot be read leaves a gap."""
    ids, said = bytearray(), dict[int, tuple[dict[str, Any], int]]()
    if earlier:
        ids += earlier.ids
        said |= enumerate(zip(earlier.messages, earlier.stops, strict=True))
    for piece in chain[held:]:
        if piece.object in documents:
            last = documents[piece.object]
            ids[piece.first_token * tokens.ID_BYTES :] = base64.b64decode(last["ids"])
            said |= enumerate(zip(last["messages"], last["stops"], strict=True), start=piece.first_message)
            count = piece.first_message + len(last["messages"])
    kept = [said[number] for number in range(count) if number in said]
    return Copy(
        chain[-1].conversation,
        _version(chain),
        last["known_erasures"],
        last["user"],
        last["name"],
        Geometry.from_json(last["geometry"], label=last["label"]),
        bytes(ids),
        [message for message, _ in kept],
        [stop for _, stop in kept],
        last["metadata"],
        last["created_at"],
        chain[-1].used_at,
    )


def _is_sound(copy: Copy, document: dict[str, Any]) -> bool:
    token_hash, message_hash = map(bytes.fromhex, document["hashes"])
    is_same = Transcript(copy.messages, 0).digest == message_hash or not (copy.messages or message_hash)
    return is_same and tokens.token_hash(copy.ids) == token_hash


def _keep_remains(db: Db, found: Copy) -> None:
    messages = list(map(without_positions, found.messages))
    remains = replace(found, ids=b"", messages=messages, stops=[0] * len(messages))
    held = {replica: merging.read_copy(db, replica) for replica in Standing(db, found.conversation).whole}
    if not messages or any(copy.holds_all_of(remains) for copy in held.values()):
        return
    earlier = Standing(db, found.conversation).before(found.version)
    if earlier and not remains.holds_all_of(held[earlier]):
        earlier = None
    merging.write_copy(
        db,
        replace(remains, version=versions.branched(earlier.version if earlier else versions.NONE)),
        earlier,
    )
