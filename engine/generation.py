"""One reply on the bundled engine: restore its slot, have the scheduler run it, and save a long prefill on the way."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sessionstore import Geometry, Reason, StoreError
from sessionstore.conversation.events import Delta, Emit, Prefill
from sessionstore.conversation.prompts import Prompt
from sessionstore.engine.memory import capacity_for
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.scheduler import NotFinite, Sequence
from sessionstore.engine.slots import EngineSlot
from sessionstore.engine.speculation.draft_model import DraftState
from sessionstore.engine.speculation.drafter import Drafter
from sessionstore.engine.text.reply_reader import ReplyReader
from sessionstore.runtime import landmarks
from sessionstore.runtime.backend import Generation, SlotState
from sessionstore.runtime.misses import NEVER_RAN, Reuse
from sessionstore.runtime.requests import Finish, Request
from sessionstore.runtime.slots import discard_bad_rows
from sessionstore.store.geometry import finite_rows

if TYPE_CHECKING:
    from sessionstore.engine.backend import EngineBackend

_SAVE_EVERY = 512
_prefill_saver = ThreadPoolExecutor(1, "sessionstore-prefill")


class EngineGeneration(Generation[EngineSlot]):
    def __init__(self, request: Request, prompt: Prompt, emit: Emit, backend: "EngineBackend") -> None:
        super().__init__(request, prompt, emit)
        model = backend.model
        needs_text = model.has_tokenizer or request.sampling.stops or request.schema is not None
        self._backend, self._reader = backend, ReplyReader(model, request, prompt) if needs_text else None
        self._sequence = Sequence(model, request, prompt.ids, backend.context, self._reader)
        self.ids = self._sequence.ids
        self._drafter = Drafter(model, self.ids, self._reader.forced if self._reader else list)
        self._sequence.drafter = self._drafter if backend.speculator else None
        self._draft_slot: EngineSlot | None = None
        self._suspects_store = False
        self._saving: Future[None] | None = None

    @property
    def has_shared_prompt(self) -> bool:
        return self.has_prefilled and not self._is_saving

    @property
    def rows_needed(self) -> int:
        return min(capacity_for(len(self.ids)), self._backend.context) + self._backend.checkpoint_rows

    def run(self, slot: EngineSlot, save_early: Callable[[SlotState], None]) -> None:
        reuse = slot.restore(self._backend.store, self.ids)
        if self.reuse is NEVER_RAN:
            self.reuse = reuse
            self.emit(Prefill(len(self.ids), reuse.tokens, reuse.tokens))
        self._go_on_from(slot, reuse)
        if self.has_prefilled:
            self._restore_draft_state(slot)
        while self._sequence.can_go_on or self._grow(slot):
            try:
                self._decode(slot, save_early)
            except NotFinite:
                if not self._start_over(slot):
                    raise
        self._take_outcome()
        self._settle_draft_state()
        if self._suspects_store and self.finish_reason:
            self._discard_from(slot, 0)

    @contextlib.contextmanager
    def rows(self, slot: EngineSlot) -> Iterator[SlotState]:
        yield SlotState(slot.state, 0, len(slot.ids), slot.checkpoints)

    def draft_rows(self) -> tuple[Geometry, SlotState] | None:
        if (slot := self._draft_slot) and slot.ids:
            return slot.geometry, SlotState(slot.state, 0, len(slot.ids), slot.checkpoints)
        return None

    def transcript(self) -> tuple[list[int], dict[str, Any]]:
        if self._reader is None or self._reader.has_calls:
            return super().transcript()
        return self.ids, self._reader.as_written()

    def finish(self, reason: Finish) -> None:
        self._sequence.end(reason)
        for item in self._sequence.outbox:
            if isinstance(item, Delta):
                self.emit(item)
        self._take_outcome()

    def _take_outcome(self) -> None:
        self.finish_reason, self.prompt_logits = self._sequence.finish_reason, self._sequence.prompt_logits
        self.completion_tokens = len(self.ids) - len(self.prompt.ids)
        self.drafted_tokens, self.accepted_tokens = self._sequence.drafted, self._sequence.accepted
        self.stop_text = self._reader.stop_text if self._reader else None

    def _go_on_from(self, slot: EngineSlot, reuse: Reuse) -> None:
        self._restored = self._saved_to = reuse.tokens
        slot.stops = self._stops_after(reuse)
        self._sequence.place(slot)

    def _stops_after(self, reuse: Reuse) -> list[int]:
        return landmarks.checkpoints_for(self.prompt, reuse)

    def _decode(self, slot: EngineSlot, save_early: Callable[[SlotState], None]) -> None:
        try:
            with contextlib.closing(self._backend.scheduler.run(self._sequence)) as outputs:
                for item in outputs:
                    if not isinstance(item, Chunk):
                        self.emit(item)
                        continue
                    if self._is_worth_saving(item, slot):
                        rows = SlotState(
                            slot.state, 0, item.stop, {item.stop: item.after} if item.after else {}
                        )
                        self._saved_to, self._saving = item.stop, _prefill_saver.submit(save_early, rows)
                    if item.wants_logits:
                        self.note_first_token()
                        self._read_for_drafts(slot)
                    else:
                        self.emit(Prefill(len(self.prompt.ids), self.reuse.tokens, item.stop))
        finally:
            if self._saving:  # The slot's memory may move, or pass to someone else, after this.
                self._saving.result()

    def _read_for_drafts(self, slot: EngineSlot) -> None:
        """This comes after the first token, so that it never delays that."""
        if self._sequence.drafter and not self._sequence.finish_reason:
            if store := self._backend.store:
                self._drafter.read_stored(store, self._backend.geometry, self.request.user)
            self._restore_draft_state(slot)

    def _restore_draft_state(self, slot: EngineSlot) -> None:
        """Where nothing is stored for it, no load counts as a miss."""
        if not slot.draft or not self._sequence.drafter:
            return
        ids, store = list(self.ids), None
        with contextlib.suppress(StoreError):
            if self._backend.store and self._backend.store.match(slot.draft.geometry, ids, user=slot.user):
                store = self._backend.store
        slot.draft.stops = self._stops_after(slot.draft.restore(store, ids))
        self._drafter.model_state = DraftState(slot.draft)

    def _settle_draft_state(self) -> None:
        state, self._drafter.model_state, self._draft_slot = self._drafter.model_state, None, None
        if state and state.has_failed:
            discard_bad_rows(self._backend.store, state.slot.geometry, self.ids, 0, self.request.user)
            state.slot.clear()
        elif state:
            state.confirm(self.ids)
            self._draft_slot = state.slot

    @property
    def _is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def _is_worth_saving(self, chunk: Chunk, slot: EngineSlot) -> bool:
        """Rows that end in no checkpoint would serve no retry. The last checkpoint is saved with the reply."""
        if chunk.wants_logits:
            return not chunk.after and self._backend.slots.is_awaited(self)
        if chunk.after:
            return chunk.stop in slot.stops[:-1]
        return chunk.stop - self._saved_to >= _SAVE_EVERY and not self._is_saving

    def _grow(self, slot: EngineSlot) -> bool:
        if self._sequence.finish_reason or self.request.cancel.is_set():
            return False
        if not self._backend.slots.grow(slot, self.rows_needed):
            return False
        if self._drafter.model_state:  # Only the rows that a slot lists are moved.
            self._drafter.model_state.confirm(self.ids)
        slot.reserve()
        return True

    def _start_over(self, slot: EngineSlot) -> bool:
        """Prepare to compute reused rows again. False if there were none, so that the model itself is at fault."""
        restored = self._restored
        first_bad = finite_rows(slot.state.values(), restored or len(slot.ids))
        # Finite rows may be so large that they overflow. Only a cold run can tell that from a fault of the model.
        self._suspects_store = 0 < restored == first_bad
        if self._suspects_store:
            first_bad = 0
        else:
            self._discard_from(slot, first_bad)
        held, self._drafter.model_state = slot.rewind(first_bad), None
        self.reuse = replace(
            self.reuse, tokens=held, matched=held, source=self.reuse.source if held else "none"
        )
        self._go_on_from(slot, self.reuse)
        return restored > 0

    def _discard_from(self, slot: EngineSlot, start: int) -> None:
        detail = discard_bad_rows(self._backend.store, slot.geometry, self.ids, start, self.request.user)
        self.reuse = replace(self.reuse, reason=Reason.DAMAGED, detail=detail)
