"""Delete: take a session's text and ids out of the catalogue and the payloads, sparing what others hold."""

from collections.abc import Iterable

from sessionstore.catalogue import geometries, ledger, segments, sessions, tips
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.segments import SHARED, Segment
from sessionstore.errors import SessionConflict
from sessionstore.operations import prefix
from sessionstore.operations.tree import Remover, Tally
from sessionstore.results import TurnStart

_SESSIONS_PER_PAGE = 1000


def erase_session(db: Db, row: sessions.Row, tally: Tally) -> None:
    ends = tips.trails(db, row.id)
    if tip := tips.of_session(db, row.id):
        ends.append(tip.segment)
    # An anonymous save may have stored these ids again after an eviction.
    ids = sessions.read_ids(db, row.id)
    ends += [
        prefix.walk(db, geometry, row.user, ids).last_id
        for geometry in geometries.with_state_for(db, row.user)
    ]
    tops = {}
    for end in set(ends):
        if top := next((segment for segment in segments.lineage(db, end) if segment.owner != SHARED), None):
            tops[top.id] = top
    sessions.delete(db, row)
    _erase_below(db, tops.values(), tally, keep_trails=False)


def erase_user(db: Db, user: str, tally: Tally, *, anonymous_only: bool) -> None:
    while not anonymous_only and (page := sessions.page(db, user, None, _SESSIONS_PER_PAGE)):
        for row in page:
            sessions.delete(db, row)
    tips.delete_anonymous(db, user)
    _erase_below(db, segments.roots_of(db, user), tally, keep_trails=True)
    ledger.note_erased_user(db, user, anonymous_only=anonymous_only)


def require_not_erased(db: Db, user: str, turn: TurnStart) -> None:
    """A turn's rows spell its whole history, so storing them after a delete would bring that back."""
    if turn.erasures == ledger.totals(db).erasures_begun:
        return
    if turn.session and not sessions.select(db, "id = ?", (turn.session.id,)):
        raise SessionConflict(f"session {turn.session.name!r} was deleted during this turn")
    if ledger.last_erasure_of(db, user, anonymous=not turn.is_named) > turn.erasures:
        raise SessionConflict(f"the state of user {user!r} was erased during this turn")


def discard(db: Db, geometry: int | None, user: str, ids: bytes, start: int, tally: Tally) -> None:
    """Shared rows go too: what is bad for one user is bad for all."""
    remover = Remover(db, "discarded", tally)
    while (path := prefix.walk(db, geometry, user, ids)).length > start:
        remover.from_position(path.up_to(start + 1).segments[-1], start)


def _erase_below(db: Db, tops: Iterable[Segment], tally: Tally, *, keep_trails: bool) -> None:
    """Of these subtrees, keep only the rows that named sessions hold."""
    ledger.begin_erasure(db)
    remover = Remover(db, "deleted", tally)
    for top in tops:
        family = segments.subtree(db, top.id)
        needed = {segment.id: segment.start for segment in family}
        for tip in tips.in_segments(db, needed):
            if tip.session is not None:
                needed[tip.segment] = max(needed[tip.segment], tip.stop)
        trailed = tips.trailed_in(db, needed) if keep_trails else set()
        for segment in family:  # children come first
            stop = segment.stop if segment.id in trailed else needed[segment.id]
            if stop > segment.start and segment is not family[-1]:
                needed[segment.parent] = max(needed[segment.parent], segment.start)
            remover.from_position(segment, stop)
        for tip in tips.anonymous_in(db, needed):
            tips.delete(db, tip)
