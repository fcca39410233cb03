"""Find the longest stored prefix. Hashes only check; token ids decide."""

from dataclasses import dataclass

from sessionstore.store import tokens
from sessionstore.store.catalogue import checkpoints, segments
from sessionstore.store.catalogue.checkpoints import Checkpoint
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.catalogue.segments import ROOT, SHARED, Segment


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


def _descend(db: Db, geometry: int, owner: str, path: Path, ids: bytes) -> Path:
    found, parent, length = [], path.last_id, path.length
    while child := segments.child_along(db, parent, owner, geometry, length, ids):
        matched = tokens.common_length(child.tokens, tokens.cut(ids, child.start, child.stop))
        found.append(child)
        parent, length = child.id, child.start + matched
        if not matched:  # Only a damaged row disagrees with its own first token.
            break
    return Path(path.segments + found, length) if found else path
