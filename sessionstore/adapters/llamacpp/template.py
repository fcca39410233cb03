"""llama-server's chat template: what it can do, and how it is told the date.

A template's `strftime_now` reads llama-server's own clock, which no request can set. So a server that we start gets
the template with each such call changed into a look at a variable.
"""

import contextlib
import re
from typing import Any

from sessionstore import InvalidInput
from sessionstore.adapters.llamacpp.endpoint import Endpoint, Rejected
from sessionstore.conversation.abilities import Abilities, Fields, with_arguments_as_text
from sessionstore.conversation.calls import CallFormat
from sessionstore.conversation.prompts import Settings

_CLOCK = re.compile(r"""strftime_now\(\s*(?P<format>"[^"\\]*"|'[^'\\]*')\s*\)""")
_DATES = "sessionstore_dates"


def reads_the_clock(source: str) -> bool:
    return _DATES not in source and bool(_CLOCK.search(source))


def with_settable_date(source: str) -> str:
    """llama-server has dropped the source's last newline. The comment keeps it from dropping another."""
    return _CLOCK.sub(rf"({_DATES}[\g<format>] if {_DATES} is defined else \g<0>)", source) + "{# #}"


def variables(source: str, settings: Settings) -> dict[str, Any]:
    formats = (quoted[1:-1] for quoted in _CLOCK.findall(source))
    return settings.variables | {_DATES: {each: settings.now.strftime(each) for each in formats}}


def rendered(endpoint: Endpoint, body: dict[str, Any]) -> str:
    """It answers 500 if the template refuses, but trying again would not help."""
    try:
        return str(endpoint.call("/apply-template", body)["prompt"])
    except Rejected as error:
        if error.status != 500:
            raise
        cause = str(error).strip().rpartition("\n")[2]
        raise InvalidInput(f"the model's chat template cannot render these messages: {cause}") from None


def abilities_of(endpoint: Endpoint, source: str, end_token: str) -> Abilities:
    def render(messages: list[Fields], tools: list[Fields], settings: Settings) -> str:
        body = {
            "messages": list(map(with_arguments_as_text, messages)),
            "chat_template_kwargs": variables(source, settings),
        }
        try:
            return rendered(endpoint, body | ({"tools": tools} if tools else {}))
        except Rejected as error:
            if error.status != 400:
                raise
            raise InvalidInput(str(error)) from None

    def learn_format() -> CallFormat | None:
        """llama-server takes a last reply for one to go on with, so the template is run here."""
        from sessionstore.conversation import callformats
        from sessionstore.conversation.jinja import JinjaTemplate

        with contextlib.suppress(InvalidInput):
            template = JinjaTemplate({"default": source}, {"bos_token": "", "eos_token": end_token})
            return callformats.learn(template, [end_token] if end_token else [])
        return None

    def is_token(text: str) -> bool:
        return len(endpoint.tokenize(text, add_special=False)) == 1

    return Abilities(render, learn_format, is_token, reads_any_format=True)
