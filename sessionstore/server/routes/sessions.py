"""A user's own named sessions, the same that `chat` and `ls` show."""

import asyncio
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import Field

from sessionstore import InvalidInput, Session, SessionSummary, StoreFull
from sessionstore.common import checks
from sessionstore.common.units import parse_count
from sessionstore.conversation import thinking
from sessionstore.conversation.history import stored_session
from sessionstore.conversation.messages import Message, Text, ToolResult
from sessionstore.errors import StaleSession, Unsupported
from sessionstore.runtime import forking, requests, turn
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.requests import SessionOptions
from sessionstore.server import markdown
from sessionstore.server.bodies import MAX_MESSAGES, Body, Count, Json, checked
from sessionstore.server.dialects import openai
from sessionstore.server.errors import Refusal
from sessionstore.server.routes.responses import RESPONSE_PREFIX
from sessionstore.server.services import Kept, Served, User, kept_store

router = APIRouter(prefix="/v1")

MAX_PAGE = 1000
_USUAL_FOUND = 50

_LISTED = (
    "id",
    "name",
    "model",
    "length",
    "cached_tokens",
    "cached_bytes",
    "message_count",
    "revision",
    "pinned",
    "created_at",
    "used_at",
    "outlived_delete",
)


class Result(Body):
    tool_call_id: str
    content: str


class NewMessage(openai.Options):
    content: str | list[dict[str, Any]] | None = None
    """A user's may be a list of parts, as in a chat completion."""
    results: Annotated[list[Result], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    """Of parallel calls, which must all be answered before the next reply."""
    role: Literal["user", "tool"] = "user"
    tool_call_id: str | None = None
    continue_as: str | None = None
    system: str | None = None
    keep: Count | None = None
    revision: Count | None = None
    unsent: bool = False
    """Only compute its state, while nobody else is waiting."""


class Change(Body):
    name: str | None = None
    pinned: bool | None = None


class Fork(Body):
    name: str
    keep: Count | None = None
    revision: Count | None = None
    room_for: str | list[dict[str, Any]] | None = None
    """The next message. With it, the fork has only as many of the latest turns as leave half of the context free."""
    model: str | None = None
    """Whose context that is. By default it is the session's own."""
    system: str | None = None


class Markdown(Body):
    text: str


async def _name(
    services: Served, user: User, session: str, name: str | None = None, id: str | None = None
) -> str:
    """`?name=` is for the names that a URL's path cannot hold, and `?id=` for a URL that must not tell the name."""
    if [session != "-", name is not None, id is not None].count(True) > 1:
        raise InvalidInput("name the session once: in the path, or as /v1/sessions/-?name= or ?id=")
    if id is not None:
        wanted = checks.integer(parse_count(id), "id")
        return await asyncio.to_thread((await kept_store(services, user)).name_of, wanted, user=user)
    return checks.name(
        unquote(session, errors="surrogateescape") if name is None else name, "a session's name"
    )


Name = Annotated[str, Depends(_name)]


def _summary(session: SessionSummary) -> dict[str, Any]:
    return {field: getattr(session, field) for field in _LISTED}


def _whole(session: Session, *, html: bool = False) -> dict[str, Any]:
    messages = [_shown(message, html=html) for message in session.messages]
    return _summary(session) | {"thinking": session.metadata.get("thinking"), "messages": messages}


def _shown(message: dict[str, Any], *, html: bool) -> dict[str, Any]:
    """With its thinking apart. A stored message may have any key, but only this server's `html` is safe to insert."""
    if message["role"] == "assistant" and isinstance(message.get("content"), str):
        thought, answer = thinking.split(message)
        message = message | {"content": answer} | ({"reasoning_content": thought} if thought else {})
        return message | ({"html": markdown.render(answer)} if html else {})
    return message | ({"html": None} if html else {})


@router.post("/markdown")
def render_markdown(_: User, body: Json) -> dict[str, str]:
    """For the page, while a reply is not stored yet."""
    return {"html": markdown.render(checked(body, Markdown).text)}


@router.get("/sessions")
def list_sessions(
    store: Kept, user: User, limit: str | None = None, after: str | None = None, q: str | None = None
) -> Response:
    """Without a limit or a query it gives them all, but still holds only one page in memory."""
    if not re.fullmatch(r"\d{1,18}\.\d{1,18}", after or "0.0"):
        raise InvalidInput("after must be the `next` of the page before")
    cursor = (int(after.partition(".")[0]), int(after.partition(".")[2])) if after else None
    head = {"object": "list", "user": user}
    most = (
        _USUAL_FOUND if limit is None else checks.integer(parse_count(limit), "limit", low=1, high=MAX_PAGE)
    )
    if q is not None:
        if after:
            raise InvalidInput("a search has one page; give a larger limit in place of after")
        matching = store.search(q, user=user, limit=most + 1)
        data = [
            _summary(each.session) | {"message": each.message, "excerpt": each.excerpt, "spans": each.spans}
            for each in matching[:most]
        ]
        return JSONResponse(head | {"data": data, "has_more": len(matching) > most, "next": None})
    if limit is not None:
        found = store.sessions(user=user, without_prefix=RESPONSE_PREFIX, limit=most + 1, after=cursor)
        following = f"{found[most - 1].last_use}.{found[most - 1].id}" if len(found) > most else None
        data = list(map(_summary, found[:most]))
        return JSONResponse(head | {"data": data, "has_more": bool(following), "next": following})

    def pieces(cursor: tuple[int, int] | None) -> Iterator[str]:
        yield json.dumps(head | {"has_more": False, "next": None})[:-1] + ', "data": ['
        separator = ""
        while page := store.sessions(user=user, without_prefix=RESPONSE_PREFIX, limit=MAX_PAGE, after=cursor):
            yield separator + json.dumps(list(map(_summary, page)))[1:-1]
            separator, cursor = ", ", (page[-1].last_use, page[-1].id)
        yield "]}"

    return StreamingResponse(pieces(cursor), media_type="application/json")


@router.get("/sessions/{session}")
def read_session(services: Served, store: Kept, user: User, name: Name, html: str = "") -> dict[str, Any]:
    session = store.session(name, user=user)
    model = services.registry.of_session(session)
    return _whole(session, html=html.strip().lower() in ("1", "true")) | {"offered_as": model and model.name}


@router.post("/sessions/{session}/load", status_code=204)
async def load_session(services: Served, store: Kept, user: User, name: Name) -> None:
    await services.dispatcher.preload(store, user, name)


@router.post("/sessions/{session}/messages")
async def continue_session(
    http: Request, services: Served, store: Kept, user: User, name: Name, body: Json
) -> Response:
    new = checked(body, NewMessage)
    for field in ("tool_calls", "messages", "prompt"):
        if field in body:
            raise Unsupported(field, "a session takes one message at a time, of the user or of a tool")
    if new.content is None and not new.results:
        raise Refusal(400, "invalid_value", "content: Field required", "content")
    if (new.role == "tool") != (new.tool_call_id is not None):
        raise InvalidInput('role "tool" and tool_call_id go together')
    if new.most_tokens == 0:
        raise InvalidInput("max_tokens must be at least 1, since a message is saved together with its reply")
    messages = [Message("tool", (ToolResult(result.tool_call_id, result.content),)) for result in new.results]
    if isinstance(new.content, list):
        if new.role == "tool":
            raise InvalidInput("the content of a tool's result must be text")
        messages.append(Message.from_json({"role": "user", "content": new.content}))
    elif new.content is not None:
        part = Text(new.content) if new.tool_call_id is None else ToolResult(new.tool_call_id, new.content)
        messages.append(Message(new.role, (part,)))
    stored, queued = None, services.dispatcher.queued_model(user, name)
    if services.registry.has_several or services.model.offer.system:
        stored = await asyncio.to_thread(stored_session, store, user, name)
    queued = services.dispatcher.queued_model(user, name) or queued
    services = services.on_session(stored, new.model or (queued and queued.name))
    system = new.system if stored or queued or new.system is not None else services.model.offer.system or None
    session = SessionOptions(
        name, system, new.keep, new.revision, new.continue_as, keeps_report=True, is_unsent=new.unsent
    )
    if new.unsent:
        new = new.model_copy(update={"max_completion_tokens": 0})
    return services.answer(http, *openai.read(services, user, new, body, messages=messages, session=session))


@router.post("/sessions/{session}/stop", status_code=204)
async def stop_reply(services: Served, user: User, name: Name) -> None:
    await services.dispatcher.stop(user, name)


@router.patch("/sessions/{session}")
async def change_session(services: Served, store: Kept, user: User, name: Name, body: Json) -> dict[str, Any]:
    change = checked(body, Change)
    new_name = name if change.name is None else change.name

    def apply() -> Session:
        store.rename(name, new_name, user=user)
        if change.pinned is not None:
            try:
                (store.pin if change.pinned else store.unpin)(new_name, user=user)
            except StoreFull:  # A refused request changes nothing.
                store.rename(new_name, name, user=user)
                raise
        return store.session(new_name, user=user)

    async with services.dispatcher.session_lock(user, name):
        return _summary(await asyncio.to_thread(apply))


@router.post("/sessions/{session}/fork", status_code=201)
async def fork_session(
    http: Request, services: Served, store: Kept, user: User, name: Name, body: Json
) -> dict[str, Any]:
    fork = checked(body, Fork)
    source = await asyncio.to_thread(store.session, name, user=user)
    if fork.revision not in (None, source.revision):
        raise StaleSession(f"session {name!r} has changed since revision {fork.revision}; read it again")
    if fork.room_for is None:
        return await asyncio.to_thread(lambda: _whole(forking.fork(store, source, fork.name, fork.keep)))
    services = services.on_session(source, fork.model)
    asked = requests.Request(
        sampling=services.sampling(),
        user=user,
        messages=[Message.from_json({"role": "user", "content": fork.room_for})],
        session=SessionOptions(name, fork.system, fork.keep),
        policy=services.policy,
    )

    def carry_over(backend: Backend) -> dict[str, Any]:
        return _whole(forking.fork_with_room(backend, store, source, turn.prepared(asked), fork.name))

    return await services.ask(http, user, carry_over)


@router.delete("/sessions/{session}")
async def delete_session(
    services: Served, store: Kept, user: User, name: Name, revision: str | None = None
) -> dict[str, Any]:
    expected = None if revision is None else checks.integer(parse_count(revision), "revision")
    await asyncio.to_thread(store.remote.catch_up)
    removed = await services.dispatcher.erase(store, user, name, expected)
    return {
        "name": name,
        "deleted": True,
        "bytes_freed": removed.bytes_freed,
        "warning": removed.detail or None,
    }
