"""Keep this store's sessions equal to the latest versions on the remote: one session for each."""

import base64
from collections.abc import Iterable
from typing import Any

from sessionstore import tokens
from sessionstore.catalogue import geometries, ledger, remote_log, replicas, sessions
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.replicas import Head, Replica
from sessionstore.geometry import Geometry
from sessionstore.operations import editing, erasure
from sessionstore.operations.removal import Tally
from sessionstore.remote import naming, versions
from sessionstore.remote.versions import Writer
from sessionstore.transcript import Transcript


def reconcile(db: Db, conversations: Iterable[str]) -> None:
    """Carry out deletes, forget the versions that later ones replace, and note what must come down or go up.

    Every board takes a replaced version off the remote, since its writer may have died before it could.
    """
    freed = []
    for conversation in conversations:
        of_it = "conversation = ?", (conversation,)
        tombstones, known, held = replicas.tombstones(db, *of_it), replicas.heads(db, *of_it), []
        for replica in replicas.select(db, *of_it):
            if versions.is_deleted(replica.version, tombstones):
                (row,) = sessions.with_ids(db, [replica.session])
                erasure.erase_state_of(db, row, Tally())
                replicas.forget(db, replica)
                sessions.delete(db, row)
                freed.append((row.user, row.name))
            else:
                held.append(replica)
        heads = []
        for head in known:
            if versions.is_deleted(head.version, tombstones) or any(
                h.version != head.version and versions.includes(h.version, head.version) for h in known
            ):
                replicas.drop_heads(db, [head.object])
                remote_log.add_trash(db, [head.object])
            else:
                heads.append(head)
                replicas.set_wanted(
                    db, head, not any(versions.includes(r.version, head.version) for r in held)
                )
        for replica in held:
            is_there = any(
                not head.is_lost and versions.includes(head.version, replica.version) for head in heads
            )
            if (is_unsent := replica.is_changed or not is_there) != replica.is_unsent:
                replicas.put(db, replica._replace(is_unsent=is_unsent))
    naming.settle(db, freed)


def with_own_version(db: Db, replica: Replica, writer: Writer) -> Replica:
    """A change that was made here gets its version only when it meets the remote."""
    if replica.is_changed:
        replica = replica._replace(
            version=writer.next_version(replica.version, replica.session), is_changed=False
        )
        replicas.put(db, replica)
    return replica


def document_of(db: Db, replica: Replica) -> dict[str, Any]:
    (row,) = sessions.with_ids(db, [replica.session])
    geometry = geometries.get(db, row.geometry)
    return {
        "user": row.user,
        "name": replica.wanted_name or row.name,
        "geometry": geometry.to_json(),
        "label": geometry.label,
        "ids": base64.b64encode(sessions.read_ids(db, row.id)).decode(),
        "messages": sessions.read_messages(db, row.id),
        "stops": sessions.message_stops(db, row.id),
        "metadata": row.metadata,
        "created_at": row.created_at,
        "used_at": row.used_at,
    }


def take(db: Db, head: Head, document: dict[str, Any], writer: Writer) -> None:
    """Move on the session that this version continues. If there is none, it becomes a session of its own."""
    if not replicas.heads(db, "object = ? AND is_wanted", (head.object,)):
        return
    held = [
        with_own_version(db, each, writer)
        for each in replicas.select(db, "conversation = ?", (head.conversation,))
    ]
    earlier = next((replica for replica in held if versions.includes(head.version, replica.version)), None)
    user, ids, now = document["user"], base64.b64decode(document["ids"]), ledger.tick(db)
    geometry = geometries.register(db, Geometry.from_json(document["geometry"], label=document["label"]))
    if earlier:
        (row,) = sessions.with_ids(db, [earlier.session])
    else:
        row = sessions.create(db, user, naming.unused(), geometry, now._replace(time=document["created_at"]))
    if row.user != user:
        erasure.erase_state_of(db, row, Tally())
        sessions.rename(db, row, naming.unused(), user=user)
    (moved,) = sessions.with_ids(db, [row.id])
    transcript = Transcript(document["messages"], tokens.MAX_TOKENS)
    sessions.update(
        db, moved, geometry, ids, transcript, document["metadata"], now._replace(time=head.used_at)
    )
    sessions.set_message_stops(db, row.id, document["stops"])
    editing.record_stored_state(db, moved._replace(geometry=geometry), ids)
    wanted_name = None if document["name"] == moved.name else document["name"]
    replicas.put(db, Replica(row.id, head.conversation, head.version, wanted_name=wanted_name))
    naming.settle(db, [(user, document["name"]), (row.user, row.name)])
    reconcile(db, [head.conversation])
