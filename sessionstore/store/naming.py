"""Give each session its name, where several want the same. Every board comes to the same answer by itself."""

import hashlib
import os
import re
from collections.abc import Iterable

from sessionstore.common.checks import MAX_NAME_CHARS
from sessionstore.store.catalogue import replicas, sessions, versions
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.catalogue.replicas import Replica


def unused() -> str:
    """For a session until its name is settled, in the same transaction."""
    return os.urandom(16).hex()


def free_name(db: Db, user: str, name: str) -> str:
    return _fork_name(db, user, name, unused(), None) if sessions.find(db, user, name) else name


def settle(db: Db, names: Iterable[tuple[str, str]]) -> None:
    """The session with the most changes keeps the name, so going on with it never costs it that name."""
    for user, name in names:
        rivals = replicas.rivals(db, user, name)
        rivals.sort(
            key=lambda replica: (versions.depth(replica.version), replica.conversation, replica.version)
        )
        for loser in rivals[:-1]:
            other = _fork_name(db, user, name, loser.conversation + loser.version, loser.id)
            _rename(db, loser._replace(wanted_name=name), other)
        for winner in rivals[-1:]:
            _rename(db, winner._replace(wanted_name=None), name)


def settle_changes(db: Db) -> None:
    """After changes that were made here. A fork keeps its name for good when the session that displaced it has gone."""
    for replica in replicas.displaced(db):
        (row,), name = sessions.with_ids(db, [replica.id]), replica.wanted_name or ""
        if sessions.find(db, row.user, name):
            settle(db, [(row.user, name)])
        else:
            replicas.forget_sent(
                db, row.id
            )  # A piece with only this change could not be told from a deleted one.
            replicas.put(
                db,
                replicas.of_session(db, row.id)._replace(
                    version=versions.tidied(replica.version), wanted_name=None
                ),
            )


def _fork_name(db: Db, user: str, name: str, seed: str, session: int | None) -> str:
    """One that is free, or that this session has already."""
    digest = hashlib.sha256(seed.encode()).hexdigest()
    name = re.sub(r"(?<=.) \(fork [0-9a-f]+\)$", "", name)
    endings = (f" (fork {digest[:digits]})" for digits in range(4, len(digest)))
    names = (name[: MAX_NAME_CHARS - len(ending)] + ending for ending in endings)
    return next(name for name in names if not (row := sessions.find(db, user, name)) or row.id == session)


def _rename(db: Db, replica: Replica, name: str) -> None:
    (row,) = sessions.with_ids(db, [replica.id])
    if row.name != name:
        sessions.rename(db, row, name, user=row.user)
    replicas.put(db, replica)
