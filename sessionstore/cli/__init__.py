"""The `sessionstore` command. Exit 0 on success, 1 on a failure or a finding, 2 on wrong usage."""

import importlib
import io
import logging
import os
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from sessionstore.cli import output
from sessionstore.errors import BadOptions, StoreError

_COMMANDS_BY_MODULE = {
    "chat": ["chat"],
    "serve": ["serve", "warm"],
    "mlx": ["mlx-server"],
    "listing": ["ls", "show", "tree", "stats", "search"],
    "why": ["why"],
    "bench": ["bench"],
    "housekeeping": ["prune", "rm", "fork", "rename", "pin", "unpin", "limits"],
    "maintenance": ["verify", "compact", "backup"],
    "files": ["import", "export"],
    "inspecting": ["inspect"],
    "users": ["users"],
    "remote": ["remote"],
}


def app_for(command: str | None = None) -> typer.Typer:
    """The app with all commands, or with only the module that has this one, which starts sooner."""
    modules = [module for module, names in _COMMANDS_BY_MODULE.items() if command in names]
    app = typer.Typer(
        name="sessionstore",
        help="Keep a language model's attention state on disk, so that conversations resume at once.",
        add_completion=not modules,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for module in modules or _COMMANDS_BY_MODULE:
        app.add_typer(importlib.import_module(f"sessionstore.cli.{module}").commands)
    return app


def run(arguments: Sequence[str]) -> int:
    try:
        command = typer.main.get_command(app_for(arguments[0] if arguments else None))
        _refuse_repeats(command, arguments)
        status = command(list(arguments) or ["--help"], prog_name="sessionstore", standalone_mode=False)
        sys.stdout.flush()
        return status if isinstance(status, int) else 0
    except typer.TyperException as error:
        output.note(f"error: {error.format_message()}")
        return error.exit_code
    except BadOptions as error:
        output.note(f"error: {typer.BadParameter(str(error)).format_message()}")
        return 2
    except (typer.Abort, KeyboardInterrupt):
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at its exit.
        return 1
    except (StoreError, OSError, MemoryError) as error:
        output.note(f"error: {str(error) or 'there is not enough memory'}")
        return 1


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    log = logging.getLogger("sessionstore")
    log.setLevel(logging.INFO)
    log.addHandler(output.Notices())
    sys.exit(run(sys.argv[1:]))


def _refuse_repeats(command: Any, arguments: Sequence[str], parent: typer.Context | None = None) -> None:
    """The parser would keep only the last. Any other fault of the arguments is left for the real parse to report."""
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
        _refuse_repeats(command.commands[rest[0]], rest[1:], context)
