"""The `chat` command."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

import typer

from sessionstore import SessionNotFound, Store
from sessionstore.cli import models, options, output, remote, text_input
from sessionstore.cli.models import Context, LlamaArgs, LlamaServer, Model, SlotDir, Threads
from sessionstore.cli.options import Date, StoreDir, User
from sessionstore.common import checks
from sessionstore.runtime.loading import ModelOptions
from sessionstore.store.results import DEFAULT_USER

commands = typer.Typer()

_USUAL_SAMPLING = {"temperature": 0.6, "top_p": 0.9}


@commands.command()
def chat(
    message: Annotated[
        str | None,
        typer.Argument(
            metavar="MESSAGE",
            help="One message, which follows any piped text; `-` is that text alone. Else each line is one.",
        ),
    ] = None,
    store: StoreDir = None,
    model: Model = None,
    runs_on: models.BackendChoice = None,
    session: Annotated[
        str | None,
        typer.Option(
            "--session",
            "-s",
            metavar="NAME",
            help="Resume or start it.",
            autocompletion=options.session_names,
        ),
    ] = None,
    user: User = DEFAULT_USER,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The system prompt, which is remembered.")
    ] = None,
    file: Annotated[
        list[Path] | None,
        typer.Option(
            "--file",
            "-f",
            metavar="PATH",
            help="A text file, PDF or folder to go before the first message; repeatable.",
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, options.count_option("Tokens in a reply; by default until it ends.")
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(
            metavar="T", help="0 always takes the likeliest token; by default the model's own, or 0.6."
        ),
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(
            metavar="P", help="Sample among the tokens that make up this share; the model's own, or 0.9."
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End the reply here; repeatable.")
    ] = None,
    thinking: Annotated[
        bool | None,
        typer.Option("--thinking/--no-thinking", help="For models that can think first; remembered."),
    ] = None,
    date: Date = None,
    context: Context = None,
    continue_as: Annotated[
        str | None, typer.Option(metavar="NAME", help="If the context is full, go on in this new session.")
    ] = None,
    weights: options.Weights = None,
    kv_type: options.KvType = None,
    draft: options.Draft = None,
    threads: Threads = None,
    llama_server: LlamaServer = None,
    slot_dir: SlotDir = None,
    llama_args: LlamaArgs = None,
    from_stdin: Annotated[
        bool, typer.Option("--stdin", help="Read stdin to its end as one text, even from a terminal.")
    ] = False,
    no_save: Annotated[
        bool, typer.Option("--no-save", help="Read no store, and keep no text or state.")
    ] = False,
) -> None:
    """Chat with a model. A session resumes where it stopped, with its model and system prompt."""
    from sessionstore.cli import dialogue
    from sessionstore.conversation import documents
    from sessionstore.runtime.requests import Policy, Request, Sampling, SessionOptions

    given = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed, "stop": stop}
    sampling: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    Sampling(**sampling)  # Bad values are refused before the model loads.
    if max_tokens == 0:
        raise typer.BadParameter(
            "--max-tokens must be at least 1, since a message is saved together with its reply"
        )
    name = dialogue.new_name() if session is None else checks.name(session, "a session's name")
    checks.name(user, "a user's name")
    if no_save and session is not None:
        raise typer.BadParameter("--no-save neither resumes nor keeps a session, so it takes no --session")
    attached = documents.of_paths(file or (), lambda cause: output.note(f"skipped: {cause}"))
    if message == "-":
        message = text_input.piped_document(is_asked_for=True)
    elif from_stdin or message is not None:
        message = "\n\n".join(filter(None, (text_input.piped_document(is_asked_for=from_stdin), message)))
    choice = ModelOptions(
        model, context, kv_type, threads, llama_server, slot_dir, llama_args, weights, draft, runs_on
    )
    with contextlib.ExitStack() as stack:
        opened, stored = None if no_save else stack.enter_context(Store(options.store_path(store))), None
        if opened:
            stack.enter_context(remote.in_touch(opened))
            with contextlib.suppress(SessionNotFound):
                stored = opened.session(name, user=user)
        backend = (choice.for_session(stored) if stored else choice).start(opened)
        stack.callback(backend.close)
        models.warn_of_small_limits(backend, opened, user)
        template = Request(
            sampling=Sampling(**{**_USUAL_SAMPLING, **backend.sampling_defaults, **sampling}),
            user=user,
            session=SessionOptions(name, system, continue_as=continue_as),
            thinking=thinking,
            policy=Policy(date=date),
        )
        dialogue.Dialogue(backend, template, attached, store_option=store, is_named=session is not None).run(
            message
        )
