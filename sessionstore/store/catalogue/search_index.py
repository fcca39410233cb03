"""The search index: its queries, and how it keeps up with the messages.

Triggers note in `unindexed` where a session has changed. A small change is indexed before its commit. A large one is
claimed, and its writer indexes it after the commit, so that nobody waits while the text is split into words.
"""

import time
import zlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

from sessionstore.store import words
from sessionstore.store.catalogue.database import Db

_SESSION_SHIFT = 20

_RUN_BYTES = 4000  # The row fits a page, which is all that a turn writes of it.
_BYTES_UNDER_LOCK = 2**17
_BATCH_BYTES = 2**21
_ABANDONED_SECONDS = 60

_HAS_WORD = f"""EXISTS (SELECT 1 FROM search
    WHERE key >= id << {_SESSION_SHIFT} AND key < (id + 1) << {_SESSION_SHIFT} AND instr(terms, ?))"""


class Run(NamedTuple):
    """Consecutive messages, and their terms with a space before and after each."""

    start: int
    stop: int
    terms: bytes = b" "


class Change(NamedTuple):
    """The run to go on from, and the numbers and bodies of all the session's later messages."""

    session: int
    run: Run
    messages: list[tuple[int, bytes]]


def index_or_claim(db: Db) -> float | None:
    """Call it before a commit. Returns the claim on the sessions that are left for later, if there are any."""
    room = _BYTES_UNDER_LOCK
    while noted := db.execute("SELECT session, start FROM unindexed WHERE claim IS NULL LIMIT 1").get:
        session, start = noted
        change = Change(session, _run_before(db, session, start), [])
        for number, body in _messages_after(db, session, change.run):
            room -= len(body)
            if room < 0:
                claim = time.time()
                db.execute("UPDATE unindexed SET claim = ? WHERE claim IS NULL", (claim,))
                return claim
            change.messages.append((number, body))
        _replace_runs(db, session, runs_of(change))
    return None


def left_over(db: Db) -> list[int]:
    """The sessions that a migration, a rebuild or a writer that died has left unindexed."""
    sql = "SELECT session FROM unindexed WHERE claim IS NULL OR abs(claim - ?) > ?"
    return [session for (session,) in db.execute(sql, (time.time(), _ABANDONED_SECONDS))]


def withdraw_claims(db: Db, sessions: list[int]) -> None:
    db.executemany("UPDATE unindexed SET claim = NULL WHERE session = ?", zip(sessions))


def claimed(db: Db, claim: float) -> list[Change]:
    """The next batch of whole sessions."""
    changes, room = [], _BATCH_BYTES
    for session, start in db.execute("SELECT session, start FROM unindexed WHERE claim = ?", (claim,)):
        run = _run_before(db, session, start)
        changes.append(Change(session, run, list(_messages_after(db, session, run))))
        room -= sum(len(body) for _, body in changes[-1].messages)
        if room < 0:
            break
    return changes


def runs_of(change: Change) -> list[Run]:
    """A run takes messages for as long as its terms fit."""
    runs, held = [change.run], set(change.run.terms.split())
    for number, body in change.messages:
        terms, last = words.terms_of_text(words.text_of(body)), runs[-1]
        joined = last.terms + words.listed([term for term in terms if term not in held])[1:]
        if held and len(joined) > max(_RUN_BYTES, len(last.terms)):
            runs.append(Run(number, number + 1, words.listed(terms)))
            held.clear()
        else:
            runs[-1] = Run(last.start, number + 1, joined)
        held.update(terms)
    return runs


def put(db: Db, claim: float, runs: dict[int, list[Run]]) -> None:
    """A session that has changed or gone since it was read is no longer under this claim."""
    for session, its_runs in runs.items():
        if db.execute("SELECT claim FROM unindexed WHERE session = ?", (session,)).get == claim:
            _replace_runs(db, session, its_runs)


def is_sound(db: Db) -> bool:
    return not db.execute("SELECT EXISTS (SELECT 1 FROM search WHERE checksum != crc32(terms))").get


def candidates(db: Db, user: str, needles: Collection[bytes]) -> Iterator[tuple[int, str]]:
    """The id and the name of each of the user's sessions that may hold all of the needles, the latest first."""
    sql = f"""SELECT id, name FROM sessions
              WHERE user = ? AND (id IN (SELECT session FROM unindexed) OR {" AND ".join([_HAS_WORD] * len(needles))})
              ORDER BY last_use DESC"""
    # The longest word is likely the rarest, and so rules out most sessions.
    return db.execute(sql, (user, *sorted(needles, key=len, reverse=True)))


def messages_with(db: Db, session: int, needle: bytes) -> Iterator[tuple[int, bytes]]:
    """Those of the runs that hold the needle, and then those that are not indexed yet."""
    sql = """SELECT number, CAST(body AS BLOB) FROM search CROSS JOIN messages
             ON session = ?1 AND number >= key - ?2 AND number < search.stop
             WHERE key BETWEEN ?2 AND ?3 AND instr(terms, ?4)"""
    yield from db.execute(sql, (session, _key(session, 0), _last_key(session), needle))
    sql = """SELECT number, CAST(body AS BLOB) FROM unindexed CROSS JOIN messages USING (session)
             WHERE session = ? AND number >= start"""
    yield from db.execute(sql, (session,))


def _key(session: int, number: int) -> int:
    """Of the run that starts with this message."""
    return (session << _SESSION_SHIFT) + 1 + number


def _last_key(session: int) -> int:
    return ((session + 1) << _SESSION_SHIFT) - 1


def _run_before(db: Db, session: int, changed: int) -> Run:
    """The last run that starts before this message. It is emptied if it also holds changed messages."""
    sql = "SELECT key - ?1, stop, terms FROM search WHERE key >= ?1 AND key < ?2 ORDER BY key DESC LIMIT 1"
    run = Run(*(db.execute(sql, (_key(session, 0), _key(session, changed))).get or (0, 0)))
    return run if run.stop <= changed else Run(run.start, run.start)


def _messages_after(db: Db, session: int, run: Run) -> Iterator[tuple[int, bytes]]:
    sql = "SELECT number, CAST(body AS BLOB) FROM messages WHERE session = ? AND number >= ? ORDER BY number"
    return db.execute(sql, (session, run.stop))


def _replace_runs(db: Db, session: int, runs: list[Run]) -> None:
    db.execute(
        "DELETE FROM search WHERE key > ? AND key <= ?", (_key(session, runs[0].start), _last_key(session))
    )
    db.executemany(
        "REPLACE INTO search VALUES (?, ?, ?, ?)",
        [(_key(session, run.start), run.stop, zlib.crc32(run.terms), run.terms) for run in runs],
    )
    db.execute("DELETE FROM unindexed WHERE session = ?", (session,))
