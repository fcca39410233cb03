"""Find the stored prompt that another one leaves. The tree already says so, and nothing is stored for it."""

from sessionstore.store import prefix, tokens
from sessionstore.store.catalogue import geometries, segments
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.catalogue.segments import SHARED, Segment
from sessionstore.store.divergence import Divergence
from sessionstore.store.geometry import Geometry


def of_prompt(db: Db, geometry: Geometry, ids: bytes, position: int, user: str) -> Divergence | None:
    path = prefix.walk(db, geometries.find(db, geometry), user, tokens.cut(ids, 0, position))
    if not position or path.length < position:
        return None
    return _from(db, path.segments[-1], position, user, ids, None)


def latest(db: Db, user: str | None, limit: int) -> list[Divergence]:
    found = []
    for segment, used_at in segments.latest_forks(db, user, limit):
        ids = segments.ids_before(db, segment) + _as_written(db, segment)
        if parent := segments.get(db, segment.parent):
            found.append(_from(db, parent, segment.start, segment.owner, ids, segment.id, used_at))
    return list(filter(None, found))


def _from(
    db: Db, parent: Segment, position: int, user: str, ids: bytes, older_than: int | None, used_at: float = 0
) -> Divergence | None:
    """Of all that go on from this position in another way than `ids`, the latest is the one that was left."""
    own_token = tokens.cut(ids, position, position + 1)
    branch = segments.latest_child(db, parent, user, position, position, older_than, but=own_token)
    if branch is None:
        if tokens.cut(parent.tokens, position - parent.start, position - parent.start + 1) in (
            b"",
            own_token,
        ):
            return None
        branch = parent
    geometry, is_shared = geometries.get(db, parent.geometry), branch.owner == SHARED
    latest, first = (
        Divergence.at(position, geometry, user, ids, stored, is_shared=is_shared, used_at=used_at)
        for stored in (
            _latest_way(db, branch, position, user, older_than),
            _as_written(db, branch)[(position - branch.start) * tokens.ID_BYTES :],
        )
    )
    # Some short chat may have left a long preamble since. It must not hide what was lost.
    return first if first.cost > 2 * latest.cost else latest


def _as_written(db: Db, segment: Segment) -> bytes:
    """The ids from its start to the end of the prompt that it was written for."""
    pieces = [segment.tokens]
    while child := segments.first_child_at_end(db, segment):
        pieces.append((segment := child).tokens)
    return b"".join(pieces)


def _latest_way(db: Db, branch: Segment, start: int, user: str, older_than: int | None) -> bytes:
    pieces = []
    while True:
        child = segments.latest_child(db, branch, user, start + 1, branch.stop, older_than)
        stop = child.start if child else branch.stop
        pieces.append(tokens.cut(branch.tokens, start - branch.start, stop - branch.start))
        if child is None:
            return b"".join(pieces)
        branch, start = child, stop
