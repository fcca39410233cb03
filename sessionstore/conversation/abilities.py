"""Find out what a chat template can render, by trying. Each question is asked when a history first raises it."""

import contextlib
import datetime
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from sessionstore.conversation.calls import HERMES, UNPRINTED_FORMATS, CallFormat
from sessionstore.conversation.prompts import Settings
from sessionstore.conversation.tools import spelt
from sessionstore.errors import InvalidInput

Fields: TypeAlias = dict[str, Any]
Render: TypeAlias = Callable[[list[Fields], list[Fields], Settings], str]
"""Gives the prompt for messages and tools. It raises InvalidInput if the template refuses them."""

PROBE_ID = "probeID09"
PROBE_USER = {"role": "user", "content": "probe_question"}
PROBE_REPLY = {"role": "assistant", "content": "probe_reply", "reasoning_content": ""}
_PROBE_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A word."}}}
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PROBE_SCHEMA},
    }
]


def calling(*calls: tuple[str, dict[str, Any]], call_id: str = PROBE_ID) -> Fields:
    """A reply for a probe."""
    listed = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": given}}
        for name, given in calls
    ]
    return PROBE_REPLY | {"content": "", "tool_calls": listed}


def with_arguments_as_text(message: Fields) -> Fields:
    calls = [
        call | {"function": call["function"] | {"arguments": spelt(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


_SYSTEM = {"role": "system", "content": "probe_system"}
_LATER_USER = {"role": "user", "content": "probe_later"}
_ONE_CALL = ("probe_tool", {"probe_key": "probe_value"})
_CALL = calling(_ONE_CALL)
_RESULT = {"role": "tool", "tool_call_id": PROBE_ID, "name": "probe_tool", "content": "probe_result"}


@dataclass(frozen=True)
class ToolSupport:
    """Which parts of a tool round the template writes. The others are written into the messages' text."""

    form: CallFormat = HERMES
    lists_tools: bool = False
    explains_calls: bool = False
    """Whether the model knows `form` without being told by us."""
    prints_calls: bool = False
    prints_results: bool = False

    @property
    def takes_tools(self) -> bool:
        return self.lists_tools or self.prints_calls

    @property
    def ours(self) -> list[str]:
        parts = {
            "the list of tools": self.lists_tools,
            "the way to call one": self.explains_calls,
            "earlier calls": self.prints_calls,
            "their results": self.prints_results,
        }
        return [part for part, is_the_templates in parts.items() if not is_the_templates]


class Abilities:
    def __init__(
        self,
        render: Render,
        learn_format: Callable[[], CallFormat | None],
        is_token: Callable[[str], bool],
        *,
        reads_any_format: bool = False,
    ) -> None:
        """With `reads_any_format`, the back end parses whatever calls the template prints."""
        self._render, self._learn_format, self._is_token = render, learn_format, is_token
        self._reads_any_format = reads_any_format

    @cached_property
    def tools(self) -> ToolSupport:
        listing = self._text([PROBE_USER], PROBE_TOOLS)
        lists_tools = "probe_tool" in listing
        if self._prints([PROBE_USER, _CALL, _RESULT], "probe_value", "probe_result", tools=PROBE_TOOLS):
            form = self._learn_format()
            if form or (lists_tools and self._reads_any_format):
                return ToolSupport(form or HERMES, lists_tools, lists_tools, True, True)
            return ToolSupport()  # Its list would ask for calls that nobody can read.
        if not lists_tools:
            return ToolSupport()
        known = [form for form in UNPRINTED_FORMATS if form.marker in listing]
        known += [form for form in UNPRINTED_FORMATS if self._is_token(form.marker)]
        prints_results = self._prints([PROBE_USER, PROBE_REPLY, _RESULT], "probe_result", tools=PROBE_TOOLS)
        return ToolSupport([*known, HERMES][0], True, bool(known), False, prints_results)

    @cached_property
    def prints_date(self) -> bool:
        """The date that it is given, and not one of its own."""
        days = [Settings(datetime.datetime(year, month, month)) for year, month in ((2031, 3), (2032, 4))]
        return any(
            len({self._text(messages, tools, day) for day in days}) > 1
            for messages, tools in (
                ([PROBE_USER], []),
                ([PROBE_USER], PROBE_TOOLS),
                ([_SYSTEM, PROBE_USER], []),
            )
        )

    @cached_property
    def switches_thinking(self) -> bool:
        now = datetime.datetime.now()
        return len({self._text([PROBE_USER], [], Settings(now, thinking)) for thinking in (True, False)}) > 1

    @cached_property
    def keeps_system(self) -> bool:
        """Gemma 2's template refuses one, and Mistral Nemo's moves it to the last message or drops it."""
        return self._prints([_SYSTEM, PROBE_USER, PROBE_REPLY, _LATER_USER], "probe_system", "probe_question")

    @cached_property
    def keeps_later_system(self) -> bool:
        """Some templates refuse a system message that is not the first, and others drop it or change the top for it."""
        messages = [PROBE_USER, PROBE_REPLY, _SYSTEM, _LATER_USER]
        top = self._text([PROBE_USER], []).partition("probe_question")[0]
        return self._text(messages, []).startswith(top) and self._prints(
            messages, "probe_reply", "probe_system"
        )

    @cached_property
    def takes_users_in_a_row(self) -> bool:
        return self._prints([PROBE_USER, _LATER_USER], "probe_question", "probe_later")

    @cached_property
    def takes_replies_in_a_row(self) -> bool:
        second = PROBE_REPLY | {"content": "probe_second"}
        return self._prints([PROBE_USER, PROBE_REPLY, second, _LATER_USER], "probe_reply", "probe_second")

    @cached_property
    def takes_reply_first(self) -> bool:
        return self._prints([PROBE_REPLY, PROBE_USER], "probe_reply", "probe_question")

    @cached_property
    def takes_round_first(self) -> bool:
        """As when a client has trimmed its history."""
        return self._prints([_CALL, _RESULT], "probe_result", tools=PROBE_TOOLS) and self.takes_reply_first

    @cached_property
    def takes_empty_reply(self) -> bool:
        return self._prints([PROBE_USER, PROBE_REPLY | {"content": ""}, _LATER_USER], "probe_later")

    @cached_property
    def takes_reply_without_thought(self) -> bool:
        return self._prints([PROBE_USER, {"role": "assistant", "content": "."}, _LATER_USER], "probe_later")

    @cached_property
    def takes_user_in_a_round(self) -> bool:
        """After a call or its result, before the model has answered."""
        return all(
            self._prints([PROBE_USER, *round_, _LATER_USER], "probe_later", tools=PROBE_TOOLS)
            for round_ in ([_CALL], [_CALL, _RESULT])
        )

    @cached_property
    def takes_result_without_call(self) -> bool:
        return self._prints([PROBE_USER, _RESULT], "probe_result", tools=PROBE_TOOLS)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        both = calling(_ONE_CALL, ("probe_tool", {"probe_key": "probe_second"}))
        return self._prints(
            [PROBE_USER, both, _RESULT, _RESULT], "probe_value", "probe_second", tools=PROBE_TOOLS
        )

    @cached_property
    def takes_any_id(self) -> bool:
        round_ = [calling(_ONE_CALL, call_id="c_1"), _RESULT | {"tool_call_id": "c_1"}]
        return self._prints([PROBE_USER, *round_], "probe_result", tools=PROBE_TOOLS)

    @cached_property
    def names_thought_thinking(self) -> bool:
        """Whether it reads a thought from that key, in place of `reasoning_content`."""

        def prints(key: str) -> bool:
            round_ = [PROBE_USER, _CALL | {key: "probe_thought"}, _RESULT]
            return self._prints(round_, "probe_thought", tools=PROBE_TOOLS)

        return not prints("reasoning_content") and prints("thinking")

    def _prints(self, messages: list[Fields], *words: str, tools: list[Fields] | None = None) -> bool:
        """Whether it renders the messages, with the words in this order."""
        text = self._text(messages, tools or [])
        return 0 <= text.find(words[0]) <= text.find(words[-1])

    def _text(self, messages: list[Fields], tools: list[Fields], settings: Settings | None = None) -> str:
        with contextlib.suppress(InvalidInput):
            return self._render(messages, tools, settings or Settings())
        return ""
