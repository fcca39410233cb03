"""Decide what a delete takes: a session's text and ids, and the state that holds its words, sparing others'."""

from collections.abc import Callable

from sessionstore import tokens
from sessionstore.catalogue import entries, geometries, ledger, remote_state, replicas, segments, sessions
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.segments import SHARED, Segment
from sessionstore.errors import SessionConflict
from sessionstore.folder import reserve
from sessionstore.folder.failures import DISK_ERRORS, is_for_lack_of_room
from sessionstore.folder.opened import Folder
from sessionstore.operations import prefix, retention
from sessionstore.operations.removal import Remover, Tally
from sessionstore.operations.retention import Protected
from sessionstore.results import TurnStart
from sessionstore.transcript import positions

_SESSIONS_PER_PAGE = 1000
_LONGEST_TEMPLATE_OPENING = 32
_COMMON_FIRST_TOKENS = 8
OF_A_DELETED_CONVERSATION = "conversation IN (SELECT conversation FROM tombstones)"


def commit(folder: Folder, erase: Callable[[Db, Tally], None]) -> Tally:
    """Each erased word changes a page of the search index, so on a full disk the reserve may be too little.

    Then the oldest state makes room, twice as much at each attempt.
    """
    room = reserve.FILE_BYTES
    while True:
        tally = Tally()
        try:
            with folder.catalogue.write() as db:
                erase(db, tally)
            return tally
        except DISK_ERRORS as error:
            if not is_for_lack_of_room(error, folder.root) or not retention.free_disk(
                folder, room, Protected()
            ):
                raise
            room *= 2


def erase_session(db: Db, user: str, name: str, tally: Tally) -> None:
    """A session whose first turn was cut off has state, but no transcript yet."""
    if erase_first_turns(db, user, name, tally) and not sessions.find(db, user, name):
        return
    row = sessions.require(db, user, name)
    erase_state_of(db, row, tally)
    sessions.delete(db, row)


def erase_first_turns(db: Db, user: str, name: str, tally: Tally) -> bool:
    found = entries.awaiting(db, user, name)
    for entry in found:
        _begin(db, user)
        entries.delete(db, entry)
        Remover(db, "deleted", tally).unneeded_from(entry.segment)
    return bool(found)


def erase_state_of(db: Db, row: sessions.Row, tally: Tally) -> None:
    """Anonymous prompts go too if they hold the session's words, and stay if they only open as it does."""
    ids, opening = sessions.read_ids(db, row.id), _opening_length(db, row)
    _doubt_remote_state(db, row, ids, opening)
    ends = entries.former_branches(db, row.id)
    if entry := entries.of_session(db, row.id):
        ends.append(entry.segment)
        entries.delete(db, entry)
    entries.forget_former_branches(db, row.id)
    # An anonymous save may have stored these ids again, after an eviction or for another model.
    paths = [prefix.walk(db, geometry, row.user, ids) for geometry in geometries.with_state_for(db, row.user)]
    ends += [path.last_id for path in paths if path.length > opening]
    _begin(db, row.user)
    remover = Remover(db, "deleted", tally)
    for end in sorted(set(ends), reverse=True):
        if not (line := segments.lineage(db, end)):
            continue
        # On a branch that was edited within the opening, the words may begin right at the edit.
        first_word = min(
            opening, tokens.common_length(segments.ids_before(db, line[-1]) + line[-1].tokens, ids)
        )
        top = [segment for segment in line if segment.start <= first_word][-1]
        if top.owner == SHARED:
            top = next((segment for segment in line if segment.owner != SHARED), top)
        if top.owner != SHARED:
            _erase_below(remover, top, first_word, keep_former_branches=False)
            remover.unneeded_from(top.id if segments.get(db, top.id) else top.parent)


def _doubt_remote_state(db: Db, row: sessions.Row, ids: bytes, opening: int) -> None:
    """The next sync removes it, unless another session needs it."""
    if replica := replicas.of_session(db, row.id):
        condition = f"owner = ? AND (conversation = ? OR {OF_A_DELETED_CONVERSATION})"
        remote_state.doubt(db, condition, (row.user, replica.conversation))
    for geometry in remote_state.geometries_of(db, row.user):
        for record, reach in remote_state.matches(db, geometry, row.user, ids):
            if reach > opening:
                remote_state.doubt(db, "object = ?", (record.object,))


def _opening_length(db: Db, row: sessions.Row) -> int:
    """How many ids an unrelated prompt may share: the system prompt, the template's words, and a few more."""
    system_end, first_end = 0, row.length
    for message in sessions.first_messages(db, row.id, 2):
        start, end = positions(message)
        if message.get("role") != "system" or system_end:
            if start is not None and end is not None:
                return start + min(_COMMON_FIRST_TOKENS, (end - start) // 2)
            first_end = min(first_end, end or first_end)
            break
        system_end = min(end or 0, row.length - 1)
    return max(0, system_end + min(_LONGEST_TEMPLATE_OPENING, (first_end - system_end) // 2))


def erase_user(db: Db, user: str, tally: Tally, *, anonymous_only: bool, is_news: bool = True) -> None:
    """Without `is_news`, it was another board that erased them."""
    remote_state.doubt(db, "owner = ?" + (" AND conversation = ''" if anonymous_only else ""), (user,))
    if is_news:
        replicas.note_erased_user(db, user)
    while not anonymous_only and (page := sessions.page(db, user, None, _SESSIONS_PER_PAGE)):
        for row in page:
            sessions.delete(db, row)
    entries.delete_anonymous(db, user)
    _begin(db, user)
    ledger.note_erased_user(db, user, anonymous_only=anonymous_only)
    for top in segments.roots_of(db, user):
        _erase_below(Remover(db, "deleted", tally), top, top.start, keep_former_branches=True)


def require_not_erased(db: Db, user: str, turn: TurnStart) -> None:
    """A turn's rows spell its whole history, so storing them after a delete would bring that back."""
    if turn.erasures == ledger.totals(db).erasures_begun:
        return
    if turn.session and not sessions.select(db, "id = ? AND user = ?", (turn.session.id, user)):
        raise SessionConflict(f"session {turn.session.name!r} was deleted during this turn")
    if ledger.last_erasure_of(db, user, anonymous=turn.name is None) > turn.erasures:
        raise SessionConflict(f"the state of user {user!r} was erased during this turn")


def discard(db: Db, geometry: int | None, user: str, ids: bytes, start: int, tally: Tally) -> None:
    """Shared rows go too: what is bad for one user is bad for all."""
    remover = Remover(db, "discarded", tally)
    if remote_state.geometries_of(db):
        found = remote_state.matches(db, geometry, user, ids, start, doubtful=True)
        remote_state.set_fate(db, [record.object for record, _ in found], remote_state.Fate.GOES)
    while (path := prefix.walk(db, geometry, user, ids)).length > start:
        remover.from_position(path.up_to(start + 1).segments[-1], start)


def _begin(db: Db, user: str) -> None:
    ledger.begin_erasure(db)
    entries.forget_prompts(db, user)


def _erase_below(remover: Remover, top: Segment, position: int, *, keep_former_branches: bool) -> None:
    """Of the rows from `position` in `top`, and all that hang from them, keep only what named sessions hold."""
    db = remover.db
    family = [
        segment
        for child in segments.children_past(db, top, position)
        for segment in segments.subtree(db, child.id)
    ]
    family.append(top)
    needed = {segment.id: max(segment.start, position) for segment in family}
    for entry in entries.in_segments(db, needed):
        if entry.session is not None:
            needed[entry.segment] = max(needed[entry.segment], entry.stop)
        elif entry.stop > position:
            entries.delete(db, entry)
    kept_whole = entries.former_branches_in(db, needed) if keep_former_branches else set()
    for segment in family:  # Children come before their parents.
        stop = segment.stop if segment.id in kept_whole else needed[segment.id]
        if stop > segment.start and segment is not top:
            needed[segment.parent] = max(needed[segment.parent], segment.start)
        remover.from_position(segment, stop)
