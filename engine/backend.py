"""The bundled engine as a back end for turns: a model, its slots and its scheduler."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

from sessionstore import Geometry, InvalidInput, Session, Store
from sessionstore.conversation.abilities import Abilities
from sessionstore.conversation.events import Emit
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Media
from sessionstore.conversation.prompts import Prompt, Settings, Span, require_tokenisable
from sessionstore.engine import memory
from sessionstore.engine.generation import EngineGeneration
from sessionstore.engine.model import Model
from sessionstore.engine.scheduler import PREFILL_CHUNK, Scheduler
from sessionstore.engine.slots import EngineSlot
from sessionstore.engine.speculation.draft_model import DraftModel
from sessionstore.engine.speculation.drafter import MOST_FROM_A_MODEL, Speculator
from sessionstore.errors import Unsupported
from sessionstore.runtime.backend import Embeddings
from sessionstore.runtime.pool import SlotPool
from sessionstore.runtime.requests import Request
from sessionstore.store import tokens
from sessionstore.store.foreign import is_bound_to

Draft = Literal["lookup", "off"] | Model

_SERVED_SLOTS = 256
_MAX_RUNNING = 8
# This leaves a place for someone else's short message beside one user's long prefills.
_MAX_RUNNING_A_USER = 6
_SERVED_PREFILL_CHUNK = 128  # A new request waits for the pass that is under way.


class EngineBackend:
    kind = "engine"
    takes_pictures = False

    def __init__(
        self,
        model: Model,
        store: Store | None,
        context: int | None,
        *,
        serves: bool = False,
        limit: int | None = None,
        draft: Draft = "lookup",
    ) -> None:
        """One that `serves` keeps many conversations within `limit` bytes, and makes their replies together."""
        self.model, self.store, self.caches = model, store, store is not None
        self.geometry, self.name, self.session_metadata = (
            model.geometry,
            model.geometry.label,
            model.session_metadata,
        )
        if serves:
            model.template  # noqa: B018 - A model that cannot chat is refused now, not at the first request.
        small = draft if isinstance(draft, Model) else None
        self.speculator = None
        if draft != "off" and model.kernels.are_batch_invariant:
            self.speculator = Speculator(DraftModel(small, model) if small else None)
        models = [model, small] if small else [model]
        self.takes_checkpoints = any(each.geometry.checkpointed for each in models)
        self._row_bytes = size = memory.row_bytes(*(each.geometry for each in models))
        self.checkpoint_rows = memory.checkpoint_rows(size, model.family.recurrent_shapes)
        if small:
            self.checkpoint_rows += memory.checkpoint_rows(
                size, small.family.recurrent_shapes, MOST_FROM_A_MODEL
            )
        self._draft_bytes = small.resident_bytes if small else 0
        weights_bytes = sum(each.resident_bytes for each in models)
        self.context, rows = memory.context_and_rows(
            model.family, size, self.checkpoint_rows, weights_bytes, context, serves=serves, limit=limit
        )
        slots = [
            EngineSlot(
                self.geometry,
                model.family.recurrent_shapes,
                self.checkpoint_rows,
                EngineSlot(small.geometry, small.family.recurrent_shapes) if small else None,
            )
            for _ in range(_SERVED_SLOTS if serves else 1)
        ]
        self.slots = SlotPool(
            slots, store, max_rows=rows, max_running=_MAX_RUNNING, max_running_a_user=_MAX_RUNNING_A_USER
        )
        self.scheduler = Scheduler(model, _SERVED_PREFILL_CHUNK if serves else PREFILL_CHUNK, self.speculator)

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        return self.model.source.sampling_defaults()

    @property
    def abilities(self) -> Abilities:
        return self.model.template.abilities

    @property
    def least_state_bytes(self) -> int:
        return (self.context + self.checkpoint_rows) * self._row_bytes + self._draft_bytes

    def keep_state_within(self, size: int) -> None:
        self.slots.resize((size - self._draft_bytes) // self._row_bytes)

    def refresh(self) -> None:
        """Each pass checks the weights itself."""

    def why_unreadable(self, part: Media) -> str:
        return "the bundled engine reads no images, audio or files, only text"

    def encode(self, text: str) -> list[int]:
        return self.model.tokenizer.encode(text)

    def decode(self, ids: list[int]) -> str:
        return self.model.tokenizer.decode(ids)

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
            ids, spans = self.model.template.prompt(
                history.messages,
                tools=request.toolset.to_json(),
                continues_reply=request.continues_reply,
                stored=known_ids,
                settings=settings,
                context=self.context,
            )
        elif isinstance(request.prompt, str):
            require_tokenisable([request.prompt], self.context, self.model.tokenizer.encode)
            ids = self.model.tokenizer.encode(request.prompt, add_special_tokens=True)
        else:
            ids = tokens.unpack(tokens.pack(request.prompt))
        if (highest := max([0, *ids, *request.sampling.logit_bias])) >= family.vocabulary:
            raise InvalidInput(f"token id {highest:,} is outside the vocabulary of {family.vocabulary:,}")
        if not family.media_tokens.isdisjoint(ids):
            raise InvalidInput(
                "the prompt holds an image, a video or a sound; the engine runs only this model's text part"
            )
        return Prompt(ids, self._geometry_of(stored), lambda: spans, settings=settings)

    def start(self, request: Request, prompt: Prompt, emit: Emit) -> EngineGeneration:
        return EngineGeneration(request, prompt, emit, self)

    def embed(
        self, inputs: Sequence[str | list[int]], *, truncates: bool, cancel: threading.Event
    ) -> Embeddings:
        raise Unsupported("embedding", "it takes a GGUF file of a model for embeddings, on llama.cpp")

    def health(self) -> dict[str, Any]:
        self.model.require_same_weights()
        row_bytes, slots = self._row_bytes, self.slots
        used = {
            "conversations": len(slots.in_use),
            "bytes": slots.rows * row_bytes,
            "limit": slots.max_rows * row_bytes,
        }
        return {"kernels": self.model.kernels.version, "memory": used}

    def close(self) -> None:
        self.slots.clear()

    def _geometry_of(self, session: Session | None) -> Geometry:
        """A session that was imported for this model keeps its own geometry while its state lasts."""
        if session and session.cached_tokens and is_bound_to(session.geometry, self.geometry):
            return session.geometry
        return self.geometry
