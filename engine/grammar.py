"""Write what a reply may say as a grammar, in the Lark dialect that llguidance compiles."""

import json
from collections.abc import Callable, Sequence

from sessionstore.chat import thinking
from sessionstore.chat.calls import ANY_ID, CallFormat, Ending, KeyedFormat
from sessionstore.chat.shapes import Shape
from sessionstore.chat.tools import Schema, Tool, Toolset, choices_among, types_among
from sessionstore.engine import patterns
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
            rests = [
                self._rule(
                    " | ".join(
                        self._keyed_arguments(form, tool, shape, end, bare_end) for shape in tool.shapes
                    )
                )
                for tool in toolset.callable
            ]
        else:
            before = self._literal(form.before_arguments)
            rests = [f"{before} {self.json(tool.arguments_schema)} {end}" for tool in toolset.callable]
        named = (
            f"{json.dumps(tool.name)} {rest}" for tool, rest in zip(toolset.callable, rests, strict=True)
        )
        self._rules[number] += " | ".join(named)
        opening = form.opening.lstrip()
        return f"{_NEWLINES if opening != form.opening else ''} {self._literal(opening)} {call}"

    def _keyed_arguments(self, form: KeyedFormat, tool: Tool, shape: Shape, end: str, bare_end: str) -> str:
        """They come in the schema's order. It is built from the last: `first` has no argument before it, `rest` has."""
        if shape.is_open:
            argument = self._rule(
                f"/[\\w.-]+/ {self._literal(form.before_value)} {self._value(form, tool, {})}"
            )
            others = f"({self._literal(form.between_arguments)} {argument})*"
            return self._rule(
                f"{bare_end} | {self._literal(form.before_arguments)} {argument} {others} {end}"
            )
        first, rest = bare_end, end
        for key, schema in reversed(shape.properties.items()):
            argument = self._rule(
                f"{self._literal(key + form.before_value)} {self._value(form, tool, schema)} {rest}"
            )
            is_optional = key not in shape.required
            first, rest = (
                self._rule(f"{self._literal(before)} {argument}" + (f" | {without}" if is_optional else ""))
                for before, without in ((form.before_arguments, first), (form.between_arguments, rest))
            )
        return first

    def _value(self, form: KeyedFormat, tool: Tool, schema: Schema) -> str:
        options, after = tool.options_of(schema), self._literal(form.after_value)
        types, choices, is_bare_or_single = types_among(options), choices_among(options), form.quote != '"'
        if types == {"boolean"} and not choices:
            return f'("{form.true}" | "{"False" if form.true.istitle() else "false"}") {after}'
        if is_bare_or_single and choices and "string" in types:
            written = (
                form.quote + each + form.quote if isinstance(each, str) else json.dumps(each)
                for each in choices
            )
            return f"({' | '.join(map(self._literal, written))}) {after}"
        if not form.quote and (not types or "string" in types):
            return self._bare_value(form, tool, options)
        if is_bare_or_single and types == {"string"}:
            return self._rule(" | ".join(map(self._in_single_quotes, options)))
        return f"{self._json_of(tool, schema)} {after}"

    def _bare_value(self, form: KeyedFormat, tool: Tool, options: list[Schema]) -> str:
        """A text stands as it is. A value of another type is such a text too, unless a pattern rules it out."""
        if len(options) > 1 and not any("pattern" in option for option in options):
            return self._text_up_to(form.after_value)
        end, alternatives = form.after_value, []
        for option in options:
            types, text = types_among([option]), f"/{_ANY_CHARACTER}{_times(option)}/"
            if isinstance(pattern := option.get("pattern"), str):
                holds_end = f"/{_ANY_CHARACTER}*/ {json.dumps(end, ensure_ascii=False)} /{_ANY_CHARACTER}*/"
                text = self._terminal(f"{text} & {patterns.for_whole_text(pattern)} & ~({holds_end})")
            if not types or "string" in types:
                alternatives.append(self._text_up_to(end, text))
            if (others := sorted(types - {"string"})) and (pattern or "string" not in types):
                alternatives.append(f"{self._json_of(tool, option | {'type': others})} {self._literal(end)}")
        return self._rule(" | ".join(alternatives))

    def _in_single_quotes(self, schema: Schema) -> str:
        """A pattern describes the text and not its escapes, so a text with a pattern has none."""
        if not isinstance(pattern := schema.get("pattern"), str):
            return rf"/'([^'\\\x00-\x1f]|\\[nrt'\\]){_times(schema)}'/"
        plain = rf"/[^'\\\x00-\x1f]{_times(schema)}/"
        return self._terminal(f"/'/ ({plain} & {patterns.for_whole_text(pattern)}) /'/")

    def _json_of(self, tool: Tool, schema: Schema) -> str:
        shared = {name: tool.parameters[name] for name in ("$defs", "definitions") if name in tool.parameters}
        return self.json(shared | schema if _REFERENCE in json.dumps(schema) else schema)

    def _text_up_to(self, end: str, text: str = f"/{_ANY_CHARACTER}*/") -> str:
        if any(isinstance(piece, int) for piece in self._pieces(end)):
            return f"{text} {self._literal(end)}"
        return self._rule(f"{text} {json.dumps(end, ensure_ascii=False)}", "[lazy]")

    def _literal(self, text: str) -> str:
        def plain(part: str) -> str:
            spelt = (
                f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece, ensure_ascii=False)
                for piece in self._pieces(part)
            )
            return " ".join(spelt)

        return f" /[A-Za-z0-9]{{{len(ANY_ID)}}}/ ".join(map(plain, text.split(ANY_ID))) or '""'

    def _terminal(self, body: str) -> str:
        """Only a terminal can intersect expressions, and its name has capitals."""
        return self._rule(body, kind="TEXT")

    def _rule(self, body: str, options: str = "", *, kind: str = "rule") -> str:
        self._chars += len(body)
        if self._chars > _MOST_CHARS:
            raise InvalidInput(
                f"the schemas make a grammar of more than the limit of {_MOST_CHARS:,} characters"
            )
        name = f"{kind}{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _times(schema: Schema) -> str:
    """How many characters a string may have, as a regular expression counts them."""
    least, most = (schema.get(name) for name in ("minLength", "maxLength"))
    return f"{{{least if isinstance(least, int) else 0},{most if isinstance(most, int) else ''}}}"
