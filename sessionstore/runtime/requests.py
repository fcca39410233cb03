"""What a caller asks of a turn, and what it gets back."""

import datetime
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sessionstore import InvalidInput, Reason, SessionConflict, StoreError
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Message
from sessionstore.conversation.tools import Schema, Toolset
from sessionstore.runtime.forks import Fork
from sessionstore.runtime.sampling import Sampling
from sessionstore.store.results import DEFAULT_USER
from sessionstore.store.tokens import Tokens

_FEW_TOKENS = 32  # A checkpoint lies before the header of the message that follows it.

Finish = Literal["stop", "length", "tool_calls", "cancelled"]
Source = Literal["memory", "disk", "remote", "none"]


class ContextFull(StoreError):
    """The prompt, with room for the reply, does not fit the context."""


class StaleSession(SessionConflict):
    """The session is not the one that the request knew. Nothing has been computed."""


class Unsupported(InvalidInput):
    """The request asks for something that this back end cannot do."""

    def __init__(self, option: str, why: str) -> None:
        super().__init__(f"{option} is not supported: {why}")
        self.option = option


@dataclass(frozen=True)
class SessionOptions:
    name: str
    system: str | None = None
    """None leaves the system prompt as it is."""
    keep: int | None = None
    """Go on after this many messages, to edit or regenerate."""
    revision: int | None = None
    """Refuse the turn if the session has changed since this revision."""
    continue_as: str | None = None
    """If the context is full, carry the conversation over to this session."""
    history: History | None = None
    """Go on from this copy of the session, which may have changes that are not saved yet."""
    keeps_report: bool = False
    """Store the reply's cache report with it."""
    is_response: bool = False
    """It only records one API request, and so takes whatever a request without a session would."""


@dataclass(frozen=True)
class Policy:
    """What an operator has settled for all requests. No session remembers it."""

    thinking: bool | None = None
    """It overrules a request's."""
    date: datetime.date | None = None
    truncates: bool = False
    """For a request that does not say."""

    @property
    def today(self) -> datetime.date:
        return self.date or datetime.date.today()


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    """It has either `messages`, which follow the session's if there is one, or a `prompt` that needs no template."""

    sampling: Sampling
    user: str = DEFAULT_USER
    messages: Sequence[Message] = ()
    prompt: str | Tokens | None = None
    session: SessionOptions | None = None
    quotes: str | None = None
    """Another session whose words the messages repeat, so that its delete erases this state too."""
    thinking: bool | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    truncates: bool | None = None
    """Whether old turns are dropped if the prompt does not fit."""
    policy: Policy = field(default_factory=Policy)
    toolset: Toolset = field(default_factory=Toolset)
    schema: Schema | None = None
    """The reply must be JSON of this schema, unless it calls a tool."""
    continues_reply: bool = False
    """The last message is the beginning of the reply."""
    logprobs: int | None = None
    """Report how likely each token was, beside this many of the likeliest."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Further settings, for a back end that knows them."""
    required_options: Sequence[str] = ()
    """Those of them that would change the reply, and that a back end must therefore honour or refuse."""
    save: bool = True
    """False keeps the state out of the store. A session's transcript still goes in."""
    shared: bool = False
    """Store the state for all users."""
    splits_thinking: bool = True
    """False reports a thought as text, with its markers."""
    cancel: threading.Event = field(default_factory=threading.Event)
    """Once set, the reply ends after the step under way, and the work so far is kept."""
    arrived: float = field(default_factory=time.perf_counter)


@dataclass(frozen=True)
class Reuse:
    """How much of a prompt needed no computing, and why no more."""

    tokens: int
    source: Source
    seconds: float
    reason: Reason
    detail: str
    matched: int = 0
    """How far the prompt's ids were known. It is past `tokens` only if no checkpoint lies that far."""
    fork: Fork | None = None
    """Where the prompt left a stored one, if it did."""

    @property
    def was_loaded(self) -> bool:
        """Whether the state came from the disk or a remote."""
        return self.source in ("disk", "remote")

    @property
    def is_healthy(self) -> bool:
        """Whether the prompt went on from a stored one, and lost nothing."""
        is_free_fork = (
            self.fork is not None and not self.fork.cost and self.matched - self.tokens < _FEW_TOKENS
        )
        return self.tokens > 0 and (is_free_fork or self.reason in (Reason.COMPLETE, Reason.NOT_STORED))


NEVER_RAN = Reuse(0, "none", 0, Reason.NOT_STORED, "it never ran")


@dataclass(frozen=True)
class Result:
    """A reply, and what it took."""

    tokens: list[int]
    """The reply's ids, with the end token if the model gave one."""
    text: str
    finish_reason: Finish
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int
    """Prompt tokens that entered the model."""
    prompt_logits: NDArray[np.float32] | None = field(repr=False, compare=False)
    """After the last prompt token; None if the prefill was cancelled."""
    reuse: Reuse
    first_token_seconds: float | None
    warning: str = ""
    """Why some of the state was not saved."""
    dropped_messages: int = 0
    """So many old messages were left out of the prompt, by truncation."""


@dataclass(frozen=True)
class Reply:
    result: Result
    message: Message
    completion_tokens: int
    history: History
    """The session after this turn."""
    timings: dict[str, Any]
    """The back end's own, if it keeps any."""
    stop_text: str | None
    """The stop string that ended it."""
    stored_tokens: int
    """How far the store has the state of the prompt and the reply."""
    was_moved: bool = False
    """Whether someone moved or renamed the session meanwhile, so that the turn was saved under another name."""

    @property
    def written_tokens(self) -> int:
        """Of the prompt. Its last token is computed every time, so that never counts as written to the cache."""
        return max(0, min(self.stored_tokens, self.result.prompt_tokens - 1) - self.result.cached_tokens)


def cache_report(result: Result) -> dict[str, Any]:
    seconds = result.first_token_seconds
    return {
        "source": result.reuse.source,
        "reason": str(result.reuse.reason),
        "detail": result.reuse.detail,
        "healthy": result.reuse.is_healthy,
        "fork": result.reuse.fork and asdict(result.reuse.fork),
        "cached_tokens": result.cached_tokens,
        "computed_tokens": result.computed_tokens,
        "dropped_messages": result.dropped_messages,
        "first_token_ms": None if seconds is None else round(1000 * seconds, 1),
    }
