"""One reply on the bundled engine, as steps that the scheduler takes."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sessionstore import Reason
from sessionstore.conversation.events import Emit, Event, Prefill
from sessionstore.conversation.prompts import Prompt
from sessionstore.engine.errors import NotFinite
from sessionstore.engine.kernels.reference import Floats
from sessionstore.engine.memory import EngineSlot, capacity_for
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.sampling import Sampler, logprob_of
from sessionstore.engine.text.reading import ReplyReader
from sessionstore.runtime import checkpoints
from sessionstore.runtime.generation import Generation, Rows
from sessionstore.runtime.requests import NEVER_RAN, Finish, Request, Reuse
from sessionstore.runtime.slots import discard_bad_rows
from sessionstore.store.geometry import finite_rows

if TYPE_CHECKING:
    from sessionstore.engine.engine import Engine

_SAVE_EVERY = 512
_prefill_saver = ThreadPoolExecutor(1, "sessionstore-prefill")


class EngineGeneration(Generation[EngineSlot]):
    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        emit: Emit,
        engine: "Engine",
        reader: ReplyReader | None,
    ) -> None:
        """A model without a tokenizer has no `reader`."""
        super().__init__(request, prompt, emit)
        self.user = request.user
        self.outbox: deque[Event | Exception] = deque()
        self._engine, self._reader, most = engine, reader, request.sampling.max_tokens
        self._longest = engine.context if most is None else min(engine.context, len(prompt.ids) + most)
        self._sampler = Sampler(request.sampling, prompt.ids)
        self._bytes_of = None if request.logprobs is None else engine.vocabulary.bytes_of
        self._suspects_store = False
        self._saving: Future[None] | None = None

    @property
    def has_shared_prompt(self) -> bool:
        return self.has_prefilled and (self._saving is None or self._saving.done())

    @property
    def rows_needed(self) -> int:
        return min(capacity_for(len(self.ids)), self._engine.context) + self._engine.checkpoint_rows

    def run(self, slot: EngineSlot, save_early: Callable[[Rows], None]) -> None:
        self._slot, self._save_early = slot, save_early
        reuse = slot.restore(self._engine.store, self.ids)
        if self.reuse is NEVER_RAN:
            self.reuse = reuse
            self.emit(Prefill(len(self.ids), reuse.tokens, reuse.tokens))
        self._go_on_from(reuse)
        while self.can_go_on or self._grow():
            try:
                self._decode()
            except NotFinite:
                if not self._start_over():
                    raise
        if self._suspects_store and self.finish_reason:
            self._discard_from(0)

    @contextlib.contextmanager
    def rows(self, slot: EngineSlot) -> Iterator[Rows]:
        yield Rows(slot.state, 0, len(slot.ids), slot.checkpoints)

    def transcript(self) -> tuple[list[int], dict[str, Any]]:
        if self._reader is None or self._reader.has_calls:
            return super().transcript()
        return self.ids, self._reader.as_written()

    def finish(self, reason: Finish) -> None:
        self._end(reason)
        while self.outbox and not isinstance(event := self.outbox.popleft(), Exception):
            self.emit(event)

    def _go_on_from(self, reuse: Reuse) -> None:
        self._restored = self._saved_to = reuse.tokens
        self._stops = checkpoints.positions(
            self.prompt.ids, self.prompt.landmarks, reuse.tokens, reuse.matched
        )

    def _decode(self) -> None:
        try:
            with contextlib.closing(self._engine.scheduler.run(self)) as events:
                for event in events:
                    self.emit(event)
        finally:
            if self._saving:  # The slot's memory may move, or pass to someone else, after this.
                self._saving.result()

    def _grow(self) -> bool:
        if self.finish_reason or self.request.cancel.is_set():
            return False
        if not self._engine.slots.grow(self._slot, self.rows_needed):
            return False
        self._slot.reserve()
        return True

    def _start_over(self) -> bool:
        """Prepare to compute reused rows again. False if there were none, so that the model itself is at fault."""
        slot, restored = self._slot, self._restored
        first_bad = finite_rows(slot.state.values(), restored or len(slot.ids))
        # Finite rows may be so large that they overflow. Only a cold run can tell that from a fault of the model.
        self._suspects_store = 0 < restored == first_bad
        if self._suspects_store:
            first_bad = 0
        else:
            self._discard_from(first_bad)
        held = slot.rewind(first_bad)
        self.reuse = replace(
            self.reuse, tokens=held, matched=held, source=self.reuse.source if held else "none"
        )
        self._go_on_from(self.reuse)
        return restored > 0

    def _discard_from(self, start: int) -> None:
        detail = discard_bad_rows(self._engine.store, self._slot.geometry, self.ids, start, self.user)
        self.reuse = replace(self.reuse, reason=Reason.DAMAGED, detail=detail)

    # The rest is what the scheduler calls, on whichever thread is stepping.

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

    def next_chunk(self, most: int) -> Chunk:
        start = len(self._slot.ids)
        stop = min(len(self.ids), start + most, *(at for at in self._stops if at > start))
        return self._slot.chunk(self.ids[start:stop], wants_logits=stop == len(self.ids))

    def advance(self, chunk: Chunk, logits: Floats | None) -> None:
        """Take the outcome of a pass over `chunk`."""
        self._slot.advance(chunk, marks=chunk.stop in self._stops)
        if logits is None:
            if chunk.stop < len(self.prompt.ids):
                self.outbox.append(Prefill(len(self.prompt.ids), self.reuse.tokens, chunk.stop))
                self._save_prefill(chunk)
            return
        if not np.isfinite(logits.max()):
            raise NotFinite
        if self.prompt_logits is None:
            self.prompt_logits = logits.copy()
            if self.is_awaited and not chunk.after:
                self._save_rows(chunk)
            self.note_first_token()
        if len(self.ids) >= self._longest:
            return self._end("length")
        reader = self._reader
        token = self._sampler.choose(reader.allowed(logits) if reader else logits)
        self.ids.append(token)
        self.completion_tokens += 1
        if token in self._engine.end_tokens:
            return self._end("stop")
        if self._bytes_of:
            self.outbox.append(logprob_of(token, logits, self.request.logprobs or 0, self._bytes_of))
        if reader:
            self.outbox += reader.push(token)
        if reader and reader.has_ended:
            self._end("stop")
        elif len(self.ids) >= self._longest:
            self._end("length")

    def _save_prefill(self, chunk: Chunk) -> None:
        """Rows that end in no checkpoint would serve no retry. The last checkpoint is saved with the reply."""
        if chunk.after:
            is_due = chunk.stop in self._stops[:-1]
        else:
            is_due = chunk.stop - self._saved_to >= _SAVE_EVERY and (
                self._saving is None or self._saving.done()
            )
        if is_due:
            self._save_rows(chunk)

    def _save_rows(self, chunk: Chunk) -> None:
        self._saved_to = chunk.stop
        rows = Rows(self._slot.state, 0, chunk.stop, {chunk.stop: chunk.after} if chunk.after else {})
        self._saving = _prefill_saver.submit(self._save_early, rows)

    def _end(self, reason: Finish) -> None:
        if self._reader:
            self.outbox += self._reader.finish(is_whole=reason == "stop")
            self.stop_text = self._reader.stop_text
        self.finish_reason = (
            "tool_calls" if reason == "stop" and self._reader and self._reader.has_calls else reason
        )
