"""Ask llama-server for tool calls and for JSON. It reads the calls that its template knows, and we read the others."""

from dataclasses import dataclass, field, replace
from typing import Any

from sessionstore import InvalidInput
from sessionstore.adapters.llamacpp.endpoint import Endpoint, Rejected
from sessionstore.chat.calls import HERMES, CallOrJsonParser, CallParser
from sessionstore.chat.events import TextDelta
from sessionstore.chat.requests import Request, Unsupported
from sessionstore.chat.templating import Abilities, Fields, with_arguments_as_text
from sessionstore.chat.tools import Schema, Tool


def abilities_of(endpoint: Endpoint) -> Abilities:
    def render(messages: list[Fields], tools: list[Fields]) -> str:
        body = {"messages": list(map(with_arguments_as_text, messages))} | ({"tools": tools} if tools else {})
        try:
            return str(endpoint.call("/apply-template", body)["prompt"])
        except Rejected as error:
            raise InvalidInput(str(error)) from None

    able = Abilities.probe(render)
    # We cannot tell the model of a format that only llama-server knows, so a template that does half is not used.
    knows_tools = able.lists_tools and able.prints_calls
    return Abilities(knows_tools, knows_tools, able.keeps_later_system, able.takes_users_in_a_row)


@dataclass(frozen=True)
class Asking:
    fields: dict[str, Any] = field(default_factory=dict)
    """For the request's body."""
    parses_calls: bool = False
    is_bare_call: bool = False
    """The reply is one call as plain JSON. That is how a call is forced which llama-server cannot force itself."""
    may_be_bare_call: bool = False
    """The reply is either that or JSON of its own schema, beside which llama-server allows no call."""

    @classmethod
    def of(cls, request: Request, tools: list[Fields], *, knows_tools: bool) -> "Asking":
        toolset, schema = request.toolset, request.schema
        if toolset.choice == "auto" and len(toolset.callable) < len(tools):
            raise Unsupported(
                "tool_choice", 'llama-server can keep to some of the tools only in the mode "required"'
            )
        fields: dict[str, Any] = {}
        if tools and knows_tools:
            fields = {"tools": tools, "tool_choice": toolset.choice}
            fields |= {} if toolset.parallel else {"parallel_tool_calls": False}
        is_bare_call = toolset.choice == "required" and (
            not knows_tools or len(toolset.callable) < len(tools)
        )
        may_be_bare_call = schema is not None and toolset.choice == "auto" and bool(toolset.callable)
        if is_bare_call:
            schema = _call_schema(toolset.callable)
        elif may_be_bare_call:
            # The arguments stay free, so that a tool which may never be called cannot have the request refused.
            calls = _call_schema([replace(tool, parameters={}) for tool in toolset.callable])
            schema = {
                "anyOf": [{"$ref": "#/$defs/reply"}, *calls["anyOf"]],
                "$defs": calls["$defs"] | {"reply": _moved(schema, "#/$defs/reply")},
            }
        elif toolset.choice == "required":
            schema = None
        if fields and (is_bare_call or may_be_bare_call):
            fields["tool_choice"] = "none"
        if schema is not None:
            fields["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": schema},
            }
        return cls(
            fields, is_bare_call or bool(toolset.callable and not knows_tools), is_bare_call, may_be_bare_call
        )

    def parser(self, request: Request) -> CallParser | None:
        if self.may_be_bare_call:
            return CallOrJsonParser(HERMES, request.toolset)
        parser = CallParser(HERMES, request.toolset) if self.parses_calls else None
        if parser and self.is_bare_call:
            parser.push([TextDelta(HERMES.marker)])
        return parser


def _call_schema(tools: list[Tool]) -> Schema:
    calls, definitions = [], {}
    for number, tool in enumerate(tools):
        definitions[f"tool{number}"] = _moved(tool.arguments_schema, f"#/$defs/tool{number}")
        properties = {"name": {"const": tool.name}, "arguments": {"$ref": f"#/$defs/tool{number}"}}
        calls.append(
            {
                "type": "object",
                "properties": properties,
                "required": list(properties),
                "additionalProperties": False,
            }
        )
    return {"anyOf": calls, "$defs": definitions}


def _moved(schema: Any, root: str) -> Any:
    """A schema's references start from its root, which is now inside another schema."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    reference = schema.get("$ref")
    return (
        moved | {"$ref": root + reference[1:]}
        if isinstance(reference, str) and reference[:1] == "#"
        else moved
    )
