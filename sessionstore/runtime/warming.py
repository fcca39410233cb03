"""Get state ready before a request asks for it: a preamble in the store for everyone, or a conversation in a slot.

A preamble is a system prompt with its tools.
"""

import datetime
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import xxhash

from sessionstore import (
    Geometry,
    Saved,
    Session,
    SessionConflict,
    SessionSummary,
    Store,
    StoreError,
    StoreFull,
)
from sessionstore.conversation.events import Event, Prefill
from sessionstore.conversation.history import History, starting, stored_session
from sessionstore.conversation.messages import Message
from sessionstore.conversation.prompts import Prompt, Settings
from sessionstore.conversation.tools import Toolset
from sessionstore.runtime import loading, rendering, turn
from sessionstore.runtime.backend import Backend, Generation
from sessionstore.runtime.requests import Policy, Request, Sampling
from sessionstore.store import tokens
from sessionstore.store.results import Progress

log = logging.getLogger(__name__)

_MARK, _TOOLS = "shared_prompt", "shared_tools"
_NO_REPLY = Sampling(max_tokens=0)


@dataclass(frozen=True)
class _Preamble:
    opening: tuple[Message, ...]
    toolset: Toolset
    thinking: bool | None
    day: datetime.date

    def ids(self, backend: Backend) -> list[int]:
        """All that two conversations which begin with it have in common."""
        request, history = (
            Request(sampling=_NO_REPLY, toolset=self.toolset),
            History().changed(thinking=self.thinking),
        )
        first, second = (
            rendering.render(
                backend, request, history.asked([*self.opening, Message.of("user", text)], self.day)
            ).ids
            for text in ("A", "?")
        )
        return first[: tokens.common_length(first, second)]


def warm(
    backend: Backend,
    store: Store,
    system: str,
    toolset: Toolset,
    policy: Policy,
    name: str | None,
    user: str,
    progress: Progress,
) -> Iterator[Session]:
    """Pin the preamble as a session. If the dialects' defaults for thinking give two preambles, each gets one."""
    if not backend.caches:
        raise StoreError("this model's state cannot be stored")
    if name is None:
        forced = () if policy.thinking is None else (policy.thinking,)
        words = ascii((backend.geometry.fingerprint, system, *toolset.to_json(), *forced))
        name = f"system-{xxhash.xxh3_64_hexdigest(words.encode())[:8]}"
    opening = (Message.of("system", system),) if system else ()
    usual, without = (
        _Preamble(opening, toolset, thinking, policy.today) for thinking in (policy.thinking, False)
    )
    preambles = {name: usual}
    if policy.thinking is None and usual.ids(backend) != without.ids(backend):
        preambles[f"{name} (no thinking)"] = without
    for each in preambles:
        if (existing := stored_session(store, user, each)) and not _is_preamble(existing):
            raise SessionConflict(f"session {each!r} is a conversation; choose another name")
    for each, preamble in preambles.items():
        try:
            _store(backend, store, preamble, each, user, progress, threading.Event())
        except StoreFull:
            if stored_session(store, user, each):
                store.delete(each, user=user)
            raise
        store.pin(each, user=user)
        yield store.session(each, user=user)


def renew(backend: Backend, store: Store, *, today: datetime.date, cancel: threading.Event) -> None:
    """Compute the pinned preambles of other days for this one. What a cancelled call has computed is kept."""
    if not backend.caches or not backend.abilities.prints_date:
        return
    for found in store.sessions(pinned=True):
        is_stale = _is_preamble(found) and History(metadata=found.metadata).started.date() != today
        if is_stale and _TOOLS in found.metadata and not cancel.is_set():
            try:
                _renew(backend, store, store.session(found.name, user=found.user), today, cancel)
            except StoreError as error:  # The day's first request then computes it.
                log.warning("a warmed preamble was not renewed: %s", error)


def preload(backend: Backend, store: Store, user: str, name: str) -> None:
    """Read a slow disk while the person types. It computes nothing, and does nothing unless a slot is free at once."""
    erasures, session = store.erasures(), store.session(name, user=user)
    backend.refresh()
    geometry = backend.render(
        Request(sampling=_NO_REPLY, prompt=[0]), History(), Settings(), session
    ).geometry
    if geometry == session.geometry and (
        generation := _only_to_restore(backend, user, geometry, session.tokens)
    ):
        with backend.slots.hold(generation, erasures) as slot:
            if slot:
                slot.restore(store, generation.ids)


def read_ahead(backend: Backend, store: Store, *, cancel: threading.Event) -> None:
    """Read the latest conversations into half of the free memory: into slots while some are empty, and else only into
    the page cache. A slot is held only once the slow part is over, so a request never waits for the disk."""
    erasures, room = store.erasures(), loading.free_memory() // 2
    for latest in store.latest(backend.geometry) if backend.caches else ():
        room -= len(latest.tokens) * latest.geometry.bytes_per_token
        if room < 0 or any(
            slot.user == latest.user and slot.ids == latest.tokens for slot in backend.slots.in_use
        ):
            continue
        for _ in store.read_ahead(latest.geometry, latest.tokens, user=latest.user):
            if cancel.is_set():
                return
        generation = _only_to_restore(backend, latest.user, latest.geometry, latest.tokens)
        if generation and backend.slots.can_spare_a_slot(generation):
            with backend.slots.hold(generation, erasures) as slot:
                if slot:
                    slot.restore(store, generation.ids, is_ahead=True)


def _only_to_restore(
    backend: Backend, user: str, geometry: Geometry, ids: list[int]
) -> Generation[Any] | None:
    request = Request(sampling=Sampling(max_tokens=1), user=user, prompt=[0])
    request.cancel.set()  # A cancelled request does not queue.
    if not backend.caches or not 0 < len(ids) < backend.context - 2:
        return None
    # A restore leaves out the last id.
    return backend.start(request, Prompt([*ids, 0], geometry), lambda event: None)


def _renew(
    backend: Backend, store: Store, session: Session, today: datetime.date, cancel: threading.Event
) -> None:
    backend.refresh()
    opening = tuple(map(Message.from_json, session.messages))
    # A fork or an edit keeps the mark, but its words were never meant to be shared.
    if session.geometry == backend.geometry and session.metadata.get(_MARK) == _digest(opening):
        toolset = Toolset.from_json(session.metadata[_TOOLS])
        preamble = _Preamble(opening, toolset, session.metadata.get("thinking"), today)
        _store(
            backend, store, preamble, session.name, session.user, lambda *_: None, cancel, session.revision
        )


def _digest(opening: tuple[Message, ...]) -> str:
    return xxhash.xxh3_128_hexdigest(ascii([message.plain() for message in opening]).encode())


def _is_preamble(session: SessionSummary) -> bool:
    return bool(session.metadata.get(_MARK)) and session.message_count <= 1


def _store(
    backend: Backend,
    store: Store,
    preamble: _Preamble,
    name: str,
    user: str,
    progress: Progress,
    cancel: threading.Event,
    revision: int | None = None,
) -> None:
    """With a `revision`, a session that is deleted or changed meanwhile is left so."""
    ids, existing = preamble.ids(backend), stored_session(store, user, name)

    def emit(event: Event) -> None:
        if isinstance(event, Prefill):
            progress(event.processed, event.total)

    def record() -> Saved:
        messages = [message.to_json() | {"end": len(ids)} for message in preamble.opening]
        metadata: dict[str, object] = {_MARK: _digest(preamble.opening), _TOOLS: preamble.toolset.to_json()}
        metadata |= {"thinking": preamble.thinking, **starting(preamble.day), **backend.session_metadata}
        return store.save(
            backend.geometry,
            ids,
            None,
            session=name,
            user=user,
            messages=messages,
            metadata=metadata,
            if_revision=revision,
            shared=True,
        )

    # A turn computes at least the last token, which a model with checkpoints could reach only from the start.
    if existing and existing.tokens == ids and revision is None and record().length == len(ids):
        return
    request = Request(sampling=_NO_REPLY, user=user, prompt=ids, shared=True, cancel=cancel)
    result = turn.run(backend, request, emit).result
    if result.finish_reason != "cancelled" and (kept := record().length) < len(ids):
        raise StoreFull(f"only {kept:,} of the prompt's {len(ids):,} tokens were kept: {result.warning}")
