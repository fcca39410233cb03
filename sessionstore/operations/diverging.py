"""Find the stored prompt that another one leaves. The tree already says so, and nothing is stored for it."""

from sessionstore import tokens
from sessionstore.catalogue import geometries, segments
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.segments import SHARED, Segment
from sessionstore.divergence import Divergence
from sessionstore.geometry import Geometry
from sessionstore.operations import prefix


def of_prompt(db: Db, geometry: Geometry, ids: bytes, position: int, user: str) -> Divergence | None:
    path = prefix.walk(db, geometries.find(db, geometry), user, tokens.cut(ids, 0, position))
    if not position or path.length < position:
        return None
    return _from(db, path.segments[-1], position, user, ids, None)


def latest(db: Db, user: str | None, limit: int) -> list[Divergence]:
    found = []
    for segment, used_at in segments.latest_forks(db, user, limit):
        ids, last = segments.ids_before(db, segment) + segment.tokens, segment
        while child := segments.first_child_at_end(db, last):
            ids, last = ids + child.tokens, child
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
    is_shared, pieces, start = branch.owner == SHARED, [], position
    while True:
        child = segments.latest_child(db, branch, user, start + 1, branch.stop, older_than)
        stop = child.start if child else branch.stop
        pieces.append(tokens.cut(branch.tokens, start - branch.start, stop - branch.start))
        if child is None:
            break
        branch, start = child, stop
    geometry = geometries.get(db, parent.geometry)
    return Divergence.at(
        position, geometry, user, ids, b"".join(pieces), is_shared=is_shared, used_at=used_at
    )
