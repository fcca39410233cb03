"""Gather each reply's guesses from its sources, and pick those that go into the next pass."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence

from sessionstore import Geometry, Store, StoreError
from sessionstore.engine.model import Model
from sessionstore.engine.speculation.draft_model import DraftModel, DraftState
from sessionstore.engine.speculation.gate import Gate
from sessionstore.engine.speculation.lookup import Lookup
from sessionstore.engine.speculation.odds import Guess, Odds

MOST_DRAFTS = 15
MOST_FROM_A_MODEL = 6
_FORCED_PRIOR, _USUAL_MODEL_PRIOR = 0.99, 0.7


class Drafter:
    """The guesses of one reply."""

    def __init__(self, model: Model, ids: list[int], forced: Callable[[], list[int]]) -> None:
        """`ids` grows with the reply, and `forced` gives the tokens that its grammar leaves no choice about."""
        self.ids, self._forced, self._model = ids, forced, model
        self.guesses: list[Guess] = []
        self.room = 0
        """How many drafts the next pass may take."""
        self.model_state: DraftState | None = None
        self._guessed_at, self._odds = len(ids), Odds()
        self._lookup = Lookup()
        self._is_erased: Callable[[], bool] = lambda: False
        self.model_guesses: list[Guess] = []
        self._model_chance = _USUAL_MODEL_PRIOR

    def read_stored(self, store: Store, geometry: Geometry, user: str) -> None:
        """Guess from the user's other conversations too, until anything is deleted."""

        def is_erased() -> bool:
            with contextlib.suppress(StoreError):
                return store.erasures() != erasures
            return True

        with contextlib.suppress(StoreError):
            erasures = store.erasures()
            # Another thread may be guessing, so the check is in place before the text is.
            self._is_erased = is_erased
            self._lookup = Lookup(store.recent_tokens(geometry, user=user))

    @property
    def chances(self) -> list[float]:
        """For each guess, that it and all before it are right."""
        return list(itertools.accumulate(map(self._odds.of, self.guesses), operator.mul))

    def look_up(self, room: int) -> None:
        """Learn from the tokens that have come, and guess again from the grammar and from text."""
        came = self.ids[self._guessed_at :]
        self._odds.learn(self.guesses, came)
        if self.guesses and came and self.guesses[0].source == "model":
            self._model_chance += 0.05 * ((self.guesses[0].token == came[0]) - self._model_chance)
        if self.model_state:
            self.model_state.confirm(self.ids)
        self._guessed_at, self.room, self.model_guesses = len(self.ids), min(room, MOST_DRAFTS), []
        forced = self._forced()[: self.room]
        found = self._lookup.guesses(self.ids, forced, self.room - len(forced))
        if any(guess.source == "stored" for guess in found) and self._is_erased():
            self._lookup = Lookup()
            found = self._lookup.guesses(self.ids, forced, self.room - len(forced))
        guesses = [*(Guess(token, "grammar", _FORCED_PRIOR) for token in forced), *found]
        self.guesses = list(itertools.takewhile(self._can_enter, guesses))

    def gain_from_model(self) -> float:
        """The tokens that one more guess of the draft model is expected to add."""
        if len(self.model_guesses) >= min(self.room, MOST_FROM_A_MODEL):
            return 0
        if self.model_guesses:
            return self.chances[-1] * self._model_chance
        from_text = self._odds.of(self.guesses[0]) if self.guesses else 0
        return self._model_chance if from_text < self._model_chance else 0

    def take_from_model(self, guess: Guess | None) -> None:
        if guess and self._can_enter(guess):
            self.guesses = self.model_guesses = [*self.model_guesses, guess]
        else:
            self.room = len(self.model_guesses)

    def _can_enter(self, guess: Guess) -> bool:
        """Nothing follows an end token, so its row would be wasted. Stored ids may be of another tokenizer."""
        family, token = self._model.family, guess.token
        return (
            token < family.vocabulary
            and token not in self._model.end_tokens
            and token not in family.media_tokens
        )


class Speculator:
    """What the replies of one model share."""

    def __init__(self, model: DraftModel | None) -> None:
        self.gate, self.model = Gate(), model

    def drafts(self, drafters: Sequence[Drafter], rows: int) -> list[list[int]]:
        """For a pass that has `rows` without them. Each drafter has just looked up."""
        if self.model:
            self._ask_model(self.model, drafters, rows)
        counts = self.gate.choose(rows, [drafter.chances for drafter in drafters])
        return [
            [guess.token for guess in drafter.guesses[:count]]
            for drafter, count in zip(drafters, counts, strict=True)
        ]

    def _ask_model(self, model: DraftModel, drafters: Sequence[Drafter], rows: int) -> None:
        """A round gives one more guess to each reply that wants one. Rounds go on while they raise the rate."""
        states = {
            each: each.model_state
            for each in drafters
            if each.model_state and model.can_read(each.model_state, each.ids)
        }
        tokens, spent = float(rows), 0.0
        while gains := {each: gain for each in states if (gain := each.gain_from_model())}:
            now, then = (
                spent + self.gate.seconds(rows),
                spent + model.seconds + self.gate.seconds(rows + len(gains)),
            )
            if (tokens + sum(gains.values())) * now <= tokens * then:
                if not spent:
                    model.note_unused()
                return
            chunks = {states[each]: states[each].next_chunk(each.ids, each.model_guesses) for each in gains}
            for drafter, guess in zip(gains, model.guess(chunks), strict=True):
                drafter.take_from_model(guess)
                if drafter.guesses and drafter.guesses[-1] is guess:
                    tokens, rows = tokens + drafter.chances[-1], rows + 1
            spent += model.seconds
