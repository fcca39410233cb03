"""Learn a model's format for tool calls from its chat template, by having the template print some."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import Any

from sessionstore.conversation import thinking
from sessionstore.conversation.abilities import (
    PROBE_ID,
    PROBE_REPLY,
    PROBE_TOOLS,
    PROBE_USER,
    Fields,
    calling,
)
from sessionstore.conversation.calls import ANY_ID, ANY_NUMBER, CallFormat, CallParser, Ending, KeyedFormat
from sessionstore.conversation.events import TextDelta
from sessionstore.conversation.jinja import JinjaTemplate
from sessionstore.conversation.messages import Message, ToolCall
from sessionstore.conversation.prompts import Settings
from sessionstore.conversation.tools import Tool, Toolset, spelt
from sessionstore.errors import InvalidInput

# The keys are in alphabetical order, since some templates sort them.
_ARGUMENTS = {"key_a": 70001, "key_b": "probe_value", "key_c": True, "key_d": 70004}
_FIRST, _SECOND = "probe_first", "probe_second"
_KEYED = re.compile(
    "(?P<before_arguments>.+)key_a(?P<before_value>.+)70001(?P<between>.+)"
    "key_b(?P<before_text>.+?)(?P<quote>[\"']|<[^<>]+>|)probe_value(?P=quote)(?P=between)"
    "key_c(?P=before_value)(?P<true>[Tt]rue)(?P=between)key_d(?P=before_value)",
    re.DOTALL,
)


def learn(template: JinjaTemplate, end_marks: Sequence[str]) -> CallFormat | None:
    """None if the template prints no calls, or none that the parser can read back.

    `end_marks` spell the model's end tokens.
    """
    settings = Settings()

    def render_reply(reply: Fields) -> str:
        return template.render([PROBE_USER, reply], PROBE_TOOLS, settings, asks_for_reply=False)

    def written(*calls: tuple[str, dict[str, Any]]) -> str:
        """What the model would write to make these calls."""
        plain = render_reply(PROBE_REPLY).partition("probe_reply")[0]
        text = render_reply(calling(*calls))
        common = os.path.commonprefix([plain, text])  # noqa: RUF071 - These are no paths.
        text = text[len(common) if common == plain else len(re.sub(r"<[^<>]*$", "", common)) :]
        text = text.rpartition(thinking.CLOSE)[2].replace(PROBE_ID, ANY_ID)
        return text[: min((text.index(mark) for mark in end_marks if mark in text), default=len(text))]

    def ending(arguments: dict[str, Any], last: str) -> Ending:
        next_call = None
        with contextlib.suppress(InvalidInput):  # Llama 3's template refuses a second call.
            before, second, _ = written((_FIRST, arguments), (_SECOND, _ARGUMENTS)).partition(_SECOND)
            next_call = before.partition(last)[2] if second else None
        return Ending(next_call, written((_FIRST, arguments)).partition(last)[2])

    def for_any_call(before_arguments: str) -> str:
        """Kimi's template numbers the calls."""
        with contextlib.suppress(InvalidInput):
            _, second, after = written((_FIRST, {}), (_SECOND, {})).partition(_SECOND)
            if second and not after.startswith(before_arguments):
                return re.sub("[0-9]+", ANY_NUMBER, before_arguments)
        return before_arguments

    try:
        opening, name, rest = (text := written((_FIRST, _ARGUMENTS))).partition(_FIRST)
        if _FIRST in rest:  # The parser takes a name only once.
            return None
        before_arguments, as_json, _ = rest.partition(spelt(_ARGUMENTS))
        if as_json:
            form = CallFormat(opening, for_any_call(before_arguments), ending(_ARGUMENTS, as_json))
        elif found := _KEYED.match(rest):
            form = _keyed(opening, found, ending(_ARGUMENTS, "70004"), ending({}, _FIRST))
        else:
            return None
    except InvalidInput:
        return None
    return form if name and opening.strip() and form.before_arguments and _reads_back(form, text) else None


def _keyed(opening: str, found: re.Match[str], ending: Ending, bare_ending: Ending) -> KeyedFormat:
    tag = None if found["quote"] else re.match(r"\s*<[^<>]+>|.*", found["between"], re.DOTALL)
    after_value = tag[0] if tag else ""
    return KeyedFormat(
        opening,
        found["before_arguments"],
        Ending(
            ending.next_call and ending.next_call.removeprefix(after_value),
            ending.closing.removeprefix(after_value),
        ),
        found["before_value"],
        found["before_text"],
        after_value,
        found["between"].removeprefix(after_value),
        found["quote"],
        found["true"],
        bare_ending,
    )


def _reads_back(form: CallFormat, text: str) -> bool:
    deltas = CallParser(form, Toolset((Tool(_FIRST, "", {}),))).push([TextDelta(text)], final=True)
    return [call.arguments for call in Message.from_deltas(deltas).find(ToolCall)] == [spelt(_ARGUMENTS)]
