"""Commands that move sessions in and out as files."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sessionstore import Store, StoreError
from sessionstore.cli import options, output
from sessionstore.cli.options import Force, Json, SessionName, StoreDir, User
from sessionstore.common.units import format_size, plural
from sessionstore.store import foreign
from sessionstore.store.results import DEFAULT_USER

if TYPE_CHECKING:
    from sessionstore.formats import Imported, ImportedChats

commands = typer.Typer()


@commands.command("import")
def import_(
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILE|DIR...", help="Their format is told from their bytes.")
    ],
    store: StoreDir = None,
    session: Annotated[
        str | None,
        typer.Option(
            "--session", "-s", metavar="NAME", help="For one file; else each is named after its file."
        ),
    ] = None,
    user: User = DEFAULT_USER,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "-m",
            metavar="MODEL",
            help="Check the state against this model, so that chat resumes it.",
        ),
    ] = None,
    weights: options.Weights = None,
    kv_type: options.KvType = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help=f"The relative error that --model accepts; {foreign.DEFAULT_TOLERANCE} by default.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Bring in chats from ChatGPT, Open WebUI or a list of messages, files of Kestrel or Colibrì, or our exports."""
    from sessionstore.formats import ImportedChats, chat_files, import_chats, import_session, inspecting

    files = {
        file: path.is_dir()
        for path in paths
        for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    }
    if session is not None and (len(paths) > 1 or paths[0].is_dir()):
        raise typer.BadParameter("--session names one file's session; several are named after their files")
    if model is None and (weights, kv_type, tolerance) != (None, None, None):
        raise typer.BadParameter("--weights, --kv-type and --tolerance go with --model")
    imported: list[Imported | ImportedChats] = []
    failed, engine = False, None
    with Store(options.store_path(store)) as opened:
        if model is not None:
            from sessionstore.engine import Engine

            engine = Engine.load(
                model, store=opened, weights=weights or "original", kv_type=kv_type or "float32"
            )
        within = foreign.DEFAULT_TOLERANCE if tolerance is None else tolerance
        with_state = functools.partial(import_session, engine=engine, tolerance=within)
        for file, is_in_folder in files.items():
            try:
                with output.progress("importing") as progress:
                    bring = import_chats if chat_files.may_hold_chats(file) else with_state
                    imported.append(
                        done := bring(opened, file, session=session, user=user, progress=progress)
                    )
            except StoreError as error:
                is_stranger = is_in_folder and isinstance(error, inspecting.UnknownFormat)
                failed = failed or not is_stranger
                output.note(f"{'skipped' if is_stranger else 'error'}: {error}")
                continue
            if isinstance(done, ImportedChats):
                warning, line = (
                    "it has no state, so --model has no effect" if engine else "",
                    _chats(file, done),
                )
            else:
                warning, line = done.warning, _outcome(done)
            if warning:
                output.note(f"{file}: {warning}")
            if not as_json:
                output.say(line)
    if as_json:
        output.as_json(imported)
    if not imported and not failed:
        raise StoreError("there is nothing to import")
    raise typer.Exit(int(failed))


def _chats(file: Path, done: "ImportedChats") -> str:
    names = done.sessions
    added = f"session {names[0]}" if len(names) == 1 else plural(len(names), "session")
    line = f"{file.name}: {added} ({done.format})" + (f"; {done.known:,} here already" if done.known else "")
    left_out = ", ".join(f"{kind} ({count:,})" for kind, count in done.left_out.items())
    return output.one_line(f"{line}; left out: {left_out}" if left_out else line)


def _outcome(done: "Imported") -> str:
    line = f"{output.one_line(done.session)}: {plural(done.length, 'token')}"
    line += f", {done.cached_tokens:,} with state ({done.format})"
    if done.error is not None:
        return f"{line}; bound, agreeing within {done.error:.2%}"
    return f"{line}; pinned, and bound to no model" if done.pinned else line


@commands.command()
def export(
    name: SessionName,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A file, or a folder to put it in.")],
    store: StoreDir = None,
    user: User = DEFAULT_USER,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            help="safetensors, json, markdown, colibri, kestrel (float32) or kestrel2 (8-bit). "
            "By default what OUT's suffix says, else safetensors.",
        ),
    ] = None,
    block: Annotated[
        int | None, options.count_option("Kestrel's block size; by default as imported, else 32.")
    ] = None,
    vocabulary: Annotated[
        int | None, options.count_option("For Colibrì, if the session does not know it.")
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a session to a file: for Kestrel or Colibrì, whole for another board, or its transcript."""
    from sessionstore.formats import export_session
    from sessionstore.formats.exporting import WITHOUT_STATE

    with options.existing_store(store) as opened, output.progress("exporting") as progress:
        done = export_session(
            opened,
            name,
            out,
            format=format,
            user=user,
            overwrite=force,
            block=block,
            vocabulary=vocabulary,
            progress=progress,
        )
    if done.format == "kestrel":
        output.note(
            "Kestrel reads this version only with VLLM_KV_NOF32=0; for its default, use --format kestrel2"
        )
    # The last token never has any.
    if done.format not in WITHOUT_STATE and done.cached_tokens < done.length - 1:
        output.note(
            f"only {done.cached_tokens:,} of the session's {done.length:,} tokens have state in the store"
        )
    if as_json:
        return output.as_json(done)
    output.say(output.one_line(f"wrote {done.path} ({done.format}, {format_size(done.size)})"))
