"""What the store's calls return."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, TypeAlias

from sessionstore.store.geometry import Geometry, State

DEFAULT_USER: Final = "default"
DEFAULT_MAX_BYTES: Final = 4 * 2**30
"""What the first migration gives a new store."""
MAX_CHECKPOINTS: Final = 16
"""How many the store keeps on one path."""

Message: TypeAlias = dict[str, Any]
Progress: TypeAlias = Callable[[int, int], object]
"""Gets the work done so far, and all there is."""


class Unlimited(enum.Enum):
    UNLIMITED = "unlimited"


UNLIMITED: Final = Unlimited.UNLIMITED
"""Clears a limit, where `None` leaves it as it is."""

Limit: TypeAlias = int | Unlimited | None


class Reason(enum.StrEnum):
    """Why a hit is no longer than it is. Later versions may add members."""

    COMPLETE = "complete"
    NOT_STORED = "not_stored"
    DIVERGED = "diverged"
    OTHER_GEOMETRY = "other_geometry"
    DAMAGED = "damaged"
    NO_CHECKPOINT = "no_checkpoint"


def no_checkpoint(matched: int, length: int) -> str:
    """The detail that goes with `Reason.NO_CHECKPOINT`."""
    nearest = (
        f"the last checkpoint among them is at {length:,}" if length else "there is no checkpoint among them"
    )
    return f"the first {matched:,} tokens match, but {nearest}"


@dataclass(frozen=True)
class Latest:
    """A conversation whose state is stored, with a name or without."""

    user: str
    geometry: Geometry
    tokens: list[int] = field(repr=False)


@dataclass(frozen=True)
class Hit:
    """What `load` has found."""

    length: int
    """The position up to which the rows are filled and verified, counted from 0 whatever `start` was."""
    state: State = field(repr=False, compare=False)
    reason: Reason
    detail: str
    checkpoint: State | None = field(default=None, repr=False, compare=False)
    """For a checkpointed geometry, the arrays that were saved at `length`. None if that is 0."""
    matched: int = 0
    """How far the ids matched stored rows. It is past `length` only if there is no checkpoint that far."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "matched", max(self.matched, self.length))


@dataclass(frozen=True)
class Saved:
    """What `save` has stored."""

    length: int
    """How many of the tokens can now be resumed from the store."""
    new_tokens: int
    bytes_written: int
    revision: int | None
    """The session's new revision; None for an anonymous save."""
    detail: str
    """Why less was kept than was offered; empty if all of it was."""
    session: str | None = None
    """The session's name. It is not the one that was asked for if someone moved or renamed that during the turn."""


@dataclass(frozen=True)
class SessionSummary:
    """A session without its ids and messages."""

    id: int
    name: str
    user: str
    model: str
    """The geometry's label."""
    fingerprint: str
    token_hash: str
    length: int
    cached_tokens: int
    cached_bytes: int
    """The raw size of the cached rows and the size of the checkpoints, those that other sessions also use included."""
    message_count: int
    metadata: dict[str, Any]
    revision: int
    pinned: bool
    last_use: int
    """The store's logical clock at the last use. Unlike `used_at`, it never runs backwards."""
    created_at: float
    used_at: float
    outlived_delete: bool = field(default=False, kw_only=True)
    """Whether it was deleted here, and came back with turns of another board. Its next change here clears this."""


@dataclass(frozen=True)
class Session(SessionSummary):
    """A whole session. It has the fields of `SessionSummary` too."""

    geometry: Geometry
    tokens: list[int] = field(repr=False)
    messages: list[Message] = field(repr=False)


@dataclass(frozen=True)
class Found:
    """A session that a search has found."""

    session: SessionSummary
    message: int | None
    """The number of the message from which the excerpt is, counted from 0. None if it is the session's name."""
    excerpt: str
    spans: tuple[tuple[int, int], ...]
    """Where each matching word starts and stops in the excerpt."""


@dataclass(frozen=True)
class TurnStart:
    """The store as a turn found it. A save that is given this belongs to that turn."""

    session: Session | None
    """None if the turn names no session, or one that does not exist yet."""
    name: str | None
    continues: bool
    erasures: int
    clock: int
    quotes: str | None = None
    """The id of the conversation whose words the turn repeats under another name, or under none."""
    places: list[tuple[int, bytes]] = field(default_factory=list, repr=False, compare=False)
    """The store's own note of how the turn found its session, and how each of its saves left it."""


@dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint's file."""

    position: int
    path: str
    size: int
    codec: str
    damaged: bool


@dataclass(frozen=True)
class SegmentInfo:
    """A segment, and its place in the tree."""

    id: int
    parent: int | None
    user: str | None
    """None for a shared segment."""
    model: str
    start: int
    length: int
    token_hash: str
    path: str
    size: int
    checksum: str
    codec: str
    damaged: bool
    sessions: tuple[tuple[str, str], ...]
    """The user and name of each session whose state ends here."""
    checkpoints: tuple[CheckpointInfo, ...] = ()


@dataclass(frozen=True)
class Limits:
    """The store's limits, in which None means no limit."""

    max_bytes: int | None
    max_sessions: int | None
    max_tokens: int | None
    max_user_bytes: int | None
    quotas: dict[str, int]
    """Users whose own quota replaces `max_user_bytes`."""
    max_user_pinned_bytes: int | None = None
    max_user_transcript_bytes: int | None = None
    max_daily_write_bytes: int | None = None

    def quota_of(self, user: str) -> int | None:
        """Give the limit on the state of this user, or None."""
        return self.quotas.get(user, self.max_user_bytes)


@dataclass(frozen=True)
class Removed:
    """The state that a delete or a prune has removed."""

    segments: int
    tokens: int
    bytes_freed: int
    detail: str = ""
    """What could not be done, or not yet; empty if there is nothing to say."""


@dataclass(frozen=True)
class Usage:
    """The size of one user's state for one model."""

    user: str | None
    """None for shared state."""
    model: str
    fingerprint: str
    segments: int
    tokens: int
    bytes: int
    anonymous_tokens: int
    """Of `tokens`, those that no named session holds or has left behind."""
    anonymous_bytes: int
    checkpoints: int = 0
    checkpoint_bytes: int = 0
    """They are part of `bytes`."""
    unanswered_bytes: int = 0
    """Of `anonymous_bytes`, what first messages of sessions have left that never got a reply."""


@dataclass(frozen=True)
class Transcripts:
    """One user's sessions, and the size of their ids, messages and metadata."""

    user: str
    sessions: int
    bytes: int


@dataclass(frozen=True)
class Stats:
    """The sizes and counters of the whole store."""

    sessions: int
    segments: int
    tokens: int
    bytes: int
    pinned_bytes: int
    limits: Limits
    usage: tuple[Usage, ...]
    hits: int
    misses: int
    reasons: dict[str, int]
    """Loads, by their `Hit.reason`."""
    tokens_loaded: int
    tokens_written: int
    bytes_written: int
    bytes_not_rewritten: int
    """Rows that saves offered and the store already had."""
    evictions: dict[str, int]
    """Segments that were evicted or cut back, by cause."""
    transcripts: tuple[Transcripts, ...] = ()
    checkpoints: int = 0
    checkpoint_bytes: int = 0
    """They are part of `bytes`."""
    bytes_written_today: int = 0
    write_budget_spent: bool = False
    """Whether saves keep no more state until the day ends, in UTC."""


@dataclass(frozen=True)
class RemoteStatus:
    """What waits for the remote, and what it held at the last sync."""

    url: str
    key_file: str
    last_error: str = ""
    """Why the last attempt failed; empty if it went through."""
    sessions_to_send: int = 0
    deletes_to_send: int = 0
    bytes_to_send: int = 0
    """Of rows that the remote may lack."""
    sessions_to_receive: int = 0
    objects_to_remove: int = 0
    sessions: int = 0
    """On the remote, as are the next two."""
    transcript_bytes: int = 0
    state_bytes: int = 0


@dataclass(frozen=True)
class Compacted:
    """What `compact` has done."""

    merged_segments: int
    compressed_segments: int
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True)
class Problem:
    """One finding of `verify`."""

    kind: str
    subject: str
    detail: str


@dataclass(frozen=True)
class Report:
    """What `verify` or `rebuild` has found."""

    ok: bool
    """True if the store is sound now: nothing was found, or all of it was mended."""
    problems: tuple[Problem, ...]
    repaired: bool
    sessions: int
    segments: int
    bytes: int
