"""Changes to the segment tree that keep tips, trails and children consistent. Each runs in a transaction."""

import logging
from dataclasses import dataclass

from sessionstore.catalogue import ledger, segments, tips
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.ledger import Moment
from sessionstore.catalogue.segments import SHARED, Segment
from sessionstore.operations.prefix import Path
from sessionstore.results import Removed

log = logging.getLogger(__name__)


@dataclass
class Tally:
    segments: int = 0
    tokens: int = 0
    bytes: int = 0

    def result(self, detail: str = "") -> Removed:
        return Removed(self.segments, self.tokens, self.bytes, detail)


@dataclass(frozen=True)
class Remover:
    """Removes rows for one cause, and keeps count."""

    db: Db
    cause: str
    tally: Tally
    is_eviction: bool = False

    def leaf(self, segment: Segment) -> None:
        tips.retreat(self.db, segment, segments.get(self.db, segment.parent))
        segments.delete(self.db, segment.id)
        self.tally.segments += 1
        self._record(segment, segment.start, segment.size * segment.length // segment.file_rows)
        if self.is_eviction:
            ledger.add_to_counters(self.db, {f"evicted:{self.cause}": 1})

    def from_position(self, segment: Segment, position: int) -> None:
        """The segment's rows from `position` on, and all that hangs from them."""
        if position <= segment.start:
            for doomed in segments.subtree(self.db, segment.id):  # not recursive: chains run thousands deep
                self.leaf(doomed)
        elif position < segment.stop:
            for child in segments.children(self.db, segment.id):
                if child.start > position:
                    self.from_position(child, child.start)
            segments.shorten(self.db, segment, position)
            self._record(segment, position, segment.size * (segment.stop - position) // segment.file_rows)

    def unneeded_from(self, id_: int) -> None:
        """Going up from a segment, the private rows that no tip or child needs."""
        while (segment := segments.get(self.db, id_)) and segment.owner != SHARED:
            needed = tips.needed_stop(self.db, segment)
            self.from_position(segment, needed)
            if needed > segment.start:
                return
            id_ = segment.parent

    def _record(self, segment: Segment, position: int, size: int) -> None:
        self.tally.tokens += segment.stop - position
        self.tally.bytes += size
        log.info("removing rows %d-%d of segment %d: %s", position, segment.stop, segment.id, self.cause)


def hold(db: Db, path: Path, user: str, session: int | None, now: Moment) -> int | None:
    """Record that a session, or an anonymous entry, now ends where `path` does. Returns its tip."""
    stops = dict(zip([segment.id for segment in path.segments], path.stops(), strict=True))
    previous = None if session is None else tips.of_session(db, session)
    if previous and previous.stop > stops.get(previous.segment, -1):
        tips.leave_trail(db, previous)
    if not path.segments:
        if previous:
            tips.delete(db, previous)
        return None

    last = path.segments[-1]
    segments.touch(db, last.id, now)
    for tip in tips.anonymous_in(db, stops):
        if tip.user == user and tip.stop <= stops[tip.segment]:  # extending a tip replaces it
            tips.delete(db, tip)
    if session is None and (last.owner == SHARED or tips.needed_stop(db, last) >= path.length):
        tips.touch(db, user, last.id, path.length, now)  # part of another entry, not one of its own
        return None
    return tips.add(db, user, session, last.id, path.length, now)
