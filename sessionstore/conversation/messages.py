"""Messages and their parts, and the JSON form in which the store keeps them and chat templates read them."""

import contextlib
import datetime
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias, TypeVar

from sessionstore.common.checks import MAX_NAME_CHARS
from sessionstore.common.text import with_plain_lines
from sessionstore.conversation import thinking
from sessionstore.conversation.events import Delta, TextDelta, ThinkingDelta, ToolCallDelta
from sessionstore.errors import InvalidInput
from sessionstore.store.transcript import positions, without_positions


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Thinking:
    text: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON, as the model wrote it."""


@dataclass(frozen=True)
class ToolResult:
    call_id: str
    text: str


@dataclass(frozen=True)
class Media:
    """An image, a sound, a file, or whatever else is not text."""

    kind: str
    source: dict[str, Any]


@dataclass(frozen=True)
class Document:
    name: str
    text: str

    @classmethod
    def of(cls, name: str, text: str) -> Self:
        plain = re.sub(r"\A\s*\n", "", with_plain_lines(text).rstrip())
        return cls(" ".join(name.encode(errors="replace").decode().split())[:MAX_NAME_CHARS], plain)

    @property
    def rendered(self) -> str:
        """Its name comes last, so that the same text under another name is still a hit."""
        named = f"The document above is {self.name}.\n" if self.name else ""
        return f"<document>\n{self.text}\n</document>\n{named}"

    def to_json(self) -> dict[str, Any]:
        return {"type": "document", "name": self.name, "text": self.text}


Part: TypeAlias = Text | Thinking | ToolCall | ToolResult | Media | Document
Kind = TypeVar("Kind")

_NEW_DAY = "new_day"


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    start: int | None = None
    """The position in the session's ids where its own words begin."""
    end: int | None = None
    """The position after the control token that closes it."""
    new_day: datetime.date | None = None
    """The date, if this is the session's first message on a later day than it began."""
    source: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The JSON that it was read from. That is what is stored again, so no key of another program is lost."""

    @classmethod
    def of(cls, role: str, text: str) -> Self:
        return cls(role, (Text(text),))

    @classmethod
    def from_deltas(cls, deltas: Sequence[Delta]) -> Self:
        thought, text = (
            "".join(delta.text for delta in deltas if isinstance(delta, kind))
            for kind in (ThinkingDelta, TextDelta)
        )
        calls: dict[int, ToolCall] = {}
        for delta in deltas:
            if isinstance(delta, ToolCallDelta):
                call = calls.get(delta.index, ToolCall("", "", ""))
                calls[delta.index] = ToolCall(
                    delta.id or call.id, call.name + delta.name, call.arguments + delta.text
                )
        return cls("assistant", (*([Thinking(thought)] if thought else []), Text(text), *calls.values()))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        role, thought, content = fields["role"], fields.get("reasoning_content"), fields.get("content") or ""
        if role == "assistant" and isinstance(content, str) and content and not thought:
            thought, content = thinking.split(fields)
        parts: list[Part] = [Thinking(thought)] if thought and isinstance(thought, str) else []
        for part in _content_parts(content):
            if role == "tool" and isinstance(part, Text):
                parts.append(ToolResult(str(fields.get("tool_call_id", "")), part.text))
            else:
                parts.append(part)
        parts += _tool_calls(fields.get("tool_calls") or [])
        source, new_day = without_positions(fields), None
        with contextlib.suppress(TypeError, ValueError):
            new_day = datetime.date.fromisoformat(source.get(_NEW_DAY, ""))
            del source[_NEW_DAY]
        return cls(role, tuple(parts), *positions(fields), new_day, source)

    def find(self, kind: type[Kind]) -> list[Kind]:
        return [part for part in self.parts if isinstance(part, kind)]

    @property
    def text(self) -> str:
        """What it says, without its thinking and its documents."""
        return "\n".join(part.text for part in self.parts if isinstance(part, Text | ToolResult))

    @property
    def has_attachments(self) -> bool:
        return any(isinstance(part, Media | Document) for part in self.parts)

    @property
    def call_id(self) -> str:
        """Of the call whose result it is."""
        return next(
            (result.call_id for result in self.find(ToolResult)), str(self.source.get("tool_call_id", ""))
        )

    def to_json(self) -> dict[str, Any]:
        """As the store keeps it."""
        notes = {"start": self.start, "end": self.end, _NEW_DAY: self.new_day and self.new_day.isoformat()}
        return (self.source or self.plain()) | {key: note for key, note in notes.items() if note is not None}

    def for_template(self) -> dict[str, Any]:
        """Documents come first. A finished thought stays as written, since each template has its own way to drop it."""
        if documents := [Text(document.rendered) for document in self.find(Document)]:
            others = [part for part in self.parts if not isinstance(part, Document)]
            return replace(self, parts=(*documents, *others)).for_template()
        fields, written = self.plain(), self.source.get("content")
        if (
            isinstance(written, str)
            and thinking.CLOSE in written
            and thinking.CLOSED_BY not in self.source
            and not self.source.get("reasoning_content")
        ):
            fields.pop("reasoning_content", None)
            fields["content"] = written
        return fields

    def plain(self) -> dict[str, Any]:
        """Its parts as JSON, with none of the store's notes."""
        fields: dict[str, Any] = {"role": self.role, "content": self.text}
        if self.has_attachments:
            shown = (part for part in self.parts if not isinstance(part, Thinking | ToolCall))
            fields["content"] = list(map(_content_json, shown))
        for part in self.parts:
            if isinstance(part, Thinking):
                fields["reasoning_content"] = part.text
            elif isinstance(part, ToolCall):
                function = {"name": part.name, "arguments": part.arguments}
                fields.setdefault("tool_calls", []).append(
                    {"id": part.id, "type": "function", "function": function}
                )
        if self.role == "tool":
            fields["tool_call_id"] = self.call_id
        if isinstance(self.source.get("name"), str):
            fields["name"] = self.source["name"]
        return fields


def with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Most templates print no ids, so a model pairs results with calls by their order."""
    ordered: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        calls = ordered[-1].find(ToolCall) if ordered and are_results else []
        places = {call.id: number for number, call in enumerate(calls)}
        ordered += sorted(run, key=lambda result: places.get(result.call_id, len(calls)))
    return ordered


def without_billing_line(system: str) -> str:
    """Claude Code opens its system prompt with a line that changes with every request, and tells a model nothing."""
    return re.sub(r"\A\s*x-anthropic-billing-header:.*\n*", "", system)


def _content_json(part: Text | ToolResult | Media | Document) -> dict[str, Any]:
    if isinstance(part, Media):
        return {"type": part.kind, part.kind: part.source}
    return part.to_json() if isinstance(part, Document) else {"type": "text", "text": part.text}


def _content_parts(content: object) -> list[Part]:
    if isinstance(content, str):
        return [Text(content)]
    if not isinstance(content, list):
        raise InvalidInput(
            f"a message's content must be text or a list of parts, not {type(content).__name__}"
        )
    parts: list[Part] = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                parts.append(Text(text))
            case {"type": "document", "text": str(text)}:
                parts.append(Document.of(str(part.get("name") or ""), text))
            case {"type": str(kind)} if kind != "text" and isinstance(part.get(kind), dict):
                parts.append(Media(kind, part[kind]))
            case _:
                name = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise InvalidInput(f"a part of type {name!r:.40} in a message's content cannot be read")
    return parts


def _tool_calls(listed: object) -> list[ToolCall]:
    calls = []
    for call in listed if isinstance(listed, list) else [None]:
        match call:
            case {"function": {"name": str(name)} as function, **others}:
                arguments = function.get("arguments", "{}")
                text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                calls.append(ToolCall(str(others.get("id", "")), name, text))
            case {"custom": {"name": str(name), "input": str(given)}, **others}:
                calls.append(ToolCall(str(others.get("id", "")), name, json.dumps({"input": given})))
            case _:
                raise InvalidInput("tool_calls must be a list, in which each call has a function with a name")
    return calls
