"""Find sessions by their words. The index proposes them, and their text has the last word."""

from collections.abc import Iterator
from typing import NamedTuple

from sessionstore.store import sessions, words
from sessionstore.store.catalogue import search_index
from sessionstore.store.catalogue.database import Db
from sessionstore.store.files.folder import Folder
from sessionstore.store.results import Found

_CHARS_BEFORE, _EXCERPT_CHARS = 40, 160


class _Excerpt(NamedTuple):
    message: int | None
    text: str
    spans: tuple[tuple[int, int], ...]


def search(folder: Folder, user: str, query: str, limit: int) -> list[Found]:
    with folder.catalogue.read() as db:
        excerpts = _find(db, user, query, limit)
    return [
        Found(found, *excerpts[found.id]) for found in sessions.summaries(folder.catalogue, list(excerpts))
    ]


def _find(db: Db, user: str, query: str, limit: int) -> dict[int, _Excerpt]:
    """By the ids of the user's sessions that hold all of the words, the latest first."""
    needles = {word: words.needle(word) for word in words.words_of(query)}
    found: dict[int, _Excerpt] = {}
    if not needles:
        return found
    for id_, name in search_index.candidates(db, user, needles.values()):
        if len(found) == limit:
            break
        if excerpt := _excerpt(db, id_, name, needles):
            found[id_] = excerpt
    return found


def _excerpt(db: Db, session: int, name: str, needles: dict[str, bytes]) -> _Excerpt | None:
    """Of the message with most of the words, among the first that holds each. None if a word is nowhere."""
    missing, best, most = set(needles), None, 0
    for number, text in _texts(db, session, name, needles, missing):
        spans = list(words.occurrences(text, list(needles)))
        held = {word for word, _, _ in spans}
        missing -= held
        if len(held) > most:
            best, most = _around(number, text, sorted(span[1:] for span in spans)), len(held)
    return None if missing else best


def _texts(
    db: Db, session: int, name: str, needles: dict[str, bytes], missing: set[str]
) -> Iterator[tuple[int | None, str]]:
    """Those that may hold a word which is still missing."""
    for word, needle in needles.items():
        for number, body in search_index.messages_with(db, session, needle):
            if word not in missing:
                break
            for text in words.passages(words.text_of(body)):
                if word in missing and words.may_hold(text, word):
                    yield number, text
    yield None, name


def _around(number: int | None, text: str, spans: list[tuple[int, int]]) -> _Excerpt:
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
    return _Excerpt(number, lead + text[start:stop] + ("…" if stop < len(text) else ""), tuple(shown))
