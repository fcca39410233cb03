"""How tool calls are spelt in a reply, and a parser that reads them while the reply comes in pieces."""

import contextlib
import re
import secrets
import string
from collections.abc import Callable, Generator, Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from sessionstore.conversation.events import Delta, TextDelta, ToolCallDelta
from sessionstore.conversation.tools import Tool, Toolset, parsed_literal, spelt, type_of

ANY_ID = "\0" * 9
"""Stands for a call's id in a format. Mistral's templates refuse any id but one of nine letters and digits."""
ANY_NUMBER = "\1"
"""Stands for a call's number."""

_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")

Outcome = TypeVar("Outcome")
_Steps: TypeAlias = Generator[None, None, Outcome]
"""A part of the parser. It yields whenever it needs more text."""


class Ending(NamedTuple):
    """What follows a call, up to the next call's name or to the end of the reply."""

    next_call: str | None
    """None if the template takes only one call."""
    closing: str


@dataclass(frozen=True)
class CallFormat:
    """The text around the parts of a call, whose arguments are one JSON object."""

    opening: str
    before_arguments: str
    ending: Ending

    @property
    def marker(self) -> str:
        """The tag that announces calls. Empty if they are bare JSON."""
        found = _TAG.match(self.opening.lstrip())
        return found[0] if found else ""

    @property
    def text(self) -> str:
        """All that it has, to tell which control tokens are part of it."""
        return str(astuple(self))

    def spell(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        written = (name + self.before_arguments + self._spell(arguments) for name, arguments in calls)
        text = self.opening + (self.ending.next_call or "").join(written) + self.ending.closing
        return text.replace(ANY_ID, "a" * len(ANY_ID)).replace(ANY_NUMBER, "0")

    def _spell(self, arguments: dict[str, Any]) -> str:
        return spelt(arguments)


@dataclass(frozen=True)
class KeyedFormat(CallFormat):
    """Its arguments come one by one: each between tags with its strings bare, or as in Python with them quoted."""

    before_value: str
    before_text: str
    """It takes the place of `before_value` for a string. If the two differ, they tell a value's type."""
    after_value: str
    """The tag that ends a value, if there is one."""
    between_arguments: str
    quote: str
    """If it is a tag, as Gemma 4's is, a string has no escapes, and the keys inside a value are bare too."""
    true: str
    bare_ending: Ending
    """What follows the name of a call that has no arguments."""

    @property
    def tells_types(self) -> bool:
        return self.before_text != self.before_value

    @property
    def has_quoting_tag(self) -> bool:
        return len(self.quote) > 1

    def _spell(self, arguments: dict[str, Any]) -> str:
        def written(value: Any) -> str:
            if isinstance(value, str) and self.quote != '"':
                return self.before_text + self.quote + value + self.quote
            return self.before_value + (
                str(value) if isinstance(value, bool) and self.true.istitle() else spelt(value)
            )

        return self.between_arguments.join(
            key + written(value) + self.after_value for key, value in arguments.items()
        )


HERMES = CallFormat(
    '<tool_call>\n{"name": "',
    '", "arguments": ',
    Ending('}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"),
)
"""The format that most models know, and so the one for a template that has none."""
PYTHON = KeyedFormat(
    "<|tool_call_start|>[",
    "(",
    Ending("), ", ")]<|tool_call_end|>"),
    "=",
    "=",
    "",
    ", ",
    '"',
    "True",
    Ending("(), ", "()]<|tool_call_end|>"),
)
"""LFM2's. Its first templates list the tools, and expect the calls in a message's text."""
_GRANITE = CallFormat('<|tool_call|>[{"name": "', '", "arguments": ', Ending('}, {"name": "', "}]"))
UNPRINTED_FORMATS = (HERMES, PYTHON, _GRANITE)
"""Those of the models whose templates list tools, but print no calls."""


def new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in ANY_ID)


class _Ended(Exception):
    """The reply has no more text."""


class CallParser:
    """Whatever the format, a call's arguments are passed on as JSON. Spaces around its fixed text do not matter."""

    def __init__(self, form: CallFormat, toolset: Toolset) -> None:
        self._form, self._parallel = form, toolset.parallel
        self._tools = {tool.name: tool for tool in toolset.callable}
        self._held, self._is_final = "", False
        self._found: list[Delta] = []
        self._steps = self._reply()
        self.calls = 0
        self.announced: str | None = None
        """The text that began the calls, with all that had come by then."""
        self._is_past_calls = False

    @property
    def rest(self) -> str | None:
        """What follows the calls. It is None until they are whole."""
        return self._held if self._is_past_calls else None

    def push(self, deltas: Sequence[Delta], *, final: bool = False) -> list[Delta]:
        """Text that may be the start of a call is held back. Thinking passes as it is."""
        self._found = [delta for delta in deltas if not isinstance(delta, TextDelta)]
        self._held += "".join(delta.text for delta in deltas if isinstance(delta, TextDelta))
        self._is_final = final
        with contextlib.suppress(_Ended):
            next(self._steps, None)
        return self._found

    def _reply(self) -> _Steps[None]:
        form = self._form
        # Bare JSON is a call only if it names a tool.
        bare = [form.opening.lstrip() + name + form.before_arguments[:1] for name in self._tools]
        spaces, has_said = "", False

        def say(text: str) -> None:
            """Spaces before a call belong to the template, so they wait until more text follows."""
            nonlocal spaces, has_said
            text = spaces + text
            spaces = text[len(text.rstrip()) :]
            if text.strip():
                self._found.append(TextDelta(text.rstrip()))
                has_said = True

        try:
            while True:
                marker = yield from self._until([form.marker] if form.marker else bare, say)
                self.announced = self._held = marker + self._held
                if (yield from self._skip([form.opening])):
                    break
                self._held = self._held.removeprefix(marker)
                say(marker)
        except _Ended:
            say(self._held)
            self._found += [TextDelta(spaces)] if spaces else []
            return
        # One newline will be put before these calls. With the rest, the next prompt spells the reply as it was written.
        if has_said and form in UNPRINTED_FORMATS and (further := spaces.removesuffix("\n")):
            self._found.append(TextDelta(further))
        while (yield from self._call()) and self._parallel:
            pass
        if not isinstance(form, KeyedFormat):
            yield from self._skip([form.ending.closing])
        self._is_past_calls = True

    def _call(self) -> _Steps[bool]:
        """Read from a name on. True if another call follows."""
        form = self._form
        followers = [form.before_arguments, *(form.bare_ending if isinstance(form, KeyedFormat) else ())]
        letters: list[str] = []
        follower = yield from self._until([text[0] for text in followers if text], letters.append)
        self._held, name = follower + self._held, "".join(letters).strip()
        self._found.append(ToolCallDelta("", self.calls, new_id(), name))
        self.calls += 1
        if isinstance(form, KeyedFormat):
            return (yield from self._keyed_arguments(form, self._tools.get(name) or Tool(name, "", {})))
        if (yield from self._skip([form.before_arguments])):
            yield from self._literal(self._write)
        else:
            self._write("{}")
        return bool((yield from self._skip([form.ending.next_call])))

    def _keyed_arguments(self, form: KeyedFormat, tool: Tool) -> _Steps[bool]:
        self._write("{")
        another, ending, comma = form.before_arguments, form.bare_ending, ""
        while (found := (yield from self._skip([*ending, another]))) == another:
            pieces: list[str] = []
            before = yield from self._until([form.before_value, form.before_text], pieces.append)
            key = "".join(pieces).strip()
            self._write(f"{comma}{spelt(key)}: ")
            told_types = {"string"} if before == form.before_text else set()
            yield from self._value(form, told_types if form.tells_types else tool.types_of(key))
            another, ending, comma = form.between_arguments, form.ending, ", "
        self._write("}")
        return found is not None and found == ending.next_call

    def _value(self, form: KeyedFormat, types: set[str]) -> _Steps[None]:
        """Between tags, only the schema tells the number 5 from the text 5."""
        pieces: list[str] = []
        if form.quote:
            yield from (
                self._tagged(form.quote, pieces.append)
                if form.has_quoting_tag
                else self._literal(pieces.append)
            )
            self._write(spelt(parsed_literal("".join(pieces))))
        elif types == {"string"}:
            self._write('"')
            yield from self._until([form.after_value], lambda text: self._write(spelt(text)[1:-1]))
            self._write('"')
        else:
            yield from self._until([form.after_value], pieces.append)
            value = parsed_literal(text := "".join(pieces))
            is_allowed = type_of(value) in types or (type_of(value) == "integer" and "number" in types)
            is_text = isinstance(value, str) or ("string" in types and not is_allowed)
            self._write(spelt(text if is_text else value))

    def _write(self, arguments: str) -> None:
        if arguments:
            self._found.append(ToolCallDelta(arguments, self.calls - 1))

    # Reading

    def _more(self) -> _Steps[None]:
        if self._is_final:
            raise _Ended
        yield

    def _until(self, marks: Sequence[str], take: Callable[[str], object]) -> _Steps[str]:
        """Hand over the text before the first of these marks, and return that mark."""
        while not (found := [(self._held.index(mark), mark) for mark in marks if mark in self._held]):
            tail = range(max(0, len(self._held) - max(map(len, marks))), len(self._held) + 1)
            safe = next(at for at in tail if any(mark.startswith(self._held[at:]) for mark in marks))
            take(self._held[:safe])
            self._held = self._held[safe:]
            yield from self._more()
        at, mark = min(found)
        take(self._held[:at])
        self._held = self._held[at + len(mark) :]
        return mark

    def _skip(self, options: Sequence[str | None]) -> _Steps[str | None]:
        """Pass over the longest of these texts that comes next, and return it. None if none does."""
        for option in sorted(filter(None, options), key=lambda text: -len("".join(text.split()))):
            at = 0
            for wanted in "".join(option.split()):
                passed = string.digits if wanted == ANY_NUMBER else None
                while not (rest := self._held[at:].lstrip(passed)) and not self._is_final:
                    yield
                if not rest or wanted not in (rest[0], ANY_ID[0], ANY_NUMBER):
                    break
                at = len(self._held) - len(rest) + (wanted != ANY_NUMBER)
            else:
                self._held = self._held[at:]
                return option
        return None

    def _literal(self, take: Callable[[str], object]) -> _Steps[None]:
        """Hand over one value of JSON or Python. It ends at a comma or a bracket that is not its own."""
        while not self._held.strip():
            yield from self._more()
        self._held = self._held.lstrip()
        depth, quote, is_escaped = 0, "", False
        while True:
            for at, char in enumerate(self._held):
                if quote:
                    quote = "" if char == quote and not is_escaped else quote
                    is_escaped = char == "\\" and not is_escaped
                elif char in "\"'":
                    quote = char
                elif char in "{[":
                    depth += 1
                elif (char in "}]" and (depth := depth - 1) <= 0) or (char in ",)" and not depth):
                    end = at + 1 if char in "}]" and depth == 0 else at
                    take(self._held[:end])
                    self._held = self._held[end:]
                    return
            take(self._held)
            self._held = ""
            yield from self._more()

    def _tagged(self, quote: str, take: Callable[[str], object]) -> _Steps[None]:
        """Hand over, as JSON, one value whose strings lie between two tags."""
        depth = 0
        while True:
            pieces: list[str] = []
            mark = yield from self._until([quote, *"{}[],:"], pieces.append)
            if word := "".join(pieces).strip():
                take(spelt(word if mark == ":" else parsed_literal(word)))
            if mark == quote:
                take('"')
                yield from self._until([quote], lambda text: take(spelt(text)[1:-1]))
                take('"')
            elif mark in ",}]" and not depth:
                self._held = mark + self._held
                return
            else:
                depth += (mark in "{[") - (mark in "}]")
                take(mark)
