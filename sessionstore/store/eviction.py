"""Decide which state goes to keep the limits. A transcript never does.

The least recently used goes first, and the end of a path before its start. There are two exceptions to that order.
Rows that lead to no checkpoint serve nobody, and go first. And while one-off prompts hold more than a quarter of a
limit, the oldest of them goes next, so that they cannot push out a conversation. It also goes before any conversation
of another model, if the room is for a one-off prompt.

A path is also limited in its checkpoints. It keeps its last two, those that other paths resume from, and the rest at
gaps that grow with their distance from its tip. An edit far from the tip makes many tokens new anyway, so it can
afford to start further back.
"""

import bisect
import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from sessionstore.common.units import format_size
from sessionstore.store import prefix, removal
from sessionstore.store.catalogue import (
    checkpoints,
    database,
    entries,
    geometries,
    ledger,
    remote_state,
    segments,
)
from sessionstore.store.catalogue.checkpoints import Checkpoint
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.ledger import Moment
from sessionstore.store.catalogue.segments import ROOT, SHARED, Segment
from sessionstore.store.files import layout, reserve
from sessionstore.store.files.folder import Folder
from sessionstore.store.prefix import EMPTY, Path
from sessionstore.store.removal import Remover, Tally
from sessionstore.store.results import MAX_CHECKPOINTS, Removed

# Other writers wait for no more than this many evictions.
_STEPS_PER_TRANSACTION = 64
_ONE_OFF_SHARE = 0.25

# The lowest rank goes first, and the highest never.
_PLAIN, _BRANCH, _FIXED = range(3)


@dataclass(frozen=True)
class Bounds:
    """What eviction must reach, for one user's state or for all of it."""

    user: str | None = None
    max_bytes: int | None = None
    max_sessions: int | None = None
    unused_since: float | None = None
    cause: str | None = None


@dataclass(frozen=True)
class Protected:
    """Where the path of a save ends. A save never evicts its own rows."""

    segment: int = ROOT
    stop: int = 0
    entry: int | None = None


def bounds_of_limits(db: Db, users: Iterable[str]) -> list[Bounds]:
    """Quotas come first, so that a user over theirs pays before anyone else does."""
    totals = ledger.totals(db)
    quotas = [Bounds(user, ledger.quota(db, user), cause="quota") for user in users if user != SHARED]
    return [*quotas, Bounds(None, totals.max_bytes, totals.max_sessions)]


def keep_limits(folder: Folder, users: Iterable[str]) -> None:
    with folder.catalogue.read() as db:
        bounds = bounds_of_limits(db, users)
    evict(folder, bounds, Protected(), Tally())


def prune(folder: Folder, extra: Bounds) -> Removed:
    tally = Tally()
    with folder.catalogue.write() as db:
        bounds = _begin_pruning(db, extra, tally)
    evict(folder, bounds, Protected(), tally)
    with folder.catalogue.read() as db:
        return tally.result(_shortfall(db, bounds))


def rehearse(folder: Folder, extra: Bounds) -> Removed:
    """What `prune` would remove, found by running it on a copy of the catalogue."""
    tally = Tally()
    with folder.catalogue.read() as db:
        copy = database.copy_in_memory(db)
    with contextlib.closing(copy), database.transaction(copy):
        bounds = _begin_pruning(copy, extra, tally)
        while not evict_some(copy, bounds, Protected(), tally):
            pass
        return tally.result(_shortfall(copy, bounds))


def evict(folder: Folder, bounds: Sequence[Bounds], protected: Protected, tally: Tally) -> None:
    finished = False
    while not finished:
        steps = min(_STEPS_PER_TRANSACTION, reserve.steps_that_fit(folder.root))
        with folder.catalogue.write() as db:
            finished = evict_some(db, bounds, protected, tally, steps)
        folder.writer.empty_trash()  # On a full disk, the next transaction needs this room.
    with removal.best_effort():  # On a full disk, a trim has to wait.
        removal.finish(folder, wait=False)


def free_disk(folder: Folder, size: int, protected: Protected) -> bool:
    """Evict this many bytes, or as many as can go. False if none can."""
    with folder.catalogue.read() as db:
        bounds = Bounds(max_bytes=max(0, held_bytes(db, None) - size), cause="disk_full")
    evicted = Tally()
    evict(folder, [bounds], protected, evicted)
    return bool(evicted.tokens or evicted.bytes)


def evict_some(
    db: Db, bounds: Sequence[Bounds], protected: Protected, tally: Tally, steps: int = _STEPS_PER_TRANSACTION
) -> bool:
    """One transaction's worth. True once nothing more should or can go."""
    for bound in bounds:
        while _evict_one(db, bound, protected, tally):
            steps -= 1
            if not steps:
                return False
    return True


def held_bytes(db: Db, user: str | None) -> int:
    """What the user's files, or all, will take once the pending trims are written."""
    trims = [segment for segment in segments.pending_trims(db) if user in (None, segment.owner)]
    freed = sum(segment.size - _size_up_to(db, segment, segment.stop) for segment in trims)
    return (ledger.totals(db).bytes if user is None else ledger.owner_bytes(db, user)) - freed


def unevictable_bytes(db: Db, user: str | None, path: Path, *, as_pin: bool = False) -> int:
    """What stays of the user's files, or of all, if everything goes but what is pinned and the rows of `path`.

    With `as_pin`, the path keeps its checkpoints too.
    """
    held = {*checkpoints.pinned(db), *(path.checkpoints(db) if as_pin else ())}
    own = [pair for pair in zip(path.segments, path.stops(), strict=True) if not pair[0].damaged]
    needs = {segment.id: (segment, stop) for segment, stop in sorted([*segments.pinned(db), *own], key=_stop)}
    return sum(checkpoint.size for checkpoint in held if user in (None, checkpoint.owner)) + sum(
        _size_up_to(db, segment, stop if segment.is_worth_cutting_at(stop) else segment.stop)
        for segment, stop in needs.values()
        if user in (None, segment.owner)
    )


def room_for_save(db: Db, owner: str, path: Path, wanted: int, *, pinned: bool) -> tuple[int, str]:
    """How many of `wanted` new bytes fit once all else that can go is evicted, and if not all, why."""
    totals = ledger.totals(db)
    if totals.max_sessions is not None and owner != SHARED:
        pins = entries.count_pinned(db)
        if totals.max_sessions == 0 or (pins >= totals.max_sessions and not pinned):
            cause = "pinned sessions fill" if pins else "there is no room under"
            return 0, f"{cause} the limit of {totals.max_sessions:,} sessions; see `sessionstore limits`"
    room, why = wanted, ""
    for bound in reversed(bounds_of_limits(db, [owner])):
        if bound.max_bytes is None or held_bytes(db, bound.user) + wanted <= bound.max_bytes:
            continue
        if (left := max(0, bound.max_bytes - unevictable_bytes(db, bound.user, path))) < room:
            room, by_pins = left, unevictable_bytes(db, bound.user, EMPTY)
            why = "the user's quota" if bound.user else "the store's limit"
            why += f" of {format_size(bound.max_bytes)} holds no more"
            why += f", with {format_size(by_pins)} pinned; unpin a session or" if by_pins else ";"
            why += " raise it with `sessionstore limits`"
    return room, why


def checkpoints_worth_writing(db: Db, path: Path, owner: str, offered: Collection[int]) -> list[int]:
    """Those of the offered positions that the path lacks, and that would not be thinned out at once."""
    stored = [checkpoint for checkpoint in path.checkpoints(db) if not checkpoint.damaged]
    new = set(offered) - {checkpoint.position for checkpoint in stored}
    return sorted(new - _surplus_checkpoints(db, path, owner, stored, new))


def thin_checkpoints(db: Db, path: Path, *, spared_clock: int | None = None) -> None:
    """Dead ends count as the path's own, or a client that rewrites each reply would leave one behind at every turn."""
    remover, owner = Remover(db, "thinned", Tally()), path.segments[-1].owner
    stored = path.checkpoints(db)
    sound = [checkpoint for checkpoint in stored if not checkpoint.damaged]
    useless = [checkpoint for checkpoint in stored if checkpoint.damaged]
    useless += [each for each in checkpoints.dead_ends_saved_with(db, stored) if each.clock != spared_clock]
    surplus = _surplus_checkpoints(db, path, owner, sound, set())
    going = useless[: max(0, len(sound) + len(useless) - MAX_CHECKPOINTS)]
    for checkpoint in (*going, *(checkpoint for checkpoint in sound if checkpoint.position in surplus)):
        if checkpoint.owner == owner:
            remover.checkpoint(checkpoint)
            if not checkpoint.damaged and (
                sent := remote_state.sent_as(db, checkpoint.segment, checkpoint.position)
            ):
                remote_state.set_fate(db, [sent], remote_state.Fate.GOES)


def thin_below(db: Db, segment: segments.Segment, *, spared_clock: int | None = None) -> None:
    """A checkpoint that is added in the middle of the tree lengthens every path through it.

    The end of the save at `spared_clock` looks like a dead end from those paths, but has had no chance to go on yet.
    """
    before = prefix.ending_in(db, segment.id).up_to(segment.start).checkpoints(db)
    for end in checkpoints.ends_with_more_than(db, MAX_CHECKPOINTS - len(before), segment.id):
        thin_checkpoints(db, prefix.ending_in(db, end), spared_clock=spared_clock)


def thinned_out(positions: Collection[int]) -> set[int]:
    """Of one path's checkpoints, where nothing is known of other paths."""
    ranks = dict.fromkeys(positions, _PLAIN) | dict.fromkeys(sorted(positions)[-2:], _FIXED)
    return set(positions) - set(_spaced(ranks))


def _evict_one(db: Db, bound: Bounds, protected: Protected, tally: Tally) -> bool:
    if entry := _entry_to_evict(db, bound, protected):
        remover = Remover(db, bound.cause or "max_sessions", tally, is_eviction=True)
        ends = [entry.segment, *([] if entry.session is None else entries.former_branches(db, entry.session))]
        if entry.session is not None:  # Rows that others need will stay, and a delete must still find them.
            entries.note_former_branch(db, entry.session, entry.segment)
        entries.delete(db, entry)
        for end in ends:
            remover.unneeded_from(end)
        return True
    remover = Remover(db, bound.cause or "max_bytes", tally, is_eviction=True)
    is_over = bound.max_bytes is not None and held_bytes(db, bound.user) > bound.max_bytes
    if is_over and (idle := segments.idle_tail(db, bound.user, protected.segment)):
        remover.from_position(idle, max(idle.start, idle.last_branch, idle.last_checkpoint or 0))
        return True
    segment = _tail_to_evict(db, bound, protected, is_over=is_over)
    if segment is None:
        if is_over and (checkpoint := _checkpoint_to_evict(db, bound, protected)):
            remover.checkpoint(checkpoint)
            return True
        return False
    keep = max(segment.start, segment.last_branch, protected.stop if protected.segment == segment.id else 0)
    if (entry := entries.outlasting(db, segment)) and entry.stop > keep:
        keep = entry.stop
        segments.touch(db, segment.id, Moment(entry.last_use, entry.used_at))
    if segment.is_worth_cutting_at(keep):
        remover.from_position(segment, keep)
    else:
        remover.checkpoints_past(segment, keep)
    return True


def _checkpoint_to_evict(db: Db, bound: Bounds, protected: Protected) -> Checkpoint | None:
    """When no rows can go, a conversation gives up its earlier checkpoints to keep its latest."""
    own = prefix.ending_in(db, protected.segment).up_to(protected.stop).checkpoints(db)
    spared = [*checkpoints.pinned(db), *[checkpoint for checkpoint in own if not checkpoint.damaged][-1:]]
    return checkpoints.oldest(db, bound.user, [checkpoint.id for checkpoint in spared])


def _entry_to_evict(db: Db, bound: Bounds, protected: Protected) -> entries.Entry | None:
    if bound.max_sessions is not None and _entries(db, bound.user) > bound.max_sessions:
        one_offs = [] if bound.cause == "prune" else entries.one_offs(db)
        others = [entry for entry in one_offs if entry.id != protected.entry]
        if others and len(one_offs) > _ONE_OFF_SHARE * bound.max_sessions:
            return others[0]
        if entry := entries.oldest(db, user=bound.user, spare=protected.entry):
            is_spared = (
                others
                and entry not in others
                and _is_for_another_models_one_off(db, protected, entry.segment)
            )
            return others[0] if is_spared else entry
    if bound.unused_since is None:
        return None
    return entries.oldest(db, user=bound.user, spare=protected.entry, before=bound.unused_since)


def _tail_to_evict(db: Db, bound: Bounds, protected: Protected, *, is_over: bool) -> Segment | None:
    def oldest(before: float | None) -> list[Segment]:
        return segments.oldest_tails(db, bound.user, protected.segment, protected.stop, before)

    if is_over and bound.max_bytes is not None and (tails := oldest(None)):
        if bound.cause != "prune" and (
            segments.one_off_bytes(db, bound.user) > _ONE_OFF_SHARE * bound.max_bytes
            or _is_for_another_models_one_off(db, protected, tails[0].id)
        ):
            return max(tails, key=lambda tail: tail.one_off)
        return tails[0]
    return None if bound.unused_since is None else next(iter(oldest(bound.unused_since)), None)


def _is_for_another_models_one_off(db: Db, protected: Protected, segment: int) -> bool:
    saved, other = segments.get(db, protected.segment), segments.get(db, segment)
    return bool(saved and other and saved.one_off and saved.geometry != other.geometry)


def _begin_pruning(db: Db, extra: Bounds, tally: Tally) -> list[Bounds]:
    """A save keeps to `max_tokens` by itself, so only a change of limits or pins needs the scan for it."""
    if (max_tokens := ledger.totals(db).max_tokens) is not None:
        pinned = {segment.id for segment, _ in segments.pinned(db)}
        for segment in segments.reaching_past(db, max_tokens):
            if segment.id not in pinned:
                Remover(db, "max_tokens", tally, is_eviction=True).from_position(segment, max_tokens)
    return [extra, *bounds_of_limits(db, ledger.owners(db))]


def _shortfall(db: Db, bounds: Sequence[Bounds]) -> str:
    """After evicting all that can go: a sentence if pins keep a bound out of reach."""
    for bound in bounds:
        if bound.max_bytes is not None and (held := held_bytes(db, bound.user)) > bound.max_bytes:
            return f"pinned sessions hold {format_size(held)}, more than {format_size(bound.max_bytes)}; unpin some"
        if bound.max_sessions is not None and (held := _entries(db, bound.user)) > bound.max_sessions:
            return f"{held:,} sessions are pinned, more than {bound.max_sessions:,}; unpin some"
    return ""


def _entries(db: Db, user: str | None) -> int:
    return ledger.totals(db).entries if user is None else entries.count(db, user=user)


def _stop(need: tuple[Segment, int]) -> int:
    return need[1]


def _size_up_to(db: Db, segment: Segment, stop: int) -> int:
    """No less than the file will take with only these rows."""
    dropped = segment.start + segment.file_rows - stop
    if not dropped:
        return segment.size
    rows_size = max(0, segment.size - layout.overhead(geometries.get(db, segment.geometry), segment.owner))
    return segment.size - rows_size * dropped // segment.file_rows


def _surplus_checkpoints(db: Db, path: Path, owner: str, stored: list[Checkpoint], new: set[int]) -> set[int]:
    positions = sorted({*new, *(checkpoint.position for checkpoint in stored)})
    if len(positions) <= MAX_CHECKPOINTS:
        return set()
    ranks = dict.fromkeys(positions, _PLAIN)
    for position, rank in _claims(db, path):
        with contextlib.suppress(IndexError):
            nearest = positions[: bisect.bisect_right(positions, position)][-1]
            ranks[nearest] = max(ranks[nearest], rank)
    for position in (*positions[-2:], *(c.position for c in stored if c.owner != owner)):
        ranks[position] = _FIXED
    return set(positions) - set(_spaced(ranks))


def _claims(db: Db, path: Path) -> Iterator[tuple[int, int]]:
    """Where other sessions end on the path, and where branches that can be resumed leave it."""
    stops = path.stops_by_segment()
    for entry in entries.in_segments(db, stops):
        if entry.session is not None and entry.stop <= stops[entry.segment]:
            yield entry.stop, _FIXED if entry.pinned and entry.stop < path.length else _BRANCH
    for segment in path.segments:
        stop, claimed = stops[segment.id], set()
        if (segment.last_checkpoint or 0) > stop:
            claimed.add(stop)
        for child, start in segments.child_starts(db, segment.id):
            if (
                child not in stops
                and min(start, stop) not in claimed
                and checkpoints.has_any_below(db, child)
            ):
                claimed.add(min(start, stop))
        yield from ((position, _BRANCH) for position in claimed)


def _spaced(ranks: Mapping[int, int]) -> list[int]:
    """Drop, one by one, the position whose loss leaves the smallest gap for its distance from the tip."""
    kept = [0, *sorted(ranks)]

    def cost(index: int) -> tuple[int, float]:
        following = kept[index + 1]
        return ranks[kept[index]], (following - kept[index - 1]) / (kept[-1] - following + 1)

    while len(kept) - 1 > MAX_CHECKPOINTS:
        cheapest = min(range(1, len(kept) - 1), key=cost)
        if ranks[kept[cheapest]] == _FIXED:
            break
        del kept[cheapest]
    return kept[1:]
