"""Anthropic's messages: the shapes of their requests, answers and errors."""

import os
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from sessionstore import InvalidInput
from sessionstore.conversation.events import Delta, Event, Prefill, ThinkingDelta, ToolCallDelta
from sessionstore.conversation.messages import (
    Document,
    Media,
    Message,
    Part,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    without_billing_line,
)
from sessionstore.conversation.tools import Schema, Toolset, checked_schema, parsed_arguments, spelt
from sessionstore.errors import Unsupported
from sessionstore.runtime.requests import Reply, Request, Sampling
from sessionstore.server.bodies import MAX_MESSAGES, Body, Count, checked
from sessionstore.server.dialects.shared_fields import SharedFields
from sessionstore.server.errors import Refusal
from sessionstore.server.replies import Dialect, cache_object, named
from sessionstore.server.services import Services

PATH = "/v1/messages"

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "cancelled": "max_tokens",
}
# Clients drop a thought that has no signature. Ours need none, since a client may say anything in any case.
_SIGNATURE = "unsigned"


class _Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Any


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Counted(SharedFields):
    """All that decides the prompt."""

    messages: Annotated[list[_Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: Any = ""
    tools: Any = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] = {}
    output_format: Any = None


class _Asked(_Counted):
    max_tokens: Count
    stop_sequences: list[Any] | None = None


def read(services: Services, user: str, body: dict[str, Any]) -> tuple[Request, Dialect]:
    asked = checked(body, _Asked)
    sampling = asked.sampling(services, max_tokens=asked.max_tokens, stop=asked.stop_sequences)
    answer = _Answer(services.model.name, asked.max_tokens, streams=asked.stream)
    return _request(services, user, asked, body, sampling), answer


def read_to_count(services: Services, user: str, body: dict[str, Any]) -> Request:
    return _request(services, user, checked(body, _Counted), body, services.sampling())


def error(refusal: Refusal) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error")
    # Claude Code shortens its conversation when it reads these words.
    opening = "prompt is too long: " if refusal.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": opening + str(refusal)}}


def _request(
    services: Services, user: str, asked: _Counted, body: dict[str, Any], sampling: Sampling
) -> Request:
    system = without_billing_line(Message("system", tuple(_parts(asked.system))).text)
    messages = [Message.of("system", system)] if system else []
    for said in asked.messages:
        messages += _messages(said)
    return asked.request(
        services,
        body,
        sampling=sampling,
        user=user,
        messages=messages,
        thinking=asked.thinking is not None and asked.thinking.get("type") != "disabled",
        toolset=_toolset(asked.tools, asked.tool_choice),
        schema=_schema(asked.output_config.get("format") or asked.output_format),
        continues_reply=messages[-1].role == "assistant",
    )


def _messages(said: _Turn) -> list[Message]:
    """Templates want each tool's result as a message of its own, before the user's words."""
    results, own = [], []
    for block in said.content if isinstance(said.content, list) else [{"type": "text", "text": said.content}]:
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id), **others}:
                parts = _parts(others.get("content") or "")
                text = "Error: " * (others.get("is_error") is True) + Message("tool", tuple(parts)).text
                attached = [part for part in parts if isinstance(part, Media | Document)]
                results.append(Message("tool", (ToolResult(call_id, text), *attached)))
            case _:
                own += _parts([block])
    return [*results, Message(said.role, tuple(own))] if own or not results else results


def _parts(content: object) -> list[Part]:
    if isinstance(content, str):
        return [Text(content)]
    if not isinstance(content, list):
        raise InvalidInput(f"content must be text or a list of blocks, not {type(content).__name__}")
    parts: list[Part] = []
    for block in content:
        match block:
            case {"type": "text", "text": str(text)}:
                parts.append(Text(text))
            case {"type": "document", "source": dict(source)}:
                parts += _document(str(block.get("title") or ""), source) + _labels(block, "context")
            case {"type": "search_result", "content": list(inner)}:
                parts += _labels(block, "title", "source") + _parts(inner)
            case {"type": "tool_reference", "tool_name": str(name)}:
                parts.append(Text(name))
            case {"type": "thinking", "thinking": str(thought)}:
                parts += [Thinking(thought)] if thought else []
            case {"type": "redacted_thinking"}:
                pass
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                parts.append(ToolCall(call_id, name, spelt(arguments)))
            case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
                parts.append(Media("image_url", {"url": f"data:{kind};base64,{data}"}))
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                parts.append(Media("image_url", {"url": url}))
            case {"type": str(kind)} if kind not in ("text", "thinking", "tool_use", "tool_result"):
                parts.append(Media(kind, {}))  # Such as the record of a tool that Anthropic ran.
            case _:
                name_of_type = block.get("type") if isinstance(block, dict) else type(block).__name__
                raise InvalidInput(f"a block of type {name_of_type!r:.40} lacks a field")
    return parts


def _labels(block: dict[str, Any], *names: str) -> list[Part]:
    return [Text(f"{name.title()}: {block[name]}") for name in names if block.get(name)]


def _document(title: str, source: dict[str, Any]) -> list[Part]:
    match source:
        case {"type": "text", "data": content} | {"type": "content", "content": content}:
            inner = Message("user", tuple(_parts(content)))
            return [Document.of(title, inner.text), *inner.find(Document), *inner.find(Media)]
        case {"type": "base64", "data": str(data)}:
            return [Media("file", {"filename": title, "file_data": data})]
    return [Media("file", {})]


def _toolset(tools: object, choice: _ToolChoice) -> Toolset:
    for tool in tools if isinstance(tools, list) else ():
        if isinstance(tool, dict) and "input_schema" not in tool and tool.get("type", "custom") != "custom":
            raise Unsupported(
                "tools", f"{tool['type']!r:.60} is one of Anthropic's own; give a tool an input_schema"
            )
    offered = replace(Toolset.from_json(tools), parallel=not choice.disable_parallel_tool_use)
    if choice.type == "tool":
        return replace(offered, choice="required", allowed=frozenset([choice.name]), parallel=False)
    return replace(offered, choice="required" if choice.type == "any" else choice.type)


def _schema(output_format: object) -> Schema | None:
    match output_format:
        case None:
            return None
        case {"type": "json_schema", "schema": schema}:
            return checked_schema(schema)
    raise InvalidInput('the output\'s format must have the type "json_schema" and a schema')


class _Answer:
    def __init__(self, model: str, max_tokens: int, *, streams: bool) -> None:
        self.streams, self._max_tokens = streams, max_tokens
        self._head = {
            "id": f"msg_{os.urandom(12).hex()}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._has_begun = False
        self._blocks, self._open_block = 0, ""

    def whole(self, events: list[Event], reply: Reply) -> dict[str, Any]:
        content = [block for part in reply.message.parts if (block := _block(part)).get("text") != ""]
        return self._head | {
            "content": content,
            **_ending(reply, self._max_tokens),
            "usage": _usage(reply),
            "cache": cache_object(reply),
        }

    def opening(self) -> list[object]:
        """The first event has the cache's figures, so it waits for them."""
        return [": accepted"]

    def keep_alive(self) -> object:
        return named({"type": "ping"})

    def items(self, event: Event | Reply | Refusal) -> list[object]:
        found: list[dict[str, Any]] = []
        if isinstance(event, Refusal):
            found = [error(event)]
        elif isinstance(event, Prefill):
            found = self._begin(event.total, event.cached)
        elif isinstance(event, Delta):
            found = self._begin(0, 0) + self._go_on(event)
        elif isinstance(event, Reply):
            last = {
                "type": "message_delta",
                "delta": _ending(event, self._max_tokens),
                "usage": _usage(event),
                "cache": cache_object(event),
            }
            found = [*self._begin(0, 0), *self._close_block(), last, {"type": "message_stop"}]
        return list(map(named, found))

    def _begin(self, total: int, cached: int) -> list[dict[str, Any]]:
        if self._has_begun:
            return []
        self._has_begun = True
        fields: dict[str, Any] = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _counts(total, cached, 0, 0),
        }
        return [{"type": "message_start", "message": self._head | fields}]

    def _go_on(self, delta: Delta) -> list[dict[str, Any]]:
        part: Part
        if isinstance(delta, ToolCallDelta):
            part, kind = ToolCall(delta.id, delta.name, ""), f"call {delta.index}"
            change = {"type": "input_json_delta", "partial_json": delta.text}
        elif isinstance(delta, ThinkingDelta):
            part, kind, change = Thinking(""), "thinking", {"type": "thinking_delta", "thinking": delta.text}
        else:
            part, kind, change = Text(""), "text", {"type": "text_delta", "text": delta.text}
        found = []
        if kind != self._open_block:
            found = self._close_block()
            found.append(
                {"type": "content_block_start", "index": self._blocks, "content_block": _block(part)}
            )
            self._open_block = kind
        return [*found, self._change(change)]

    def _close_block(self) -> list[dict[str, Any]]:
        if not self._open_block:
            return []
        found = [{"type": "content_block_stop", "index": self._blocks}]
        if self._open_block == "thinking":
            found.insert(0, self._change({"type": "signature_delta", "signature": _SIGNATURE}))
        self._blocks, self._open_block = self._blocks + 1, ""
        return found

    def _change(self, delta: dict[str, str]) -> dict[str, Any]:
        return {"type": "content_block_delta", "index": self._blocks, "delta": delta}


def _block(part: Part) -> dict[str, Any]:
    if isinstance(part, ToolCall):
        return {
            "type": "tool_use",
            "id": part.id,
            "name": part.name,
            "input": parsed_arguments(part.arguments),
        }
    if isinstance(part, Thinking):
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE if part.text else ""}
    assert isinstance(part, Text)
    return {"type": "text", "text": part.text}


def _ending(reply: Reply, max_tokens: int) -> dict[str, Any]:
    reason = _STOP_REASONS[reply.result.finish_reason]
    if reply.result.finish_reason == "length" and reply.completion_tokens < max_tokens:
        reason = "model_context_window_exceeded"
    if reason == "end_turn" and reply.stop_text:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_text}
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(reply: Reply) -> dict[str, int]:
    result = reply.result
    return _counts(result.prompt_tokens, result.cached_tokens, reply.written_tokens, reply.completion_tokens)


def _counts(total: int, read: int, written: int, output: int) -> dict[str, int]:
    return {
        "input_tokens": total - read - written,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "output_tokens": output,
    }
