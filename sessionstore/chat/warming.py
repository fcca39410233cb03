"""Store a system prompt and its tools once for everyone."""

import xxhash

from sessionstore import Saved, Session, SessionConflict, Store, StoreError, StoreFull, tokens
from sessionstore.chat import turn
from sessionstore.chat.backend import Backend
from sessionstore.chat.events import Event, Prefill
from sessionstore.chat.history import History
from sessionstore.chat.messages import Message
from sessionstore.chat.requests import Request
from sessionstore.chat.sampling import Sampling
from sessionstore.chat.tools import Toolset
from sessionstore.results import Progress

_MARK = "shared_prompt"


def warm(
    backend: Backend,
    store: Store,
    system: str,
    toolset: Toolset,
    name: str | None,
    user: str,
    progress: Progress,
) -> Session:
    """Compute all that two conversations with this system prompt have in common, and pin it as a session."""
    geometry, opening = backend.geometry, [Message.of("system", system)] if system else []
    if not backend.caches:
        raise StoreError("this model's state cannot be stored")
    if name is None:
        words = ascii((geometry.fingerprint, system, *toolset.to_json()))
        name = f"system-{xxhash.xxh3_64_hexdigest(words.encode())[:8]}"
    existing = turn.stored_session(backend, user, name)
    if existing and (not existing.metadata.get(_MARK) or existing.message_count > 1):
        raise SessionConflict(f"session {name!r} is a conversation; choose another name")

    def emit(event: Event) -> None:
        if isinstance(event, Prefill):
            progress(event.processed, event.total)

    no_reply = Sampling(max_tokens=0)
    first, second = (
        backend.render(
            Request(sampling=no_reply, toolset=toolset),
            History(messages=(*opening, Message.of("user", text))),
            None,
        ).ids
        for text in ("A", "?")
    )
    ids = first[: tokens.common_length(first, second)]

    def record() -> Saved:
        messages, metadata = (
            [message.to_json() | {"end": len(ids)} for message in opening],
            {_MARK: True, **backend.session_metadata},
        )
        return store.save(
            geometry, ids, None, session=name, user=user, messages=messages, metadata=metadata, shared=True
        )

    warning = ""
    # A turn computes at least the last token, which a model with checkpoints could reach only from the start.
    if not (existing and existing.tokens == ids and record().length == len(ids)):
        warning = turn.run(
            backend, Request(sampling=no_reply, user=user, prompt=ids, shared=True), emit
        ).result.warning
    saved = record()
    if saved.length < len(ids):
        store.delete(name, user=user)
        raise StoreFull(f"only {saved.length:,} of the prompt's {len(ids):,} tokens were kept: {warning}")
    store.pin(name, user=user)
    return store.session(name, user=user)
