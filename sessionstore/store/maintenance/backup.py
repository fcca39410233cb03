"""Write and restore a backup, which is a catalogue with the sessions and settings, and no tree.

A restore neither undoes a board's delete nor replaces a session that is there.
"""

import contextlib
import hashlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

from sessionstore.remote import merging
from sessionstore.remote.merging import Copy
from sessionstore.store.catalogue import (
    database,
    remote_log,
    repairs,
    replicas,
    segments,
    sessions,
    tombstones,
    versions,
)
from sessionstore.store.catalogue.database import UNREADABLE, Db
from sessionstore.store.catalogue.replicas import Replica
from sessionstore.store.files import atomic
from sessionstore.store.files.folder import Folder


def write(folder: Folder, path: Path, *, overwrite: bool) -> int:
    """Returns the number of sessions."""
    atomic.refuse_inside(folder.root, path, "a backup")
    with folder.catalogue.read() as db:
        copy = database.copy_in_memory(db)
    with contextlib.closing(copy):
        segments.forget_tree(copy)
        tombstones.forget_unsent_erasures(copy)
        count, image = sessions.count(copy), database.image_of(copy)
    atomic.write(path, image, overwrite=overwrite)
    return count


def restore(backup: Db, db: Db) -> Counter[str]:
    """Counts the sessions that were `copied`, that are `lost`, that stay `deleted`, and that were `undeleted`.

    In a store that has never shared its sessions, a backup is the one way to take back a delete.
    """
    counts, origins, undeleted = Counter[str](), {}, set()

    def name_for(row: sessions.Row, replica: Replica) -> str | None:
        deletes = tombstones.covering(tombstones.of_conversation(db, replica.conversation), replica.version)
        is_deleted = not all(each.spares(row.used_at, pinned=bool(row.pinned)) for each in deletes)
        if remote_log.has_had_remote(db) and (
            is_deleted or tombstones.is_erased(db, row.user, replica.known_erasures)
        ):
            counts["deleted"] += 1
            return None
        if _is_there(backup, db, row, replica):
            return None
        if not any(each.salvaged for each in replicas.of_conversation(db, replica.conversation)):
            apart = _conversation_apart(row, replica)
            if any(
                _holds_all_of(merging.read_copy(db, each), backup, row)
                for each in replicas.of_conversation(db, apart)
            ):
                return None
            if remote_log.has_had_remote(db) and tombstones.of_conversation(db, apart):
                counts["deleted"] += 1
                return None
        name = sessions.temporary_name() if sessions.find(db, row.user, row.name) else row.name
        origins[row.user, name] = row
        if is_deleted:
            undeleted.add((row.user, name))
        return name

    copied, counts["lost"] = repairs.copy_sessions(backup, db, name_for, is_backup=True)
    restored = set(copied)
    for row in sessions.with_ids(db, copied):
        counts["copied"] += _settle(
            db, row, origins[row.user, row.name], restored, (row.user, row.name) in undeleted
        )
    counts["undeleted"] = len(undeleted)
    return counts


def _is_there(backup: Db, db: Db, row: sessions.Row, replica: Replica) -> bool:
    """Whether the session, or what it has become, has its name. A backup of format 2 may know it only by its age."""
    for live in replicas.rivals(db, row.user, replica.wanted_name or row.name):
        is_same = sessions.get(db, live.id).created_at == row.created_at
        if (
            is_same
            and not live.salvaged
            and versions.includes(live.version, versions.by_people(replica.version))
        ):
            # Where another board may have written the live one, only the words tell if it has the last changes.
            is_unsure = replica.salvaged and remote_log.has_had_remote(db)
            return not is_unsure or _holds_all_of(merging.read_copy(db, live), backup, row)
    return False


def _holds_all_of(live: Copy, backup: Db, row: sessions.Row) -> bool:
    try:
        ids, messages = sessions.read_ids(backup, row.id), sessions.read_messages(backup, row.id)
    except (ValueError, *UNREADABLE):
        return False
    return live.holds_all_of(replace(live, ids=ids, messages=messages))


def _conversation_apart(row: sessions.Row, replica: Replica) -> str:
    """For a backup's session that becomes a conversation of its own. A second restore finds it again by this."""
    contents = replica.conversation, row.user, row.name, row.token_hash, row.message_hash
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:24]


def _settle(db: Db, row: sessions.Row, origin: sessions.Row, restored: set[int], was_deleted: bool) -> bool:
    """False if it has only mended a session that was salvaged."""
    replica, name = replicas.of_session(db, row.id), origin.name
    live = [each for each in replicas.of_conversation(db, replica.conversation) if each.id not in restored]
    for damaged in (each for each in live if each.salvaged and not was_deleted):
        version = versions.branched(versions.NONE) if replica.salvaged else replica.version
        copy = merging.read_copy(
            db, replica._replace(version=version, wanted_name=replica.wanted_name or name)
        )
        if merging.mend(db, damaged, copy):
            sessions.delete(db, row)
            return False
    if row.name != name:
        sessions.rename(db, row, sessions.free_name(db, row.user, name), user=row.user)
    if live or was_deleted:  # Otherwise its successor would replace it, or a delete of that would take it.
        replicas.put_as_change(
            db, Replica(row.id, _conversation_apart(origin, replica), versions.NONE, replica.known_erasures)
        )
    return True
