"""Fit messages and tools to what a chat template can render.

Nothing here depends on what is stored, and no message changes the text before it. So a prefix holds, and an answer is
the same warm or cold.
"""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from sessionstore.chat.calls import HERMES, CallFormat
from sessionstore.chat.messages import Message
from sessionstore.chat.tools import parsed_arguments, spelt
from sessionstore.errors import InvalidInput

Fields: TypeAlias = dict[str, Any]
Render: TypeAlias = Callable[[list[Fields], list[Fields]], str]
"""Gives the prompt for messages and tools. It raises InvalidInput if the template refuses them."""

_PLAIN_ORDER = {("system", "user"), ("user", "assistant"), ("assistant", "user")}

PROBE_ID = "probeID09"
PROBE_USER = {"role": "user", "content": "probe_question"}
_PROBE_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A word."}}}
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PROBE_SCHEMA},
    }
]


def calling(*calls: tuple[str, dict[str, Any]]) -> Fields:
    """A reply for a probe."""
    listed = [
        {"id": PROBE_ID, "type": "function", "function": {"name": name, "arguments": given}}
        for name, given in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


@dataclass(frozen=True)
class Abilities:
    lists_tools: bool
    prints_calls: bool
    """And their results."""
    keeps_later_system: bool
    """Some templates refuse a system message that is not the first, and others drop it or move it to the top."""
    takes_users_in_a_row: bool

    @classmethod
    def probe(cls, render: Render) -> Self:
        def prints(words: list[str], messages: list[Fields], tools: list[Fields]) -> bool:
            with contextlib.suppress(InvalidInput):
                text = render(messages, tools)
                return 0 <= text.find(words[0]) <= text.find(words[-1])
            return False

        result = {"role": "tool", "tool_call_id": PROBE_ID, "name": "probe_tool", "content": "probe_result"}
        round_ = [PROBE_USER, calling(("probe_tool", {"probe_key": "probe_value"})), result]
        reply, note = (
            {"role": "assistant", "content": "probe_reply"},
            {"role": "system", "content": "probe_note"},
        )
        return cls(
            prints(["probe_tool"], [PROBE_USER], PROBE_TOOLS),
            prints(["probe_value", "probe_result"], round_, PROBE_TOOLS),
            prints(["probe_reply", "probe_note"], [PROBE_USER, reply, note, PROBE_USER], []),
            prints(["probe_question", "probe_note"], [PROBE_USER, note | {"role": "user"}], []),
        )


def fields_of(message: Message) -> Fields:
    """A call is rendered from its parsed arguments, so a client's spacing and escapes leave no trace."""
    fields = message.for_template()
    for call in fields.get("tool_calls", ()):
        call["function"]["arguments"] = parsed_arguments(call["function"]["arguments"])
    return fields


def with_arguments_as_text(message: Fields) -> Fields:
    calls = [
        call | {"function": call["function"] | {"arguments": spelt(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def fits_any(messages: list[Fields], tools: list[Fields]) -> bool:
    """Whether every template takes these as they are, which spares a resumed chat the wait for the probes."""
    if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        return False
    return _PLAIN_ORDER.issuperset(itertools.pairwise(message["role"] for message in messages))


def fitted(
    messages: list[Fields], tools: list[Fields], able: Abilities, form: CallFormat = HERMES
) -> list[Fields]:
    """What the template cannot do is written into the messages' text. `form` is how the model should call a tool."""
    if not able.prints_calls:
        messages = [_with_calls_as_text(message, form) for message in messages]
    if not (able.prints_calls or able.lists_tools):
        messages = list(map(_with_result_as_text, messages))
    if not able.keeps_later_system:
        leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        later = (
            each | {"role": "user"} if each["role"] == "system" else each for each in messages[len(leading) :]
        )
        messages = [*_joined(leading, "system"), *later]
    if tools and not able.lists_tools:
        # The tools come first, since a system prompt changes more often than they do.
        described = {"role": "system", "content": _description(tools, form)}
        messages = _joined([described, *messages[:1]], "system") + messages[1:]
    return messages if able.takes_users_in_a_row else _joined(messages, "user")


def _description(tools: list[Fields], form: CallFormat) -> str:
    listed = "\n".join(spelt(tool["function"]) for tool in tools)
    example = form.spell([("tool_name", {"argument_name": "value"})]).strip()
    return (
        f"You have these tools:\n{listed}\n\nWhen you need one, call it in exactly this form, and its result will be "
        f"sent to you:\n{example}\nWhen you need none, answer in plain words."
    )


def _with_result_as_text(message: Fields) -> Fields:
    if message["role"] != "tool":
        return message
    return {
        "role": "user",
        "content": _concatenated(["<tool_response>", message["content"], "</tool_response>"], "\n"),
    }


def _with_calls_as_text(message: Fields, form: CallFormat) -> Fields:
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())
    ]
    if not calls:
        return message
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": _concatenated([message["content"], form.spell(calls)], "\n")}


def _joined(messages: list[Fields], role: str) -> list[Fields]:
    """With each run of this role's messages made into one."""
    joined: list[Fields] = []
    for is_role, group in itertools.groupby(messages, lambda message: message["role"] == role):
        run = list(group)
        if is_role and len(run) > 1:
            run = [run[0] | {"content": _concatenated([message["content"] for message in run], "\n\n")}]
        joined += run
    return joined


def _concatenated(contents: list[Any], separator: str) -> Any:
    """A content is text, or a list of parts if it has media."""
    if all(isinstance(content, str) for content in contents):
        return separator.join(filter(None, contents))
    lists = (
        [{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents
    )
    return list(itertools.chain.from_iterable(lists))
