"""Spare a command's start the work that typer would do for nothing. On a board it is a large part of the wait."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer


def command_for(app: typer.Typer, arguments: Sequence[str]) -> Any:
    """The app with only the group of the command that is called, if it is plain which that is."""
    narrowed = copy.copy(app)
    narrowed.registered_groups = [
        group for group in app.registered_groups if arguments and arguments[0] in _names(group.typer_instance)
    ]
    if not narrowed.registered_groups or not {"-h", "--help"}.isdisjoint(arguments):
        return typer.main.get_command(app)
    command: Any = typer.main.get_command(narrowed)
    called = command.commands[arguments[0]]
    command.params, command.add_help_option, called.add_help_option = [], False, False
    for parameter in called.params:
        _skip_needless_validation(parameter)
    return command


def _names(group: Any) -> list[str]:
    if isinstance(group.info.name, str):  # its commands lie one level down
        return []
    return [command.name or command.callback.__name__ for command in group.registered_commands]


def _skip_needless_validation(parameter: Any) -> None:
    """typer validates every value with pydantic, whose import takes as long as NumPy's. Defaults and text need none."""
    kind = getattr(getattr(parameter, "type_descriptor", None), "validation_annotation", None)
    validate = parameter.process_value

    def process_value(context: Any, value: Any) -> Any:
        if isinstance(value, str) and kind in (str, Path):
            return kind(value)
        is_default = value is parameter.default and not parameter.required
        return value if is_default else validate(context, value)

    if kind is not None and parameter.callback is None:
        parameter.process_value = process_value
