"""Refuse an option that is given twice, of which the parser would keep only the last."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperGroup


def refuse(command: Any, arguments: Sequence[str], parent: typer.Context | None = None) -> None:
    """It covers the subcommand too. Any other fault of the arguments is left for the real parse to report."""
    context = typer.Context(command, parent, resilient_parsing=True, **command.context_settings)
    _, rest, given = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(given).items():
        if count == 1 or option.multiple:
            continue
        if option.secondary_opts:
            raise typer.BadParameter(
                f"give only one of {option.opts[0]} and {option.secondary_opts[0]}, once"
            )
        if not option.is_flag:
            raise typer.BadParameter(f"{option.opts[0]} takes one value, but was given {count} times")
    if isinstance(command, TyperGroup) and rest and rest[0] in command.commands:
        refuse(command.commands[rest[0]], rest[1:], context)
