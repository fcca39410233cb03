"""How likely a guess is to be right."""

from collections import Counter
from typing import NamedTuple

_WEIGHT_OF_A_PRIOR = 6  # It counts as so many guesses.


class Guess(NamedTuple):
    token: int
    source: str
    prior: float
    """How often such a guess is right in typical text, if those before it were."""


class Odds:
    """One reply's record, which corrects the priors. No other reply sees it, since speed would reveal its words."""

    def __init__(self) -> None:
        self._right: Counter[tuple[str, int]] = Counter()
        self._tried: Counter[tuple[str, int]] = Counter()

    def of(self, guess: Guess) -> float:
        kind = _kind(guess)
        return (self._right[kind] + _WEIGHT_OF_A_PRIOR * guess.prior) / (
            self._tried[kind] + _WEIGHT_OF_A_PRIOR
        )

    def learn(self, guesses: list[Guess], tokens: list[int]) -> None:
        """A guess need not have been in a pass to be judged by the token that came."""
        for guess, token in zip(guesses, tokens, strict=False):
            self._tried[_kind(guess)] += 1
            if guess.token != token:
                break
            self._right[_kind(guess)] += 1


def _kind(guess: Guess) -> tuple[str, int]:
    return guess.source, int(5 * guess.prior)
