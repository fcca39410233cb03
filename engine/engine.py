"""Generate replies, reusing state from memory and from the store."""

import dataclasses
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from sessionstore import Geometry, Session, SessionNotFound, Store, tokens
from sessionstore.common import checks
from sessionstore.common.foreign import IMPORTED_ROLE, Binding, is_bound_to
from sessionstore.engine import binding, hub, memory
from sessionstore.engine.conversation import Conversation
from sessionstore.engine.errors import ContextFull, ModelError
from sessionstore.engine.generation import Generation, Result
from sessionstore.engine.model import Model
from sessionstore.engine.sampling import Sampling
from sessionstore.engine.textstream import TextStream
from sessionstore.engine.tokenizer import Tokenizer, end_tokens
from sessionstore.errors import InvalidInput
from sessionstore.geometry import State
from sessionstore.results import DEFAULT_USER
from sessionstore.tokens import Tokens

if TYPE_CHECKING:
    from sessionstore.engine.template import ChatTemplate

_SHORTEST_DEFAULT_CONTEXT = 512
_WORKING_BYTES = 400 * 2**20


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

    def __init__(self, model: Model, store: Store | None, context: int | None) -> None:
        self.model = model
        self.store = store
        folder = model.checkpoint.folder
        self._tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None
        self._end_tokens = end_tokens(folder, model.family.config.values, self._tokenizer)
        if context is None:
            context = min(
                model.family.context,
                max(_SHORTEST_DEFAULT_CONTEXT, self.state_memory // self.geometry.bytes_per_token),
            )
        self.context = checks.integer(context, "the context of this model", low=2, high=model.family.context)
        self.lock = threading.RLock()
        self._conversation: Conversation | None = None

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        *,
        store: Store | None = None,
        context: int | None = None,
        kv_type: str = "float32",
        threads: int | None = None,
    ) -> Self:
        """From a Hugging Face name or a folder. With `store=None`, nothing is written.

        `context` defaults to what the model allows and memory holds, and `threads` to the big cores.
        `kv_type="float16"` halves the state.
        """
        return cls(
            Model(hub.canonical(model), kv_type=kv_type, threads=threads, write_caches=store is not None),
            store,
            context,
        )

    @property
    def geometry(self) -> Geometry:
        return self.model.geometry

    @cached_property
    def state_memory(self) -> int:
        """The bytes that are free for state, beside the weights."""
        return max(0, memory.available() - self.model.resident_bytes - _WORKING_BYTES)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ModelError(
                f"{self.model.checkpoint.folder} has no tokenizer.json, so the model takes only ids"
            )
        return self._tokenizer

    @cached_property
    def template(self) -> "ChatTemplate":
        from sessionstore.engine.template import ChatTemplate

        return ChatTemplate(self.model.checkpoint.folder, self.tokenizer)

    def generate(
        self,
        token_ids: Tokens,
        *,
        user: str = DEFAULT_USER,
        session: str | None = None,
        watcher: Watcher | None = None,
        **sampling: Any,
    ) -> Result:
        """Continue `token_ids`, and save the state. Other options are the fields of `Sampling`."""
        if session is not None:
            checks.name(session, "a session's name")
        with self.lock:
            stored = self.stored_session(session, user)
            generation = self.begin(
                self.conversation(user, self.geometry_of(stored)), token_ids, Sampling(**sampling)
            )
            result = self.run(generation, watcher)
            named = {
                "session": session,
                "metadata": (stored.metadata if stored else {}) | self.model.session_metadata,
            }
            # A prefill that was cut off leaves the session as it was.
            options = {} if session is None or generation.prefilling else named
            _, warning = generation.conversation.save(generation.ids, **options)
        return dataclasses.replace(result, warning=warning)

    def bind(
        self, tokens: list[int], first_rows: State, *, vocabulary: int | None, tolerance: float
    ) -> Binding:
        """For `formats.import_session`. Raises InvalidInput unless the rows are this model's."""
        known = self.model.family.vocabulary
        if vocabulary not in (None, known) or max(tokens) >= known:
            theirs = f"{vocabulary:,}" if vocabulary else f"at least {max(tokens) + 1:,}"
            raise InvalidInput(f"the file's vocabulary is {theirs}, but the model's is {known:,}")
        with self.lock:
            adjacent, error = binding.compare(self.model, tokens, first_rows, tolerance)
        text = self._tokenizer.decode(tokens) if self._tokenizer else ""
        message = {"role": IMPORTED_ROLE, "content": text, "end": len(tokens)}
        return Binding(self.geometry, adjacent, error, [message], self.model.session_metadata)

    def geometry_of(self, session: Session | None) -> Geometry:
        """A session that was imported for this model keeps its own geometry while its state lasts."""
        if session and session.cached_tokens and is_bound_to(session.geometry, self.geometry):
            return session.geometry
        return self.geometry

    def stored_session(self, name: str | None, user: str) -> Session | None:
        try:
            return self.store.session(name, user=user) if self.store and name is not None else None
        except SessionNotFound:
            return None

    def conversation(self, user: str, geometry: Geometry | None = None) -> Conversation:
        """The one conversation that stays in memory. Another user starts from nothing."""
        geometry, held = geometry or self.geometry, self._conversation
        if held is None or held.user != user or held.geometry != geometry:
            held = self._conversation = Conversation(geometry, checks.name(user, "a user's name"), self.store)
        return held

    def check_prompt(self, token_ids: Tokens, room: int = 1) -> list[int]:
        prompt = tokens.unpack(tokens.pack(token_ids))
        if not prompt:
            raise InvalidInput("the prompt is empty; give at least one token")
        if max(prompt) >= self.model.family.vocabulary:
            raise InvalidInput(
                f"token id {max(prompt):,} is outside the vocabulary of {self.model.family.vocabulary:,}"
            )
        if not self.model.family.media_tokens.isdisjoint(prompt):
            raise InvalidInput(
                "the prompt holds an image or a video; the engine runs only this model's text part"
            )
        if len(prompt) + room > self.context:
            raise ContextFull(
                f"{len(prompt):,} tokens, and {room:,} for the reply, do not fit the context of {self.context:,}"
            )
        return prompt

    def begin(self, conversation: Conversation, token_ids: Tokens, sampling: Sampling) -> Generation:
        """Check the prompt and restore what can be restored."""
        prompt = self.check_prompt(token_ids, room=0 if sampling.max_tokens == 0 else 1)
        text = TextStream(self.tokenizer, sampling.stops) if self._tokenizer or sampling.stops else None
        return Generation(conversation, prompt, sampling, text, self._end_tokens, self.context)

    def run(self, generation: Generation, watcher: Watcher | None) -> Result:
        watcher = watcher or Watcher()
        while generation.finish_reason is None:
            if watcher.on_prefill and generation.prefilling:
                reused = generation.reuse.tokens
                watcher.on_prefill(
                    len(generation.conversation.ids) - reused, generation.prompt_length - reused
                )
            if watcher.cancel and watcher.cancel.is_set():
                text = generation.finish("cancelled")
            else:
                chunk = generation.next_chunk()
                text = generation.advance(chunk, next(iter(self.model.forward([chunk])), None))
            if text and watcher.on_text:
                watcher.on_text(text)
        return generation.result()
