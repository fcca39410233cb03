"""Choose and start the back end for the commands that run a model. It is imported only when it is started."""

import contextlib
import math
import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self, TypeVar

import typer

from sessionstore import Geometry, InvalidInput, Session, Store
from sessionstore.cli import ggufs, llama_flags, options, output
from sessionstore.common import checks
from sessionstore.common.units import format_size
from sessionstore.runtime import caches
from sessionstore.store.files import atomic

if TYPE_CHECKING:
    from sessionstore.engine import Engine
    from sessionstore.runtime.backend import Backend

Started = TypeVar("Started", bound="Backend")

# For a llama-server that is only asked about its model. Its weights then stay on the disk.
LEAST_CONTEXT, LIGHT_FLAGS = 256, "--no-warmup --no-repack"

Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        metavar="MODEL",
        help="A Hugging Face name or a folder; or for llama.cpp a GGUF file, its folder or REPO:QUANT. "
        f"By default {options.DEFAULT_MODEL}.",
    ),
]
Context = Annotated[
    int | None, options.count_option("Tokens in a conversation; by default what the model and memory allow.")
]
Threads = Annotated[int | None, options.count_option("Threads to compute on; by default the big cores.")]
LlamaServer = Annotated[
    str | None, typer.Option(metavar="URL", help="Use this running llama-server; its key is $LLAMA_API_KEY.")
]
SlotDir = Annotated[Path | None, typer.Option(metavar="DIR", help="That server's --slot-save-path.")]
LlamaArgs = Annotated[
    str | None,
    typer.Option(
        metavar="FLAGS",
        help="Further flags for the llama-server of a GGUF file, or those that a running one has.",
    ),
]


@dataclass(frozen=True)
class Choice:
    """What decides the back end, and so the identity of its state."""

    model: str | None
    context: int | None = None
    kv_type: str | None = None
    threads: int | None = None
    llama_server: str | None = None
    slot_dir: Path | None = None
    llama_args: str | None = None
    weights: str | None = None

    @property
    def is_llama(self) -> bool:
        return self.llama_server is not None or ggufs.is_one(self.model or "")

    def for_session(self, session: Session) -> Self:
        """With the session's own model and settings, wherever the options leave them open."""
        from sessionstore.conversation.history import require_bound

        require_bound(session)
        remembered = {key: value for key, value in session.metadata.items() if isinstance(value, str)}
        model, choice = remembered.get("model", options.DEFAULT_MODEL), self
        if self.model is None and self.llama_server is None:
            # Another program may have gone on with the session and left the metadata as it was.
            if session.geometry.model.startswith("llama.cpp") != ggufs.is_one(model) or (
                "model" not in remembered and session.model != model
            ):
                raise InvalidInput(
                    f"session {session.name!r} was last run with {session.model}, and does not say where that is; "
                    "name it, or another model, with --model"
                )
            choice = replace(self, model=model)
        if not choice.is_llama:
            return replace(
                choice,
                kv_type=self.kv_type or remembered.get("kv_type"),
                weights=self.weights or remembered.get("weights"),
            )
        flags = session.metadata.get("llama_args")
        if self.llama_args == "" or not isinstance(flags, list) or str(choice.gguf()) != model:
            return choice
        flags = llama_flags.with_remembered(
            llama_flags.split(self.llama_args), list(map(str, flags)), has_kv_type=self.kv_type is not None
        )
        return replace(choice, llama_args=shlex.join(flags))

    def gguf(self) -> Path | None:
        from sessionstore.adapters.llamacpp.supervision import program

        if self.llama_server is None:
            program()  # Its absence is told before gigabytes are downloaded.
        return ggufs.locate(self.model) if self.model else None

    def check(self) -> Self:
        if (self.llama_server is None) != (self.slot_dir is None):
            raise typer.BadParameter("--llama-server and --slot-dir go together")
        if self.llama_args and not self.is_llama:
            raise typer.BadParameter("--llama-args goes with a GGUF model or --llama-server")
        if self.is_llama and self.weights not in (None, options.WeightType.ORIGINAL):
            raise typer.BadParameter(
                "--weights is for the bundled engine; a GGUF file is used as it was quantised"
            )
        if self.llama_server == "":  # An unset shell variable must not start some other server.
            raise typer.BadParameter("--llama-server is empty; give its URL")
        if self.llama_server and (self.context, self.kv_type, self.threads) != (None, None, None):
            raise typer.BadParameter("a running llama-server has its own --context, --kv-type and --threads")
        if self.is_llama and not self.llama_server:
            for name, count in (("the context", self.context), ("threads", self.threads)):
                if count is not None:
                    checks.integer(count, name, low=1)
            ours = {"--context": self.context, "--kv-type": self.kv_type, "--threads": self.threads}
            llama_flags.refuse_clashes(llama_flags.split(self.llama_args), ours)
        return self

    def start(self, store: Store | None) -> "Backend":
        return self._llama(store) if self.check().is_llama else self.engine(store)

    def _llama(self, store: Store | None) -> "Backend":
        from sessionstore.adapters.llamacpp.backend import LlamaBackend
        from sessionstore.adapters.llamacpp.endpoint import Attached, Endpoint
        from sessionstore.adapters.llamacpp.supervision import Supervised

        flags, file = llama_flags.split(self.llama_args), self.gguf()
        server: Endpoint
        if self.llama_server and self.slot_dir:
            server = Attached(self.llama_server, os.environ.get("LLAMA_API_KEY"), self.slot_dir, file, flags)
        else:
            assert file is not None
            server = Supervised(
                file,
                flags,
                context=self.context,
                kv_type=self.kv_type,
                threads=self.threads,
                saves=store is not None,
            )
        backend = _noted(LlamaBackend(server, store))
        self.tell_of_less_context(backend, "llama-server gives this model no more")
        return backend

    def tell_of_less_context(self, backend: "Backend", cause: str) -> None:
        if self.context and backend.context < self.context:
            output.note(f"the context is {backend.context:,} tokens, not {self.context:,}: {cause}")

    def engine(self, store: Store | None) -> "Engine":
        """Compiled kernels are kept also without a store: they hold nobody's text, and take long to make."""
        from sessionstore.engine import Engine, model
        from sessionstore.engine.sources import hub

        name = hub.canonical(options.DEFAULT_MODEL if self.model is None else self.model)
        weights, kv_type = str(self.weights or "original"), str(self.kv_type or "float32")
        loaded = model.Model(
            name, weights=weights, kv_type=kv_type, threads=self.threads, write_caches=store is not None
        )
        return _noted(Engine(loaded, store, self.context))


def _noted(backend: Started) -> Started:
    """A prompt without a session does not say which model it was for, and `why` needs that model's tokenizer."""
    note, model = (
        caches.folder() / caches.MODELS / backend.geometry.fingerprint,
        str(backend.session_metadata["model"]),
    )
    if backend.caches and model_of(backend.geometry) != model:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            atomic.write(note, os.fsencode(model), overwrite=True)
    return backend


def model_of(geometry: Geometry) -> str:
    """Where the model was when it last ran. Without a note of that, the label may be its name on the hub."""
    with contextlib.suppress(OSError):
        return os.fsdecode((caches.folder() / caches.MODELS / geometry.fingerprint).read_bytes())
    return geometry.label


@contextlib.contextmanager
def decoder(model: str) -> Iterator[Callable[[list[int]], str]]:
    """Spells a model's ids. It computes nothing, and downloads nothing but a tokenizer."""
    if ggufs.is_one(model):
        with contextlib.closing(Choice(model, LEAST_CONTEXT, llama_args=LIGHT_FLAGS).start(None)) as backend:
            yield backend.decode
    else:
        from sessionstore.engine.sources import hub
        from sessionstore.engine.text.tokenizer import Tokenizer

        yield Tokenizer(hub.locate_tokenizer(hub.canonical(model))).decode


def warn_of_small_limits(backend: "Backend", user: str) -> None:
    store, context = backend.store, backend.context
    if store is None or not backend.caches:
        return
    limits, needed = store.limits(), context * backend.geometry.bytes_per_token
    enough = f"{math.ceil(needed * 1.05 / 2**20)}MiB"  # Files have headers too.
    for limit, least, change in (
        (limits.max_bytes, needed, f"--max-bytes {enough}"),
        (limits.quota_of(user), needed, f"--user {shlex.quote(user)} --max-user-bytes {enough}"),
        (limits.max_tokens, context, f"--max-tokens {context}"),
    ):
        if limit is not None and limit < least:
            output.note(
                f"the store's limits keep {limit * context // least:,} tokens of a full context of {context:,} "
                f"({format_size(needed)}); raise them with: "
                f"sessionstore limits --store {shlex.quote(str(store.path))} {change}"
            )
