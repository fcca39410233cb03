"""The bundled engine: a model, its tokenizer and its memory, as a back end for turns."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from sessionstore import Geometry, InvalidInput, Session, Store
from sessionstore.common import checks
from sessionstore.common.units import format_size
from sessionstore.conversation.abilities import Abilities
from sessionstore.conversation.events import Delta, Emit, Event, Prefill
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Media
from sessionstore.conversation.prompts import Prompt, Span, require_tokenisable
from sessionstore.conversation.settings import Settings
from sessionstore.engine import binding, memory, sampling
from sessionstore.engine.errors import ModelError
from sessionstore.engine.generation import EngineGeneration
from sessionstore.engine.memory import EngineSlot
from sessionstore.engine.model import Model
from sessionstore.engine.scheduler import Scheduler
from sessionstore.engine.sources import hub
from sessionstore.engine.text.reading import ReplyReader
from sessionstore.engine.text.tokenizer import Tokenizer, end_tokens
from sessionstore.runtime import turn
from sessionstore.runtime.pool import SlotPool
from sessionstore.runtime.requests import Reply, Request, Result, SessionOptions, Unsupported
from sessionstore.runtime.sampling import Sampling
from sessionstore.store import tokens
from sessionstore.store.foreign import IMPORTED_ROLE, Binding, is_bound_to
from sessionstore.store.geometry import State
from sessionstore.store.results import DEFAULT_USER
from sessionstore.store.tokens import Tokens

if TYPE_CHECKING:
    from sessionstore.engine.text.constraints import Vocabulary
    from sessionstore.engine.text.template import ChatTemplate

_SHORTEST_DEFAULT_CONTEXT = 512
_SHORTEST_SERVED_CONTEXT = 64
_SERVED_SLOTS = 256
_MAX_RUNNING = 8
# This leaves a place for someone else's short message beside one user's long prefills.
_MAX_RUNNING_A_USER = 6
_SERVED_PREFILL_CHUNK = 128  # A new request waits for the pass that is under way.


@dataclass(frozen=True, kw_only=True)
class Watcher:
    """Follows a reply while it is made."""

    on_text: Callable[[str], object] | None = None
    """Gets each new piece, always of whole characters."""
    on_prefill: Callable[[int, int], object] | None = None
    """Gets the prompt tokens computed so far, and how many need computing."""
    cancel: threading.Event | None = None
    """Once set, the reply ends after the step under way, and the work so far is kept."""


class Engine:
    """A model and, optionally, a store. Calls from several threads take turns."""

    kind = "engine"

    def __init__(self, model: Model, store: Store | None, context: int | None) -> None:
        self.model = model
        self.store = store
        self.name = self.geometry.label
        self.caches = store is not None
        self.session_metadata = model.session_metadata
        folder = model.checkpoint.folder
        self._tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None
        self.end_tokens = end_tokens(folder, model.family.config.values, self._tokenizer)
        self.checkpoint_rows: int = memory.checkpoint_rows(self.geometry, model.family.recurrent_shapes)
        if context is None:
            fitting = self._rows_that_fit - self.checkpoint_rows
            context = min(model.family.context, max(_SHORTEST_DEFAULT_CONTEXT, fitting))
        self.context = checks.integer(context, "the context of this model", low=2, high=model.family.context)
        self.slots = SlotPool(self._new_slots(1), store, max_rows=self.context + self.checkpoint_rows)
        self.scheduler = Scheduler(model)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        *,
        store: Store | None = None,
        context: int | None = None,
        weights: str = "original",
        kv_type: str = "float32",
        threads: int | None = None,
    ) -> Self:
        """Load a model. Its first load also compiles the kernels and packs the weights.

        Args:
            model: A model's name on Hugging Face, or its folder.
            store: Where state is kept. With `None`, no file is written.
            context: The most tokens of a conversation. By default it is what the model allows and memory holds.
            weights: "original", "int8" or "int4".
            kv_type: The type of the state: "float32", "float16" or "int8".
            threads: By default, one for each big core.

        Raises:
            ModelError: The model cannot be found or read, or the engine does not run its kind.
        """
        saves = store is not None
        loaded = Model(
            hub.canonical(model),
            weights=weights,
            kv_type=kv_type,
            threads=threads,
            write_caches=saves,
            keep_kernels=saves,
        )
        return cls(loaded, store, context)

    def serve_many(self, memory_bytes: int | None) -> None:
        """Keep many conversations in memory instead of one, and make their replies together."""
        self.template  # noqa: B018 - A model that cannot chat is refused now, not at the first request.
        row_bytes, extra = memory.row_bytes(self.geometry), self.checkpoint_rows
        rows = (
            max(self.context + extra, self._rows_that_fit)
            if memory_bytes is None
            else memory_bytes // row_bytes
        )
        if rows - extra < min(_SHORTEST_SERVED_CONTEXT, self.context):
            least = format_size((_SHORTEST_SERVED_CONTEXT + extra) * row_bytes)
            raise InvalidInput(f"--memory must be at least {least} for this model")
        self.context = min(self.context, rows - extra)
        self.scheduler = Scheduler(self.model, _SERVED_PREFILL_CHUNK)
        self.slots = SlotPool(
            self._new_slots(_SERVED_SLOTS),
            self.store,
            max_rows=rows,
            max_running=_MAX_RUNNING,
            max_running_a_user=_MAX_RUNNING_A_USER,
        )

    def _new_slots(self, count: int) -> list[EngineSlot]:
        shapes = self.model.family.recurrent_shapes
        return [EngineSlot(self.geometry, shapes) for _ in range(count)]

    @property
    def geometry(self) -> Geometry:
        """The geometry of this model's state."""
        return self.model.geometry

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, which has `encode` and `decode`."""
        if self._tokenizer is None:
            raise ModelError(
                f"{self.model.checkpoint.folder} has no tokenizer.json, so the model takes only ids"
            )
        return self._tokenizer

    @cached_property
    def template(self) -> "ChatTemplate":
        from sessionstore.engine.text.template import ChatTemplate

        return ChatTemplate(self.model.checkpoint.folder, self.tokenizer, self.end_tokens)

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        from sessionstore.engine.text.constraints import Vocabulary

        return Vocabulary(self.tokenizer, self.model.family.vocabulary, self.end_tokens)

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        return sampling.recommended(self.model.checkpoint.folder)

    @cached_property
    def _rows_that_fit(self) -> int:
        return memory.rows_that_fit(self.geometry, self.model.resident_bytes)

    def generate(
        self,
        token_ids: Tokens,
        *,
        user: str = DEFAULT_USER,
        session: str | None = None,
        watcher: Watcher | None = None,
        **sampling: Any,
    ) -> Result:
        """Continue some token ids, and save their state.

        Args:
            token_ids: The prompt.
            session: The session that is moved to the prompt and the reply.
            watcher: It follows the reply, and can cancel it.
            sampling: The fields of `Sampling`.

        Returns:
            The reply, and what was reused for it.

        Raises:
            ContextFull: The prompt does not fit the context.
        """
        request = Request(
            sampling=Sampling(**sampling),
            user=user,
            prompt=tokens.unpack(tokens.pack(token_ids)),
            session=None if session is None else SessionOptions(session),
        )
        return self.run_watched(request, watcher or Watcher()).result

    def run_watched(self, request: Request, watcher: Watcher) -> Reply:
        def tell(event: Event) -> None:
            if isinstance(event, Delta) and watcher.on_text:
                watcher.on_text(event.text)
            elif isinstance(event, Prefill) and watcher.on_prefill:
                watcher.on_prefill(event.processed - event.cached, event.total - event.cached)

        return turn.run(
            self, replace(request, splits_thinking=False, cancel=watcher.cancel or request.cancel), tell
        )

    def bind(
        self, tokens: list[int], first_rows: State, *, vocabulary: int | None, tolerance: float
    ) -> Binding:
        """For `formats.import_session`. Raises InvalidInput unless the rows are this model's."""
        known = self.model.family.vocabulary
        if vocabulary not in (None, known) or max(tokens) >= known:
            theirs = f"{vocabulary:,}" if vocabulary else f"at least {max(tokens) + 1:,}"
            raise InvalidInput(f"the file's vocabulary is {theirs}, but the model's is {known:,}")
        adjacent, error = binding.compare(self.model, tokens, first_rows, tolerance)
        message = {
            "role": IMPORTED_ROLE,
            "content": self.decode(tokens) if self._tokenizer else "",
            "end": len(tokens),
        }
        return Binding(self.geometry, adjacent, error, [message], self.session_metadata)

    def geometry_of(self, session: Session | None) -> Geometry:
        """A session that was imported for this model keeps its own geometry while its state lasts."""
        if session and session.cached_tokens and is_bound_to(session.geometry, self.geometry):
            return session.geometry
        return self.geometry

    # The rest is what `chat.backend.Backend` asks for.

    takes_pictures = False

    @property
    def abilities(self) -> Abilities:
        return self.template.abilities

    def why_unreadable(self, part: Media) -> str:
        return "the bundled engine reads no images, audio or files, only text"

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def render(
        self, request: Request, history: History, settings: Settings, stored: Session | None
    ) -> Prompt:
        for option in request.required_options:
            raise Unsupported(option, "the bundled engine cannot honour it; llama.cpp as the back end may")
        family = self.model.family
        spans: list[Span] = []
        if request.prompt is None:
            # The ids of another model's tokenizer may not even be ids of this one.
            known_ids = history.ids if max(history.ids, default=0) < family.vocabulary else []
            ids, spans = self.template.prompt(
                history.messages,
                tools=request.toolset.to_json(),
                continues_reply=request.continues_reply,
                stored=known_ids,
                settings=settings,
                context=self.context,
            )
        elif isinstance(request.prompt, str):
            require_tokenisable([request.prompt], self.context, self.tokenizer.encode)
            ids = self.tokenizer.encode(request.prompt, add_special_tokens=True)
        else:
            ids = tokens.unpack(tokens.pack(request.prompt))
        if (highest := max([0, *ids, *request.sampling.logit_bias])) >= family.vocabulary:
            raise InvalidInput(f"token id {highest:,} is outside the vocabulary of {family.vocabulary:,}")
        if not family.media_tokens.isdisjoint(ids):
            raise InvalidInput(
                "the prompt holds an image or a video; the engine runs only this model's text part"
            )
        return Prompt(ids, self.geometry_of(stored), lambda: spans, settings=settings)

    def start(self, request: Request, prompt: Prompt, emit: Emit) -> EngineGeneration:
        needs_text = self._tokenizer or request.sampling.stops or request.schema is not None
        reader = ReplyReader(self, request, prompt) if needs_text else None
        return EngineGeneration(request, prompt, emit, self, reader)

    def health(self) -> dict[str, Any]:
        self.model.require_same_weights()
        row_bytes, slots = memory.row_bytes(self.geometry), self.slots
        used = {
            "conversations": len(slots.in_use),
            "bytes": slots.rows * row_bytes,
            "limit": slots.max_rows * row_bytes,
        }
        return {"kernels": self.model.kernels.version, "memory": used}

    def close(self) -> None:
        self.slots.clear()
