"""The routes of OpenAI's responses. A stored one is a session with its whole conversation, erased like any other."""

import asyncio
import contextlib
import logging
import os
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from sessionstore import Session, SessionNotFound, Store, StoreError
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Message
from sessionstore.runtime.requests import Request, SessionOptions
from sessionstore.server.bodies import Json
from sessionstore.server.dialects import response_items, responses
from sessionstore.server.dialects.response_items import ResponseAnswer
from sessionstore.server.errors import Refusal
from sessionstore.server.services import Served, Services, User
from sessionstore.store.transcript import metadata_text

log = logging.getLogger(__name__)

router = APIRouter(prefix="/v1/responses")

RESPONSE_PREFIX = "resp_api_"
MAX_STORED_RESPONSES = 200
"""Of one user."""

_FIELDS = "response"
_EXPIRED_AT_ONCE = 20  # Every erasure empties the catalogue's log, which costs a few syncs.


@router.post("")
async def create(http: HttpRequest, services: Served, user: User, body: Json) -> Response:
    services, request, answer = await asyncio.to_thread(_prepare, services, user, body)
    return services.answer(http, request, answer)


@router.get("/{response_id}")
def read(services: Served, user: User, response_id: str) -> dict[str, Any]:
    session = _find(services.store, user, response_id, "response_id")
    return response_items.from_stored(_fields_of(session), session.messages[-1])


@router.delete("/{response_id}")
async def delete(services: Served, user: User, response_id: str) -> dict[str, Any]:
    if (store := services.store) and response_id.startswith(RESPONSE_PREFIX):
        with contextlib.suppress(SessionNotFound):
            await asyncio.to_thread(store.remote.catch_up)
            await services.dispatcher.erase(store, user, response_id)
            return {"id": response_id, "object": "response", "deleted": True}
    raise _not_found(store, response_id, "response_id")


def _prepare(services: Services, user: str, body: dict[str, Any]) -> tuple[Services, Request, ResponseAnswer]:
    asked, store, previous = responses.checked_fields(body), services.store, None
    if asked.previous_response_id is not None:
        previous = _find(store, user, asked.previous_response_id, "previous_response_id")
    services = services.on_session(previous, body.get("model"))
    request, fields = responses.read(services, user, asked, body)
    fields = {"id": RESPONSE_PREFIX + os.urandom(16).hex()} | fields
    history, answer = _history_for(fields, previous), ResponseAnswer(fields, streams=asked.stream)
    if not (store and asked.store):
        return services, replace(request, messages=[*history.messages, *request.messages]), answer
    metadata_text(history.metadata)  # One that is too large is refused before its reply is made.
    _make_room(store, user, previous)
    session = SessionOptions(history.name, history=history, keeps_report=True, is_response=True)
    return services, replace(request, session=session), answer


def _find(store: Store | None, user: str, response_id: str, param: str) -> Session:
    """Reading a response or going on from it counts as a use."""
    with contextlib.suppress(SessionNotFound):
        if store and response_id.startswith(RESPONSE_PREFIX):
            store.remote.catch_up()  # Another board may have made or deleted it a moment ago.
            session = store.session(response_id, user=user)
            if isinstance(session.metadata.get(_FIELDS), dict) and "cache" in [{}, *session.messages][-1]:
                store.touch(response_id, user=user)
                return session
    raise _not_found(store, response_id, param)


def _not_found(store: Store | None, response_id: str, param: str) -> Refusal:
    kept = (
        f"only the {MAX_STORED_RESPONSES} that a user has used last are kept"
        if store
        else "this server runs with --no-save"
    )
    code = "previous_response_not_found" if param == "previous_response_id" else "response_not_found"
    return Refusal(404, code, f"there is no response {response_id!r:.80}; {kept}", param)


def _fields_of(session: Session) -> dict[str, Any]:
    """Those that were known before its reply was made."""
    return dict(session.metadata[_FIELDS]) | {"id": session.name}


def _history_for(fields: dict[str, Any], previous: Session | None) -> History:
    """The conversation before a new response's input. Its instructions replace those of the previous one."""
    history = History(fields["id"])
    opening = (Message.of("system", fields["instructions"]),) if fields["instructions"] else ()
    earlier: tuple[Message, ...] = ()
    if previous:
        earlier = tuple(map(Message.from_json, previous.messages))
        if _fields_of(previous).get("instructions") == fields["instructions"]:
            opening = ()
        elif _fields_of(previous).get("instructions"):
            earlier = earlier[1:]
        history = replace(history, ids=previous.tokens, metadata=history.metadata | previous.metadata)
    return replace(history, messages=opening + earlier, metadata=history.metadata | {_FIELDS: fields})


def _make_room(store: Store, user: str, previous: Session | None) -> None:
    """Erase the user's least recently used responses, so that one more fits the limit. Pinned ones do not count."""
    try:
        found = store.sessions(user=user, prefix=RESPONSE_PREFIX)
        stored = [each for each in found if isinstance(each.metadata.get(_FIELDS), dict) and not each.pinned]
        if len(stored) < MAX_STORED_RESPONSES:
            return
        # A follow-up may have been made on another board, and is then all that tells of that use.
        uses = {each.metadata[_FIELDS].get("previous_response_id"): each.last_use for each in stored[::-1]}
        stored.sort(key=lambda each: -max(each.last_use, uses.get(each.name, 0)))
        for old in stored[MAX_STORED_RESPONSES - _EXPIRED_AT_ONCE :]:
            if not (previous and old.id == previous.id):
                with contextlib.suppress(SessionNotFound):
                    store.expire(old.name, user=user)
    except StoreError as error:  # The turn's own save reports what lasts.
        log.warning("%s", error)
