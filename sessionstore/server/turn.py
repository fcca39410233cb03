"""One request for a reply, and what a back end must do to serve it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from sessionstore import Geometry, Reason, SessionConflict
from sessionstore.common import checks
from sessionstore.engine import Reuse, Sampling
from sessionstore.engine.chat import with_system
from sessionstore.results import Message


@dataclass(frozen=True)
class Accepted:
    """The request has been checked. From here on a stream has its headers."""


@dataclass(frozen=True)
class Prefill:
    total: int
    cache: int
    processed: int


@dataclass(frozen=True)
class Delta:
    fields: dict[str, Any]
    """As in OpenAI's chunks: content, reasoning_content, tool_calls."""
    logprobs: dict[str, Any] | None = None


def merge(whole: dict[str, Any], delta: dict[str, Any]) -> None:
    """Add a chunk's fields to a message: texts and lists grow, and tool calls grow by their index."""
    for name, value in delta.items():
        if name == "tool_calls":
            calls = whole.setdefault(name, [])
            for call in value:
                calls += [{} for _ in range(call["index"] + 1 - len(calls))]
                merge(calls[call["index"]], call)
        elif isinstance(value, dict):
            merge(whole.setdefault(name, {}), value)
        elif isinstance(value, str | list) and name in whole and name not in ("id", "type"):
            whole[name] = whole[name] + value
        elif value is not None:
            whole[name] = value


@dataclass(frozen=True)
class Outcome:
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    reuse: Reuse
    warning: str = ""
    """Why state was not saved."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Further fields of the answer."""
    ran: bool = True

    @classmethod
    def never_ran(cls, prompt_tokens: int) -> "Outcome":
        return cls(
            "cancelled", prompt_tokens, 0, Reuse(0, "none", 0, Reason.NOT_STORED, "it never ran"), ran=False
        )


Event = Accepted | Prefill | Delta | Outcome | Exception


@dataclass(frozen=True)
class SessionTurn:
    name: str
    content: str
    system: str | None = None
    keep: int | None = None
    """Go on after this many messages, to edit or regenerate."""
    revision: int | None = None

    def history(self, messages: list[Message], revision: int) -> list[Message]:
        """Of the session as it is now, the messages that this turn follows, under its system prompt."""
        if self.revision not in (None, revision):
            raise SessionConflict(
                f"session {self.name!r} has changed since revision {self.revision}; read it again"
            )
        keep = None if self.keep is None else checks.integer(self.keep, "keep", high=len(messages))
        return with_system(messages[:keep], self.system)


@dataclass(frozen=True)
class Footprint:
    """Where a turn may store state."""

    geometry: Geometry
    ids: list[int]
    had_session: bool


@dataclass(eq=False)
class Turn:
    """It has one of `messages`, `prompt` and `session`."""

    user: str
    sampling: Sampling
    fields: dict[str, Any] = field(default_factory=dict)
    """The request as it came."""
    messages: list[Message] | None = None
    prompt: str | list[int] | None = None
    session: SessionTurn | None = None
    thinking: bool | None = None
    save: bool = True
    is_allowed: Callable[[], bool] = lambda: True
    """Whether its key is still valid."""
    footprint: Footprint | None = None

    def __post_init__(self) -> None:
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self.cancelled = asyncio.Event()
        self.first_token_seconds: float | None = None
        self._prefilled = 0
        self._began = time.perf_counter()
        self._loop = asyncio.get_running_loop()

    def emit(self, event: Event) -> None:
        """From any thread."""
        if isinstance(event, Delta) and self.first_token_seconds is None:
            self.first_token_seconds = time.perf_counter() - self._began
        if isinstance(event, Prefill):
            self._prefilled = event.processed
        self._loop.call_soon_threadsafe(self.events.put_nowait, event)

    def cache_report(self, prompt_tokens: int, reuse: Reuse) -> dict[str, Any]:
        seconds = self.first_token_seconds
        was_cut_off = seconds is None and self.cancelled.is_set()
        reached = max(self._prefilled, reuse.tokens) if was_cut_off else prompt_tokens
        return {
            "source": reuse.source,
            "reason": str(reuse.reason),
            "detail": reuse.detail,
            "cached_tokens": reuse.tokens,
            "computed_tokens": reached - reuse.tokens,
            "first_token_ms": None if seconds is None else round(1000 * seconds, 1),
        }

    async def unless_cancelled(self, waiting: "asyncio.Future[Any]") -> None:
        """Return when `waiting` is done or this turn is cancelled."""
        cancelled = asyncio.ensure_future(self.cancelled.wait())
        try:
            await asyncio.wait([waiting, cancelled], return_when=asyncio.FIRST_COMPLETED)
        finally:
            cancelled.cancel()


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def context(self) -> int: ...

    @property
    def geometry(self) -> Geometry | None:
        """None if its state cannot be stored."""

    async def run(self, turn: Turn) -> Outcome:
        """Check the turn, emit Accepted and then the reply, and return once it is saved."""

    async def prompt_ids(self, messages: list[Message]) -> list[int]: ...

    async def share(self, ids: list[int], on_prefill: Callable[[int, int], object]) -> None:
        """Compute these tokens' state, and store it for everyone."""

    async def forget_erased(self) -> None:
        """Drop state in memory that a delete has taken from the store."""

    async def health(self) -> dict[str, Any]: ...

    def close(self) -> None: ...
