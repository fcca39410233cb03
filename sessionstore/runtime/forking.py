"""Start a session from another: fork its first messages, or carry its latest ones over when the context is full."""

import contextlib
import re
from typing import Any

from sessionstore import InvalidInput, Session, Store
from sessionstore.common import checks
from sessionstore.conversation.history import History, conversation_of, stored_session
from sessionstore.conversation.messages import Document, Media
from sessionstore.errors import ContextFull
from sessionstore.runtime import rendering
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.requests import Request, SessionOptions
from sessionstore.store.transcript import without_positions


def fork(store: Store, source: Session, new_name: str, keep: int | None) -> Session:
    """With the first `keep` messages, or all. It shares their state if their ids can be told from the rest."""
    as_read: dict[str, Any] = {"user": source.user, "if_revision": source.revision}
    if keep is None:
        return store.fork(source.name, new_name, **as_read)
    keep = checks.integer(keep, "keep", high=len(source.messages))
    ends: list[Any] = [0, *(message.get("end") for message in source.messages), source.length + 1]
    if None not in ends and ends[keep] < ends[keep + 1]:
        return store.fork(source.name, new_name, length=ends[keep], **as_read)
    return _without_ids(store, source, new_name, list(map(without_positions, source.messages[:keep])), {})


def fork_with_room(
    backend: Backend, store: Store, source: Session, request: Request, new_name: str
) -> Session:
    """Carry the session over, and save the new one before its first turn."""
    assert request.session is not None
    history = History.of(source, backend.geometry, backend.decode)
    history = history.changed(keep=request.session.keep, system=request.session.system)
    carried = carry_over(backend, request, history, new_name)
    messages = [message.to_json() for message in carried.messages]
    return _without_ids(store, source, new_name, messages, carried.metadata)


def carry_over(backend: Backend, request: Request, history: History, name: str) -> History:
    """A new session for the request, with as many of the latest turns as leave it half of the free context."""
    if stored_session(backend.store, request.user, checks.name(name, "a session's name")):
        raise InvalidInput(f"session {name!r} already exists; choose another name")
    least = require_room_alone(backend, request, history)
    most = least + (backend.context - rendering.reply_room(backend, request) - least) // 2

    def fits(candidate: History) -> bool:
        with contextlib.suppress(ContextFull):
            return _length(backend, request, candidate) <= most
        return False

    first = stored_session(backend.store, request.user, history.name)
    return history.carried_over(name, first, request.policy.today, fits)


def require_room_alone(backend: Backend, request: Request, history: History) -> int:
    """The length of the request's prompt with only the system prompt before it. Raises ContextFull with the remedy."""
    backend.refresh()
    room = rendering.reply_room(backend, request)
    parts = [part for message in request.messages for part in message.parts]
    kinds = {"a document": Document, "a picture": Media}
    attached = " or ".join(
        name for name, kind in kinds.items() if any(isinstance(part, kind) for part in parts)
    )
    remedy = f"remove {attached}, or use a longer context" if attached else "shorten it"
    try:
        least = _length(backend, request, History(messages=history.system, metadata=history.metadata))
    except ContextFull:
        raise ContextFull(
            f"this message alone is far too long for the context of {backend.context:,} tokens; {remedy}"
        ) from None
    if least + room > backend.context:
        raise ContextFull(
            f"this message alone takes {least:,} tokens, and with {room:,} for the reply that is more than "
            f"the context of {backend.context:,}; {remedy}"
        )
    return least


def _length(backend: Backend, request: Request, history: History) -> int:
    return len(rendering.render(backend, request, history.asked(request.messages, request.policy.today)).ids)


def latest_carry_over(
    store: Store | None, source: Session | None, options: SessionOptions
) -> tuple[str | None, str]:
    """Turns carry a conversation to NAME, NAME-2 and so on. Returns where it now goes on, and the next such name."""
    name = checks.name(options.continue_as, "a session's name")
    if store is None or source is None:
        return None, name
    numbered = {
        int(found[1] or 1): session
        for session in store.sessions(user=source.user, prefix=name)
        if (found := re.fullmatch(r"(?:-(\d{1,9}))?", session.name[len(name) :]))
        and conversation_of(session) == conversation_of(source)
    }
    if not numbered:
        return None, name
    latest, next_name = numbered[max(numbered)], f"{name}-{max(numbered) + 1}"
    if latest.id <= source.id:
        return None, next_name
    if options.keep is not None or options.revision is not None:
        raise InvalidInput(f"keep and revision must name the session that has taken over, {latest.name!r}")
    return latest.name, next_name


def _without_ids(
    store: Store, source: Session, name: str, messages: list[dict[str, Any]], metadata: dict[str, Any]
) -> Session:
    """A new session of the same user, whose next turn makes its ids."""
    user, metadata = source.user, source.metadata | metadata
    store.save(
        source.geometry,
        [],
        None,
        session=name,
        user=user,
        messages=messages,
        metadata=metadata,
        if_revision=0,
    )
    return store.session(name, user=user)
