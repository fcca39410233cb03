"""A user's latest token ids, from which an engine can guess what its model will write.

Nothing is kept for this, so a delete has nothing more to erase. Each query walks an index from its latest row, and
stops at a bound, so the cost does not depend on the size of the store.
"""

from collections.abc import Iterator

from sessionstore.store import tokens
from sessionstore.store.catalogue import segments, sessions
from sessionstore.store.catalogue.database import Db

DEFAULT_TOKENS = 2**17
_MOST_ROWS = 512
_MOST_OF_A_SESSION = 2**14


def recent_ids(db: Db, label: str, user: str, limit: int) -> list[bytes]:
    """State has the words of API clients, and sessions have those whose state was evicted. Each may fill half."""
    found: list[bytes] = []
    left = limit
    for runs, spared in ((_of_state(db, label, user), limit // 2), (_of_sessions(db, label, user), 0)):
        while left > spared and (ids := next(runs, None)) is not None:
            found.append(ids[-(left - spared) * tokens.ID_BYTES :])
            left -= tokens.count(found[-1])
    return found


def _of_state(db: Db, label: str, user: str) -> Iterator[bytes]:
    """Each branch of the tree, from its end back to where it leaves a later one."""
    seen: set[int] = set()
    for id_ in segments.latest_tails(db, label, user, _MOST_ROWS):
        pieces, stop = [], tokens.MAX_TOKENS
        while id_ not in seen and len(seen) < _MOST_ROWS and (own := segments.own_ids(db, id_, user)):
            seen.add(id_)
            id_, start, ids = own
            pieces.append(tokens.cut(ids, 0, stop - start))
            stop = start
        if pieces:
            yield b"".join(reversed(pieces))


def _of_sessions(db: Db, label: str, user: str) -> Iterator[bytes]:
    for id_, length in sessions.latest_lengths(db, label, user, _MOST_ROWS):
        yield sessions.ids_from(db, id_, max(0, length - _MOST_OF_A_SESSION))
