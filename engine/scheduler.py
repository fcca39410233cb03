"""The one generation loop. Each pass of the model has every reply's next token, and a piece of one prefill."""

import threading
from collections import deque
from collections.abc import Generator
from typing import Protocol

from sessionstore.conversation.events import Event
from sessionstore.engine.kernels.reference import Floats
from sessionstore.engine.model import Model
from sessionstore.engine.models.batch import Chunk

PREFILL_CHUNK = 256
_PREFILL_BESIDE_REPLIES = 24  # This takes about as long as a few decode steps, so that streams keep flowing.


class Sequence(Protocol):
    """A request as the scheduler sees it."""

    outbox: deque[Event | Exception]
    """What its own thread has yet to pass on."""

    @property
    def user(self) -> str: ...

    @property
    def can_go_on(self) -> bool: ...

    @property
    def uncomputed(self) -> int: ...

    def next_chunk(self, most: int) -> Chunk: ...

    def advance(self, chunk: Chunk, logits: Floats | None) -> None: ...


class Scheduler:
    """It has no thread of its own. Of the threads that wait for a reply, one at a time steps for them all."""

    def __init__(self, model: Model, prefill_chunk: int = PREFILL_CHUNK) -> None:
        self._model = model
        self._prefill_chunk = prefill_chunk
        self._running: list[Sequence] = []
        self._in_step: list[Sequence] | None = None
        self._changed = threading.Condition()

    def run(self, sequence: Sequence) -> Generator[Event, None, None]:
        """The sequence's events, until it cannot go on."""
        self.add(sequence)
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(
                        lambda: sequence.outbox or sequence not in self._running or self._in_step is None
                    )
                    if not sequence.outbox and sequence not in self._running:
                        return
                if not sequence.outbox:
                    self.step()
                elif isinstance(event := sequence.outbox.popleft(), Exception):
                    raise event
                else:
                    yield event
        finally:
            with self._changed:
                self._running = [other for other in self._running if other is not sequence]
                self._changed.wait_for(lambda: sequence not in (self._in_step or ()))

    def add(self, sequence: Sequence) -> None:
        with self._changed:
            self._running.insert(0, sequence)

    def step(self) -> None:
        """Make one pass of the model, unless another thread is making one."""
        with self._changed:
            if self._in_step is not None:
                return
            work = self._plan()
            self._in_step = [sequence for sequence, _ in work]
        failed = []
        try:
            if work:
                failed = self._compute(work)
        finally:
            with self._changed:
                self._running = [other for other in self._running if other.can_go_on and other not in failed]
                self._in_step = None
                self._changed.notify_all()

    def _plan(self) -> list[tuple[Sequence, Chunk]]:
        ready = [sequence for sequence in self._running if sequence.can_go_on]
        work = [(sequence, sequence.next_chunk(1)) for sequence in ready if sequence.uncomputed == 1]
        if prefilling := next((sequence for sequence in ready if sequence.uncomputed > 1), None):
            work.append(
                (prefilling, prefilling.next_chunk(_PREFILL_BESIDE_REPLIES if work else self._prefill_chunk))
            )
            # Users take turns to prefill.
            self._running.sort(key=lambda sequence: sequence.user == prefilling.user)
        return work

    def _compute(self, work: list[tuple[Sequence, Chunk]]) -> list[Sequence]:
        """Returns the sequences that failed. One reply's trouble is not the others'."""
        try:
            logits = iter(self._model.forward([chunk for _, chunk in work]))
        except Exception as error:
            for sequence, _ in work:
                sequence.outbox.append(error)
            return [sequence for sequence, _ in work]
        failed = []
        for sequence, chunk in work:
            try:
                sequence.advance(chunk, next(logits) if chunk.wants_logits else None)
            except Exception as error:
                sequence.outbox.append(error)
                failed.append(sequence)
        return failed
