"""The settings that decide how a reply's tokens are chosen."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sessionstore.common import checks
from sessionstore.errors import InvalidInput

MAX_STOPS = 64
MAX_STOP_CHARS = 1024
BANNING_BIAS = -100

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
