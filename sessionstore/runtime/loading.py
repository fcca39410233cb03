"""Find a model, and start the back end that runs it. A back end is imported only when it is started."""

import contextlib
import functools
import logging
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sessionstore import Geometry, InvalidInput, Session, Store
from sessionstore.adapters.llamacpp import flags, program
from sessionstore.common import checks
from sessionstore.common.paths import is_gone
from sessionstore.errors import BadOptions, ModelError
from sessionstore.runtime import caches, ggufs
from sessionstore.store.files import atomic

if TYPE_CHECKING:
    from sessionstore.engine.backend import Draft
    from sessionstore.engine.model import Model
    from sessionstore.engine.sources.source import Source
    from sessionstore.runtime.backend import Backend

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ENGINE, LLAMA_CPP = "engine", "llama.cpp"
_MOST_NOTED_PLACES = 8
GGUF_MARK = " source=gguf"
"""In the identity of state that the engine has made from a GGUF file."""


@dataclass(frozen=True)
class Description:
    """What a model's files say of it. Of a llama-server that runs already, nothing is known."""

    format: str = "gguf"
    family: str = "unknown"
    parameters: int = 0
    quantisation: str = "unknown"
    file_bytes: int = 0
    modified: float = 0.0
    context: int = 0
    """The longest that it was trained for."""
    width: int = 0
    template: str = ""
    embeds: bool = False
    fills_in: bool = False
    sampling: Mapping[str, Any] = field(default_factory=dict)
    weights_bytes: int = 0
    token_bytes: int = 0
    """These two are of memory."""


@dataclass(frozen=True)
class ModelOptions:
    """What decides the back end, and so the identity of its state."""

    model: str | None
    context: int | None = None
    kv_type: str | None = None
    threads: int | None = None
    llama_server: str | None = None
    slot_dir: Path | None = None
    llama_args: str | None = None
    weights: str | None = None
    draft: str | None = None
    backend: str | None = None

    @property
    def is_llama(self) -> bool:
        """Unless told otherwise, a GGUF file goes to llama.cpp if that is installed."""
        if self.backend or self.llama_server is not None:
            return self.backend != ENGINE
        return ggufs.is_one(self.model or "") and bool(self.llama_args or program.find())

    def for_session(self, session: Session) -> Self:
        """With the session's own model and settings, wherever the options leave them open."""
        from sessionstore.conversation.history import has_no_model, require_bound

        require_bound(session)
        if has_no_model(session):
            return self
        remembered = {key: value for key, value in session.metadata.items() if isinstance(value, str)}
        model, chosen = remembered.get("model", DEFAULT_MODEL), self
        was_llama, was_gguf = session.geometry.model.startswith(LLAMA_CPP), ggufs.is_one(model)
        if self.model is None and self.llama_server is None:
            # Another program may have gone on with the session and left the metadata as it was.
            ran_gguf = was_llama or GGUF_MARK in session.geometry.model
            if ran_gguf != was_gguf or ("model" not in remembered and session.model != model):
                raise InvalidInput(
                    f"session {session.name!r} was last run with {session.model}, and does not say where that is; "
                    "name it, or another model, with --model"
                )
            chosen = replace(self, model=model)
        is_gguf = ggufs.is_one(chosen.model or "")
        if was_gguf and is_gguf and not (self.backend or self.llama_server or self.llama_args):
            chosen = replace(chosen, backend=LLAMA_CPP if was_llama else ENGINE)
        if not chosen.is_llama:
            return replace(
                chosen,
                kv_type=self.kv_type or remembered.get("kv_type"),
                weights=self.weights or (None if is_gguf else remembered.get("weights")),
            )
        earlier = session.metadata.get("llama_args")
        if self.llama_args == "" or not isinstance(earlier, list) or str(chosen.gguf()) != model:
            return chosen
        given, has_kv_type = flags.split(self.llama_args), self.kv_type is not None
        merged = flags.with_remembered(given, list(map(str, earlier)), has_kv_type=has_kv_type)
        return replace(chosen, llama_args=shlex.join(merged))

    def gguf(self) -> Path | None:
        if self.llama_server is None:
            program.require()  # Its absence is told before gigabytes are downloaded.
        return ggufs.locate(self.model) if self.model else None

    def check(self) -> Self:
        if (self.llama_server is None) != (self.slot_dir is None):
            raise BadOptions("--llama-server and --slot-dir go together")
        is_gguf = self.llama_server is not None or ggufs.is_one(self.model or "")
        if self.backend == ENGINE and (self.llama_args or self.llama_server is not None):
            raise BadOptions(
                "--llama-args and --llama-server are for llama.cpp, and do not go with --backend engine"
            )
        if not is_gguf and (self.llama_args or self.backend == LLAMA_CPP):
            option = "--llama-args" if self.llama_args else "--backend llama.cpp"
            raise BadOptions(f"{option} goes with a GGUF model or --llama-server")
        if is_gguf and self.weights not in (None, "original"):
            raise BadOptions("--weights is for a Hugging Face model; a GGUF file is used as it was quantised")
        if self.is_llama and self.draft is not None:
            raise BadOptions(
                "--draft is for the bundled engine; add --backend engine, "
                "or give llama.cpp's own flags for speculation with --llama-args"
            )
        if self.llama_server == "":  # An unset shell variable must not start some other server.
            raise BadOptions("--llama-server is empty; give its URL")
        if self.llama_server and (self.context, self.kv_type, self.threads) != (None, None, None):
            raise BadOptions("a running llama-server has its own --context, --kv-type and --threads")
        if self.is_llama and not self.llama_server:
            for name, count in (("the context", self.context), ("threads", self.threads)):
                if count is not None:
                    checks.integer(count, name, low=1)
            ours = {"--context": self.context, "--kv-type": self.kv_type, "--threads": self.threads}
            flags.refuse_clashes(flags.split(self.llama_args), ours)
        return self

    def described(self) -> tuple[Self, Description]:
        """Download the model if need be. The options then name it as a session remembers it."""
        from sessionstore.engine import describing
        from sessionstore.engine.sources import hub

        model = DEFAULT_MODEL if self.model is None else self.model
        kv_type = str(self.kv_type or ("float16" if self.is_llama else "float32"))
        if not ggufs.is_one(model):
            return replace(self, model=hub.canonical(model)), describing.of_folder(
                model, str(self.weights or "original"), kv_type
            )
        if self.is_llama:
            program.require()  # Its absence is told before gigabytes are downloaded.
        file = ggufs.locate(model)
        return replace(self, model=str(file)), describing.of_gguf(file, kv_type)

    def start(self, store: Store | None, *, serves: bool = False, memory: int | None = None) -> "Backend":
        """On the bundled engine, one that `serves` keeps many conversations, within `memory` bytes."""
        backend: Backend
        if self.check().is_llama:
            backend, cause = self._start_llama(store), "llama-server gives this model no more"
        else:
            from sessionstore.engine.backend import EngineBackend

            model, draft = self.load_weights(store)
            backend = EngineBackend(model, store, self.context, serves=serves, limit=memory, draft=draft)
            cause = "--memory holds no more"
        if self.context and backend.context < self.context:
            notice = f"the context is {backend.context:,} tokens, not {self.context:,}: {cause}"
            log.info("%s", notice, extra={"notice": True})
        _note_model(backend)
        return backend

    def load_weights(self, store: Store | None, *, keep_kernels: bool = True) -> tuple["Model", "Draft"]:
        """For the bundled engine. Compiled kernels hold nobody's text, so they can be kept without a store."""
        from sessionstore.engine.model import Model, find_source

        load = functools.partial(
            Model,
            kv_type="float32" if self.kv_type is None else str(self.kv_type),
            threads=self.threads,
            keep_kernels=keep_kernels,
        )
        word = "lookup" if self.draft is None else self.draft.strip().lower()
        small = None if word in ("lookup", "off") else _draft_source(self.draft or "", store is not None)
        model = load(
            find_source(DEFAULT_MODEL if self.model is None else self.model, write_caches=store is not None),
            weights="original" if self.weights is None else str(self.weights),
        )
        if small is None:
            return model, "off" if word == "off" else "lookup"
        # Only its speed and its guesses matter, and 4 bits spoil a small model's guesses.
        return model, load(small, weights="original" if small.comes_quantised else "int8", beside=model)

    def _start_llama(self, store: Store | None) -> "Backend":
        from sessionstore.adapters.llamacpp.backend import LlamaBackend
        from sessionstore.adapters.llamacpp.endpoint import Attached
        from sessionstore.adapters.llamacpp.supervision import Supervised

        given, file, key = flags.split(self.llama_args), self.gguf(), os.environ.get("LLAMA_API_KEY")
        if self.llama_server and self.slot_dir:
            return LlamaBackend(Attached(self.llama_server, key, self.slot_dir, file, given), store)
        assert file is not None
        server = Supervised(
            file,
            given,
            context=self.context,
            kv_type=self.kv_type,
            threads=self.threads,
            saves=store is not None,
        )
        return LlamaBackend(server, store)

    def only_to_ask(self) -> Self:
        """For a llama-server that is only asked about its model. Its weights then stay on the disk."""
        return replace(self, context=256, llama_args="--no-warmup --no-repack")


def free_memory() -> int:
    """For weights and state, beside what the process needs to work."""
    from sessionstore.engine import memory

    return memory.rows_that_fit(1, 0)


def _draft_source(name: str, write_caches: bool) -> "Source":
    """A slip in it is told before the main model is loaded."""
    from sessionstore.engine.model import find_source, read_family

    try:
        source = find_source(name, write_caches=write_caches)
        read_family(source)
    except (InvalidInput, ModelError) as error:
        raise ModelError(f"the draft must be lookup, off, or a model that the engine runs: {error}") from None
    return source


def _note_model(backend: "Backend") -> None:
    """A prompt without a session does not say which model it was for, and `why` needs that model's tokenizer."""
    model, earlier = str(backend.session_metadata["model"]), _noted_places(backend.geometry)
    if backend.caches and earlier[:1] != [model]:
        places = list(dict.fromkeys([model, *earlier]))[:_MOST_NOTED_PLACES]
        with contextlib.suppress(OSError):
            _note_of(backend.geometry).parent.mkdir(parents=True, exist_ok=True)
            atomic.write(_note_of(backend.geometry), os.fsencode("\0".join(places)), overwrite=True)


def model_of(geometry: Geometry) -> str:
    """The latest place where the model ran that is still there. Failing that, its label may be its name on the hub."""
    places = _noted_places(geometry)
    return next((place for place in places if not is_gone(place)), geometry.label)


def _note_of(geometry: Geometry) -> Path:
    return caches.folder() / caches.MODELS / geometry.fingerprint


def _noted_places(geometry: Geometry) -> list[str]:
    with contextlib.suppress(OSError):
        return os.fsdecode(_note_of(geometry).read_bytes()).split("\0")
    return []


@contextlib.contextmanager
def decoder(model: str) -> Iterator[Callable[[list[int]], str]]:
    """Spells a model's ids. It computes nothing, and downloads nothing but a tokenizer."""
    if ModelOptions(model).is_llama:
        with contextlib.closing(ModelOptions(model).only_to_ask().start(None)) as backend:
            yield backend.decode
    elif ggufs.is_one(model):
        from sessionstore.engine.sources.gguf.source import Gguf

        tokenizer = Gguf(ggufs.locate(model)).tokenizer
        if tokenizer is None:
            raise ModelError(f"{model} has no tokenizer")
        yield tokenizer.decode
    else:
        from sessionstore.engine.sources import folder, hub

        yield folder.tokenizer_in(hub.locate_tokenizer(hub.canonical(model))).decode
