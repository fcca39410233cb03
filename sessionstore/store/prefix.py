"""Follow ids down the tree: to the longest stored prefix, and to the stored prompt from which they diverge.

Hashes only check; token ids decide. The tree itself shows each divergence, so nothing is stored for one.
"""

from dataclasses import dataclass

from sessionstore.store import tokens
from sessionstore.store.catalogue import checkpoints, geometries, segments
from sessionstore.store.catalogue.checkpoints import Checkpoint
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.segments import ROOT, SHARED, Segment
from sessionstore.store.divergence import Divergence
from sessionstore.store.geometry import Geometry


@dataclass(frozen=True)
class Path:
    """Segments from the root on. Each is used up to where the next one starts, the last up to `length`."""

    segments: list[Segment]
    length: int

    @property
    def last_id(self) -> int:
        return self.segments[-1].id if self.segments else ROOT

    def stops(self) -> list[int]:
        return [*(segment.start for segment in self.segments[1:]), self.length] if self.segments else []

    def stops_by_segment(self) -> dict[int, int]:
        return dict(zip([segment.id for segment in self.segments], self.stops(), strict=True))

    @property
    def is_checkpointed(self) -> bool:
        return bool(self.segments) and self.segments[0].last_checkpoint is not None

    def checkpoints(self, db: Db) -> list[Checkpoint]:
        return checkpoints.up_to(db, self.stops_by_segment()) if self.is_checkpointed else []

    def up_to(self, length: int) -> "Path":
        if length >= self.length:
            return self
        return Path([segment for segment in self.segments if segment.start < length], length)

    def first_damaged(self) -> Segment | None:
        return next((segment for segment in self.segments if segment.damaged), None)

    def sound(self) -> "Path":
        """The part before any known damage."""
        damaged = self.first_damaged()
        return self.up_to(damaged.start) if damaged else self


EMPTY = Path([], 0)


def walk(db: Db, geometry: int | None, user: str, ids: bytes) -> Path:
    """The path with the longest sound part. It goes on through damage, so that a save can mend just that."""
    if geometry is None:
        return EMPTY
    # On a tie the user's rows stand: they were written first.
    return max(reversed(_candidates(db, geometry, user, ids)), key=lambda path: path.sound().length)


def ending_in(db: Db, segment: int) -> Path:
    line = segments.lineage(db, segment)
    return Path(line, line[-1].stop) if line else EMPTY


def checkpoints_along(db: Db, path: Path, user: str, ids: bytes) -> list[Checkpoint]:
    """Those that can serve the path, by position. They may hang from other rows of the same ids, shared or own."""
    if not path.is_checkpointed:
        return []
    paths = _candidates(db, path.segments[0].geometry, user, ids)
    found = {checkpoint for other in paths for checkpoint in other.up_to(path.length).checkpoints(db)}
    return sorted(found, key=lambda checkpoint: (checkpoint.position, checkpoint.id))


def resumable(db: Db, path: Path, user: str, ids: bytes) -> int:
    """How many tokens a load of this path would give."""
    path = path.sound()
    if not path.is_checkpointed:
        return path.length
    sound = (found.position for found in checkpoints_along(db, path, user, ids) if not found.damaged)
    return max(sound, default=0)


def through_checkpoint(db: Db, path: Path, user: str) -> Path:
    """The path itself, or if it resumes from a checkpoint on other rows of the same ids, those rows."""
    if not path.is_checkpointed:
        return path
    last = path.segments[-1]
    ids = tokens.cut(segments.ids_before(db, last) + last.tokens, 0, path.length)
    sound = [found for found in checkpoints_along(db, path, user, ids) if not found.damaged]
    if not sound or sound[-1].segment in path.stops_by_segment():
        return path
    return ending_in(db, sound[-1].segment).up_to(sound[-1].position)


def divergence_of(db: Db, geometry: Geometry, ids: bytes, position: int, user: str) -> Divergence | None:
    path = walk(db, geometries.find(db, geometry), user, tokens.cut(ids, 0, position))
    if not position or path.length < position:
        return None
    return _divergence_at(db, path.segments[-1], position, user, ids, None)


def latest_divergences(db: Db, user: str | None, limit: int) -> list[Divergence]:
    found = []
    for segment, used_at in segments.latest_diverging(db, user, limit):
        ids = segments.ids_before(db, segment) + _as_written(db, segment)
        if parent := segments.get(db, segment.parent):
            found.append(_divergence_at(db, parent, segment.start, segment.owner, ids, segment.id, used_at))
    return list(filter(None, found))


def _candidates(db: Db, geometry: int, user: str, ids: bytes) -> list[Path]:
    """The shared path, and then the user's. Their rows may predate it, so they can branch off anywhere along it."""
    shared = _descend(db, geometry, SHARED, EMPTY, ids)
    if user == SHARED:
        return [shared]
    trunk = shared.sound()
    branches = [EMPTY]
    for segment, stop in zip(trunk.segments, trunk.stops(), strict=True):
        branches += map(trunk.up_to, segments.branch_points(db, segment.id, user, geometry, stop, ids))
    own = ((branch, _descend(db, geometry, user, branch, ids)) for branch in branches)
    return [shared, *(path for branch, path in own if path is not branch)]


def _descend(db: Db, geometry: int, owner: str, path: Path, ids: bytes) -> Path:
    found, parent, length, total = [], path.last_id, path.length, tokens.count(ids)
    while length < total and (child := segments.child_along(db, parent, owner, geometry, length, ids)):
        matched = tokens.common_length(child.tokens, tokens.cut(ids, child.start, child.stop))
        found.append(child)
        parent, length = child.id, child.start + matched
        if not matched:  # Only a damaged row disagrees with its own first token.
            break
    return Path(path.segments + found, length) if found else path


def _divergence_at(
    db: Db, parent: Segment, position: int, user: str, ids: bytes, older_than: int | None, used_at: float = 0
) -> Divergence | None:
    """Of all that go on from this position in another way than `ids`, the latest is the one that was left."""
    own_token = tokens.cut(ids, position, position + 1)
    branch = segments.latest_child(db, parent, user, position, position, older_than, but=own_token)
    if branch is None:
        offset = position - parent.start
        if tokens.cut(parent.tokens, offset, offset + 1) in (b"", own_token):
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
