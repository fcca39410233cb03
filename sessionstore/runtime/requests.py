"""What a caller asks of a turn, and what it gets back."""

import datetime
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sessionstore import InvalidInput
from sessionstore.common import checks
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Message
from sessionstore.conversation.tools import Schema, Toolset
from sessionstore.runtime.misses import Reuse
from sessionstore.store.results import DEFAULT_USER
from sessionstore.store.tokens import Tokens

Finish = Literal["stop", "length", "tool_calls", "cancelled"]

MAX_STOPS = 64
MAX_STOP_CHARS = 1024
BANNING_BIAS = -100
SERVED_AS = "served_as"
"""The key under which a session remembers the name of its model on a server with several."""

_LARGEST_BIAS = 1e30
_BOUNDS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a reply is made. Temperature 0 always takes the likeliest token."""

    max_tokens: int | None = None
    """None: until the model ends its turn or the context is full."""
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_k: int = 0
    """Sample among this many of the likeliest tokens; 0 means all."""
    min_p: float = 0.0
    """Leave out tokens that are less likely than this share of the likeliest."""
    repetition_penalty: float = 1.0
    """Divides the logits of tokens that the prompt or the reply already has."""
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    """Added to these tokens' logits. -100 rules a token out."""

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            checks.integer(self.max_tokens, "max_tokens")
        if self.seed is not None:
            checks.integer(self.seed, "seed", low=-(2**63), high=2**64 - 1)
        checks.integer(self.top_k, "top_k")
        for name, (low, high) in _BOUNDS.items():
            value = getattr(self, name)
            if not isinstance(value, int | float | np.floating) or not low <= value <= high:
                raise InvalidInput(f"{name} must be a number from {low} to {high}, not {value!r:.40}")
        if not isinstance(self.logit_bias, Mapping):
            raise InvalidInput("logit_bias must map token ids to numbers")
        for token, bias in self.logit_bias.items():
            checks.integer(token, "a token in logit_bias")
            if not isinstance(bias, int | float) or not abs(bias) <= _LARGEST_BIAS:
                raise InvalidInput(f"the logit_bias of token {token} must be a number, not {bias!r:.40}")
        if (
            not isinstance(self.stop, Iterable | None)
            or len(stops := self.stops) > MAX_STOPS
            or not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_CHARS for s in stops)
        ):
            raise InvalidInput(f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARS:,} characters")

    @property
    def stops(self) -> tuple[str, ...]:
        """The stop strings, however they were given."""
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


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
    is_unsent: bool = False
    """The message is still being written. Its state is computed and belongs to the session, which does not change."""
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
    suffix: str | None = None
    """The reply fills the gap between the prompt, which is then text, and this."""
    served_as: str | None = None
    """The model's name on a server with several."""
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
    drafted_tokens: int = 0
    """Guesses at the reply's tokens that entered the model."""
    accepted_tokens: int = 0
    """Those of them that were right, each of which spared a pass."""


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
    load_seconds: float = 0.0
    """How long it waited for its model."""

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
        "evicted_tokens": result.reuse.evicted_tokens,
        "fork": result.reuse.fork and asdict(result.reuse.fork),
        "cached_tokens": result.cached_tokens,
        "computed_tokens": result.computed_tokens,
        "dropped_messages": result.dropped_messages,
        "drafted_tokens": result.drafted_tokens,
        "accepted_tokens": result.accepted_tokens,
        "first_token_ms": None if seconds is None else round(1000 * seconds, 1),
    }
