"""Give each session its name, where several want the same. Every board comes to the same answer by itself."""

import hashlib
import os
from collections.abc import Iterable

from sessionstore.catalogue import replicas, sessions
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.replicas import Replica
from sessionstore.common.checks import MAX_NAME_CHARS
from sessionstore.remote import versions


def unused() -> str:
    """For a session until its name is settled, in the same transaction."""
    return os.urandom(16).hex()


def settle(db: Db, names: Iterable[tuple[str, str]]) -> None:
    """The session with the most changes keeps the name, so going on with it never costs it that name."""
    for user, name in names:
        holder = sessions.find(db, user, name)
        condition = (
            "session = ?1 OR (wanted_name = ?2 AND (SELECT user FROM sessions WHERE id = session) = ?3)"
        )
        rivals = replicas.select(db, condition, (holder.id if holder else None, name, user))
        rivals.sort(
            key=lambda replica: (versions.changes(replica.version), replica.conversation, replica.version)
        )
        for loser in rivals[:-1]:
            _rename(db, loser._replace(wanted_name=name), _fork_name(db, user, name, loser))
        for winner in rivals[-1:]:
            _rename(db, winner._replace(wanted_name=None), name)


def settle_changes(db: Db) -> None:
    """After changes that were made here. A fork keeps its name for good when the session that displaced it has gone."""
    for replica in replicas.select(db, "wanted_name IS NOT NULL"):
        (row,), name = sessions.with_ids(db, [replica.session]), replica.wanted_name or ""
        if sessions.find(db, row.user, name):
            settle(db, [(row.user, name)])
        else:
            replicas.put(db, replica._replace(is_changed=True, is_unsent=True, wanted_name=None))


def _fork_name(db: Db, user: str, name: str, replica: Replica) -> str:
    digest = hashlib.sha256(f"{replica.conversation}{replica.version}".encode()).hexdigest()
    endings = (f" (fork {digest[:digits]})" for digits in range(4, len(digest)))
    names = (name[: MAX_NAME_CHARS - len(ending)] + ending for ending in endings)
    return next(
        name for name in names if not (row := sessions.find(db, user, name)) or row.id == replica.session
    )


def _rename(db: Db, replica: Replica, name: str) -> None:
    (row,) = sessions.with_ids(db, [replica.session])
    if row.name != name:
        sessions.rename(db, row, name, user=row.user)
    replicas.put(db, replica)  # This is no change of the session.
