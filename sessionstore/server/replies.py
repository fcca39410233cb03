"""Send a turn's events over HTTP, as one JSON object or as a stream. A dialect says what they look like."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from sessionstore.conversation.events import Accepted, Event
from sessionstore.runtime.requests import Reply, cache_report
from sessionstore.server.dispatcher import RunningTurn
from sessionstore.server.errors import Refusal

KEEP_ALIVE_SECONDS = 3.0


class Framing(NamedTuple):
    media_type: bytes
    framed: Callable[[object], str]


def _compact(item: object) -> str:
    return json.dumps(item, separators=(",", ":"))


EVENTS = Framing(
    b"text/event-stream; charset=utf-8",
    lambda item: f"{item if isinstance(item, str) else f'data: {_compact(item)}'}\n\n",
)
JSON_LINES = Framing(b"application/x-ndjson", lambda item: f"{_compact(item)}\n")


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
    return f"event: {fields['type']}\ndata: {_compact(fields)}"


def cache_object(reply: Reply) -> dict[str, Any]:
    """Every dialect's answer has it."""
    return cache_report(reply.result) | {"warning": reply.result.warning or None}


@contextlib.contextmanager
def _cancelled_with_its_client(turn: RunningTurn, receive: Receive) -> Iterator[None]:
    async def cancel_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        turn.request.cancel.set()

    watcher = asyncio.create_task(cancel_on_disconnect())
    try:
        yield
    finally:
        watcher.cancel()
        turn.request.cancel.set()


async def outcome_of(turn: RunningTurn, receive: Receive) -> Any:
    """Of one that has a job."""
    with _cancelled_with_its_client(turn, receive):
        if isinstance(last := await turn.events.get(), Refusal):
            raise last
        return last.outcome


class TurnResponse(Response):
    """A client that goes away cancels the turn, whether it streams or not."""

    def __init__(self, turn: RunningTurn, dialect: Dialect, framing: Framing) -> None:
        super().__init__()
        self._turn, self._dialect, self._framing = turn, dialect, framing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with _cancelled_with_its_client(self._turn, receive):
            if self._dialect.streams:
                await self._stream(send)
            else:
                await JSONResponse(await self._whole())(scope, receive, send)

    async def _whole(self) -> dict[str, Any]:
        events = []
        while not isinstance(event := await self._turn.events.get(), Reply):
            if isinstance(event, Refusal):
                raise event
            events.append(event)
        return self._dialect.whole(events, event)

    async def _stream(self, send: Send) -> None:
        async def write(items: list[object], *, more: bool = True) -> None:
            body = "".join(map(self._framing.framed, items)).encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        event: Event | Reply | Refusal = Accepted()
        with contextlib.suppress(TimeoutError):  # Slow checks must not keep a stream silent.
            event = await asyncio.wait_for(self._turn.events.get(), KEEP_ALIVE_SECONDS)
        if isinstance(event, Refusal):
            raise event
        headers = [(b"content-type", self._framing.media_type), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(self._dialect.opening())
        while not isinstance(event, Reply | Refusal):
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    while not (items := self._dialect.items(event := await self._turn.events.get())):
                        pass
            except TimeoutError:
                items = [self._dialect.keep_alive()]
            await write(items, more=not isinstance(event, Reply | Refusal))
