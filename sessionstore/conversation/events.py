"""What a turn tells its caller while the reply is made."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Accepted:
    """The request has passed its checks, and now waits for a slot."""


@dataclass(frozen=True)
class Prefill:
    """Of the prompt's `total` tokens, `processed` have state by now, the `cached` ones included."""

    total: int
    cached: int
    processed: int


@dataclass(frozen=True)
class Delta:
    """A new piece of the reply."""

    text: str


@dataclass(frozen=True)
class TextDelta(Delta):
    pass


@dataclass(frozen=True)
class ThinkingDelta(Delta):
    pass


@dataclass(frozen=True)
class ToolCallDelta(Delta):
    """Its text is a piece of the arguments. Only the first piece of a call has the id and the name."""

    index: int
    id: str = ""
    name: str = ""


@dataclass(frozen=True)
class Logprob:
    """How likely the model found a token, before any setting of the sampling. It comes before that token's text."""

    id: int
    token: bytes
    logprob: float | None
    likeliest: tuple["Logprob", ...] = ()
    others: dict[str, Any] = field(default_factory=dict)
    """What llama-server gives in place of `logprob`, for a request with its `post_sampling_probs`."""


Event: TypeAlias = Accepted | Prefill | Delta | Logprob
Emit: TypeAlias = Callable[[Event], object]
