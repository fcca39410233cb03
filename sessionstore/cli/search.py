"""The `search` command."""

import itertools
import re
import time
from typing import Annotated

import typer

from sessionstore import Found
from sessionstore.cli import options, output
from sessionstore.cli.options import Json, StoreDir, User
from sessionstore.common.units import format_age
from sessionstore.store.results import DEFAULT_USER

commands = typer.Typer()

_USUAL_LIMIT = 20


@commands.command()
def search(
    query: Annotated[list[str], typer.Argument(metavar="QUERY", help="The words, which must all occur.")],
    store: StoreDir = None,
    user: User = DEFAULT_USER,
    limit: Annotated[
        int | None, options.count_option(f"Only the latest N; {_USUAL_LIMIT} by default.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find a user's conversations by their words.

    Case and accents do not matter. A word of three letters or more also finds those that begin with it.
    """
    most = _USUAL_LIMIT if limit is None else limit
    with options.store_if_any(store) as opened:
        found = opened.search(" ".join(query), user=user, limit=most + 1) if opened else []
    if as_json:
        return output.as_json_lines([vars(each.session) | _place(each) for each in found[:most]])
    for each in found[:most]:
        output.say(f"{output.one_line(each.session.name)} ({format_age(time.time() - each.session.used_at)})")
        typer.echo(f"  {_marked(each)}")
    if len(found) > most:
        output.note("older conversations match too; --limit shows more")
    elif not found:
        output.note(f"no conversation of user {user!r} matches")


def _place(found: Found) -> dict[str, object]:
    return {"message": found.message, "excerpt": found.excerpt, "spans": found.spans}


def _marked(found: Found) -> str:
    """`typer.echo` takes the styles out again unless it writes to a terminal."""
    edges = [0, *(edge for span in found.spans for edge in span), len(found.excerpt)]
    pieces = [output.safe(re.sub(r"\s+", " ", found.excerpt[a:b])) for a, b in itertools.pairwise(edges)]
    pieces[1::2] = [typer.style(piece, bold=True, underline=True) for piece in pieces[1::2]]
    return "".join(pieces)
