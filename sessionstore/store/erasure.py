"""Decide what a delete takes: a session's text and ids, and the state that holds its words, sparing others'."""

import json
import logging
from collections.abc import Callable

from sessionstore.errors import SessionConflict
from sessionstore.store import eviction, prefix, tokens
from sessionstore.store.catalogue import (
    database,
    entries,
    geometries,
    ledger,
    remote_log,
    remote_state,
    replicas,
    segments,
    sessions,
    tombstones,
)
from sessionstore.store.catalogue.database import DISK_ERRORS, Db
from sessionstore.store.catalogue.segments import SHARED, Segment
from sessionstore.store.catalogue.tombstones import Erasure, Tombstone
from sessionstore.store.eviction import Protected
from sessionstore.store.files import reserve
from sessionstore.store.files.folder import Folder, is_for_lack_of_room
from sessionstore.store.removal import Remover, Tally
from sessionstore.store.results import TurnStart
from sessionstore.store.transcript import positions

log = logging.getLogger(__name__)

_SESSIONS_PER_PAGE, _SESSIONS_PER_TRANSACTION = 1000, 100
_LONGEST_TEMPLATE_OPENING = 32
_COMMON_FIRST_TOKENS = 8


def commit(folder: Folder, erase: Callable[[Db, Tally], None]) -> Tally:
    """Erasing overwrites each page that held the text, so on a full disk the reserve may be too little.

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
            if not is_for_lack_of_room(error, folder.root) or not eviction.free_disk(
                folder, room, Protected()
            ):
                raise
            room *= 2


def erase_session(db: Db, user: str, name: str, tally: Tally, if_revision: int | None = None) -> None:
    """A session whose first turn was cut off has state, but no transcript yet."""
    if row := sessions.find(db, user, name):
        sessions.require_revision(row, name, if_revision)
    if erase_first_turns(db, user, name, tally) and not row:
        return
    row = sessions.require(db, user, name)
    tombstones.add(db, _tombstone_of(db, row), session=row.id)
    remove_session(db, row, tally)


def expire_session(db: Db, row: sessions.Row, tally: Tally) -> None:
    tombstones.add(db, _tombstone_of(db, row, unused_since=row.used_at))
    remove_session(db, row, tally)


def remove_session(db: Db, row: sessions.Row, tally: Tally) -> None:
    """Without a word to other boards."""
    erase_state_of(db, row, tally)
    sessions.delete(db, row)


def erase_first_turns(db: Db, user: str, name: str, tally: Tally) -> bool:
    found = entries.awaiting(db, user, name)
    _erase_entries(db, found, tally)
    return bool(found)


def erase_words_of(db: Db, conversation: str, user: str | None, tally: Tally) -> None:
    """The state that no session here leads to. The next sync removes the remote's, unless a session needs it."""
    remote_state.doubt_conversation(db, conversation)
    _erase_entries(db, entries.quoting(db, conversation, user), tally)


def erase_state_of(db: Db, row: sessions.Row, tally: Tally) -> None:
    """Anonymous prompts go too if they hold the session's words, and stay if they only open as it does."""
    ids, opening = sessions.read_ids(db, row.id), _opening_length(db, row)
    found = remote_state.matches(db, None, row.user, ids)
    remote_state.doubt(db, [record.object for record, reach in found if reach > opening])
    erase_words_of(db, replicas.of_session(db, row.id).conversation, row.user, tally)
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


def erase_most_sessions(folder: Folder, user: str) -> Tally:
    """In short transactions, so that nobody waits long for `erase_user`, which takes the rest and binds the others."""
    total = Tally()

    def erase_some(db: Db, tally: Tally) -> None:
        for row in sessions.page(db, user, None, _SESSIONS_PER_TRANSACTION):
            tombstones.add(db, _tombstone_of(db, row))
            remove_session(db, row, tally)

    while True:
        with folder.catalogue.read() as db:
            if len(sessions.page(db, user, None, _SESSIONS_PER_PAGE)) < _SESSIONS_PER_PAGE:
                return total
        total += commit(folder, erase_some)
        folder.catalogue.let_others_write()


def erase_user(db: Db, user: str, tally: Tally, *, anonymous_only: bool, end_users: bool = False) -> None:
    """Without a remote it binds no other board, where the same name may be somebody else."""
    for user_hash in (ledger.name_hash(user), ledger.end_users_hash(user))[: 1 + end_users]:
        erasure = tombstones.new_erasure(user_hash, anonymous_only=anonymous_only)
        if remote_log.settings(db):
            tombstones.add_erasure(db, erasure)
        remote_log.note_delete(db, user_hash)
        _carry_out(db, erasure, tally)


def obey_delete(db: Db, conversation: str) -> None:
    """Another board's delete concerns this store even if it has no such session, as after a repair."""
    ledger.begin_erasure(db)
    erase_words_of(db, conversation, None, Tally())


def obey_erasure(db: Db, erasure: Erasure) -> None:
    """Carry out another board's erasure of a user. One from before this store joined the remote is none of its."""
    if not remote_log.is_joining(db):
        return _carry_out(db, erasure, Tally())
    for user in sessions.users(db):
        if tombstones.concerns(erasure, user) and not erasure.anonymous_only:
            for replica in replicas.of_user(db, user):
                known = database.as_list({*json.loads(replica.known_erasures), erasure.id})
                replicas.put(db, replica._replace(known_erasures=known))
            log.warning(
                "user %r was erased on the remote before this store joined it; their sessions here stay",
                user,
                extra={"notice": True},
            )


def require_not_erased(db: Db, user: str, turn: TurnStart, *, names_session: bool) -> None:
    """A turn's rows spell its whole history, so storing them after a delete would bring that back.

    Another board's delete had not seen this turn, which therefore keeps the session.
    """
    if turn.erasures == ledger.totals(db).erasures_begun:
        return
    if turn.session and tombstones.is_deleted_here(db, turn.session.id):
        raise SessionConflict(f"session {turn.session.name!r} was deleted during this turn")
    if ledger.last_erasure_of(db, user, anonymous=turn.name is None) > turn.erasures:
        raise SessionConflict(f"the state of user {user!r} was erased during this turn")
    has_lost_session = turn.session and not sessions.find_by_id(db, user, turn.session.id)
    if not names_session and (
        has_lost_session or (turn.quotes and not replicas.of_conversation(db, turn.quotes))
    ):
        raise SessionConflict("the conversation of this state was deleted during this turn")


def discard(db: Db, geometry: int | None, user: str, ids: bytes, start: int, tally: Tally) -> None:
    """Shared rows go too: what is bad for one user is bad for all."""
    remover = Remover(db, "discarded", tally)
    if geometry is not None:
        found = remote_state.matches(db, geometry, user, ids, start, doubtful=True)
        remote_state.set_fate(db, [record.object for record, _ in found], remote_state.Fate.GOES)
    while (path := prefix.walk(db, geometry, user, ids)).length > start:
        remover.from_position(path.up_to(start + 1).segments[-1], start)


def _tombstone_of(db: Db, row: sessions.Row, unused_since: float | None = None) -> Tombstone:
    replica = replicas.of_session(db, row.id)
    return tombstones.new(replica.conversation, replica.version, unused_since)


def _erase_entries(db: Db, found: list[entries.Entry], tally: Tally) -> None:
    for entry in found:
        _begin(db, entry.user)
        entries.delete(db, entry)
    for entry in found:
        Remover(db, "deleted", tally).unneeded_from(entry.segment)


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


def _carry_out(db: Db, erasure: Erasure, tally: Tally) -> None:
    """It spares the sessions that were made with knowledge of it."""
    ledger.begin_erasure(db)
    ledger.note_erased_user(db, bytes.fromhex(erasure.user_hash), anonymous_only=erasure.anonymous_only)
    known = {*sessions.users(db), *ledger.owners(db), *remote_state.owners(db), *entries.prompting_users(db)}
    for user in sorted(user for user in known - {SHARED} if tombstones.concerns(erasure, user)):
        remote_state.doubt_owner(db, user, erasure.id, anonymous_only=erasure.anonymous_only)
        last = None
        while not erasure.anonymous_only and (page := sessions.page(db, user, last, _SESSIONS_PER_PAGE)):
            for last in page:
                replica = replicas.of_session(db, last.id)
                if erasure.id not in json.loads(replica.known_erasures):
                    # A board that is away may hold an earlier version, from before it was handed to this user.
                    tombstones.add(db, tombstones.new(replica.conversation, replica.version))
                    sessions.delete(db, last)
        entries.delete_anonymous(db, user)
        entries.forget_prompts(db, user)
        for top in segments.roots_of(db, user):
            _erase_below(Remover(db, "deleted", tally), top, top.start, keep_former_branches=True)


def _begin(db: Db, user: str) -> None:
    ledger.begin_erasure(db)
    remote_log.note_delete(db, ledger.name_hash(user))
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
