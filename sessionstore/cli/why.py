"""The `why` command: the costliest of the latest divergences."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sessionstore import Divergence, Geometry, StoreError
from sessionstore.cli import options, output
from sessionstore.cli.options import AnyUser, Json, StoreDir
from sessionstore.common.units import format_age, plural
from sessionstore.runtime import loading

if TYPE_CHECKING:
    from sessionstore.runtime.misses import Decode, DivergenceReport

commands = typer.Typer()

_LATEST = 200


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
    from sessionstore.runtime import misses

    with options.store_if_any(store) as opened:
        latest = opened.divergences(user=user, limit=_LATEST) if opened else []
    by_geometry = defaultdict(list)
    for found in latest:
        if found.cost:
            by_geometry[found.geometry].append(found)
    places: list[dict[str, Any]] = []
    for geometry, costly in by_geometry.items():
        with _decoder(geometry, model) as decode:
            places += [_place(*found) for found in misses.by_place(costly, decode)]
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


def quoted(report: "DivergenceReport") -> list[str]:
    """The stored words above the new ones, and a mark where they part."""
    from rich.cells import cell_len

    before = "…" + output.one_line(report.before)
    stored = (
        "(a shared prompt, which is not shown)"
        if report.stored is None
        else f"{before}{output.one_line(report.stored)}…"
    )
    return [
        f"stored  {stored}",
        f"new     {before}{output.one_line(report.new)}…",
        f"{'':{8 + cell_len(before)}}^",
    ]


def _place(report: "DivergenceReport", group: list[Divergence]) -> dict[str, Any]:
    about = {"user": group[0].user, "model": group[0].geometry.label, "used_at": group[0].used_at}
    cost = sum(found.cost for found in group)
    return about | {"prompts": len(group), "total_cost": cost, "detail": report.sentence, "fork": report}


@contextlib.contextmanager
def _decoder(geometry: Geometry, model: str | None) -> Iterator["Decode"]:
    with contextlib.ExitStack() as stack:
        try:
            decode = stack.enter_context(loading.decoder(model or loading.model_of(geometry)))
        except StoreError as error:
            if model:
                raise
            output.note(f"showing ids for {geometry.label}, since {error}; name the model with --model")

            def decode(ids: list[int]) -> str:
                return "".join(f"[{id_}]" for id_ in ids)

        yield decode
