"""What OpenAI's two APIs spell alike: the choice of a tool, the format of a reply, and log-probabilities."""

from dataclasses import replace
from typing import Any

from sessionstore import InvalidInput
from sessionstore.conversation.events import Logprob
from sessionstore.conversation.tools import Schema, Toolset, checked_schema
from sessionstore.errors import Unsupported

MAX_TOP_LOGPROBS = 1000


def toolset(tools: object, choice: object, *, parallel: bool) -> Toolset:
    offered = replace(Toolset.from_json(tools), parallel=parallel)
    match choice:
        case "auto" | "none" | "required":
            return replace(offered, choice=choice)
        case {"type": "allowed_tools", **allowed}:
            match allowed.get("allowed_tools", allowed):
                case {"mode": "auto" | "required" as mode, "tools": list(listed)}:
                    return replace(offered, choice=mode, allowed=frozenset(map(_name, listed)))
        case {"type": "function" | "custom"}:
            return replace(offered, choice="required", allowed=frozenset([_name(choice)]), parallel=False)
    raise InvalidInput(
        'tool_choice must be "auto", "none", "required", a function, or allowed_tools with their mode'
    )


def _name(reference: object) -> str:
    match reference:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise InvalidInput("a function in tool_choice has no name")


def schema(response_format: object, field: str) -> Schema | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": given}} | {
            "type": "json_schema" | "json_object",
            "schema": given,
        }:
            return checked_schema(given)
        case {"type": "json_schema" | "json_object"}:
            return {"type": "object"}
    raise Unsupported(field, 'its type must be "text", "json_object" or "json_schema"')


def logprob(event: Logprob, *, is_rival: bool = False) -> dict[str, Any]:
    fields = {"id": event.id, "token": event.token.decode(errors="replace"), "bytes": list(event.token)}
    rivals = (
        {} if is_rival else {"top_logprobs": [logprob(rival, is_rival=True) for rival in event.likeliest]}
    )
    return fields | {"logprob": event.logprob} | rivals | event.others
