"""Find sessions by their words. The index proposes them, and their text has the last word."""

from collections.abc import Iterator
from typing import NamedTuple

from sessionstore import words
from sessionstore.catalogue.connections import Db

_SESSION_SHIFT = 20
_CHARS_BEFORE, _EXCERPT_CHARS = 40, 160


class Excerpt(NamedTuple):
    message: int | None
    text: str
    spans: tuple[tuple[int, int], ...]


def find(db: Db, user: str, query: str, limit: int) -> dict[int, Excerpt]:
    """By the ids of the user's sessions that hold all of the words, the latest first."""
    matches = {word: " ".join(words.terms_of_word(user, word)) for word in words.words_of(query)}
    found: dict[int, Excerpt] = {}
    if not matches:
        return found
    holders = f"SELECT rowid >> {_SESSION_SHIFT} FROM search WHERE search MATCH ?"
    sql = f"""SELECT id, name FROM sessions WHERE id IN ({" INTERSECT ".join([holders] * len(matches))})
              AND +user = ? ORDER BY +last_use DESC"""
    for id_, name in db.execute(sql, (*matches.values(), user)):
        if len(found) == limit:
            break
        if excerpt := _excerpt(db, id_, name, matches):
            found[id_] = excerpt
    return found


def _excerpt(db: Db, session: int, name: str, matches: dict[str, str]) -> Excerpt | None:
    """Of the message with most of the words, among the first that holds each. None if a word is nowhere."""
    missing, best, most = set(matches), None, 0
    for number, text in _texts(db, session, name, matches, missing):
        spans = list(words.occurrences(text, list(matches)))
        held = {word for word, _, _ in spans}
        missing -= held
        if len(held) > most:
            best, most = _around(number, text, sorted(span[1:] for span in spans)), len(held)
    return None if missing else best


def _texts(
    db: Db, session: int, name: str, matches: dict[str, str], missing: set[str]
) -> Iterator[tuple[int | None, str]]:
    """Those that may hold a word which is still missing."""
    sql = """SELECT number, CAST(body AS BLOB) FROM search CROSS JOIN messages
             ON session = ?1 AND number = search.rowid - ?2 - 1
             WHERE search MATCH ?3 AND search.rowid > ?2 AND search.rowid < ?4"""
    first, following = session << _SESSION_SHIFT, (session + 1) << _SESSION_SHIFT
    for word, match in matches.items():
        for number, body in db.execute(sql, (session, first, match, following)):
            if word not in missing:
                break
            yield number, words.text_of(body)
    yield None, name


def _around(number: int | None, text: str, spans: list[tuple[int, int]]) -> Excerpt:
    """It begins and ends at a space where there is one, and an ellipsis marks each cut."""
    first, first_stop = spans[0]
    start = max(0, first - _CHARS_BEFORE)
    stop = start + _EXCERPT_CHARS
    if start:
        start = max(start, text.find(" ", start, first) + 1)
    if stop < len(text) and (space := text.rfind(" ", first_stop, stop)) > 0:
        stop = space
    lead, shown = "…" if start else "", list[tuple[int, int]]()
    for begin, end in (
        (begin - start + len(lead), min(end, stop) - start + len(lead)) for begin, end in spans
    ):
        if shown and begin <= shown[-1][1]:
            shown[-1] = shown[-1][0], max(end, shown[-1][1])
        elif begin < end:
            shown.append((begin, end))
    return Excerpt(number, lead + text[start:stop] + ("…" if stop < len(text) else ""), tuple(shown))
