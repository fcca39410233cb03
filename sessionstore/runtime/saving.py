"""Save a turn: the state of a long prefill while it runs, and at the end the state together with the transcript."""

import contextlib
import logging
from dataclasses import replace
from typing import Any

from sessionstore import Saved, SessionConflict, StoreError, TurnStart
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Message
from sessionstore.runtime.backend import Backend, Generation, SlotState
from sessionstore.runtime.misses import Reuse
from sessionstore.runtime.requests import SERVED_AS, cache_report
from sessionstore.runtime.slots import Slot

log = logging.getLogger(__name__)


class TurnSaver:
    def __init__(
        self, backend: Backend, generation: Generation[Any], start: TurnStart | None, asked: History
    ) -> None:
        """`asked` is the conversation up to the message that the generation answers."""
        self._backend, self._generation, self._request = backend, generation, generation.request
        self._start, self._asked, self._warning = start, asked, ""
        self.stored_tokens = 0
        """How far the store has the state of the prompt and the reply."""

    @property
    def warning(self) -> str:
        """Why some of the state was not saved."""
        return self._warning or self._generation.warning

    def save_early(self, rows: SlotState) -> None:
        try:
            if self._request.save:
                self._commit(self._generation.ids[: rows.stop], rows)
        except StoreError as error:  # The save at the end of the turn reports it.
            log.info("%s", error)

    def save(self, slot: Slot | None, reuse: Reuse) -> History | None:
        """If the state cannot be saved, the transcript is saved alone. Returns the session if it has a new reply."""
        has_rows = slot and self._start and self._request.save
        try:
            with self._generation.rows(slot) if has_rows else contextlib.nullcontext() as rows:
                history = self._save_with(rows, reuse)
            if rows:
                self._save_draft_state()
            return history
        except (StoreError, OSError) as error:
            if isinstance(error, SessionConflict) and self._request.session:
                raise
            log.warning("%s", error)
            self._warning = str(error)
        return self._save_with(None, reuse)

    def _save_draft_state(self) -> None:
        """It only saves time, so it comes after the turn's own state, and its failure is not the turn's."""
        generation, store = self._generation, self._backend.store
        if store and not self._warning and not self._request.shared and (draft := generation.draft_rows()):
            geometry, rows = draft
            try:
                store.save(
                    geometry,
                    generation.ids,
                    rows.state,
                    stop=rows.stop,
                    user=self._request.user,
                    turn=self._start,
                    checkpoints=rows.checkpoints,
                    beside=generation.prompt.geometry,
                )
            except (StoreError, OSError) as error:
                log.info("%s", error)

    def _save_with(self, rows: SlotState | None, reuse: Reuse) -> History | None:
        generation, request = self._generation, self._request
        remembered = {
            **self._backend.session_metadata,
            **({SERVED_AS: request.served_as} if request.served_as else {}),
        }
        is_sent = request.session and not request.session.is_unsent
        options = request.session if is_sent and generation.finish_reason else None
        if options and request.prompt is None and (generation.completion_tokens or generation.deltas):
            ids, messages = self._transcript(reuse, keeps_report=options.keeps_report)
            after = History(self._asked.name, messages, ids, self._asked.metadata | remembered)
            stored = [message.to_json() for message in messages]
            saved = self._commit(ids, rows, session=after.name, messages=stored, metadata=after.metadata)
            return replace(after, name=saved.session or "", revision=saved.revision or 0) if saved else after
        if options and not request.messages and generation.has_prefilled:  # This session has only ids.
            metadata = self._start.session.metadata if self._start and self._start.session else {}
            self._commit(generation.ids, rows, session=options.name, metadata=metadata | remembered)
        elif rows:  # There is no session, or no reply yet, which leaves the session as it was.
            self._commit(generation.ids, rows)
        return None

    def _commit(self, ids: list[int], rows: SlotState | None, **session: Any) -> Saved | None:
        """It is on the disk when this returns."""
        if self._backend.store is None or self._start is None:
            return None
        state, start, stop, checkpoints = rows or (None, 0, 0, None)
        saved = self._backend.store.save(
            self._generation.prompt.geometry,
            ids,
            state,
            start=start,
            stop=stop,
            user=self._request.user,
            shared=self._request.shared,
            turn=self._start,
            checkpoints=checkpoints,
            **session,
        )
        if rows:
            self._warning, self.stored_tokens = saved.detail, saved.length
        return saved

    def _transcript(self, reuse: Reuse, *, keeps_report: bool) -> tuple[list[int], tuple[Message, ...]]:
        """The session's ids and messages after this turn. Only its first words need a `start`, for a delete."""
        generation, asked = self._generation, self._asked
        ids, reply = generation.transcript()
        if keeps_report:
            # The words of a divergence may be another session's, and would outlive its deletion here.
            reply["cache"] = cache_report(generation.result(reuse, self.warning)) | {"fork": None}
            reply |= {
                "finish_reason": generation.finish_reason,
                "completion_tokens": generation.completion_tokens,
            }
        placed = [
            replace(message, start=span.start if number == len(asked.system) else None, end=span.end)
            for number, (message, span) in enumerate(
                zip(asked.messages, generation.prompt.spans, strict=True)
            )
        ]
        return ids, (*placed, Message.from_json(reply | {"end": len(ids)}))
