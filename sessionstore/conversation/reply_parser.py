"""Read the thinking and the text that a model writes, for its stop strings and for calls wherever it has put them."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from sessionstore.common import checks
from sessionstore.conversation.calls import CallFormat, CallParser, new_id
from sessionstore.conversation.events import Delta, TextDelta, ThinkingDelta, ToolCallDelta
from sessionstore.conversation.tools import Toolset, parsed_arguments, spelt

_FENCE = re.compile(r"\A```\w*|```\Z")


class ReplyParser:
    """What is meant for the answer, such as a stop string or a call's tag, does nothing inside a thought."""

    def __init__(
        self, stops: Sequence[str], toolset: Toolset, form: CallFormat | None, *, is_parsed: bool = False
    ) -> None:
        """`form` is None if no tool may be called. With `is_parsed`, the answer's calls come as such already."""
        self.stops = StopFinder(stops)
        self.calls = CallParser(form, toolset) if form and not is_parsed else None
        self.has_calls = False
        self._parallel = toolset.parallel
        self._thought = _ThoughtCalls(form, toolset) if form else None
        self._bare = _BareCalls(toolset) if form else None

    @property
    def has_ended(self) -> bool:
        """What a model writes after its calls can only be results that it has made up."""
        return bool(self.stops.found or (self.calls and (self.calls.rest or "").strip()))

    def push(self, deltas: Sequence[Delta]) -> list[Delta]:
        found: list[Delta] = []
        for delta in deltas:
            if self.stops.found:
                break
            if isinstance(delta, ThinkingDelta):
                found += self._thought.push(delta.text) if self._thought else [delta]
            elif isinstance(delta, TextDelta):
                found += self._answer([TextDelta(self.stops.push(delta.text))])
            else:
                found += self._answer([TextDelta(self.stops.push("", final=True)), delta])
        return [delta for delta in found if delta.text or isinstance(delta, ToolCallDelta)]

    def finish(self, *, is_whole: bool) -> list[Delta]:
        """Only a reply that `is_whole`, which the model has ended, shows that it was nothing but a call."""
        found = self._answer([TextDelta(self.stops.push("", final=True))], final=True)
        if self._thought:
            found += self._counted(self._thought.finish(is_whole=is_whole))
        if self._bare:
            found += self._counted(self._bare.finish(is_whole=is_whole))
        return [delta for delta in found if delta.text or isinstance(delta, ToolCallDelta)]

    def _answer(self, deltas: list[Delta], *, final: bool = False) -> list[Delta]:
        found: list[Delta] = []
        for delta in self.calls.push(deltas, final=final) if self.calls else deltas:
            is_call = isinstance(delta, ToolCallDelta)
            self.has_calls |= is_call
            if self._thought and (is_call or delta.text.strip()):
                found, self._thought = found + self._thought.finish(is_whole=False), None
            if self._bare and not is_call and self._bare.holds(delta.text):
                continue
            if self._bare:
                found, self._bare = found + self._bare.finish(is_whole=False), None
            found.append(delta)
        return found

    def _counted(self, deltas: list[Delta]) -> list[Delta]:
        self.has_calls |= any(isinstance(delta, ToolCallDelta) for delta in deltas)
        return [
            delta
            for delta in deltas
            if self._parallel or not (isinstance(delta, ToolCallDelta) and delta.index)
        ]


class StopFinder:
    """Finds a stop string in a text that comes in pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found: str | None = None
        self.withheld = 0
        """How many of the characters so far it has not given back."""

    def push(self, new: str, *, final: bool = False) -> str:
        """The text before any stop string. What may yet turn out to be one is held back."""
        released = "" if self.found else self._released(self._held + new, final=final)
        self.withheld += len(new) - len(released)
        return released

    def _released(self, text: str, *, final: bool) -> str:
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            end, self.found = min(found)
            return text[:end]
        starts = range(0 if self._stops and not final else len(text), len(text))
        safe = next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self._held = text[safe:]
        return text[:safe]


class _ThoughtCalls:
    """Holds back the calls that a thought ends in. They count if no answer follows."""

    def __init__(self, form: CallFormat, toolset: Toolset) -> None:
        self._form, self._toolset = form, replace(toolset, parallel=True)
        self._start_again()

    def _start_again(self) -> None:
        self._parser, self._held, self._calls = (
            CallParser(self._form, self._toolset),
            "",
            list[ToolCallDelta](),
        )

    def push(self, text: str, *, final: bool = False) -> list[Delta]:
        self._held += text
        found = self._parser.push([TextDelta(text)], final=final)
        self._calls += [delta for delta in found if isinstance(delta, ToolCallDelta)]
        rest, held = self._parser.rest or "", self._held
        if rest.strip():  # The thought goes on, so it has only quoted a call.
            self._start_again()
            return [ThinkingDelta(held.removesuffix(rest)), *self.push(rest, final=final)]
        said = sum(len(delta.text) for delta in found if isinstance(delta, TextDelta))
        self._held = held[said:]
        return [ThinkingDelta(held[:said])]

    def finish(self, *, is_whole: bool) -> list[Delta]:
        found, offered = self.push("", final=True), {tool.name for tool in self._toolset.callable}
        are_offered = all(call.name in offered for call in self._calls if call.id)
        if is_whole and self._parser.rest is not None and are_offered:
            return [*found, *self._calls]
        return [*found, ThinkingDelta(self._held)]


class _BareCalls:
    """Holds back an answer while it may be nothing but calls without their tags, as JSON or as Python."""

    def __init__(self, toolset: Toolset) -> None:
        self._names = {tool.name for tool in toolset.callable}
        heads = ['{"arguments":', '{"parameters":']
        heads += [head for name in self._names for head in (f'{{"name":{spelt(name)}', f"{name}(")]
        leads = [fence + bracket for fence in ("", "```", "```json", "```python") for bracket in ("", "[")]
        heads += [head.replace('"', "'") for head in heads]
        self._openings = [lead + head.replace(" ", "") for lead in leads for head in heads]
        self._held = self._begun = ""

    def holds(self, text: str) -> bool:
        longest = max(map(len, self._openings), default=0)
        self._begun = (self._begun + "".join(text.split()))[:longest]
        self._openings = [each for each in self._openings if each.startswith(self._begun[: len(each)])]
        if self._openings:
            self._held += text
        return bool(self._openings)

    def finish(self, *, is_whole: bool) -> list[Delta]:
        calls = _calls_in(_FENCE.sub("", self._held.strip()).strip()) if is_whole else []
        if not calls or not self._names.issuperset(name for name, _ in calls):
            return [TextDelta(self._held)]
        return [
            ToolCallDelta(spelt(arguments), number, new_id(), name)
            for number, (name, arguments) in enumerate(calls)
        ]


def _calls_in(text: str) -> list[tuple[str, dict[str, Any]]]:
    """Empty unless the text is calls and nothing else."""
    for read in (_json_values, _python_values):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(map(_call_of, read(text)))
    return []


def _call_of(value: object) -> tuple[str, dict[str, Any]]:
    match value:
        case {"name": str(name), "arguments": dict(given)} | {"name": str(name), "parameters": dict(given)}:
            return name, parsed_arguments(checks.stored_json(given))
    raise ValueError


def _json_values(text: str) -> Iterator[object]:
    while text := text.lstrip(" \n,;"):
        value, end = json.JSONDecoder().raw_decode(text)
        text = text[end:]
        yield from value if isinstance(value, list) else [value]


def _python_values(text: str) -> Iterator[object]:
    """SmolLM3's template lists the tools as Python's dictionaries, and the model at times answers in kind."""
    for statement in ast.parse(text).body:
        if not isinstance(statement, ast.Expr):
            raise ValueError
        for node in statement.value.elts if isinstance(statement.value, ast.List) else [statement.value]:
            match node:
                case ast.Call(func=ast.Name(id=name), args=[], keywords=given) if all(
                    each.arg for each in given
                ):
                    yield {
                        "name": name,
                        "arguments": {each.arg: ast.literal_eval(each.value) for each in given},
                    }
                case _:
                    yield ast.literal_eval(node)
