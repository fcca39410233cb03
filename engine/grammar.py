"""Write what a reply may say as a grammar, in the Lark dialect that llguidance compiles."""

import json
from collections.abc import Callable, Sequence

from sessionstore.chat import thinking
from sessionstore.chat.calls import ANY_ID, CallFormat, Ending, KeyedFormat
from sessionstore.chat.tools import Schema, Tool, Toolset
from sessionstore.errors import InvalidInput

# JSON gets the spelling that a template gives it, so that a reply's tokens are also those of the next prompt.
_JSON_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "coerce_one_of": True,
}
_REFERENCE = '"$ref"'
_MOST_CHARS = 2**22  # Each argument that refers to definitions needs its own copy of them.
_ANY_CHARACTER = "(?s:.)"
_NEWLINES = "/\\n{1,2}/?"

Pieces = Callable[[str], Sequence[str | int]]
"""Splits a text into plain text and the ids of the tokens that no plain text stands for."""


class Grammar:
    def __init__(self, pieces: Pieces, *, lenient: bool = False) -> None:
        """With `lenient`, a schema's keywords that llguidance cannot enforce are passed over."""
        self._pieces, self._lenient = pieces, lenient
        self._rules: list[str] = []
        self._chars = 0

    def finished(
        self, alternatives: Sequence[str], *, in_thought: bool = False, may_think: bool = False
    ) -> str:
        """The reply is one of the alternatives. Thinking comes before it, and is free."""
        thought = ""
        if in_thought or may_think:
            thought = f"{self._text_up_to(thinking.CLOSE)} {_NEWLINES}"
            thought = thought if in_thought else f"({self._literal(thinking.OPEN)} {thought})?"
        return "\n".join([f"start: {thought} ({' | '.join(alternatives)})", *self._rules])

    def json(self, schema: Schema) -> str:
        options = _JSON_OPTIONS | {"lenient": self._lenient}
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def calls(self, form: CallFormat, toolset: Toolset) -> str:
        call = self._rule("")
        number = len(self._rules) - 1

        def ending(ending: Ending) -> str:
            closing = self._literal(ending.closing)
            if not toolset.parallel or ending.next_call is None:
                return closing
            return self._rule(f"{closing} | {self._literal(ending.next_call)} {call}")

        end = ending(form.ending)
        if isinstance(form, KeyedFormat):
            bare_end = ending(form.bare_ending)
            rests = [self._keyed_arguments(form, tool, end, bare_end) for tool in toolset.callable]
        else:
            before = self._literal(form.before_arguments)
            rests = [f"{before} {self.json(tool.arguments_schema)} {end}" for tool in toolset.callable]
        named = (
            f"{json.dumps(tool.name)} {rest}" for tool, rest in zip(toolset.callable, rests, strict=True)
        )
        self._rules[number] += " | ".join(named)
        opening = form.opening.lstrip()
        return f"{_NEWLINES if opening != form.opening else ''} {self._literal(opening)} {call}"

    def _keyed_arguments(self, form: KeyedFormat, tool: Tool, end: str, bare_end: str) -> str:
        """They come in the schema's order. It is built from the last: `first` has no argument before it, `rest` has."""
        if "properties" not in tool.root:
            argument = self._rule(
                f"/[\\w.-]+/ {self._literal(form.before_value)} {self._value(form, tool, '')}"
            )
            others = f"({self._literal(form.between_arguments)} {argument})*"
            return self._rule(
                f"{bare_end} | {self._literal(form.before_arguments)} {argument} {others} {end}"
            )
        required = tool.root.get("required")
        first, rest = bare_end, end
        for key in reversed(tool.properties):
            argument = self._rule(
                f"{self._literal(key + form.before_value)} {self._value(form, tool, key)} {rest}"
            )
            is_optional = not isinstance(required, list) or key not in required
            first, rest = (
                self._rule(f"{self._literal(before)} {argument}" + (f" | {without}" if is_optional else ""))
                for before, without in ((form.before_arguments, first), (form.between_arguments, rest))
            )
        return first

    def _value(self, form: KeyedFormat, tool: Tool, key: str) -> str:
        schema, types, after = (
            tool.properties.get(key, {}),
            tool.types_of(key),
            self._literal(form.after_value),
        )
        choices, is_bare_or_single = tool.choices_of(key), form.quote != '"'
        if types == {"boolean"} and not choices:
            return f'("{form.true}" | "{"False" if form.true.istitle() else "false"}") {after}'
        if is_bare_or_single and choices and "string" in types:
            written = (
                form.quote + each + form.quote if isinstance(each, str) else json.dumps(each)
                for each in choices
            )
            return f"({' | '.join(map(self._literal, written))}) {after}"
        least, most = (schema.get(name) for name in ("minLength", "maxLength"))
        times = f"{{{least if isinstance(least, int) else 0},{most if isinstance(most, int) else ''}}}"
        if not form.quote and (not types or "string" in types):
            return self._text_up_to(form.after_value, times)
        if is_bare_or_single and types == {"string"}:
            return rf"/'([^'\\\x00-\x1f]|\\[nrt'\\]){times}'/"
        shared = {name: tool.parameters[name] for name in ("$defs", "definitions") if name in tool.parameters}
        return f"{self.json(shared | schema if _REFERENCE in json.dumps(schema) else schema)} {after}"

    def _text_up_to(self, end: str, times: str = "*") -> str:
        if any(isinstance(piece, int) for piece in self._pieces(end)):
            return f"/{_ANY_CHARACTER}{times}/ {self._literal(end)}"
        return self._rule(f"/{_ANY_CHARACTER}{times}/ {json.dumps(end, ensure_ascii=False)}", "[lazy]")

    def _literal(self, text: str) -> str:
        def plain(part: str) -> str:
            spelt = (
                f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece, ensure_ascii=False)
                for piece in self._pieces(part)
            )
            return " ".join(spelt)

        return f" /[A-Za-z0-9]{{{len(ANY_ID)}}}/ ".join(map(plain, text.split(ANY_ID))) or '""'

    def _rule(self, body: str, options: str = "") -> str:
        self._chars += len(body)
        if self._chars > _MOST_CHARS:
            raise InvalidInput(
                f"the schemas make a grammar of more than the limit of {_MOST_CHARS:,} characters"
            )
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name
