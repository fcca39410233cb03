"""OpenAI's responses: the shape of their requests."""

import time
from typing import Annotated, Any

from pydantic import Field

from sessionstore import InvalidInput
from sessionstore.conversation.messages import Media, Message, Part, Text, Thinking, ToolCall, ToolResult
from sessionstore.conversation.tools import as_functions, full_name, run_by_the_client, spelt
from sessionstore.errors import Unsupported
from sessionstore.runtime.requests import Request
from sessionstore.server.bodies import MAX_MESSAGES, checked
from sessionstore.server.dialects import openai_forms as forms
from sessionstore.server.dialects.shared_fields import SharedFields
from sessionstore.server.services import Services

_ECHOED = {"instructions", "previous_response_id", "max_output_tokens", "tool_choice", "parallel_tool_calls"}
_ECHOED |= {"text", "reasoning", "metadata", "truncation"}


class Asked(SharedFields):
    input: Any = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = {"format": {"type": "text"}}
    reasoning: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    include: list[Any] = []
    top_logprobs: Annotated[int, Field(ge=0, le=forms.MAX_TOP_LOGPROBS)] = 0


def checked_fields(body: dict[str, Any]) -> Asked:
    for name in ("background", "conversation", "prompt"):
        if body.get(name):
            raise Unsupported(name, "send the input, with previous_response_id to go on from a response")
    return checked(body, Asked)


def read(services: Services, user: str, asked: Asked, body: dict[str, Any]) -> tuple[Request, dict[str, Any]]:
    """The request, and the fields of its response that are known before the reply is made."""
    messages, effort = _messages(asked.input), asked.reasoning.get("effort")
    if not messages:
        raise InvalidInput("input is empty")
    tools = run_by_the_client(asked.tools)
    request = asked.request(
        services,
        body,
        sampling=asked.sampling(services, max_tokens=asked.max_output_tokens),
        user=user,
        messages=messages,
        thinking=None if effort is None else effort != "none",
        toolset=forms.toolset(as_functions(tools), asked.tool_choice, parallel=asked.parallel_tool_calls),
        schema=forms.schema(asked.text.get("format"), "text.format"),
        logprobs=asked.top_logprobs if "message.output_text.logprobs" in asked.include else None,
        quotes=asked.previous_response_id,
    )
    fields: dict[str, Any] = {"object": "response", "created_at": int(time.time())}
    fields |= asked.model_dump(include=_ECHOED)
    fields |= {
        "model": services.model.name,
        "tools": tools,
        "store": asked.store and services.store is not None,
    }
    fields |= {"temperature": request.sampling.temperature, "top_p": request.sampling.top_p}
    return request, fields


def _messages(items: object) -> list[Message]:
    """A reply comes back as several items: its thinking, its text and its calls. They are one message again."""
    if isinstance(items, str):
        return [Message.of("user", items)]
    if not isinstance(items, list) or len(items) > MAX_MESSAGES:
        raise InvalidInput(f"input must be text, or a list of at most {MAX_MESSAGES:,} items")
    runs: list[tuple[str, list[Part]]] = []
    for item in items:
        role, parts = _item(item)
        if role == "assistant" and runs and runs[-1][0] == role:
            runs[-1][1].extend(parts)
        elif parts or role != "assistant":
            runs.append((role, parts))
    return [Message(role, tuple(parts)) for role, parts in runs]


def _item(item: object) -> tuple[str, list[Part]]:
    match item:
        case {"role": "user" | "assistant" | "system" | "developer" as role, "content": content}:
            return "system" if role == "developer" else role, _parts(content)
        case {"type": "reasoning", **others}:
            thought = Message(
                "assistant", tuple(_parts(others.get("content") or others.get("summary") or []))
            ).text
            return "assistant", [Thinking(thought)] if thought else []
        case {
            "type": "function_call",
            "call_id": str(call_id),
            "name": str(name),
            "arguments": str(arguments),
            **others,
        }:
            return "assistant", [ToolCall(call_id, full_name(others.get("namespace"), name), arguments)]
        case {
            "type": "custom_tool_call",
            "call_id": str(call_id),
            "name": str(name),
            "input": str(text),
            **others,
        }:
            return "assistant", [
                ToolCall(call_id, full_name(others.get("namespace"), name), spelt({"input": text}))
            ]
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": str(call_id),
            "output": output,
        }:
            result = Message("tool", tuple(_parts(output)))
            return "tool", [ToolResult(call_id, result.text), *result.find(Media)]
        case {"type": "item_reference"}:
            raise Unsupported(
                "input", "an item_reference; send the item itself, as clients do with store: false"
            )
        case {"type": str(kind)} if not kind.startswith(("message", "function_call", "custom_tool_call")):
            return "assistant", [Media(kind, {})]  # Such as the record of a search that another server ran.
    given = item.get("type") if isinstance(item, dict) else type(item).__name__
    raise InvalidInput(f"an input item of type {given!r:.40} lacks a field")


def _parts(content: object) -> list[Part]:
    if isinstance(content, str):
        return [Text(content)]
    parts: list[Part] = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                parts.append(Text(text))
            case {"type": "input_image", "image_url": str(url)}:
                parts.append(Media("image_url", {"url": url}))
            case {"type": "input_file", "file_data": str(data), **others}:
                parts.append(Media("file", {"filename": others.get("filename"), "file_data": data}))
            case {"type": "input_file" | "input_image" | "input_audio" as unread, **others}:
                parts += [Text(f"Title: {others['filename']}")] if others.get("filename") else []
                parts.append(Media("file" if unread == "input_file" else unread, {}))
            case _:
                kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise InvalidInput(f"a part of type {kind!r:.40} in an item's content cannot be read")
    return parts
