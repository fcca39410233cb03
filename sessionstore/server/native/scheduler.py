"""The one thread that runs the model: each pass has every reply's next token, and a piece of one prefill."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from sessionstore.engine.generation import Generation
from sessionstore.engine.model import Model
from sessionstore.engine.models.batch import Chunk
from sessionstore.server.turn import Prefill, Turn

_PREFILL_ALONE = 128
_PREFILL_BESIDE_REPLIES = 24  # about as long as a few decode steps, so that streams keep flowing


@dataclass(eq=False)
class _Job:
    turn: Turn
    generation: Generation
    on_text: Callable[[str], object]
    done: Future[None] = field(default_factory=Future)

    @property
    def uncomputed(self) -> int:
        return len(self.generation.ids) - len(self.generation.conversation.ids)


class Scheduler:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._jobs: list[_Job] = []
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._loop, name="sessionstore-scheduler", daemon=True)
        self._thread.start()

    async def drive(self, turn: Turn, generation: Generation, on_text: Callable[[str], object]) -> None:
        """Until the reply ends, the turn is cancelled, or the conversation needs more memory."""
        job = _Job(turn, generation, on_text)
        with self._changed:
            self._jobs.insert(0, job)
            self._changed.notify()
        await asyncio.wrap_future(job.done)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if self._closed:
                    return
                work = self._plan()
            if work:
                self._step(work)

    def _plan(self) -> list[tuple[_Job, Chunk]]:
        for job in list(self._jobs):
            generation = job.generation
            is_full = len(generation.ids) > generation.conversation.capacity
            if job.done.done() or generation.finish_reason or job.turn.cancelled.is_set() or is_full:
                self._jobs.remove(job)
                if not job.done.done():
                    job.done.set_result(None)
        work = [(job, job.generation.next_chunk()) for job in self._jobs if job.uncomputed == 1]
        if reader := next((job for job in self._jobs if job.uncomputed > 1), None):
            work.append(
                (reader, reader.generation.next_chunk(_PREFILL_BESIDE_REPLIES if work else _PREFILL_ALONE))
            )
            self._jobs.sort(key=lambda job: job.turn.user == reader.turn.user)  # users take turns to prefill
        return work

    def _step(self, work: list[tuple[_Job, Chunk]]) -> None:
        try:
            rows = iter(self._model.forward([chunk for _, chunk in work]))
        except Exception as error:
            for job, _ in work:
                _fail(job, error)
            return
        for job, chunk in work:
            generation = job.generation
            try:
                job.on_text(generation.advance(chunk, next(rows) if chunk.wants_logits else None))
                if generation.prefilling:
                    job.turn.emit(Prefill(generation.prompt_length, generation.reuse.tokens, chunk.stop))
            except Exception as error:  # one reply's trouble is not the others'
                _fail(job, error)


def _fail(job: _Job, error: Exception) -> None:
    if not job.done.done():
        job.done.set_exception(error)
