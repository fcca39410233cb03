"""The one generation loop. Each pass has every reply's next token and drafts, and a piece of one prefill."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Generator
from dataclasses import replace

import numpy as np

from sessionstore.conversation.events import Event
from sessionstore.engine.kernels.reference import Floats
from sessionstore.engine.model import Model
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.sampling import Sampler, logprob_of
from sessionstore.engine.slots import EngineSlot
from sessionstore.engine.speculation.drafter import Drafter, Speculator
from sessionstore.engine.text.reply_reader import ReplyReader
from sessionstore.errors import ModelError
from sessionstore.runtime.requests import Finish, Request

PREFILL_CHUNK = 256
_PREFILL_BESIDE_REPLIES = 24  # This takes about as long as a few decode steps, so that streams keep flowing.


class NotFinite(ModelError):
    def __init__(self) -> None:
        super().__init__(
            "the model's output is not finite; its weights are damaged, or float16 state overflowed"
        )


class Sequence:
    """A reply as the scheduler sees it. Any thread may step it, and only the request's own takes from its outbox."""

    def __init__(
        self, model: Model, request: Request, prompt: list[int], context: int, reader: ReplyReader | None
    ) -> None:
        """A model without a tokenizer has no `reader`."""
        self.request, self.ids, self._reader, self._model = request, list(prompt), reader, model
        self.outbox: deque[Event | Chunk | Exception] = deque()
        """A chunk in it is a piece of the prompt that has been computed."""
        self.prompt_logits: Floats | None = None
        self.finish_reason: Finish | None = None
        self.drafter: Drafter | None = None
        self.drafted = self.accepted = 0
        most, self._prompt_tokens = request.sampling.max_tokens, len(prompt)
        self._longest = context if most is None else min(context, len(prompt) + most)
        self._sampler = Sampler(request.sampling, prompt, model.suppressed_tokens)
        self._end_tokens = model.end_tokens
        self._bytes_of = None if request.logprobs is None else model.vocabulary.bytes_of

    def place(self, slot: EngineSlot) -> None:
        """Go on from what this slot holds."""
        self._slot = slot

    @property
    def can_go_on(self) -> bool:
        return (
            not self.finish_reason
            and not self.request.cancel.is_set()
            and len(self.ids) <= self._slot.capacity
        )

    @property
    def uncomputed(self) -> int:
        return len(self.ids) - len(self._slot.ids)

    @property
    def room_for_drafts(self) -> int:
        return min(self._slot.capacity, self._longest - 1) - len(self.ids)

    def next_chunk(self, most: int) -> Chunk:
        return self._slot.next_chunk(self.ids, most)

    def advance(self, chunk: Chunk, logits: Floats) -> None:
        """Take the outcome of a pass over `chunk`, and sample the next tokens if the pass has reached them."""
        if chunk.drafts:
            return self._verify(chunk, logits)
        self._slot.advance(chunk)
        if not chunk.wants_logits:
            if chunk.stop < self._prompt_tokens:
                self.outbox.append(chunk)
            return
        if not np.isfinite(logits.max()):
            raise NotFinite
        self._sample(logits[0])
        if self.prompt_logits is None:
            self.prompt_logits = logits[0].copy()
            self.outbox.append(chunk)

    def _verify(self, chunk: Chunk, logits: Floats) -> None:
        """Each row is sampled as if it had come alone. It counts only while the drafts before it were the samples."""
        self.drafted += chunk.drafts
        if not np.isfinite(logits.max()):
            # A wrong draft that overflows spoils the rows before it too. So the pass is run again, without drafts.
            self.drafter = None
            return
        for count, row in enumerate(logits, start=1):
            self._sample(row)
            if self.finish_reason or count == len(logits) or self.ids[-1] != chunk.tokens[count]:
                break
        self.accepted += count - 1
        self._slot.advance(self._model.cut(chunk, count))

    def _sample(self, logits: Floats) -> None:
        if len(self.ids) >= self._longest:
            return self.end("length")
        reader = self._reader
        token = self._sampler.choose(reader.allowed(logits) if reader else logits)
        self.ids.append(token)
        if token in self._end_tokens:
            return self.end("stop")
        if self._bytes_of:
            self.outbox.append(logprob_of(token, logits, self.request.logprobs or 0, self._bytes_of))
        if reader:
            self.outbox += reader.push(token)
        if reader and reader.has_ended:
            self.end("stop")
        elif len(self.ids) >= self._longest:
            self.end("length")

    def end(self, reason: Finish) -> None:
        if self._reader:
            self.outbox += self._reader.finish(is_whole=reason == "stop")
        self.finish_reason = (
            "tool_calls" if reason == "stop" and self._reader and self._reader.has_calls else reason
        )


class Scheduler:
    """It has no thread of its own. Of the threads that wait for a reply, one at a time steps for them all."""

    def __init__(self, model: Model, prefill_chunk: int, speculator: Speculator | None) -> None:
        self._model, self._speculator = model, speculator
        self._prefill_chunk = prefill_chunk
        self._running: list[Sequence] = []
        self._in_step: list[Sequence] | None = None
        self._changed = threading.Condition()

    def run(self, sequence: Sequence) -> Generator[Event | Chunk, None, None]:
        """What the sequence puts out, until it cannot go on."""
        with self._changed:
            self._running.insert(0, sequence)
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(
                        lambda: sequence.outbox or sequence not in self._running or self._in_step is None
                    )
                    if not sequence.outbox and sequence not in self._running:
                        return
                if not sequence.outbox:
                    self._step()
                elif isinstance(event := sequence.outbox.popleft(), Exception):
                    raise event
                else:
                    yield event
        finally:
            with self._changed:
                self._running = [other for other in self._running if other is not sequence]
                self._changed.wait_for(lambda: sequence not in (self._in_step or ()))

    def _step(self) -> None:
        """Schedule a batch, run the model, and hand each sequence its result, unless another thread is doing so."""
        with self._changed:
            if self._in_step is not None:
                return
            batch = self._schedule()
            self._in_step = list(batch)
        errors: dict[Sequence, Exception] = {}
        try:
            batch |= self._with_drafts(batch)
            for (sequence, chunk), logits in zip(
                batch.items(), self._run_pass(list(batch.values())), strict=True
            ):
                try:
                    sequence.advance(chunk, logits)
                except Exception as error:  # One reply's trouble is not the others'.
                    errors[sequence] = error
        except Exception as error:
            errors = dict.fromkeys(batch, error)
        finally:
            with self._changed:
                for sequence, cause in errors.items():
                    sequence.outbox.append(cause)
                self._running = [other for other in self._running if other.can_go_on and other not in errors]
                self._in_step = None
                self._changed.notify_all()

    def _schedule(self) -> dict[Sequence, Chunk]:
        ready = [sequence for sequence in self._running if sequence.can_go_on]
        batch = {sequence: sequence.next_chunk(1) for sequence in ready if sequence.uncomputed == 1}
        if prefilling := next((sequence for sequence in ready if sequence.uncomputed > 1), None):
            batch[prefilling] = prefilling.next_chunk(
                _PREFILL_BESIDE_REPLIES if batch else self._prefill_chunk
            )
            # Users take turns to prefill.
            self._running.sort(key=lambda sequence: sequence.request.user == prefilling.request.user)
        return batch

    def _with_drafts(self, batch: dict[Sequence, Chunk]) -> dict[Sequence, Chunk]:
        """The chunks of those replies for which drafts pay."""
        drafters = {
            sequence: drafter
            for sequence in batch
            if (drafter := sequence.drafter)
            and sequence.prompt_logits is not None
            and sequence.uncomputed == 1
        }
        if not self._speculator or not drafters:
            return {}
        for sequence, drafter in drafters.items():
            drafter.look_up(sequence.room_for_drafts)
        chosen = self._speculator.drafts(
            list(drafters.values()), sum(len(chunk.tokens) for chunk in batch.values())
        )
        return {
            sequence: replace(batch[sequence], tokens=[*batch[sequence].tokens, *drafts], drafts=len(drafts))
            for sequence, drafts in zip(drafters, chosen, strict=True)
        }

    def _run_pass(self, chunks: list[Chunk]) -> list[Floats]:
        """Each chunk's rows of logits."""
        if not chunks:
            return []
        began = time.perf_counter()
        logits = self._model.forward(chunks)
        if self._speculator and len(logits) == sum(len(chunk.tokens) for chunk in chunks):
            self._speculator.gate.note_pass(len(chunks), len(logits), time.perf_counter() - began)
        edges = itertools.accumulate((chunk.logit_rows for chunk in chunks), initial=0)
        return [logits[first:last] for first, last in itertools.pairwise(edges)]
