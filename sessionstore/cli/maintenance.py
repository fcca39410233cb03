"""Commands that check, repair, shrink and back up a store."""

from pathlib import Path
from typing import Annotated

import typer

from sessionstore import CatalogueDamaged, Store
from sessionstore.cli import options, output
from sessionstore.cli.options import Force, Json, StoreDir
from sessionstore.common.units import format_size, plural
from sessionstore.store.maintenance import verification

commands = typer.Typer()


@commands.command()
def verify(
    store: StoreDir = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Mend what is found; rebuild a bad catalogue.")
    ] = False,
    backup: Annotated[
        Path | None,
        typer.Option("--from", metavar="BACKUP", help="With --repair: bring back its sessions too."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Read every payload, and compare files and catalogue both ways. Exits 1 if something is wrong."""
    if backup and not repair:
        raise typer.BadParameter("--from goes with --repair")
    path = options.store_path(store)
    with output.progress("verifying") as progress:
        try:
            if backup:
                report = Store.rebuild(path, backup=backup, progress=progress)
            else:
                with options.existing_store(path) as opened:
                    report = opened.verify(repair=repair, progress=progress)
        except CatalogueDamaged as error:
            report = Store.rebuild(path, progress=progress) if repair else verification.unreadable(error)
    if as_json:
        output.as_json(report)
    else:
        for problem in report.problems:
            output.say(output.one_line(f"{problem.kind}: {problem.subject}: {problem.detail}"))
        held = f"{plural(report.sessions, 'session')}, {plural(report.segments, 'file')}, {format_size(report.bytes)}"
        if report.ok:
            output.say(f"{'repaired' if report.repaired else 'ok'}: {held}")
        else:
            output.say(
                f"{plural(len(report.problems), 'problem')}; `sessionstore verify --repair` mends the store"
            )
    raise typer.Exit(0 if report.ok else 1)


@commands.command()
def compact(
    store: StoreDir = None,
    older_than: Annotated[
        float, options.age_option("Compress state that is unused this long: 1d by default, 0 for all.")
    ] = "1d",  # type: ignore[assignment]  # The parser reads a default too.
    as_json: Json = False,
) -> None:
    """Merge small files and compress cold state. Safe while the store is in use."""
    with options.existing_store(store) as opened, output.progress("compacting") as progress:
        done = opened.compact(older_than=older_than, progress=progress)
    if as_json:
        return output.as_json(done)
    output.say(
        f"merged {plural(done.merged_segments, 'file')} and compressed {done.compressed_segments:,}: "
        f"{format_size(done.bytes_before)} became {format_size(done.bytes_after)}"
    )
    if older_than and done.bytes_before and not done.compressed_segments:
        output.note("--older-than 0 compresses recently used state too")


@commands.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write.")],
    store: StoreDir = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Copy transcripts and settings, without state, to one file. Safe while the store is in use."""
    with options.existing_store(store) as opened:
        count = opened.backup(file, overwrite=force)
    if as_json:
        return output.as_json({"path": str(file), "sessions": count})
    output.say(output.one_line(f"wrote {plural(count, 'session')} to {file}"))
