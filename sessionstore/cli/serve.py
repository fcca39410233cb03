"""The commands that serve a model to others: `serve`, and `warm` for its system prompts."""

import contextlib
import gc
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sessionstore import InvalidInput, Store, StoreError
from sessionstore.cli import models, options, output, text_input
from sessionstore.cli.models import Context, LlamaArgs, LlamaServer, Model, SlotDir, Threads
from sessionstore.cli.options import Date, KvType, StoreDir, User
from sessionstore.common import checks, heap
from sessionstore.common.paths import expanded
from sessionstore.common.units import plural
from sessionstore.runtime.loading import DEFAULT_MODEL, ModelOptions
from sessionstore.store.results import DEFAULT_USER

if TYPE_CHECKING:
    from sessionstore.runtime.backend import Backend
    from sessionstore.runtime.offers import Listing, Offer
    from sessionstore.runtime.registry import OfferedModel

commands = typer.Typer()


@commands.command()
def serve(
    store: StoreDir = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            "-m",
            metavar="[NAME=]MODEL",
            help=f"A model as `chat` takes it. It may be repeated. By default {DEFAULT_MODEL}.",
        ),
    ] = None,
    models_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also offer the models in this folder, or in Ollama's.")
    ] = None,
    model_options: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file with a table of options for each model.")
    ] = None,
    max_models: Annotated[int | None, options.count_option("Keep at most so many loaded.")] = None,
    idle_unload: Annotated[
        float | None, options.age_option("Unload a model that is idle for so long.")
    ] = None,
    runs_on: models.BackendChoice = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs users with keys.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    cors_origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", help="Let the web pages of this origin call the API. It may be repeated."
        ),
    ] = None,
    memory: Annotated[
        int | None,
        options.size_option(
            "For conversations, and with several models for their weights too; by default what is free."
        ),
    ] = None,
    context: Context = None,
    weights: options.Weights = None,
    kv_type: KvType = None,
    draft: options.Draft = None,
    threads: Threads = None,
    llama_server: LlamaServer = None,
    slot_dir: SlotDir = None,
    llama_args: LlamaArgs = None,
    thinking: Annotated[
        bool | None,
        typer.Option("--thinking/--no-thinking", help="For every request, whatever it asks."),
    ] = None,
    date: Date = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Drop the oldest turns of a chat that outgrows the context.")
    ] = False,
    no_save: Annotated[
        bool, typer.Option("--no-save", help="Keep no state or session; only read the store's keys.")
    ] = False,
) -> None:
    """Serve the APIs of OpenAI, Anthropic and Ollama, and a chat page, with everyone's conversations kept warm."""
    from sessionstore.runtime.registry import Budget, Registry
    from sessionstore.runtime.requests import Policy
    from sessionstore.server import hosting
    from sessionstore.server.access import Gate, checked_origin
    from sessionstore.server.app import create_app

    usual = ModelOptions(
        None, context, kv_type, threads, llama_server, slot_dir, llama_args, weights, draft, runs_on
    )
    listings = _listings(model or [], models_dir, model_options, usual)
    if (
        len(listings) == 1
        and replace(usual, model=listings[0].own.get("model")).check().is_llama
        and memory is not None
    ):
        raise typer.BadParameter("llama-server's memory follows its slots and --context, not --memory")
    if max_models is not None:
        checks.integer(max_models, "--max-models", low=1)
    origins = list(map(checked_origin, cors_origin or ()))
    output.Notices.always_from = logging.WARNING  # Nobody else tells the operator of damage or a full disk.
    path = options.store_path(store)
    output.note(f"store: {path} (not saving)" if no_save else f"store: {path}")
    heap.share_among_threads()
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(hosting.bind(host, port))
        opened = stack.enter_context(options.store_if_any(path) if no_save else Store(path))
        gate = Gate(opened, is_public=not hosting.is_loopback(listener), origins=origins)
        kept = None if no_save else opened
        if kept:
            kept.remote.start()
        registry = Registry(_offers(listings, usual), kept, Budget(memory, max_models, idle_unload), _tell_of)
        stack.callback(registry.close)
        app = create_app(registry, kept, gate, Policy(thinking, date, truncate))
        gc.freeze()  # What exists by now is here to stay, so collections need not look at it. A model is not.
        if not registry.has_several:
            registry.load(registry.models[0])
        hosting.run(app, listener, lambda url: output.note(f"serving {registry.names} at {url}"))


def _listings(
    arguments: list[str], folder: Path | None, options_file: Path | None, usual: ModelOptions
) -> list["Listing"]:
    from sessionstore.runtime import model_folders, offers

    sees = replace(usual, model="any.gguf").is_llama
    found = model_folders.listings_in(folder, takes_projectors=sees) if folder else []
    return offers.listed(arguments, found, options_file) or [offers.Listing(None, {})]


def _offers(listings: list["Listing"], usual: ModelOptions) -> list["Offer"]:
    from sessionstore.runtime.offers import offer_of

    found = []
    for listing in listings:
        try:
            found.append(offer_of(listing, usual, is_alone=len(listings) == 1))
        except (StoreError, OSError) as error:
            if not listing.is_optional or (listing is listings[-1] and not found):
                raise
            output.note(f"{listing.name} is not offered: {error}")
    return found


def _tell_of(model: "OfferedModel", backend: "Backend") -> None:
    if not model.offer.description.embeds:
        models.warn_of_small_limits(backend, backend.store, DEFAULT_USER)
        if ours := backend.abilities.tools.ours:
            output.note(f"for tools, sessionstore writes what the chat template does not: {', '.join(ours)}")


@commands.command()
def warm(
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A file that holds it, to its last newline.")
    ] = None,
    tools: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A JSON list of the tools that go with it, in any API's form."),
    ] = None,
    store: StoreDir = None,
    model: Model = None,
    runs_on: models.BackendChoice = None,
    session: Annotated[
        str | None, typer.Option("--session", "-s", metavar="NAME", help="By default named after the prompt.")
    ] = None,
    user: User = DEFAULT_USER,
    context: Context = None,
    weights: options.Weights = None,
    kv_type: KvType = None,
    threads: Threads = None,
    llama_server: LlamaServer = None,
    slot_dir: SlotDir = None,
    llama_args: LlamaArgs = None,
    thinking: Annotated[
        bool | None,
        typer.Option(
            "--thinking/--no-thinking", help="Only for this setting; by default for each dialect's own."
        ),
    ] = None,
    date: Date = None,
) -> None:
    """Compute a system prompt and its tools once for everyone, and pin them. Give the model options of `serve`."""
    from sessionstore.conversation.messages import without_billing_line
    from sessionstore.conversation.tools import Toolset, as_functions, run_by_the_client
    from sessionstore.runtime import warming
    from sessionstore.runtime.requests import Policy

    if (system is not None and file) or (system, file, tools) == (None, None, None):
        raise typer.BadParameter("give the system prompt with one of --system and --file")
    if file:
        system = _text_of(file)
    elif system is None and tools != Path("/dev/stdin") and text_input.is_piped():
        output.note(
            "stdin is not read; to warm a piped system prompt with these tools, add --file /dev/stdin"
        )
    if system is not None and not system.strip():
        raise InvalidInput("the system prompt is empty")
    try:
        listed = json.loads(_text_of(tools)) if tools else []
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidInput(f"{tools} is not JSON: {error}") from None
    toolset = Toolset.from_json(as_functions(listed) if isinstance(listed, list) else listed)
    for tool in listed:
        if not run_by_the_client([tool]):
            output.note(
                f"a tool of type {tool['type']!r:.80} is left out, since clients do not run that type"
            )
    if not (system or toolset.tools):
        raise InvalidInput(f"{tools} lists no tools")
    choice = ModelOptions(
        model, context, kv_type, threads, llama_server, slot_dir, llama_args, weights, backend=runs_on
    ).check()
    with (
        Store(options.store_path(store)) as opened,
        contextlib.closing(choice.start(opened)) as backend,
        output.progress("reading the prompt") as progress,
    ):
        opened.remote.start()
        text, policy = without_billing_line(system or ""), Policy(thinking, date)
        warmed = list(warming.warm(backend, opened, text, toolset, policy, session, user, progress))
    for done in warmed:
        count = plural(done.cached_tokens, "token")
        output.say(output.one_line(f"{done.name}: {count} shared with everyone, and pinned"))


def _text_of(file: Path) -> str:
    with open(expanded(file), "rb") as stream:
        return text_input.whole(stream)
