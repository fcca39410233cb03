"""Run a chat template, with the filters and functions that transformers gives one."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox

from sessionstore.conversation.abilities import Fields, with_arguments_as_text
from sessionstore.conversation.prompts import Settings, map_texts
from sessionstore.errors import InvalidInput

# {% generation %} only marks text for training.
_GENERATION = re.compile(r"({%-?\s*)(end)?generation(?=\s*-?%})")


class JinjaTemplate:
    def __init__(self, sources: Mapping[str, str], named_tokens: Mapping[str, str]) -> None:
        """`sources` has the `default` one, and may have another for `tool_use`."""
        self._sources, self._named_tokens = sources, named_tokens
        self._default = _compiled(sources["default"])

    @cached_property
    def _for_tools(self) -> jinja2.Template:
        return _compiled(self._sources["tool_use"]) if "tool_use" in self._sources else self._default

    def render(
        self, messages: list[Fields], tools: list[Fields], settings: Settings, *, asks_for_reply: bool = True
    ) -> str:
        template = self._for_tools if tools else self._default
        variables: dict[str, Any] = {
            **self._named_tokens,
            **({"tools": tools} if tools else {}),
            **settings.variables,
        }
        variables |= {"add_generation_prompt": asks_for_reply, "strftime_now": settings.now.strftime}

        def rendered(given: list[Fields]) -> str:
            """Some templates change what they are given, so each gets a copy."""
            return template.render(map_texts(variables | {"messages": given}, str))

        try:
            try:
                return rendered(messages)
            except TypeError:  # DeepSeek's templates join a call's arguments to text.
                return rendered(list(map(with_arguments_as_text, messages)))
        except (
            jinja2.TemplateError,
            TypeError,
            ValueError,
            LookupError,
            ArithmeticError,
            RecursionError,
        ) as error:
            raise InvalidInput(f"the model's chat template cannot render these messages: {error}") from None


def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    environment.globals["raise_exception"] = _refuse
    try:
        return environment.from_string(
            _GENERATION.sub(lambda found: found[1] + ("endif" if found[2] else "if true"), source)
        )
    except jinja2.TemplateError as error:
        raise InvalidInput(f"the chat template does not compile: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
