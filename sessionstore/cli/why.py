"""The `why` command: the costliest of the latest forks."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sessionstore import Divergence, Geometry, StoreError
from sessionstore.cli import backends, options, output
from sessionstore.cli.options import AnyUser, Json, StoreDir
from sessionstore.common.units import format_age, plural

if TYPE_CHECKING:
    from sessionstore.runtime.forks import Decode, Fork

commands = typer.Typer()

_LATEST = 200
_SAME_PLACE_TOKENS = 24  # A timestamp parts from the last one at any of its digits.


@commands.command()
def why(
    store: StoreDir = None,
    user: AnyUser = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", "-m", metavar="MODEL", help="Spell the tokens with this model; by default their own."
        ),
    ] = None,
    limit: Annotated[int | None, options.count_option("Only the costliest N places; by default 5.")] = None,
    as_json: Json = False,
) -> None:
    """Show where the latest prompts left stored ones, the costliest place first, with the words on both sides."""
    with options.store_if_any(store) as opened:
        latest = opened.divergences(user=user, limit=_LATEST) if opened else []
    by_geometry = defaultdict(list)
    for found in latest:
        if found.cost:
            by_geometry[found.geometry].append(found)
    places = []
    for geometry, costly in by_geometry.items():
        with _decoder(geometry, model) as decode:
            places += _places(costly, decode)
    places = sorted(places, key=lambda place: -place["total_cost"])[: 5 if limit is None else limit]
    if as_json:
        return output.as_json(places)
    if not places:
        output.say("No stored prompt has lost tokens by leaving an earlier one.")
    for number, place in enumerate(places):
        times = f"{plural(place['total_cost'], 'token')} in {plural(place['prompts'], 'prompt')}"
        output.say("\n" * bool(number) + output.one_line(f"{times} of {place['user']} on {place['model']}"))
        output.say(f"  {format_age(time.time() - place['used_at'])}, {place['detail']}:")
        for line in quoted(place["fork"]):
            output.say(f"  {line}")


def quoted(fork: "Fork") -> list[str]:
    """The stored words above the new ones, and a mark where they part."""
    from rich.cells import cell_len

    before = "…" + output.one_line(fork.before)
    stored = (
        "(a shared prompt, which is not shown)"
        if fork.stored is None
        else f"{before}{output.one_line(fork.stored)}…"
    )
    return [
        f"stored  {stored}",
        f"new     {before}{output.one_line(fork.new)}…",
        f"{'':{8 + cell_len(before)}}^",
    ]


def _places(latest_first: list[Divergence], decode: "Decode") -> list[dict[str, Any]]:
    """One cause makes a fork in every prompt, so those at one place are counted together."""
    from sessionstore.runtime import forks

    places: list[dict[str, Any]] = []
    for found in latest_first:
        near = (
            place for place in places if abs(place["fork"].position - found.position) <= _SAME_PLACE_TOKENS
        )
        if place := next((place for place in near if place["user"] == found.user), None):
            place["prompts"] += 1
            place["total_cost"] += found.cost
            continue
        roles = forks.roles_in(forks.text_of(found.before, decode))
        # Only the last reply is spelt differently, which the turn has reported as healthy.
        if roles[-1:] == ["assistant"] and not forks.roles_in(forks.text_of(found.stored, decode)):
            continue
        fork = forks.Fork.of(found, len(roles) - 1 if roles else None, roles[-1] if roles else None, decode)
        about = {"user": found.user, "model": found.geometry.label, "used_at": found.used_at}
        places.append(about | {"prompts": 1, "total_cost": found.cost, "detail": fork.sentence, "fork": fork})
    return places


@contextlib.contextmanager
def _decoder(geometry: Geometry, model: str | None) -> Iterator["Decode"]:
    with contextlib.ExitStack() as stack:
        try:
            decode = stack.enter_context(backends.decoder(model or backends.model_of(geometry)))
        except StoreError as error:
            if model:
                raise
            output.note(f"showing ids for {geometry.label}, since {error}; name the model with --model")

            def decode(ids: list[int]) -> str:
                return "".join(f"[{id_}]" for id_ in ids)

        yield decode
