"""Send a turn's events as OpenAI's answer: one JSON object, or a stream of chunks."""

import asyncio
import contextlib
import dataclasses
import json
import os
import time
from typing import Any

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from sessionstore.server.api.bodies import Options
from sessionstore.server.errors import refusal_of
from sessionstore.server.turn import Accepted, Delta, Event, Outcome, Prefill, Turn, merge

KEEP_ALIVE_SECONDS = 3.0

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]


class Answer(Response):
    """A client that goes away cancels the turn, whether it streams or not."""

    def __init__(self, turn: Turn, options: Options, model: str) -> None:
        super().__init__()
        self._turn, self._options, self._is_chat = turn, options, turn.prompt is None
        kind = "chat.completion" + ".chunk" * options.stream if self._is_chat else "text_completion"
        name = f"{'chat' * self._is_chat}cmpl-{os.urandom(12).hex()}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._turn.cancelled.set()

        watcher = asyncio.create_task(watch())
        try:
            first: Event = Accepted()
            with contextlib.suppress(TimeoutError):  # slow checks must not keep a stream silent
                async with asyncio.timeout(KEEP_ALIVE_SECONDS if self._options.stream else None):
                    first = await self._turn.events.get()
            if isinstance(first, Exception):
                await refusal_of(first).response()(scope, receive, send)
            elif self._options.stream:
                await self._stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._turn.cancelled.set()

    async def _whole(self) -> Response:
        message: dict[str, Any] = {"content": ""}
        logprobs: dict[str, Any] = {}
        while not isinstance(event := await self._turn.events.get(), Outcome):
            if isinstance(event, Exception):
                return refusal_of(event).response()
            if isinstance(event, Delta):
                merge(message, event.fields)
                merge(logprobs, event.logprobs or {})
        for call in message.get("tool_calls", []):
            call.pop("index", None)
        body = (
            {"message": {"role": "assistant", **message}} if self._is_chat else {"text": message["content"]}
        )
        choice = {"index": 0, **body, "logprobs": logprobs or None, "finish_reason": event.finish_reason}
        return JSONResponse(self._head | {"choices": [choice], "usage": _usage(event)} | self._notes(event))

    async def _stream(self, send: Send) -> None:
        async def write(*items: object, more: bool = True) -> None:
            lines = [
                item if isinstance(item, str) else f"data: {json.dumps(item, separators=(',', ':'))}"
                for item in items
            ]
            await send(
                {
                    "type": "http.response.body",
                    "body": "".join(f"{line}\n\n" for line in lines).encode(),
                    "more_body": more,
                }
            )

        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        await write(self._chunk({"role": "assistant", "content": ""}) if self._is_chat else ": accepted")
        due = asyncio.get_running_loop().time() + KEEP_ALIVE_SECONDS
        while True:
            try:
                async with asyncio.timeout_at(due):
                    event = await self._turn.events.get()
            except TimeoutError:
                await write(": keep-alive")
                due = asyncio.get_running_loop().time() + KEEP_ALIVE_SECONDS
                continue
            if isinstance(event, Delta):
                await write(self._chunk(event.fields, logprobs=event.logprobs))
            elif isinstance(event, Prefill) and self._options.return_progress:
                await write(self._chunk({}) | {"prompt_progress": dataclasses.asdict(event)})
            elif isinstance(event, Exception):
                return await write(refusal_of(event).body, more=False)
            elif isinstance(event, Outcome):
                last = [self._chunk({}, finish_reason=event.finish_reason) | self._notes(event)]
                if self._options.stream_options.include_usage:
                    last.append(self._head | {"choices": [], "usage": _usage(event)})
                return await write(*last, "data: [DONE]", more=False)

    def _chunk(self, delta: dict[str, Any], **others: Any) -> dict[str, Any]:
        body = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return self._head | {
            "choices": [{"index": 0, **body, "logprobs": None, "finish_reason": None, **others}]
        }

    def _notes(self, outcome: Outcome) -> dict[str, Any]:
        report = self._turn.cache_report(outcome.prompt_tokens, outcome.reuse)
        return {"cache": report | {"warning": outcome.warning or None}} | outcome.extra


def _usage(outcome: Outcome) -> dict[str, Any]:
    return {
        "prompt_tokens": outcome.prompt_tokens,
        "completion_tokens": outcome.completion_tokens,
        "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": outcome.reuse.tokens},
    }
