"""The tools that a request offers, and the schemas of their arguments and of a structured reply."""

import ast
import contextlib
import json
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

from sessionstore.common import checks
from sessionstore.errors import InvalidInput

MAX_TOOLS = 512
MAX_ARGUMENTS = 1024
MAX_SCHEMA_BYTES = 2**19
"""Of one reply's schema, and of all tools together."""

Schema: TypeAlias = dict[str, Any]

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema

    @classmethod
    def from_json(cls, fields: object) -> Self:
        """From the form of any dialect, so that one tool has one spelling in the prompt."""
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
        if len(tool.properties) > MAX_ARGUMENTS:
            raise InvalidInput(f"tool {name!r} has more than the limit of {MAX_ARGUMENTS:,} arguments")
        return tool

    def to_json(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    @cached_property
    def root(self) -> Schema:
        """Its parameters, with a reference at their top followed."""
        return self._resolved(self.parameters)

    @cached_property
    def properties(self) -> dict[str, Schema]:
        """The schema of each argument, likewise."""
        listed = self.root.get("properties")
        return (
            {name: self._resolved(schema) for name, schema in listed.items()}
            if isinstance(listed, dict)
            else {}
        )

    @property
    def arguments_schema(self) -> Schema:
        """A model that may make up further arguments will do so, although few schemas say that it must not."""
        closed = {"additionalProperties": False} if "properties" in self.parameters else {}
        return {"type": "object"} | closed | self.parameters

    def choices_of(self, argument: str) -> list[Any]:
        """All values that it may have. Empty unless its schema lists them."""
        listed = [_listed_values(option) for option in self._options_of(argument)]
        return [value for values in listed for value in values] if all(listed) else []

    def types_of(self, argument: str) -> set[str]:
        """The JSON types that it may have. Empty if its schema does not say."""
        found: set[str] = set()
        for option in self._options_of(argument):
            named = option.get("type") or list(map(type_of, _listed_values(option)))
            found |= set(map(str, named)) if isinstance(named, list) else {str(named)}
        return found

    def _options_of(self, argument: str) -> list[Schema]:
        schema = self.properties.get(argument, {})
        options = schema.get("anyOf") or schema.get("oneOf")
        return list(map(self._resolved, options)) if isinstance(options, list) else [schema]

    def _resolved(self, schema: object) -> Schema:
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
    """OpenAI runs tools of other types itself. Codex offers its web search to any server, so they are left out."""
    kinds = ("function", "custom", "namespace")
    return [tool for tool in tools if not isinstance(tool, dict) or tool.get("type", "function") in kinds]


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
        checks.json_value(arguments := json.loads(text or "{}"), "the arguments")
        if isinstance(arguments, dict):
            return arguments
    return {"input": text}


def parsed_literal(text: str) -> Any:
    """Templates print a value as JSON or as Python does. Text that is neither stays text."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(checks.stored_json(parse(text.strip())))
    return text
