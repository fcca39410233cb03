"""Send a turn's events over HTTP, as one JSON object or as server-sent events. A dialect says what they look like."""

import asyncio
import contextlib
import json
from typing import Any, Protocol

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from sessionstore.conversation.events import Accepted, Event
from sessionstore.runtime.requests import Reply, cache_report
from sessionstore.server.dispatcher import RunningTurn
from sessionstore.server.errors import Refusal

KEEP_ALIVE_SECONDS = 3.0

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]


class Dialect(Protocol):
    """An item of a stream is the JSON of a data line, or else the text of a whole line."""

    streams: bool

    def whole(self, events: list[Event], reply: Reply) -> dict[str, Any]: ...

    def opening(self) -> list[object]: ...

    def items(self, event: Event | Reply | Refusal) -> list[object]: ...

    def keep_alive(self) -> object:
        """Some clients give up on a stream that has only comments."""


def named(fields: dict[str, Any]) -> str:
    """An item that also gives its type as the event's name."""
    return f"event: {fields['type']}\ndata: {json.dumps(fields, separators=(',', ':'))}"


def cache_object(reply: Reply) -> dict[str, Any]:
    """Every dialect's answer has it."""
    return cache_report(reply.result) | {"warning": reply.result.warning or None}


class TurnResponse(Response):
    """A client that goes away cancels the turn, whether it streams or not."""

    def __init__(self, turn: RunningTurn, dialect: Dialect) -> None:
        super().__init__()
        self._turn, self._dialect = turn, dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._turn.request.cancel.set()

        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            if self._dialect.streams:
                await self._stream(send)
            else:
                await JSONResponse(await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._turn.request.cancel.set()

    async def _whole(self) -> dict[str, Any]:
        events = []
        while not isinstance(event := await self._turn.events.get(), Reply):
            if isinstance(event, Refusal):
                raise event
            events.append(event)
        return self._dialect.whole(events, event)

    async def _stream(self, send: Send) -> None:
        async def write(items: list[object], *, more: bool = True) -> None:
            lines = (
                item if isinstance(item, str) else f"data: {json.dumps(item, separators=(',', ':'))}"
                for item in items
            )
            body = "".join(f"{line}\n\n" for line in lines).encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        event: Event | Reply | Refusal = Accepted()
        with contextlib.suppress(TimeoutError):  # Slow checks must not keep a stream silent.
            event = await asyncio.wait_for(self._turn.events.get(), KEEP_ALIVE_SECONDS)
        if isinstance(event, Refusal):
            raise event
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        await write(self._dialect.opening())
        while not isinstance(event, Reply | Refusal):
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    while not (items := self._dialect.items(event := await self._turn.events.get())):
                        pass
            except TimeoutError:
                items = [self._dialect.keep_alive()]
            await write(items, more=not isinstance(event, Reply | Refusal))
