"""Decide which checkpoints a path keeps.

It keeps its last two, those that other paths resume from, and the rest at gaps that grow with their distance from
its tip. An edit far from the tip makes many tokens new anyway, so it can afford to start further back.
"""

import bisect
import contextlib
from collections.abc import Collection, Iterator, Mapping

from sessionstore.store import prefix
from sessionstore.store.catalogue import checkpoints, entries, remote_state, segments
from sessionstore.store.catalogue.checkpoints import Checkpoint
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.prefix import Path
from sessionstore.store.removal import Remover, Tally
from sessionstore.store.results import MAX_CHECKPOINTS

# The lowest rank goes first, and the highest never.
_PLAIN, _BRANCH, _FIXED = range(3)


def worth_writing(db: Db, path: Path, owner: str, offered: Collection[int]) -> list[int]:
    """Those of the offered positions that the path lacks, and that would not be thinned out at once."""
    stored = [checkpoint for checkpoint in path.checkpoints(db) if not checkpoint.damaged]
    new = set(offered) - {checkpoint.position for checkpoint in stored}
    return sorted(new - _surplus(db, path, owner, stored, new))


def thin(db: Db, path: Path, *, spared_clock: int | None = None) -> None:
    """Dead ends count as the path's own, or a client that rewrites each reply would leave one behind at every turn."""
    remover, owner = Remover(db, "thinned", Tally()), path.segments[-1].owner
    stored = path.checkpoints(db)
    sound = [checkpoint for checkpoint in stored if not checkpoint.damaged]
    useless = [checkpoint for checkpoint in stored if checkpoint.damaged]
    useless += [each for each in checkpoints.dead_ends_saved_with(db, stored) if each.clock != spared_clock]
    surplus = _surplus(db, path, owner, sound, set())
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
        thin(db, prefix.ending_in(db, end), spared_clock=spared_clock)


def _surplus(db: Db, path: Path, owner: str, stored: list[Checkpoint], new: set[int]) -> set[int]:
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
    return set(positions) - set(spaced(ranks))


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


def thinned_out(positions: Collection[int]) -> set[int]:
    """Of one path's checkpoints, where nothing is known of other paths."""
    ranks = dict.fromkeys(positions, _PLAIN) | dict.fromkeys(sorted(positions)[-2:], _FIXED)
    return set(positions) - set(spaced(ranks))


def spaced(ranks: Mapping[int, int]) -> list[int]:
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
