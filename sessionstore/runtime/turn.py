"""The one turn: read the session, render it, generate the reply on a back end, and save both."""

import logging
from dataclasses import replace

from sessionstore import InvalidInput, SessionConflict, SessionNotFound, Store, StoreError, TurnStart
from sessionstore.common import checks
from sessionstore.conversation import documents
from sessionstore.conversation.events import Accepted, Emit
from sessionstore.conversation.history import History, stored_session
from sessionstore.conversation.messages import Message, Text
from sessionstore.conversation.prompts import Prompt
from sessionstore.conversation.tools import Toolset
from sessionstore.errors import ContextFull, StaleSession
from sessionstore.runtime import forking, infill, landmarks, misses, rendering
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.requests import Reply, Request, SessionOptions
from sessionstore.runtime.saving import TurnSaver

log = logging.getLogger(__name__)


def run(backend: Backend, request: Request, emit: Emit = lambda event: None) -> Reply:
    """Return once the reply is made and saved. `emit` gets its events on the caller's thread.

    Raises ContextFull if there is no room for the reply, and SessionConflict if the session is not the one that the
    request knew, or is deleted here meanwhile. If someone else moves it meanwhile, the turn is saved as a branch.
    """
    _check(request)
    request = prepared(request)
    if request.suffix is not None:
        request = replace(request, prompt=infill.prompt(str(request.prompt), request.suffix, backend.encode))
    start, history, asked, prompt = _read_and_render(backend, request)
    generation = backend.start(request, prompt, emit)
    saver = TurnSaver(backend, generation, start, asked)
    emit(Accepted())
    roles, plain, reuse = [message.role for message in asked.messages], generation.reuse, generation.reuse
    # This goes round again only if the reply outgrows the free memory. It is then saved, and queues anew.
    while generation.finish_reason is None:
        with backend.slots.hold(generation, start.erasures if start else 0) as slot:
            held = slot.ids if slot and not slot.is_ahead else []
            if slot:
                generation.run(slot, saver.save_early)
            if generation.finish_reason is None and request.cancel.is_set():
                generation.finish("cancelled")
            if generation.reuse is not plain:
                plain = generation.reuse
                reuse = misses.of_session(
                    plain, prompt, start.session if start else None
                ) or misses.explained(plain, prompt, roles, request.user, held, backend.store, backend.decode)
            history = saver.save(slot, reuse) or history
    return Reply(
        generation.result(reuse, saver.warning),
        Message.from_deltas(generation.deltas),
        generation.completion_tokens,
        history,
        generation.timings,
        generation.stop_text,
        saver.stored_tokens,
        was_moved=history.name != asked.name,
    )


def count_tokens(backend: Backend, request: Request) -> int:
    """Of the prompt of a request that has no session."""
    backend.refresh()
    request = prepared(request)
    history = History().changed(thinking=request.thinking).asked(request.messages, request.policy.today)
    return len(rendering.render(backend, request, history).ids)


def prepared(request: Request) -> Request:
    """Its files become documents. An empty beginning of the reply, which some clients send, counts as none."""
    match request.messages:
        case [_, *_, Message(role="assistant", text="") as last] if len(last.find(Text)) == len(last.parts):
            request = replace(request, messages=request.messages[:-1], continues_reply=False)
    return replace(request, messages=documents.read_in(request.messages))


def read_history(backend: Backend, user: str, name: str) -> History:
    """For a caller that keeps its own copy from turn to turn. It is empty if there is no such session."""
    stored = stored_session(backend.store, user, name)
    return History.of(stored, backend.geometry, backend.decode) if stored else History(name)


def _check(request: Request) -> None:
    checks.name(request.user, "a user's name")
    if request.session and not request.session.is_response:
        for message in request.messages:
            if message.role == "user" and not message.has_attachments and not message.text.strip():
                raise InvalidInput("the message is empty")


def _read_and_render(backend: Backend, request: Request) -> tuple[TurnStart | None, History, History, Prompt]:
    """The turn's start in the store, the conversation before and with the request's messages, and the prompt."""
    store, options, free_name = backend.store, request.session, None
    if options is None:
        start, history = (
            _begin(store, request, None, request.quotes),
            History().changed(thinking=request.thinking),
        )
    else:
        start, history = _read(backend, request, options)
        if options.continue_as is not None:
            successor, free_name = forking.latest_carry_over(store, start.session if start else None, options)
            if successor:
                start, history = _read(backend, request, SessionOptions(successor, options.system))
    backend.refresh()
    try:
        return start, history, *_render(backend, request, history, start)
    except ContextFull:
        if free_name is None:
            raise
    history = forking.carry_over(backend, request, history, free_name)
    start = _begin(store, request, free_name, history.source)
    return start, history, *_render(backend, request, history, start)


def _begin(store: Store | None, request: Request, name: str | None, quotes: str | None) -> TurnStart | None:
    """From here on, a delete of the session or the user makes the store refuse this turn's saves."""
    if name is not None:
        checks.name(name, "a session's name")
    has_reply = any(message.role == "assistant" for message in request.messages)
    try:
        return (
            store.begin_turn(name, user=request.user, continues=has_reply, quotes=quotes) if store else None
        )
    except SessionNotFound:
        raise SessionConflict(f"session {quotes!r} was deleted during this turn") from None
    except StoreError as error:
        if name is not None:
            raise
        log.warning("%s", error)  # Only the cache is at stake, so the reply is still made.
        return None


def _read(backend: Backend, request: Request, options: SessionOptions) -> tuple[TurnStart | None, History]:
    history = options.history
    start = _begin(
        backend.store, request, options.name, request.quotes or (history.source if history else None)
    )
    stored, expected = start.session if start else None, history.revision if history else options.revision
    if start and expected not in (None, stored.revision if stored else 0):
        raise StaleSession(f"session {options.name!r} has changed since revision {expected}; read it again")
    if history is None and stored and request.prompt is None:
        history = History.of(stored, backend.geometry, backend.decode)
    return start, (history or History(options.name)).changed(
        keep=options.keep, system=options.system, thinking=request.thinking
    )


def _render(
    backend: Backend, request: Request, history: History, start: TurnStart | None
) -> tuple[History, Prompt]:
    asked = history.asked(request.messages, request.policy.today)
    prompt = rendering.fitting(backend, request, asked, start.session if start else None)
    if request.session:  # The back end may be gone by the time of the save.
        prompt = replace(prompt, find_spans=prompt.spans.copy)
    # Shared state is computed once and for its end alone.
    if backend.takes_checkpoints and not request.shared:
        bare = replace(request, toolset=Toolset(), schema=None, continues_reply=False)
        marks = landmarks.of(prompt, asked, lambda other: rendering.render(backend, bare, other))
        prompt = replace(prompt, landmarks=marks, find_spans=prompt.spans.copy)
    return asked, prompt
