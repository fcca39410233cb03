"""Commands that run a model. The engine is imported only when one of them is called."""

import contextlib
import math
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from sessionstore import SessionNotFound, Store
from sessionstore.cli import options, output
from sessionstore.cli.options import StoreDir, User
from sessionstore.common import checks
from sessionstore.common.units import format_size
from sessionstore.results import DEFAULT_USER

if TYPE_CHECKING:
    from sessionstore.engine import Engine

commands = typer.Typer()

Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        metavar="MODEL",
        help=f"A Hugging Face name or a folder; by default {options.DEFAULT_MODEL}.",
    ),
]
Context = Annotated[
    int | None, options.count_option("Tokens in a conversation; by default what the model and memory allow.")
]
Threads = Annotated[int | None, options.count_option("Threads to compute on; by default the big cores.")]
NoSave = Annotated[bool, typer.Option("--no-save", help="Read no store and write no file.")]


@commands.command()
def chat(
    message: Annotated[
        str | None,
        typer.Argument(
            metavar="[MESSAGE]", help="One message; `-` reads it from stdin. Else each line is one."
        ),
    ] = None,
    store: StoreDir = None,
    model: Model = None,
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
    max_tokens: Annotated[
        int | None, options.count_option("Tokens in a reply; by default until it ends.")
    ] = None,
    temperature: Annotated[
        float, typer.Option(metavar="T", help="0 always takes the likeliest token.")
    ] = 0.6,
    top_p: Annotated[
        float, typer.Option(metavar="P", help="Sample among the tokens that make up this share.")
    ] = 0.9,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End the reply here; repeatable.")
    ] = None,
    thinking: Annotated[
        bool | None,
        typer.Option("--thinking/--no-thinking", help="For models that can think first; remembered."),
    ] = None,
    context: Context = None,
    continue_as: Annotated[
        str | None, typer.Option(metavar="NAME", help="If the context is full, go on in this new session.")
    ] = None,
    kv_type: options.KvType = None,
    threads: Threads = None,
    no_save: NoSave = False,
) -> None:
    """Chat with a model. A session resumes where it stopped, with its model and system prompt."""
    from sessionstore.cli import dialogue
    from sessionstore.engine import Chat, Sampling

    sampling = Sampling(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed, stop=stop or ()
    )
    name = dialogue.new_name() if session is None else checks.name(session, "a session's name")
    checks.name(user, "a user's name")
    with contextlib.nullcontext() if no_save else Store(options.store_path(store)) as opened:
        remembered = _remembered(opened, name, user)
        engine = load_engine(
            remembered.get("model") if model is None else model,
            opened,
            context,
            kv_type or remembered.get("kv_type"),
            threads,
        )
        if opened:
            warn_of_small_limits(opened, user, engine.context, engine.geometry.bytes_per_token)
        talk = Chat(engine, name, user=user, system=system, thinking=thinking)
        dialogue.Dialogue(talk, sampling, store, continue_as, is_named=session is not None).run(message)


def load_engine(
    model: str | None, store: Store | None, context: int | None, kv_type: str | None, threads: int | None
) -> "Engine":
    from sessionstore.engine import Engine

    name = options.DEFAULT_MODEL if model is None else model
    return Engine.load(name, store=store, context=context, kv_type=str(kv_type or "float32"), threads=threads)


def _remembered(store: Store | None, name: str, user: str) -> dict[str, str]:
    try:
        metadata = store.session(name, user=user).metadata if store else {}
    except SessionNotFound:
        return {}
    return {key: value for key, value in metadata.items() if isinstance(value, str)}


def warn_of_small_limits(store: Store, user: str, context: int, bytes_per_token: int) -> None:
    limits, needed = store.limits(), context * bytes_per_token
    enough = f"{math.ceil(needed * 1.05 / 2**20)}MiB"  # files have headers too
    quota = limits.quota_of(user)
    for limit, least, change in (
        (limits.max_bytes, needed, f"--max-bytes {enough}"),
        (quota, needed, f"--user {shlex.quote(user)} --max-user-bytes {enough}"),
        (limits.max_tokens, context, f"--max-tokens {context}"),
    ):
        if limit is not None and limit < least:
            output.note(
                f"the store's limits keep {limit * context // least:,} tokens of a full context of {context:,} "
                f"({format_size(needed)}); raise them with: "
                f"sessionstore limits --store {shlex.quote(str(store.path))} {change}"
            )
