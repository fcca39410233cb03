"""The engine's public calls. Each is a thin front to the turn in `sessionstore.runtime`."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from sessionstore import Geometry, InvalidInput, Store
from sessionstore.common import checks
from sessionstore.conversation.events import Delta, Event, Prefill
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Message
from sessionstore.engine import binding
from sessionstore.engine.backend import Draft, EngineBackend
from sessionstore.engine.model import Model
from sessionstore.engine.text.tokenizer import Tokenizer
from sessionstore.runtime import forking, turn
from sessionstore.runtime.loading import ModelOptions
from sessionstore.runtime.requests import Reply, Request, Result, Sampling, SessionOptions
from sessionstore.store import tokens
from sessionstore.store.foreign import Binding
from sessionstore.store.geometry import State
from sessionstore.store.results import DEFAULT_USER
from sessionstore.store.tokens import Tokens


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

    def __init__(
        self, model: Model, store: Store | None, context: int | None, draft: Draft = "lookup"
    ) -> None:
        self.model, self.store, self.backend = model, store, EngineBackend(model, store, context, draft=draft)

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
        draft: str | os.PathLike[str] = "lookup",
    ) -> Self:
        """Load a model. Its first load also compiles the kernels and packs the weights.

        Args:
            model: A model's name on Hugging Face, its folder, or a GGUF file in any form that `--model` takes.
            store: Where state is kept. With `None`, no file is written.
            context: The most tokens of a conversation. By default it is what the model allows and memory holds.
            weights: "original", "int8" or "int4". A GGUF file keeps its own.
            kv_type: The type of the state: "float32", "float16" or "int8".
            threads: By default, one for each big core.
            draft: Where guesses at a reply's tokens come from: "lookup" in the prompt and in the user's stored
                conversations, "off", or also a smaller model with the same vocabulary. It changes only the speed.

        Raises:
            ModelError: The model cannot be found or read, or the engine does not run its kind.
        """
        options = ModelOptions(
            os.fspath(model), kv_type=kv_type, threads=threads, weights=weights, draft=os.fspath(draft)
        )
        loaded, drafts_from = options.load_weights(store, keep_kernels=store is not None)
        return cls(loaded, store, context, drafts_from)

    @property
    def geometry(self) -> Geometry:
        """The geometry of this model's state."""
        return self.model.geometry

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, which has `encode` and `decode`."""
        return self.model.tokenizer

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
        return _run(self, request, watcher).result

    def bind(
        self, tokens: list[int], first_rows: State, *, vocabulary: int | None, tolerance: float
    ) -> Binding:
        """For `formats.import_session`. Raises InvalidInput unless the rows are this model's."""
        return binding.bind(self.model, tokens, first_rows, vocabulary, tolerance)


class Chat:
    """A named conversation on the bundled engine."""

    def __init__(
        self,
        engine: Engine,
        session: str,
        *,
        user: str = DEFAULT_USER,
        system: str | None = None,
        thinking: bool | None = None,
    ) -> None:
        """Resume the session if it exists.

        Args:
            engine: The loaded model.
            session: The session's name.
            system: A new system prompt. `None` keeps the one that the session has.
            thinking: Whether the model thinks first. `None` keeps the session's setting.
        """
        self.engine = engine
        self.session = checks.name(session, "a session's name")
        self.user = checks.name(user, "a user's name")
        self._history = History(session)
        self.reload()
        self._history = self._history.changed(system=system, thinking=thinking)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [message.to_json() for message in self._history.messages]

    @property
    def revision(self) -> int:
        return self._history.revision

    def reload(self) -> None:
        """Take up the session as the store has it now."""
        stored = turn.read_history(self.engine.backend, self.user, self.session)
        if stored.revision or self._history.revision:
            self._history = stored

    def say(self, text: str, *, watcher: Watcher | None = None, **sampling: Any) -> Result:
        """Add a message, make the reply, and save both.

        Args:
            text: The message.
            watcher: It follows the reply, and can cancel it.
            sampling: The fields of `Sampling`.

        Returns:
            The reply, and what was reused for it.

        Raises:
            ContextFull: There is no room for the reply.
            SessionConflict: Someone else has changed the session since this chat read it.
        """
        reply = _run(self.engine, self._request(text, sampling), watcher)
        self._history, self.session = reply.history, reply.history.name
        return reply.result

    def carry_over(self, session: str, text: str, **sampling: Any) -> "Chat":
        """Start a session with the system prompt, and as many of the latest turns as leave half of the context
        free.

        Args:
            session: The name of the new session.
            text: The message that will come next.
            sampling: The fields of `Sampling` for its reply.

        Returns:
            The new chat, which is saved with its first turn. This one stays as it is.

        Raises:
            ContextFull: The message alone does not fit.
        """
        history = forking.carry_over(
            self.engine.backend, self._request(text, sampling), self._history, session
        )
        successor = Chat(self.engine, session, user=self.user)
        successor._history = history
        return successor

    def _request(self, text: str, sampling: dict[str, Any]) -> Request:
        if not isinstance(text, str):
            raise InvalidInput(f"the message must be text, not {type(text).__name__}")
        return Request(
            sampling=Sampling(**sampling),
            user=self.user,
            messages=[Message.of("user", text)],
            session=SessionOptions(self.session, history=self._history),
        )


def _run(engine: Engine, request: Request, watcher: Watcher | None) -> Reply:
    given = watcher or Watcher()

    def tell(event: Event) -> None:
        if isinstance(event, Delta) and given.on_text:
            given.on_text(event.text)
        elif isinstance(event, Prefill) and given.on_prefill:
            given.on_prefill(event.processed - event.cached, event.total - event.cached)

    return turn.run(
        engine.backend, replace(request, splits_thinking=False, cancel=given.cancel or request.cancel), tell
    )
