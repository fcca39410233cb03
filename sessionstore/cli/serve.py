"""Commands that run the server's back ends: the bundled engine, or llama.cpp."""

import contextlib
import logging
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sessionstore import InvalidInput, Store
from sessionstore.cli import options, output, talk
from sessionstore.cli.options import KvType, StoreDir, User
from sessionstore.cli.talk import Context, Threads
from sessionstore.common.units import plural
from sessionstore.results import DEFAULT_USER
from sessionstore.transcript import MAX_MESSAGE_BYTES

if TYPE_CHECKING:
    from sessionstore.server.turn import Backend

commands = typer.Typer()

Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        metavar="MODEL",
        help=f"A Hugging Face name, a folder or a .gguf file; by default {options.DEFAULT_MODEL}.",
    ),
]
LlamaServer = Annotated[
    str | None, typer.Option(metavar="URL", help="Use this running llama-server; its key is $LLAMA_API_KEY.")
]
SlotDir = Annotated[Path | None, typer.Option(metavar="DIR", help="That server's --slot-save-path.")]
LlamaArgs = Annotated[
    str,
    typer.Option(
        metavar="FLAGS",
        help="Further flags for the llama-server of a .gguf file, or those that a running one has.",
        show_default=False,
    ),
]


@dataclass(frozen=True)
class _Choice:
    """What decides the back end, and so the identity of its state."""

    model: str | None
    context: int | None
    kv_type: str | None
    threads: int | None
    llama_server: str | None
    slot_dir: Path | None
    llama_args: str

    @property
    def is_llama(self) -> bool:
        return self.llama_server is not None or (self.model or "").lower().endswith(".gguf")

    def __post_init__(self) -> None:
        if (self.llama_server is None) != (self.slot_dir is None):
            raise typer.BadParameter("--llama-server and --slot-dir go together")
        if self.llama_args and not self.is_llama:
            raise typer.BadParameter("--llama-args goes with a .gguf model or --llama-server")
        if self.llama_server and (self.context, self.kv_type, self.threads) != (None, None, None):
            raise typer.BadParameter("a running llama-server has its own --context, --kv-type and --threads")

    def backend(self, store: Store | None, memory: int | None = None) -> "Backend":
        if not self.is_llama:
            from sessionstore.server.native.backend import NativeBackend

            return NativeBackend(
                talk.load_engine(self.model, store, self.context, self.kv_type, self.threads), memory
            )
        from sessionstore.adapters.llamacpp.endpoint import Attached, Endpoint
        from sessionstore.adapters.llamacpp.supervision import Supervised
        from sessionstore.server.llamacpp.backend import LlamaBackend

        try:
            flags = shlex.split(self.llama_args)
        except ValueError as error:
            raise typer.BadParameter(f"--llama-args: {error}") from None
        file = Path(self.model).expanduser().absolute() if self.model else None
        endpoint: Endpoint
        if self.llama_server and self.slot_dir:
            endpoint = Attached(
                self.llama_server, os.environ.get("LLAMA_API_KEY"), self.slot_dir, file, flags
            )
        else:
            assert file is not None
            endpoint = Supervised(
                file,
                flags,
                context=self.context,
                kv_type=self.kv_type,
                threads=self.threads,
                saves=store is not None,
            )
        return LlamaBackend(endpoint, store)


@commands.command()
def serve(
    store: StoreDir = None,
    model: Model = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs users with keys.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    memory: Annotated[
        int | None, options.size_option("For conversations; by default what fits beside the weights.")
    ] = None,
    context: Context = None,
    kv_type: KvType = None,
    threads: Threads = None,
    llama_server: LlamaServer = None,
    slot_dir: SlotDir = None,
    llama_args: LlamaArgs = "",
    no_save: Annotated[
        bool, typer.Option("--no-save", help="Keep no state or session; only read the store's keys.")
    ] = False,
) -> None:
    """Serve an OpenAI-compatible API and a chat page, with everyone's conversations kept warm."""
    from sessionstore.server import hosting
    from sessionstore.server.api.access import Gate
    from sessionstore.server.app import create_app

    choice = _Choice(model, context, kv_type, threads, llama_server, slot_dir, llama_args)
    if memory is not None and choice.is_llama:
        raise typer.BadParameter("llama-server's memory follows its slots and --context, not --memory")
    output.Notices.always_from = logging.WARNING  # nobody else tells the operator of damage or a full disk
    path = options.store_path(store)
    output.note(f"store: {path}" + " (not saving)" * no_save)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(hosting.bind(host, port))
        opened = stack.enter_context(options.store_if_any(path) if no_save else Store(path))
        gate = Gate(opened, is_public=not hosting.is_loopback(listener))
        kept = None if no_save else opened
        backend = stack.enter_context(contextlib.closing(choice.backend(kept, memory)))
        if kept and backend.geometry:
            talk.warn_of_small_limits(kept, DEFAULT_USER, backend.context, backend.geometry.bytes_per_token)
        hosting.run(
            create_app(backend, kept, gate),
            listener,
            lambda url: output.note(f"serving {backend.name} at {url}"),
        )


@commands.command()
def warm(
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    file: Annotated[Path | None, typer.Option(metavar="FILE", help="A file that holds it.")] = None,
    store: StoreDir = None,
    model: Model = None,
    session: Annotated[
        str | None, typer.Option("--session", "-s", metavar="NAME", help="By default named after the prompt.")
    ] = None,
    user: User = DEFAULT_USER,
    context: Context = None,
    kv_type: KvType = None,
    threads: Threads = None,
    llama_server: LlamaServer = None,
    slot_dir: SlotDir = None,
    llama_args: LlamaArgs = "",
) -> None:
    """Compute a system prompt once for everyone, as a pinned session. Give the model options that `serve` gets."""
    from sessionstore.cli import dialogue
    from sessionstore.server import warming

    if (system is None) == (file is None):
        raise typer.BadParameter("give the system prompt with one of --system and --file")
    if file:
        with open(file.expanduser(), "rb") as stream:
            system = dialogue.decoded(stream.read(MAX_MESSAGE_BYTES + 1))
    if not system or not system.strip():
        raise InvalidInput("the system prompt is empty")
    choice = _Choice(model, context, kv_type, threads, llama_server, slot_dir, llama_args)
    with (
        Store(options.store_path(store)) as opened,
        contextlib.closing(choice.backend(opened)) as backend,
        output.progress("reading the prompt") as progress,
    ):
        done = warming.warm(backend, opened, system, session, user, progress)
    output.say(
        output.one_line(
            f"{done.name}: {plural(done.cached_tokens, 'token')} shared with everyone, and pinned"
        )
    )
