"""The answers of OpenAI's responses: a reply as output items, and the events that stream them."""

import itertools
from typing import Any

from sessionstore.conversation.events import Delta, Event, Logprob, ThinkingDelta, ToolCallDelta
from sessionstore.conversation.messages import Message, Part, Text, Thinking, ToolCall
from sessionstore.conversation.tools import full_name, parsed_arguments
from sessionstore.runtime.requests import Reply
from sessionstore.server.dialects import openai_forms as forms
from sessionstore.server.errors import Refusal
from sessionstore.server.replies import cache_object, named

Fields = dict[str, Any]

# For each type of item: how its id begins, what its events are called, and the field that has its text.
_KINDS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
_CUT = ("length", "cancelled")
_INCOMPLETE: Fields = {"status": "incomplete"}


def from_stored(fields: Fields, reply: Fields) -> Fields:
    cache = reply["cache"]
    usage = _usage(
        cache["cached_tokens"] + cache["computed_tokens"],
        cache["cached_tokens"],
        reply.get("completion_tokens", 0),
        max(0, cache["computed_tokens"] - 1),
    )
    return _finished(
        fields, _output(fields, Message.from_json(reply), []), reply.get("finish_reason"), usage, cache
    )


class ResponseAnswer:
    def __init__(self, fields: Fields, *, streams: bool) -> None:
        self.streams = streams
        self._fields, self._numbers = fields, itertools.count()
        self._done: list[Fields] = []
        self._deltas: list[Delta] = []
        """Those of the item that is open."""
        self._open: Fields = {}
        self._logprobs: list[Fields] = []
        self._sent_logprobs = 0

    def whole(self, events: list[Event], reply: Reply) -> Fields:
        logprobs = [forms.logprob(event) for event in events if isinstance(event, Logprob)]
        return self._response(_output(self._fields, reply.message, logprobs), reply)

    def opening(self) -> list[object]:
        return [self._event("created", response=self._under_way()), self.keep_alive()]

    def keep_alive(self) -> object:
        """The list of tools is long, and the first event has it."""
        return self._event("in_progress", response=self._under_way() | {"tools": [], "instructions": None})

    def items(self, event: Event | Reply | Refusal) -> list[object]:
        if isinstance(event, Logprob):
            self._logprobs.append(forms.logprob(event))
        elif isinstance(event, Delta):
            return self._go_on(event)
        elif isinstance(event, Refusal):
            failed = self._under_way() | {
                "status": "failed",
                "error": {"code": event.code, "message": str(event)},
            }
            return [self._event("failed", response=failed)]
        elif isinstance(event, Reply):
            closing = self._close_item(is_cut=event.result.finish_reason in _CUT)
            response = self._response(self._done, event)
            return [*closing, self._event(response["status"], response=response)]
        return []

    def _under_way(self) -> Fields:
        return self._fields | {
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
        }

    def _response(self, output: list[Fields], reply: Reply) -> Fields:
        result = reply.result
        usage = _usage(
            result.prompt_tokens, result.cached_tokens, reply.completion_tokens, reply.written_tokens
        )
        return _finished(self._fields, output, result.finish_reason, usage, cache_object(reply))

    def _go_on(self, delta: Delta) -> list[object]:
        found: list[object] = []
        if not self._deltas or _stream_of(delta) != _stream_of(self._deltas[0]):
            found = self._close_item()
            part: Part = Thinking("") if isinstance(delta, ThinkingDelta) else Text("")
            if isinstance(delta, ToolCallDelta):
                part = ToolCall(delta.id, delta.name, "")
            self._open = item = _item(self._fields, len(self._done), part, [])
            begun: Fields = item | {"status": "in_progress"} | ({"content": []} if "content" in item else {})
            found.append(self._event("output_item.added", output_index=len(self._done), item=begun))
            found += [self._in_item("content_part.added", part=empty) for empty in item.get("content", ())]
        self._deltas.append(delta)
        kind = self._open["type"]
        if delta.text and kind != "custom_tool_call":  # Its input is known once the JSON around it is whole.
            extra = {"logprobs": self._logprobs[self._sent_logprobs :]} if kind == "message" else {}
            self._sent_logprobs = len(self._logprobs)
            found.append(self._in_item(f"{_KINDS[kind][1]}.delta", delta=delta.text, **extra))
        return found

    def _close_item(self, *, is_cut: bool = False) -> list[object]:
        if not self._deltas:
            return []
        (part,) = _said(Message.from_deltas(self._deltas))
        item = _item(self._fields, len(self._done), part, self._logprobs) | (_INCOMPLETE if is_cut else {})
        _, events, field = _KINDS[item["type"]]
        holder = item["content"][0] if "content" in item else item
        found = [self._in_item(f"{events}.delta", delta=item["input"])] if "input" in item else []
        ending = {name: holder[name] for name in (field, "name", "logprobs") if name in holder}
        found.append(self._in_item(f"{events}.done", **ending))
        found += [self._in_item("content_part.done", part=whole) for whole in item.get("content", ())]
        found.append(self._event("output_item.done", output_index=len(self._done), item=item))
        self._done.append(item)
        self._deltas, self._logprobs, self._sent_logprobs = [], self._logprobs[self._sent_logprobs :], 0
        return found

    def _in_item(self, name: str, /, **fields: Any) -> object:
        place = {"content_index": 0} if "content" in self._open else {}
        return self._event(name, item_id=self._open["id"], output_index=len(self._done), **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> object:
        return named({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})


def _stream_of(delta: Delta) -> object:
    return delta.index if isinstance(delta, ToolCallDelta) else type(delta)


def _said(message: Message) -> list[Part]:
    return [part for part in message.parts if part != Text("")]


def _output(fields: Fields, message: Message, logprobs: list[Fields]) -> list[Fields]:
    return [_item(fields, number, part, logprobs) for number, part in enumerate(_said(message))]


def _item(fields: Fields, number: int, part: Part, logprobs: list[Fields]) -> Fields:
    item: Fields
    if isinstance(part, ToolCall):
        item = {"call_id": part.id, **_call(fields["tools"], part)}
    elif isinstance(part, Thinking):
        item = {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": part.text}],
        }
    else:
        assert isinstance(part, Text)
        content = {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprobs}
        item = {"type": "message", "role": "assistant", "content": [content]}
    own = fields["id"].partition("_")[2]
    return {"id": f"{_KINDS[item['type']][0]}_{own}{number}", **item, "status": "completed"}


def _call(tools: list[Fields], call: ToolCall) -> Fields:
    """In the terms of the tool as the client gave it."""
    found: Fields = {"type": "function_call", "name": call.name, "arguments": call.arguments}
    for outer in tools:
        namespace = outer.get("name") if outer.get("type") == "namespace" else None
        for tool in outer.get("tools", ()) if namespace else [outer]:
            if full_name(namespace, tool.get("name", "")) == call.name:
                if tool.get("type") == "custom":
                    found = {
                        "type": "custom_tool_call",
                        "input": str(parsed_arguments(call.arguments).get("input", "")),
                    }
                return found | {"name": tool["name"]} | ({"namespace": namespace} if namespace else {})
    return found


def _finished(
    fields: Fields, output: list[Fields], reason: str | None, usage: Fields, cache: Fields
) -> Fields:
    """A client must not run a call that was cut off, so the last item says so too."""
    if is_cut := reason in _CUT:
        output = [*output[:-1], *(item | _INCOMPLETE for item in output[-1:])]
    return fields | {
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "error": None,
        "output": output,
        "usage": usage,
        "cache": cache,
    }


def _usage(prompt: int, cached: int, output: int, written: int) -> Fields:
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": prompt + output,
    }
