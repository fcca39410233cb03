"""The tools that a request offers, and the schemas of their arguments and of a structured reply."""

import ast
import contextlib
import json
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

from sessionstore.common import checks
from sessionstore.conversation.shapes import Shape, shapes_of
from sessionstore.errors import InvalidInput

MAX_TOOLS = 512
MAX_ARGUMENTS = 1024
MAX_SCHEMA_BYTES = 2**19
"""Of one reply's schema, and of all tools together."""

Schema: TypeAlias = dict[str, Any]

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_OFFERED_UNASKED = ("web_search", "image_generation", "tool_search")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    has_grammar: bool = False
    """Its input should follow a grammar, which the model is shown but not held to."""

    @classmethod
    def from_json(cls, fields: object) -> Self:
        """From the form of any dialect, so that one tool has one spelling in the prompt."""
        if isinstance(fields, dict) and isinstance(fields.get("custom"), dict):
            raise InvalidInput(
                "a tool of type 'custom' is taken only by /v1/responses; offer it here as a function"
            )
        if isinstance(fields, dict):
            fields = fields.get("function", fields)
        if not isinstance(fields, dict):
            raise InvalidInput("each tool must be a JSON object with a name")
        name, description = checks.name(fields.get("name"), "a tool's name"), fields.get("description") or ""
        parameters = (
            fields.get("parameters") or fields.get("input_schema") or {"type": "object", "properties": {}}
        )
        if not isinstance(description, str) or not isinstance(parameters, dict):
            raise InvalidInput(
                f"the description of tool {name!r} must be text, and its parameters a JSON schema"
            )
        tool = cls(name, description, parameters)
        match fields.get("format"):
            case {"type": "grammar", "syntax": str(syntax), "definition": str(grammar)}:
                told = f"{description}\n\nThe input must follow this {syntax} grammar:\n{grammar}".lstrip()
                tool = cls(name, told, parameters, has_grammar=True)
        if len(tool.properties) > MAX_ARGUMENTS:
            raise InvalidInput(f"tool {name!r} has more than the limit of {MAX_ARGUMENTS:,} arguments")
        return tool

    def to_json(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    @cached_property
    def shapes(self) -> list[Shape]:
        """The forms that its arguments may have together. Raises InvalidInput if there are too many."""
        return shapes_of(self.parameters, self.resolved)

    @cached_property
    def properties(self) -> dict[str, list[Schema]]:
        """The schemas that each argument has in those forms."""
        found: dict[str, list[Schema]] = {}
        with contextlib.suppress(InvalidInput):  # Only a required call is refused for that.
            for shape in self.shapes:
                for name, schema in shape.properties.items():
                    found.setdefault(name, []).append(schema)
        return found

    @property
    def arguments_schema(self) -> Schema:
        """A model that may make up further arguments will do so, although few schemas say that it must not."""
        listed = self.parameters.get("properties")
        lists_all = isinstance(listed, dict) and self.properties.keys() <= listed.keys()
        closed = {"additionalProperties": False} if lists_all else {}
        return {"type": "object"} | closed | self.parameters

    def types_of(self, argument: str) -> set[str]:
        """The JSON types that it may have. Empty if its schemas do not say."""
        return types_among(
            [option for schema in self.properties.get(argument, ()) for option in self.options_of(schema)]
        )

    def options_of(self, schema: Schema) -> list[Schema]:
        """The alternatives of an argument's schema, each with what the schema itself demands of a text."""
        options = schema.get("anyOf") or schema.get("oneOf")
        shared = {name: schema[name] for name in ("pattern", "minLength", "maxLength") if name in schema}
        return (
            [shared | self.resolved(option) for option in options] if isinstance(options, list) else [schema]
        )

    def resolved(self, schema: object) -> Schema:
        """With its reference followed."""
        if isinstance(schema, dict) and str(schema.get("$ref")).startswith("#/"):
            steps, schema = schema["$ref"].split("/")[1:], self.parameters
            for step in steps:
                schema = schema.get(step) if isinstance(schema, dict) else None
        return schema if isinstance(schema, dict) else {}


@dataclass(frozen=True)
class Toolset:
    """All of the tools are rendered whatever the choice is, so that the choice never changes the prefix."""

    tools: tuple[Tool, ...] = field(default=(), repr=False)
    choice: Literal["auto", "none", "required"] = "auto"
    allowed: frozenset[str] | None = None
    """The names of the only ones that may be called."""
    parallel: bool = True

    def __post_init__(self) -> None:
        for name in (self.allowed or set()) - {tool.name for tool in self.tools}:
            raise InvalidInput(f"tool_choice names {name!r:.80}, which is not among the tools")
        if self.choice == "required" and not self.callable:
            raise InvalidInput("tool_choice asks for a call, but there are no tools")
        for tool in self.callable if self.choice == "required" else ():
            if tool.has_grammar:
                raise InvalidInput(
                    f"the grammar of tool {tool.name!r} cannot be enforced, so its call cannot be required"
                )

    @classmethod
    def from_json(cls, listed: object) -> Self:
        """They are sorted by name, since clients list them in whatever order their servers answered."""
        if not isinstance(listed, list) or len(listed) > MAX_TOOLS:
            raise InvalidInput(f"tools must be a list of at most {MAX_TOOLS} tools")
        checks.json_text(listed, "the list of tools", max_bytes=MAX_SCHEMA_BYTES)
        tools = sorted(map(Tool.from_json, listed), key=lambda tool: tool.name)
        for name, count in Counter(tool.name for tool in tools).items():
            if count > 1:
                raise InvalidInput(f"{count} tools have the name {name!r}")
        return cls(tuple(tools))

    @property
    def callable(self) -> list[Tool]:
        if self.choice == "none":
            return []
        return [tool for tool in self.tools if self.allowed is None or tool.name in self.allowed]

    def to_json(self) -> list[dict[str, Any]]:
        return [tool.to_json() for tool in self.tools]


def choices_among(options: list[Schema]) -> list[Any]:
    """All values that these schemas allow. Empty unless each lists them."""
    listed = list(map(_listed_values, options))
    return [value for values in listed for value in values] if all(listed) else []


def types_among(options: list[Schema]) -> set[str]:
    found: set[str] = set()
    for option in options:
        named = option.get("type") or list(map(type_of, _listed_values(option)))
        found |= set(map(str, named)) if isinstance(named, list) else {str(named)}
    return found


def _listed_values(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else [None] * (schema.get("type") == "null")


def type_of(value: object) -> str:
    """As a schema names it."""
    return _TYPES.get(type(value), "null")


def full_name(namespace: object, name: str) -> str:
    """What the model calls a tool."""
    return f"{namespace}__{name}" if namespace else name


def run_by_the_client(tools: list[Any]) -> list[Any]:
    """Tools of other types cannot be run here. They are refused, but for those that Codex offers to any server."""
    kept = []
    for tool in tools:
        kind = tool.get("type", "function") if isinstance(tool, dict) else "function"
        if kind in ("function", "custom", "namespace"):
            kept.append(tool)
        elif not str(kind).startswith(_OFFERED_UNASKED):
            raise InvalidInput(f"a tool of type {kind!r:.60} is not supported; offer it as a function")
    return kept


def as_functions(tools: list[Any], namespace: str | None = None) -> list[Any]:
    """A tool that takes free text becomes a function of one argument, and a namespace becomes part of a name."""
    functions = []
    for tool in run_by_the_client(tools):
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(inner)} if namespace is None:
                functions += as_functions(inner, name)
            case {"type": "namespace"}:
                raise InvalidInput(
                    "a namespace must have a name and a list of tools, and hold no other namespace"
                )
            case {"name": str(name)}:
                is_free_text = tool.get("type") == "custom" and "input_schema" not in tool
                named = tool | {"name": full_name(namespace, name)}
                functions.append(named | {"parameters": _FREE_TEXT} if is_free_text else named)
            case _:
                functions.append(tool)
    return functions


def moved_to(schema: Any, root: str) -> Any:
    """A schema's references start from its root, which is now inside another schema."""
    if isinstance(schema, list):
        return [moved_to(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: moved_to(value, root) for key, value in schema.items()}
    reference = schema.get("$ref")
    return (
        moved | {"$ref": root + reference[1:]}
        if isinstance(reference, str) and reference[:1] == "#"
        else moved
    )


def checked_schema(schema: object) -> Schema:
    if not isinstance(schema, dict):
        raise InvalidInput("the reply's schema must be a JSON object")
    checks.json_text(schema, "the reply's schema", max_bytes=MAX_SCHEMA_BYTES)
    return schema


def spelt(value: object) -> str:
    """The one spelling of JSON in a prompt, which is also that of a template's `tojson`."""
    return json.dumps(value, ensure_ascii=False)


def parsed_arguments(text: str) -> dict[str, Any]:
    """Text that is no JSON object, as when a reply was cut off in a call, becomes the one argument `input`."""
    with contextlib.suppress(ValueError, RecursionError):
        checks.json_value(arguments := json.loads(checks.whole_characters(text) or "{}"), "the arguments")
        if isinstance(arguments, dict):
            return arguments
    return {"input": text}


def parsed_literal(text: str) -> Any:
    """Templates print a value as JSON or as Python does. Text that is neither stays text."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(checks.stored_json(parse(text.strip())))
    return text
