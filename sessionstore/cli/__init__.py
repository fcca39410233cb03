"""The `sessionstore` command. Exit 0 on success, 1 on a failure or a finding, 2 on wrong usage."""

import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from sessionstore.cli import output, repeats
from sessionstore.errors import StoreError

_COMMANDS_BY_MODULE = {
    "chat": ["chat"],
    "serve": ["serve", "warm"],
    "listing": ["ls", "show", "tree", "stats"],
    "search": ["search"],
    "why": ["why"],
    "bench": ["bench"],
    "housekeeping": ["prune", "rm", "fork", "rename", "pin", "unpin", "limits"],
    "maintenance": ["verify", "compact", "backup"],
    "files": ["import", "export", "inspect"],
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
        repeats.refuse(command, arguments)
        status = command(list(arguments) or ["--help"], prog_name="sessionstore", standalone_mode=False)
        sys.stdout.flush()
        return status if isinstance(status, int) else 0
    except typer.TyperException as error:
        output.note(f"error: {error.format_message()}")
        return error.exit_code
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
