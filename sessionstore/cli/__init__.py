"""The `sessionstore` command. Exit 0 on success, 1 on a failure or a finding, 2 on wrong usage."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from sessionstore.cli import bench, keep, look, mend, move, output, quickstart, serve, talk, users
from sessionstore.errors import StoreError

app = typer.Typer(
    name="sessionstore",
    help="Keep a language model's attention state on disk, so that conversations resume at once.",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for group in (talk, serve, look, bench, keep, mend, move, users):
    app.add_typer(group.commands)


def run(arguments: Sequence[str]) -> int:
    try:
        command = quickstart.command_for(app, arguments)
        status = command(list(arguments) or ["--help"], prog_name="sessionstore", standalone_mode=False)
        sys.stdout.flush()
        return status if isinstance(status, int) else 0
    except typer.TyperException as error:
        output.note(f"error: {error.format_message()}")
        return error.exit_code
    except (typer.Abort, KeyboardInterrupt):
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's exit flushes again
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
