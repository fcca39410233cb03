"""The grammar of one tool's arguments.

llguidance wants an object's properties in the schema's order, and would bend a model that writes another. So objects,
and what holds them, are spelt out here, and only the other values are left to it.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from sessionstore.conversation.calls import KeyedFormat
from sessionstore.conversation.shapes import Shape
from sessionstore.conversation.tools import Schema, Tool, choices_among, moved_to, spelt, types_among
from sessionstore.engine.text.lark import ANY_CHARACTER, Rules, for_whole_text, quoted
from sessionstore.errors import InvalidInput

_REFERENCE = '"$ref"'
_REFERENCE_BY_PLACE = re.compile(r'"\$ref": "(?!#/\$defs/|#/definitions/)')
_CHOICES = {"anyOf", "oneOf"}
_COMBINED = _CHOICES | {"allOf"}
# A call that is not required is not held to these, since they would cost it the order of its keys.
_STRICT_ONLY = {"not", "if", "propertyNames", "minProperties", "maxProperties", "contains", "uniqueItems"}
_STRICT_ONLY |= {"dependentRequired", "dependentSchemas", "dependencies"}
_STRICT_ONLY |= {"unevaluatedProperties", "unevaluatedItems"}
# With one of these, an object or an array is more than its parts.
_OF_THE_WHOLE = _COMBINED | _STRICT_ONLY | {"$ref", "const", "enum", "patternProperties", "prefixItems"}
_NOTES = {"title", "description", "default", "examples"}
_TYPES = {"string", "number", "boolean", "null", "array", "object"}
_DEEPEST = 16
_BARE_KEY = "/[\\w.-]+/"


class Arguments:
    def __init__(self, rules: Rules, tool: Tool, *, lenient: bool) -> None:
        self._rules, self._tool, self._lenient = rules, tool, lenient
        self._tag = ""
        """If there is one, strings lie between two of it, and keys are bare."""
        self._known: dict[str, str] = {}
        self._under_way: set[str] = set()
        self._anything = ""

    def as_json(self) -> str:
        schema = self._tool.arguments_schema
        if not (self._lenient and _COMBINED & schema.keys()):
            return self._value(schema)
        return self._rules.one_of(
            *(
                self._object(shape.properties, shape.required, {"additionalProperties": shape.is_open})
                for shape in self._tool.shapes
            )
        )

    def one_by_one(self, form: KeyedFormat, end: str, bare_end: str) -> str:
        self._tag = form.quote if form.has_quoting_tag else ""
        return self._rules.one_of(
            *(self._of_shape(form, shape, end, bare_end) for shape in self._tool.shapes)
        )

    # Arguments that come one by one

    def _of_shape(self, form: KeyedFormat, shape: Shape, end: str, bare_end: str) -> str:
        rules = self._rules
        members = {
            key: rules.one_of(f"{quoted(key)} {self._after_key(form, schema)}")
            for key, schema in shape.properties.items()
        }
        return rules.in_any_order(
            *_by_need(members, shape.required),
            [rules.one_of(f"{_BARE_KEY} {self._after_key(form, {})}")] if shape.is_open else [],
            opening=rules.literal(form.before_arguments),
            between=rules.literal(form.between_arguments),
            closing=end,
            empty=bare_end,
        )

    def _after_key(self, form: KeyedFormat, schema: Schema) -> str:
        rules = self._rules
        if not form.tells_types:
            return f"{rules.literal(form.before_value)} {self._keyed_value(form, schema)}"
        alternatives = []
        for option in self._tool.options_of(schema):
            types, choices = types_among([option]) or _TYPES, choices_among([option])
            if "string" in types:
                texts = {"type": "string", "enum": [each for each in choices if isinstance(each, str)]}
                alternatives.append(
                    f"{rules.literal(form.before_text)} {self._keyed_value(form, option | texts)}"
                )
            if others := sorted(types - {"string"}):
                value = self._keyed_value(form, option | {"type": others})
                alternatives.append(f"{rules.literal(form.before_value)} {value}")
        return rules.one_of(*alternatives)

    def _keyed_value(self, form: KeyedFormat, schema: Schema) -> str:
        rules, options = self._rules, self._tool.options_of(schema)
        types, choices, after = types_among(options), choices_among(options), rules.literal(form.after_value)
        if types == {"boolean"} and not choices:
            return f'("{form.true}" | "{"False" if form.true.istitle() else "false"}") {after}'
        if form.quote in ("", "'") and choices and "string" in types:
            written = (
                form.quote + each + form.quote if isinstance(each, str) else json.dumps(each)
                for each in choices
            )
            return f"({' | '.join(map(rules.literal, written))}) {after}"
        if not form.quote and (not types or "string" in types):
            return self._bare_value(options, form.after_value)
        if form.quote == "'" and types == {"string"}:
            return rules.one_of(*map(self._in_single_quotes, options))
        return f"{self._value(schema)} {after}"

    def _bare_value(self, options: list[Schema], end: str) -> str:
        """A text stands as it is. A value of another type is such a text too, unless a pattern rules it out."""
        if len(options) > 1 and not any("pattern" in option for option in options):
            return self._rules.text_up_to(end)
        alternatives = []
        for option in options:
            types = types_among([option])
            if not types or "string" in types:
                alternatives.append(self._text(option, end))
            if (others := sorted(types - {"string"})) and (option.get("pattern") or "string" not in types):
                alternatives.append(f"{self._value(option | {'type': others})} {self._rules.literal(end)}")
        return self._rules.one_of(*alternatives)

    def _text(self, schema: Schema, end: str) -> str:
        text = f"/{ANY_CHARACTER}{_times(schema, 'Length')}/"
        if isinstance(pattern := schema.get("pattern"), str):
            holds_end = f"/{ANY_CHARACTER}*/ {quoted(end)} /{ANY_CHARACTER}*/"
            text = self._rules.terminal(f"{text} & {for_whole_text(pattern)} & ~({holds_end})")
        return self._rules.text_up_to(end, text)

    def _in_single_quotes(self, schema: Schema) -> str:
        """A pattern describes the text and not its escapes, so a text with a pattern has none."""
        if not isinstance(pattern := schema.get("pattern"), str):
            return rf"/'([^'\\\x00-\x1f]|\\[nrt'\\]){_times(schema, 'Length')}'/"
        plain = rf"/[^'\\\x00-\x1f]{_times(schema, 'Length')}/"
        return self._rules.terminal(f"/'/ ({plain} & {for_whole_text(pattern)}) /'/")

    # Values

    def _value(self, given: object) -> str:
        schema = given if isinstance(given, dict) else {}
        name = json.dumps(schema)
        if name not in self._known:
            if name in self._under_way or len(self._under_way) >= _DEEPEST:
                return self._anything_at_all() if self._tag else self._json(schema)
            self._under_way.add(name)
            self._known[name] = self._by_parts(self._tool.resolved(schema)) or self._leaf(schema)
            self._under_way.remove(name)
        return self._known[name]

    def _by_parts(self, schema: Schema) -> str | None:
        whole = (_OF_THE_WHOLE - _STRICT_ONLY if self._lenient else _OF_THE_WHOLE) & schema.keys()
        kind = schema.get("type", "object" if "properties" in schema else None)
        match schema:
            case {"allOf": [only], **others} if others.keys() <= _NOTES:  # Pydantic 1 wraps a reference so.
                return self._value(only)
        if (
            len(whole) == 1
            and whole <= _CHOICES
            and not {"properties", "required", "items", "type"} & schema.keys()
        ):
            return self._rules.one_of(*map(self._value, _options(self._tool, schema)))
        if whole:
            return None
        if isinstance(kind, list) and kind:
            return self._rules.one_of(*(self._value(schema | {"type": each}) for each in kind))
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if kind == "object" and isinstance(properties, dict) and isinstance(required, list):
            unlisted = {str(name): True for name in required if str(name) not in properties}
            return self._object(properties | unlisted, frozenset(map(str, required)), schema)
        if kind == "array" and (self._tag or isinstance(schema.get("items"), dict)):
            return self._array(schema)
        return None

    def _object(self, properties: Mapping[str, Any], required: frozenset[str], schema: Schema) -> str:
        rules, (comma, colon) = self._rules, self._separators
        keys = {name: quoted(name if self._tag else spelt(name)) for name in properties}
        members = {
            name: rules.one_of(f"{keys[name]} {colon} {self._value(each)}")
            for name, each in properties.items()
            if each is not False
        }
        further = []
        if (additional := schema.get("additionalProperties", {})) is not False:
            key = _BARE_KEY if self._tag else r'/"([^"\\\x00-\x1f]|\\["\\nt])*"/'
            unlisted = rules.terminal(f"{key} & ~({' | '.join(keys.values())})") if keys else key
            further.append(rules.one_of(f"{unlisted} {colon} {self._value(additional)}"))
        return rules.in_any_order(
            *_by_need(members, required),
            further,
            opening='"{"',
            between=comma,
            closing='"}"',
            empty='"{" "}"',
        )

    def _array(self, schema: Schema) -> str:
        least, most = _bounds(schema, "Items")
        if most == 0:
            return '"[" "]"'
        item, more = self._value(schema.get("items")), f"{{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        return self._rules.one_of(
            f'"[" ({item} ({self._separators[0]} {item}){more}){"" if least else "?"} "]"'
        )

    def _leaf(self, schema: Schema) -> str:
        if not self._tag:
            return self._json(schema)
        resolved, tag = self._tool.resolved(schema), self._tag
        types, choices = types_among([resolved]), choices_among([resolved])
        if choices and not types & {"object", "array"}:
            written = (tag + each + tag if isinstance(each, str) else json.dumps(each) for each in choices)
            return self._rules.one_of(*map(self._rules.literal, written))
        if types == {"string"}:
            return f"{self._rules.literal(tag)} {self._text(resolved, tag)}"
        if types and not types & {"string", "object", "array"}:
            return self._json(schema)
        if (unmet := _OF_THE_WHOLE & resolved.keys()) and not self._lenient:
            raise InvalidInput(f"the schema cannot be enforced in this model's format: it has {min(unmet)}")
        return self._anything_at_all()

    def _anything_at_all(self) -> str:
        if not self._anything:
            self._anything = value = self._rules.declare()
            member, tag = f'{_BARE_KEY} ":" {value}', self._tag
            alternatives = [
                f"{self._rules.literal(tag)} {self._rules.text_up_to(tag)}",
                self._json({"type": ["number", "boolean", "null"]}),
                f'"[" ({value} ("," {value})*)? "]"',
                f'"{{" ({member} ("," {member})*)? "}}"',
            ]
            self._rules.define(value, " | ".join(alternatives))
        return self._anything

    def _json(self, schema: Schema) -> str:
        whole = self._tool.parameters
        if _REFERENCE_BY_PLACE.search(json.dumps(whole)) and _REFERENCE in json.dumps(schema):
            # Such a reference may lead to any part of the tool's schema.
            whole, schema = (
                moved_to({key: part for key, part in each.items() if key != "$id"}, "#/$defs/tool")
                for each in (whole, schema)
            )
            return self._rules.json(schema | {"$defs": {"tool": whole}}, lenient=self._lenient)
        shared = {name: whole[name] for name in ("$defs", "definitions") if name in whole}
        return self._rules.json(
            shared | schema if _REFERENCE in json.dumps(schema) else schema, lenient=self._lenient
        )

    @property
    def _separators(self) -> tuple[str, str]:
        return ('","', '":"') if self._tag else ('", "', '": "')


def _options(tool: Tool, schema: Schema) -> list[Schema]:
    options = tool.options_of(schema)
    if not options or options == [schema]:
        raise InvalidInput("the schema cannot be enforced: anyOf and oneOf must list schemas")
    return options


def _by_need(members: Mapping[str, str], required: frozenset[str]) -> tuple[list[str], list[str]]:
    return (
        [rule for name, rule in members.items() if name in required],
        [rule for name, rule in members.items() if name not in required],
    )


def _bounds(schema: Schema, of: str) -> tuple[int, int | None]:
    least, most = schema.get(f"min{of}"), schema.get(f"max{of}")
    return least if isinstance(least, int) else 0, most if isinstance(most, int) else None


def _times(schema: Schema, of: str) -> str:
    """As a regular expression counts."""
    least, most = _bounds(schema, of)
    return f"{{{least},{'' if most is None else most}}}"
