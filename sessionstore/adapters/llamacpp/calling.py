"""Ask llama-server for tool calls and for JSON. It reads the calls that its template knows, and we read the others."""

from dataclasses import dataclass, field, replace
from typing import Any

from sessionstore.conversation.abilities import Fields, ToolSupport
from sessionstore.conversation.calls import HERMES, CallFormat
from sessionstore.conversation.tools import Schema, Tool, moved_to
from sessionstore.errors import Unsupported
from sessionstore.runtime.requests import Request


@dataclass(frozen=True)
class Asking:
    fields: dict[str, Any] = field(default_factory=dict)
    """For the request's body."""
    form: CallFormat | None = None
    """None if no tool may be called."""
    is_parsed: bool = False
    """Whether llama-server reads the calls of an answer."""
    is_bare_call: bool = False
    """The reply is one call as plain JSON. That is how a call is forced which llama-server cannot force itself."""

    @classmethod
    def of(cls, request: Request, tools: list[Fields], support: ToolSupport) -> "Asking":
        toolset, schema = request.toolset, request.schema
        if toolset.choice == "auto" and len(toolset.callable) < len(tools):
            raise Unsupported(
                "tool_choice", 'llama-server can keep to some of the tools only in the mode "required"'
            )
        fields: dict[str, Any] = {}
        if tools and support.takes_tools:
            fields = {"tools": tools, "tool_choice": toolset.choice}
            fields |= {} if toolset.parallel else {"parallel_tool_calls": False}
        is_bare_call = toolset.choice == "required" and (
            not support.prints_calls or len(toolset.callable) < len(tools)
        )
        # llama-server allows no call beside a schema, so the schema allows a bare one.
        may_be_bare_call = schema is not None and toolset.choice == "auto" and bool(toolset.callable)
        if is_bare_call:
            schema = _call_schema(toolset.callable)
        elif may_be_bare_call:
            # The arguments stay free, so that a tool which may never be called cannot have the request refused.
            calls = _call_schema([replace(tool, parameters={}) for tool in toolset.callable])
            schema = {
                "anyOf": [{"$ref": "#/$defs/reply"}, *calls["anyOf"]],
                "$defs": calls["$defs"] | {"reply": moved_to(schema, "#/$defs/reply")},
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
        if is_bare_call:
            return cls(fields, HERMES, is_bare_call=True)
        return cls(fields, support.form if toolset.callable else None, support.prints_calls)


def _call_schema(tools: list[Tool]) -> Schema:
    calls, definitions = [], {}
    for number, tool in enumerate(tools):
        definitions[f"tool{number}"] = moved_to(tool.arguments_schema, f"#/$defs/tool{number}")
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
