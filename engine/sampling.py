"""Choose the next token."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from sessionstore.conversation.events import Logprob
from sessionstore.engine.kernels.reference import Floats
from sessionstore.runtime.requests import BANNING_BIAS, Sampling


def logprob_of(token: int, logits: Floats, rivals: int, bytes_of: Callable[[int], bytes]) -> Logprob:
    """With the `rivals` likeliest tokens."""
    below_best = logits.astype(np.float64) - float(logits.max())
    logprobs = below_best - np.log(np.exp(below_best).sum())
    rivals = min(rivals, len(logits))
    best = np.argpartition(-logprobs, rivals - 1)[:rivals].tolist()
    best.sort(key=lambda id_: (-logprobs[id_], id_))
    ranked = (Logprob(id_, bytes_of(id_), float(logprobs[id_])) for id_ in best)
    return Logprob(token, bytes_of(token), float(logprobs[token]), tuple(ranked))


class Sampler:
    """One reply's choices. They depend on its seed, its prompt and its logits, and on nothing else."""

    def __init__(
        self, sampling: Sampling, prompt: Iterable[int] = (), suppressed: Iterable[int] = ()
    ) -> None:
        self._sampling = sampling
        self._counts: Counter[int] = Counter()
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else None
        by_token = {**sampling.logit_bias, **dict.fromkeys(suppressed, BANNING_BIAS)}
        self._biased = np.array(list(by_token), np.intp)
        # A ban stays finite, so that a schema which allows no other token still gets one.
        biases = [-1e30 if bias <= BANNING_BIAS else bias for bias in by_token.values()]
        self._biases = np.array(biases, np.float32)
        if sampling.temperature:
            self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)

    def choose(self, logits: Floats) -> int:
        logits = self._penalised(logits)
        token = int(logits.argmax())
        if self._sampling.temperature:
            token = self._draw(logits.astype(np.float64) - float(logits[token]))
        self._counts[token] += 1
        if self._seen is not None:
            self._seen.add(token)
        return token

    def _penalised(self, logits: Floats) -> Floats:
        sampling = self._sampling
        if self._seen:
            logits, seen, penalty = logits.copy(), list(self._seen), sampling.repetition_penalty
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if self._counts and (sampling.presence_penalty or sampling.frequency_penalty):
            logits = logits.copy()
            times = np.array(list(self._counts.values()), np.float32)
            logits[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * times
        if self._biased.size:
            logits = logits.copy()
            logits[self._biased] += self._biases
        return logits

    def _draw(self, below_best: np.typing.NDArray[np.float64]) -> int:
        weights = np.exp(below_best / max(self._sampling.temperature, 1e-30))
        top_k, top_p = self._sampling.top_k, self._sampling.top_p
        if 0 < top_k < len(weights):
            weights[weights < np.partition(weights, -top_k)[-top_k]] = 0
        total = weights.sum()
        # Lighter tokens than this cannot be in the nucleus, which spares sorting the whole vocabulary.
        lightest = min(1, (1 - top_p) * total / len(weights))
        tokens = np.flatnonzero(weights >= max(lightest, self._sampling.min_p))
        if top_p < 1:
            tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
            tokens = tokens[: np.searchsorted(np.cumsum(weights[tokens]), top_p * total) + 1]
        bounds = np.cumsum(weights[tokens])
        return int(tokens[np.searchsorted(bounds, self._random.random() * bounds[-1], side="right")])
