"""Choose the next token."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sessionstore.common import checks
from sessionstore.engine.errors import ModelError
from sessionstore.engine.kernels.reference import Floats
from sessionstore.errors import InvalidInput

MAX_STOPS = 64
MAX_STOP_CHARS = 1024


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

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            checks.integer(self.max_tokens, "max_tokens")
        if self.seed is not None:
            checks.integer(self.seed, "seed", low=-(2**63), high=2**64 - 1)
        bounds = {
            "temperature": (0, 100),
            "top_p": (0, 1),
            "presence_penalty": (-2, 2),
            "frequency_penalty": (-2, 2),
        }
        for name, (low, high) in bounds.items():
            value = getattr(self, name)
            if not isinstance(value, int | float | np.floating) or not low <= value <= high:
                raise InvalidInput(f"{name} must be a number from {low} to {high}, not {value!r:.40}")
        if (
            not isinstance(self.stop, Iterable | None)
            or len(stops := self.stops) > MAX_STOPS
            or not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_CHARS for s in stops)
        ):
            raise InvalidInput(f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARS:,} characters")

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


class Sampler:
    """One reply's choices. They depend on its seed and its logits, and on nothing else."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._counts: Counter[int] = Counter()
        if sampling.temperature:
            self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)

    def choose(self, logits: Floats) -> int:
        sampling = self._sampling
        if self._counts and (sampling.presence_penalty or sampling.frequency_penalty):
            logits = logits.copy()
            times = np.array(list(self._counts.values()), np.float32)
            logits[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * times
        token = int(logits.argmax())
        if not math.isfinite(logits[token]):
            raise ModelError(
                "the model's output is not finite; its weights are damaged, or float16 state overflowed"
            )
        if sampling.temperature:
            token = self._draw(logits.astype(np.float64) - float(logits[token]))
        self._counts[token] += 1
        return token

    def _draw(self, below_best: np.typing.NDArray[np.float64]) -> int:
        weights = np.exp(below_best / max(self._sampling.temperature, 1e-30))
        top_p, total = self._sampling.top_p, weights.sum()
        # Lighter tokens than this cannot be in the nucleus, which spares sorting the whole vocabulary.
        tokens = np.flatnonzero(weights >= min(1, (1 - top_p) * total / len(weights)))
        if top_p < 1:
            tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
            tokens = tokens[: np.searchsorted(np.cumsum(weights[tokens]), top_p * total) + 1]
        bounds = np.cumsum(weights[tokens])
        return int(tokens[np.searchsorted(bounds, self._random.random() * bounds[-1], side="right")])
