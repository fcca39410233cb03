"""Keep the store within its limits: least recently used first, leaves before parents, never a transcript."""

import time
from dataclasses import dataclass

from sessionstore.catalogue import ledger, segments, tips
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.segments import ROOT, SHARED
from sessionstore.common.units import format_size
from sessionstore.operations.prefix import Path
from sessionstore.operations.tree import Remover, Tally

# Other writers wait for no more than this many evictions, and the WAL they need fits the reserve.
_STEPS_PER_TRANSACTION = 64


@dataclass(frozen=True)
class Goal:
    """Bounds to reach, for one user's state or for all of it."""

    user: str | None = None
    max_bytes: int | None = None
    max_sessions: int | None = None
    unused_since: float | None = None
    cause: str | None = None


@dataclass(frozen=True)
class Spared:
    """What a save has just written: it never evicts its own path."""

    segment: int = ROOT
    tip: int | None = None


def goals_of_limits(db: Db, users: list[str]) -> list[Goal]:
    """Quotas come first, so that a user over theirs pays before anyone else does."""
    totals = ledger.totals(db)
    quotas = [Goal(user, ledger.quota(db, user), cause="quota") for user in users if user != SHARED]
    return [*quotas, Goal(None, totals.max_bytes, totals.max_sessions)]


def goal_of_prune(
    user: str | None, max_bytes: int | None, keep: int | None, older_than: float | None
) -> Goal:
    return Goal(
        user, max_bytes, keep, None if older_than is None else time.time() - older_than, cause="prune"
    )


def evict_some(db: Db, goals: list[Goal], spared: Spared, tally: Tally) -> bool:
    """One transaction's worth. True once nothing more should or can go."""
    steps = 0
    for goal in goals:
        while _evict_one(db, goal, spared, tally):
            steps += 1
            if steps == _STEPS_PER_TRANSACTION:
                return False
    return True


def _evict_one(db: Db, goal: Goal, spared: Spared, tally: Tally) -> bool:
    def remover(limit: str) -> Remover:
        return Remover(db, goal.cause or limit, tally, is_eviction=True)

    tip = leaf = None
    if goal.max_sessions is not None and _entries(db, goal.user) > goal.max_sessions:
        tip = tips.oldest(db, user=goal.user, spare=spared.tip)
    if tip is None and goal.unused_since is not None:
        tip = tips.oldest(db, user=goal.user, spare=spared.tip, before=goal.unused_since)
    if tip:
        _release(remover("max_sessions"), tip)
        return True
    if goal.max_bytes is not None and _bytes(db, goal.user) > goal.max_bytes:
        leaf = segments.oldest_leaf(db, owner=goal.user, spare=spared.segment)
    if leaf is None and goal.unused_since is not None:
        leaf = segments.oldest_leaf(db, owner=goal.user, spare=spared.segment, before=goal.unused_since)
    if leaf:
        remover("max_bytes").leaf(leaf)
    return leaf is not None


def _entries(db: Db, user: str | None) -> int:
    return ledger.totals(db).tips if user is None else tips.count(db, user=user)


def _bytes(db: Db, user: str | None) -> int:
    return ledger.totals(db).bytes if user is None else ledger.owner_bytes(db, user)


def _release(remover: Remover, tip: tips.Tip) -> None:
    """Drop all the state that only this entry needs, on the branches that it left too."""
    db, ends = remover.db, [tip.segment]
    if tip.session is not None:
        tips.leave_trail(db, tip)
        ends = tips.trails(db, tip.session)
    tips.delete(db, tip)
    for end in ends:
        remover.unneeded_from(end)


def cut_to_max_tokens(db: Db, tally: Tally) -> None:
    """A save keeps to this limit by itself, so only a change of limits or pins needs this scan."""
    max_tokens = ledger.totals(db).max_tokens
    if max_tokens is None:
        return
    pinned = segments.pinned(db)
    remover = Remover(db, "max_tokens", tally, is_eviction=True)
    for segment in segments.reaching_past(db, max_tokens):
        if segment.id not in pinned:
            remover.from_position(segment, max_tokens)


def shortfall(db: Db, goals: list[Goal]) -> str:
    """After evicting all that can go: a sentence if pins keep a goal out of reach."""
    for goal in goals:
        if goal.max_bytes is not None and (held := _bytes(db, goal.user)) > goal.max_bytes:
            return f"pinned sessions hold {format_size(held)}, more than {format_size(goal.max_bytes)}; unpin some"
        if goal.max_sessions is not None and (held := _entries(db, goal.user)) > goal.max_sessions:
            return f"{held:,} sessions are pinned, more than {goal.max_sessions:,}; unpin some"
    return ""


def room_for_save(db: Db, owner: str, path: Path, wanted: int, *, pinned: bool) -> tuple[int, str]:
    """How many of `wanted` new bytes fit once all else that can go is evicted, and if not all, why."""
    totals = ledger.totals(db)
    if totals.max_sessions is not None and owner != SHARED:
        pins = tips.count_pinned(db)
        if totals.max_sessions == 0 or (pins >= totals.max_sessions and not pinned):
            cause = "pinned sessions fill" if pins else "there is no room under"
            return 0, f"{cause} the limit of {totals.max_sessions:,} sessions; see `sessionstore limits`"
    bounds = [(None, totals.max_bytes, "the store's limit")]
    room, why = wanted, ""
    for user, limit, name in (
        bounds if owner == SHARED else [*bounds, (owner, ledger.quota(db, owner), "the user's quota")]
    ):
        if limit is None or _bytes(db, user) + wanted <= limit:
            continue
        own = {
            segment.id: (segment.owner, 0 if segment.damaged else segment.size) for segment in path.segments
        }
        kept = {
            id_: size for id_, (whose, size) in (segments.pinned(db) | own).items() if user in (None, whose)
        }
        if (left := max(0, limit - sum(kept.values()))) < room:
            room, by_pins = left, sum(size for id_, size in kept.items() if id_ not in own)
            why = f"{name} of {format_size(limit)} holds no more"
            why += f", with {format_size(by_pins)} pinned; unpin a session or" if by_pins else ";"
            why += " raise it with `sessionstore limits`"
    return room, why
