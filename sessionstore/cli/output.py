"""Results go to stdout and status to stderr. Control characters in users' text reach neither."""

import contextlib
import dataclasses
import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import typer

from sessionstore.store.results import Progress

# C0 and C1 controls but tab and newline, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def safe(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return safe(text).replace("\n", "\\n").replace("\t", "\\t")


def say(text: str = "") -> None:
    print(safe(text))


def note(text: str) -> None:
    sys.stdout.flush()
    print(one_line(text), file=sys.stderr, flush=True)


class Notices(logging.Handler):
    """Shows the log records that a person who is waiting should see."""

    always_from = logging.ERROR

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "notice", False) or record.levelno >= self.always_from:
            for line in self.format(record).splitlines():
                note(line)


def fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def as_json(value: Any) -> None:
    # It is written in ASCII, so that C1 controls are escaped too.
    print(json.dumps(value, indent=2, default=fields_of))


def as_json_lines(items: Sequence[Any]) -> None:
    """A JSON list with an item on each line. Python indents JSON many times slower than it writes it."""
    print("[" + ",".join(f"\n  {json.dumps(item)}" for item in items) + ("\n]" if items else "]"))


def table(headings: Sequence[str], rows: Iterable[Sequence[str | int]], *, right: Sequence[str] = ()) -> None:
    """Never wrapped or cut, so that a name can be copied. Numbers and the `right` columns align right."""
    from rich.cells import cell_len

    rows = list(rows)
    at_right = [
        name in right or any(isinstance(row[at], int) for row in rows) for at, name in enumerate(headings)
    ]
    lines = [
        [f"{cell:,}" if isinstance(cell, int) else one_line(cell) for cell in row]
        for row in [headings, *rows]
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [
            gap + cell if flush else cell + gap for cell, gap, flush in zip(line, gaps, at_right, strict=True)
        ]
        print("  ".join(cells).rstrip())


def pairs(values: Mapping[str, str | int]) -> None:
    width = max(map(len, values))
    for name, value in values.items():
        print(f"{name:{width}}  {f'{value:,}' if isinstance(value, int) else one_line(value)}")


class ProgressBar:
    """Appears on a terminal once there is work to show, and leaves no trace."""

    def __init__(self, description: str) -> None:
        self._description = description
        self._bar: Any = None

    def update(self, done: int, total: int) -> None:
        if self._bar is None and done < total and sys.stderr.isatty():
            from rich import console, progress

            self._bar = progress.Progress(
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task(self._description, total=total)
            self._bar.start()
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


@contextlib.contextmanager
def progress(description: str) -> Iterator[Progress]:
    with contextlib.closing(ProgressBar(description)) as bar:
        yield bar.update


def confirm(question: str, *, yes: bool) -> None:
    """Go on only if the user agrees. A script must pass --yes."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise typer.BadParameter(f"{question} Pass --yes to confirm.", param_hint="--yes")
    if not typer.confirm(one_line(question), err=True):
        note("nothing was removed")
        raise typer.Exit(1)
