"""Record which session or prompt holds which state, and when that was used. Eviction and erasure go by this."""

from sessionstore.store import eviction, prefix
from sessionstore.store.catalogue import entries, ledger, segments, sessions
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.ledger import Moment
from sessionstore.store.catalogue.segments import SHARED
from sessionstore.store.prefix import Path
from sessionstore.store.results import TurnStart


def record_end(
    db: Db,
    path: Path,
    user: str,
    session: sessions.Row | None,
    now: Moment,
    *,
    moves_entry: bool = True,
    quotes: str | None = None,
) -> int | None:
    """Record that a session, or an anonymous prompt, now ends where `path` does. Returns its entry.

    A session's entry stays where it is without `moves_entry`, or where its pin would pass the user's share.
    The path then still belongs to the session, as a former branch. An anonymous entry goes with the delete of the
    conversation that it `quotes`.
    """
    note_use(db, path, now)
    stops = path.stops_by_segment()
    for entry in entries.anonymous_in(db, stops):
        if entry.user == user and entry.stop <= stops[entry.segment]:  # Extending an entry replaces it.
            entries.delete(db, entry)
            quotes = quotes or entry.quotes
    if session is None:
        if not path.segments:
            return None
        last = path.segments[-1]
        if last.owner == SHARED or entries.needed_stop(db, last) >= path.length:
            entries.touch(db, user, last.id, path.length, now)  # It is part of another entry.
            return None
        added = entries.add(db, user, None, last.id, path.length, now)
        if quotes:
            entries.set_quotes(db, added, quotes)
        return added

    previous = entries.of_session(db, session.id)
    if session.pinned and (held := prefix.through_checkpoint(db, path, user)) is not path:
        entries.note_former_branch(db, session.id, path.last_id)  # A pin holds what the session resumes from.
        path, stops = held, held.stops_by_segment()
    if (previous and not moves_entry) or (path.segments and session.pinned and not pins_fit(db, user, path)):
        if path.segments:
            entries.note_former_branch(db, session.id, path.last_id)
        return previous.id if previous else None
    if previous and previous.stop > stops.get(previous.segment, -1):
        entries.note_former_branch(db, session.id, previous.segment)
    if path.segments:
        return entries.add(db, user, session.id, path.last_id, path.length, now)
    if previous:
        entries.delete(db, previous)
    return None


def record_draft(db: Db, path: Path, user: str, turn: TurnStart | None, now: Moment) -> None:
    """A draft model's state has no entry, so that no pin holds it. As a former branch, it goes with its session."""
    note_use(db, path, now)
    if path.segments and turn and turn.places and sessions.find_by_id(db, user, turn.places[-1][0]):
        entries.note_former_branch(db, turn.places[-1][0], path.last_id)


def record_stored_state(db: Db, session: int) -> None:
    """Have the session hold as much of the state of its ids as is stored."""
    row = sessions.get(db, session)
    path = prefix.walk(db, row.geometry, row.user, sessions.read_ids(db, session)).sound()
    record_end(db, path, row.user, row, ledger.tick(db))


def note_use(db: Db, path: Path, now: Moment) -> None:
    """Mark the last segment whose tail the path covers by half. A few shared tokens are no use of the rest."""
    for segment, stop in zip(reversed(path.segments), reversed(path.stops()), strict=True):
        tail_start = max(segment.start, segment.last_branch if segment.last_branch <= stop else 0)
        if 2 * (stop - tail_start) >= segment.stop - tail_start:
            return segments.touch(db, segment.id, now)


def note_conversation(db: Db, path: Path) -> None:
    """The segments that the path covers by half no longer count as a one-off prompt's."""
    for segment, stop in zip(path.segments, path.stops(), strict=True):
        if segment.one_off and 2 * (stop - segment.start) >= segment.length:
            segments.clear_one_off(db, segment.id)


def pins_fit(db: Db, user: str, path: Path) -> bool:
    share = ledger.totals(db).max_user_pinned_bytes
    if share is None:
        return True
    before = eviction.unevictable_bytes(db, user, prefix.EMPTY)
    return eviction.unevictable_bytes(db, user, path, as_pin=True) <= max(share, before)
