"""Guess with a smaller model that has the same vocabulary."""

import logging
import time

import numpy as np

from sessionstore import InvalidInput
from sessionstore.engine.model import Model
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.slots import EngineSlot
from sessionstore.engine.speculation.odds import Guess
from sessionstore.errors import ModelError

log = logging.getLogger(__name__)

_CATCH_UP = 64  # It reads so many tokens between two passes of the main model, so that streams keep flowing.
_LEAST_PRIOR = 0.2


class DraftState:
    """The draft model's state for one reply. Its slot takes only the tokens that the reply has confirmed."""

    def __init__(self, slot: EngineSlot) -> None:
        self.slot = slot
        self.has_failed = False
        """Whether its output was not finite, so that its rows are worth nothing."""
        self._unconfirmed: list[Chunk] = []

    def confirm(self, ids: list[int]) -> None:
        """The last token stays uncomputed, since the next guess needs its logits."""
        for chunk in self._unconfirmed:
            if chunk.stop >= len(ids) or chunk.tokens != ids[chunk.start : chunk.stop]:
                break
            self.slot.advance(chunk)
        self._unconfirmed = []

    def next_chunk(self, ids: list[int], guesses: list[Guess]) -> Chunk:
        if guesses:
            last = self._unconfirmed[-1]
            chunk = Chunk([guesses[-1].token], last.stop, last.state, before=last.after)
        else:
            chunk = self.slot.next_chunk(ids, _CATCH_UP)
        self._unconfirmed.append(chunk)
        return chunk


class DraftModel:
    def __init__(self, model: Model, main: Model) -> None:
        if model.has_tokenizer and main.has_tokenizer:
            is_same = model.tokenizer.has_same_ids_as(main.tokenizer)
        else:
            is_same = model.family.vocabulary == main.family.vocabulary
        if not is_same:
            raise InvalidInput(f"{model.name} cannot draft for {main.name}, which has another vocabulary")
        self.model, self._vocabulary = model, min(model.family.vocabulary, main.family.vocabulary)
        self._is_lost = False
        self.seconds = 0.0
        """What a guess takes. It falls at once and rises slowly, since a pass is held up now and then."""

    def note_unused(self) -> None:
        """So it is tried again in time, and a slow spell does not rule it out for good."""
        self.seconds *= 0.995

    def can_read(self, state: DraftState, ids: list[int]) -> bool:
        """Models with one tokenizer may still pad its vocabulary to different sizes."""
        if self._is_lost or state.has_failed:
            return False
        return max(ids[len(state.slot.ids) :]) < self.model.family.vocabulary

    def guess(self, chunks: dict[DraftState, Chunk]) -> list[Guess | None]:
        """One pass for several replies. One that is still catching up gets no guess."""
        began = time.perf_counter()
        try:
            logits = iter(self.model.forward(list(chunks.values()))[:, : self._vocabulary])
        except ModelError as error:
            log.warning("going on without the draft model: %s", error)
            self._is_lost = True
            for state in chunks:
                state.confirm([])
            return [None] * len(chunks)
        guesses: list[Guess | None] = []
        for state, chunk in chunks.items():
            guesses.append(None)
            if chunk.wants_logits:
                row = next(logits)
                token = int(row.argmax())
                state.has_failed = not np.isfinite(row[token])
                if not state.has_failed:
                    confidence = 1 / float(np.exp(row - row[token]).sum())
                    guesses[-1] = Guess(
                        token, "model", _LEAST_PRIOR + (0.99 - _LEAST_PRIOR) * confidence**0.5
                    )
        if all(len(chunk.tokens) <= 2 for chunk in chunks.values()):
            taken = time.perf_counter() - began
            self.seconds = min(taken, 0.8 * self.seconds + 0.2 * taken)
        return guesses
