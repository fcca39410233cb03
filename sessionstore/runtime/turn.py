"""The one turn: read the session, render it, generate the reply on a back end, and save both."""

import contextlib
import logging
import re
from dataclasses import replace
from typing import Any

from sessionstore import InvalidInput, Saved, Session, SessionConflict, SessionNotFound, StoreError
from sessionstore.common import checks
from sessionstore.conversation.events import Accepted, Emit
from sessionstore.conversation.history import History, conversation_of
from sessionstore.conversation.messages import Media, Message
from sessionstore.conversation.prompts import Prompt
from sessionstore.conversation.tools import Toolset
from sessionstore.runtime import checkpoints, rendering
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.explaining import explain
from sessionstore.runtime.generation import Generation, Rows
from sessionstore.runtime.requests import (
    NEVER_RAN,
    ContextFull,
    Reply,
    Request,
    SessionOptions,
    StaleSession,
    cache_report,
)
from sessionstore.runtime.slots import Slot
from sessionstore.store.results import TurnStart

log = logging.getLogger(__name__)


def read_history(backend: Backend, user: str, name: str) -> History:
    """For a caller that keeps its own copy from turn to turn. It is empty if there is no such session."""
    stored = stored_session(backend, user, name)
    return History.of(stored, backend.geometry, backend.decode) if stored else History(name)


def run(backend: Backend, request: Request, emit: Emit = lambda event: None) -> Reply:
    """Return once the reply is made and saved. `emit` gets its events on the caller's thread.

    Raises ContextFull if there is no room for the reply, and SessionConflict if the session is not the one that the
    request knew, or is deleted here meanwhile. If someone else moves it meanwhile, the turn is saved as a branch.
    """
    return _Turn(backend, request).run(emit)


def count_tokens(backend: Backend, request: Request) -> int:
    """Of the prompt of a request that has no session."""
    history = History().changed(thinking=request.thinking).asked(request.messages, request.policy.today)
    return len(rendering.render(backend, request, history).ids)


def carry_over(backend: Backend, request: Request, history: History, name: str) -> History:
    """A new session for the request, with as many of the latest turns as leave it half of the free context."""
    if stored_session(backend, request.user, checks.name(name, "a session's name")):
        raise InvalidInput(f"session {name!r} already exists; choose another name")
    room, today = rendering.reply_room(backend, request), request.policy.today

    def length(candidate: History) -> int:
        return len(rendering.render(backend, request, candidate.asked(request.messages, today)).ids)

    least = length(History(name, history.system, metadata=history.metadata))
    if least + room > backend.context:
        raise ContextFull(
            f"this message alone takes {least:,} tokens, and with {room:,} for the reply that is more than "
            f"the context of {backend.context:,}; shorten it"
        )

    def fits(candidate: History) -> bool:
        with contextlib.suppress(ContextFull):
            return length(candidate) <= least + (backend.context - room - least) // 2
        return False

    return history.carried_over(name, stored_session(backend, request.user, history.name), today, fits)


class _Turn:
    def __init__(self, backend: Backend, request: Request) -> None:
        checks.name(request.user, "a user's name")
        said = (message for message in request.messages if message.role == "user" and not message.find(Media))
        if (
            request.session
            and not request.session.is_response
            and any(not message.text.strip() for message in said)
        ):
            raise InvalidInput("the message is empty")
        self._backend, self._request, self._store = backend, request, backend.store
        self._start: TurnStart | None = None
        self._stored_tokens = 0
        self._history = History().changed(thinking=request.thinking)

    @property
    def _stored(self) -> Session | None:
        """The session as it was when the turn began."""
        return self._start.session if self._start else None

    def run(self, emit: Emit) -> Reply:
        backend = self._backend
        prompt, asked = self._read_and_render()
        generation = backend.start(self._request, prompt, emit)
        emit(Accepted())
        # This goes round again only if the reply outgrows the free memory. It is then saved, and queues anew.
        while generation.finish_reason is None:
            with backend.slots.hold(generation, self._start.erasures if self._start else 0) as slot:
                held, is_first_run = slot.ids if slot else [], generation.reuse is NEVER_RAN
                if slot:
                    generation.run(slot, lambda rows: self._save_early(generation, rows))
                if generation.finish_reason is None and self._request.cancel.is_set():
                    generation.finish("cancelled")
                if is_first_run:
                    explain(backend, generation, asked, held)
                self._save(generation, slot, asked)
        message = Message.from_deltas(generation.deltas)
        return Reply(
            generation.result(),
            message,
            generation.completion_tokens,
            self._history,
            generation.timings,
            generation.stop_text,
            self._stored_tokens,
            self._history.name != asked.name,
        )

    # Reading

    def _read_and_render(self) -> tuple[Prompt, History]:
        options = self._request.session
        if options is None:
            self._begin(None, self._request.quotes)
            return self._prompt()
        self._read(options)
        if options.continue_as is None:
            return self._prompt()
        free_name = self._follow_carry_overs(options, options.continue_as)
        try:
            return self._prompt()
        except ContextFull:
            full = self._history
            self._history = carry_over(self._backend, self._request, full, free_name)
            self._begin(free_name, self._history.source)
            return self._prompt()

    def _begin(self, name: str | None, quotes: str | None) -> Session | None:
        """From here on, a delete of the session or the user makes the store refuse this turn's saves."""
        if name is not None:
            checks.name(name, "a session's name")
        try:
            if self._store:
                has_reply = any(message.role == "assistant" for message in self._request.messages)
                self._start = self._store.begin_turn(
                    name, user=self._request.user, continues=has_reply, quotes=quotes
                )
        except SessionNotFound:
            raise SessionConflict(f"session {quotes!r} was deleted during this turn") from None
        except StoreError as error:
            if name is not None:
                raise
            log.warning("%s", error)  # Only the cache is at stake, so the reply is still made.
        return self._stored

    def _read(self, options: SessionOptions) -> None:
        history = options.history
        stored = self._begin(options.name, self._request.quotes or (history.source if history else None))
        expected = history.revision if history else options.revision
        if self._store and expected not in (None, stored.revision if stored else 0):
            raise StaleSession(
                f"session {options.name!r} has changed since revision {expected}; read it again"
            )
        if history is None and stored and self._request.prompt is None:
            history = History.of(stored, self._backend.geometry, self._backend.decode)
        self._history = (history or History(options.name)).changed(
            keep=options.keep, system=options.system, thinking=self._request.thinking
        )

    def _follow_carry_overs(self, options: SessionOptions, name: str) -> str:
        """Go on where earlier turns last carried this conversation: NAME, NAME-2 and so on. Returns the next name."""
        checks.name(name, "a session's name")
        if self._store is None or self._stored is None:
            return name
        numbered = {
            int(found[1] or 1): session
            for session in self._store.sessions(user=self._request.user, prefix=name)
            if (found := re.fullmatch(r"(?:-(\d{1,9}))?", session.name[len(name) :]))
            and conversation_of(session) == conversation_of(self._stored)
        }
        if not numbered:
            return name
        if (latest := numbered[max(numbered)]).id > self._stored.id:
            if options.keep is not None or options.revision is not None:
                raise InvalidInput(
                    f"keep and revision must name the session that has taken over, {latest.name!r}"
                )
            self._read(SessionOptions(latest.name, options.system))
        return f"{name}-{max(numbered) + 1}"

    def _prompt(self) -> tuple[Prompt, History]:
        """The prompt, and the conversation up to the message that it answers."""
        backend, asked = (
            self._backend,
            self._history.asked(self._request.messages, self._request.policy.today),
        )
        prompt = rendering.fitting(backend, self._request, asked, self._stored)
        if self._request.session:  # The back end may be gone by the time of the save.
            prompt = replace(prompt, find_spans=prompt.spans.copy)
        # Shared state is computed once and for its end alone.
        if prompt.geometry.checkpointed and not self._request.shared:
            bare = replace(self._request, toolset=Toolset(), schema=None, continues_reply=False)
            marks = checkpoints.landmarks(prompt, asked, lambda other: rendering.render(backend, bare, other))
            prompt = replace(prompt, landmarks=marks, find_spans=prompt.spans.copy)
        return prompt, asked

    # Saving

    def _save_early(self, generation: Generation[Any], rows: Rows) -> None:
        try:
            if self._request.save:
                self._commit(generation, generation.prompt.ids[: rows.stop], rows)
        except StoreError as error:  # The save at the end of the turn reports it.
            log.info("%s", error)

    def _save(self, generation: Generation[Any], slot: Slot | None, asked: History) -> None:
        """Save the state and the transcript together. If the state cannot be saved, save the transcript alone."""
        has_rows = slot and self._start and self._request.save
        try:
            with generation.rows(slot) if has_rows else contextlib.nullcontext() as rows:
                return self._save_with(generation, rows, asked)
        except (StoreError, OSError) as error:
            if isinstance(error, SessionConflict) and self._request.session:
                raise
            log.warning("%s", error)
            generation.warning = str(error)
        self._save_with(generation, None, asked)

    def _save_with(self, generation: Generation[Any], rows: Rows | None, asked: History) -> None:
        options, remembered = self._request.session, dict(self._backend.session_metadata)
        has_reply = generation.completion_tokens or generation.deltas
        if options and generation.finish_reason and self._request.prompt is None and has_reply:
            ids, messages = _transcript(generation, asked, keeps_report=options.keeps_report)
            after = History(asked.name, messages, ids, asked.metadata | remembered)
            stored = [message.to_json() for message in messages]
            session = {"session": after.name, "messages": stored, "metadata": after.metadata}
            saved = self._commit(generation, ids, rows, **session)
            self._history = (
                replace(after, name=saved.session or "", revision=saved.revision or 0) if saved else after
            )
        elif options and generation.finish_reason and not self._request.messages and generation.has_prefilled:
            # This session has only ids.
            metadata = (self._stored.metadata if self._stored else {}) | remembered
            self._commit(generation, generation.ids, rows, session=options.name, metadata=metadata)
        elif rows:  # There is no session, or no reply yet, which leaves the session as it was.
            self._commit(generation, generation.ids, rows)

    def _commit(
        self, generation: Generation[Any], ids: list[int], rows: Rows | None, **session: Any
    ) -> Saved | None:
        """It is on the disk when this returns."""
        if self._store is None or self._start is None:
            return None
        state, start, stop, taken = rows or (None, 0, 0, None)
        saved = self._store.save(
            generation.prompt.geometry,
            ids,
            state,
            start=start,
            stop=stop,
            user=self._request.user,
            shared=self._request.shared,
            turn=self._start,
            checkpoints=taken,
            **session,
        )
        if rows:
            generation.warning, self._stored_tokens = saved.detail, saved.length
        return saved


def _transcript(
    generation: Generation[Any], asked: History, *, keeps_report: bool
) -> tuple[list[int], tuple[Message, ...]]:
    """The session's ids and messages after this turn. Only its first words need a `start`, for a delete."""
    ids, reply = generation.transcript()
    if keeps_report:
        # The words of a fork may be another session's, and would outlive its deletion here.
        reply["cache"] = cache_report(generation.result()) | {"fork": None}
        reply |= {
            "finish_reason": generation.finish_reason,
            "completion_tokens": generation.completion_tokens,
        }
    placed = [
        replace(message, start=span.start if number == len(asked.system) else None, end=span.end)
        for number, (message, span) in enumerate(zip(asked.messages, generation.prompt.spans, strict=True))
    ]
    return ids, (*placed, Message.from_json(reply | {"end": len(ids)}))


def stored_session(backend: Backend, user: str, name: str) -> Session | None:
    with contextlib.suppress(SessionNotFound):
        return backend.store.session(name, user=user) if backend.store else None
    return None
