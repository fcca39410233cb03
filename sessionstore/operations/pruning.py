"""Evictions that someone asked for: `prune`, and a change of limits or pins."""

import contextlib

from sessionstore.catalogue import connections, ledger
from sessionstore.catalogue.connections import Db
from sessionstore.folder.opened import Folder
from sessionstore.operations import retention, upkeep
from sessionstore.operations.retention import Goal, Spared
from sessionstore.operations.tree import Tally
from sessionstore.results import Removed


def prune(folder: Folder, *extra: Goal) -> Removed:
    tally = Tally()
    with folder.catalogue.write() as db:
        goals = _begin(db, extra, tally)
    upkeep.evict(folder, goals, tally, Spared())
    with upkeep.best_effort():  # on a full disk, a trim has to wait
        upkeep.settle(folder, wait=False)
    with folder.catalogue.read() as db:
        return tally.result(retention.shortfall(db, goals))


def keep_limits(folder: Folder, user: str) -> None:
    """After a change that touched only this user."""
    with folder.catalogue.read() as db:
        goals = retention.goals_of_limits(db, [user])
    upkeep.evict(folder, goals, Tally(), Spared())
    with upkeep.best_effort():
        upkeep.settle(folder, wait=False)


def rehearse(folder: Folder, *extra: Goal) -> Removed:
    """What `prune` would remove, found by running it on a copy of the catalogue."""
    tally = Tally()
    with folder.catalogue.read() as db:
        copy = connections.copy_in_memory(db)
    with contextlib.closing(copy), connections.transaction(copy):
        goals = _begin(copy, extra, tally)
        while not retention.evict_some(copy, goals, Spared(), tally):
            pass
        return tally.result(retention.shortfall(copy, goals))


def _begin(db: Db, extra: tuple[Goal, ...], tally: Tally) -> list[Goal]:
    retention.cut_to_max_tokens(db, tally)
    return [*extra, *retention.goals_of_limits(db, ledger.owners(db))]
