"""What a turn needs of a back end, and of a reply that one is making. The back ends are the engine and llama.cpp."""

import abc
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from sessionstore import Geometry, Session, Store
from sessionstore.conversation.abilities import Abilities
from sessionstore.conversation.events import Delta, Emit, Event, Prefill
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Media, Message
from sessionstore.conversation.prompts import Prompt, Settings
from sessionstore.runtime.misses import NEVER_RAN, Reuse
from sessionstore.runtime.requests import Finish, Request, Result
from sessionstore.runtime.slots import Slot
from sessionstore.store.geometry import State

if TYPE_CHECKING:
    from sessionstore.runtime.pool import SlotPool

OwnSlot = TypeVar("OwnSlot", bound=Slot)


class SlotState(NamedTuple):
    """The state of the positions from `start` to `stop`, and the checkpoints among them."""

    state: State
    start: int
    stop: int
    checkpoints: Mapping[int, State] = {}


class Embeddings(NamedTuple):
    vectors: list[NDArray[np.float32]]
    """As the model gives them, of any length."""
    tokens: int


class Generation(abc.ABC, Generic[OwnSlot]):
    """One reply in the making. Each back end has its own kind."""

    def __init__(self, request: Request, prompt: Prompt, emit: Emit) -> None:
        self.request, self.prompt, self._emit = request, prompt, emit
        self.ids = list(prompt.ids)
        """The prompt, and then the reply so far."""
        self.deltas: list[Delta] = []
        self.finish_reason: Finish | None = None
        self.stop_text: str | None = None
        self.reuse = NEVER_RAN
        self.prefilled = 0
        """How many of the prompt's tokens have state, the reused ones included."""
        self.prompt_tokens, self.completion_tokens = len(prompt.ids), 0
        self.drafted_tokens = self.accepted_tokens = 0
        self.first_token_seconds: float | None = None
        self.prompt_logits: NDArray[np.float32] | None = None
        self.timings: dict[str, Any] = {}
        self.warning = ""
        """Why the back end gives the store no state."""

    @property
    def has_prefilled(self) -> bool:
        return self.first_token_seconds is not None

    @property
    def has_shared_prompt(self) -> bool:
        """Whether a request that waits for it has nothing more to gain."""
        return self.has_prefilled

    @property
    def rows_needed(self) -> int:
        """What its slot takes of the pool's budget."""
        return 0

    @abc.abstractmethod
    def run(self, slot: OwnSlot, save_early: Callable[[SlotState], None]) -> None:
        """Restore the slot, and generate until the reply ends, is cancelled, or needs more memory than is free.

        `save_early` stores the rows of a long prefill, so that a retry can resume it. Any thread may call it.
        """

    @abc.abstractmethod
    def rows(self, slot: OwnSlot) -> AbstractContextManager[SlotState | None]:
        """The slot's state, for the store. None if there is none that the ids describe."""

    def draft_rows(self) -> tuple[Geometry, SlotState] | None:
        """The state of a draft model, after a run."""
        return None

    def transcript(self) -> tuple[list[int], dict[str, Any]]:
        """All ids up to the end of the reply, and the reply as a session stores it."""
        return self.ids, Message.from_deltas(self.deltas).plain()

    def finish(self, reason: Finish) -> None:
        self.finish_reason = reason

    def emit(self, event: Event) -> None:
        if isinstance(event, Prefill):
            self.prefilled = event.processed
        elif isinstance(event, Delta):
            self.note_first_token()
            self.deltas.append(event)
        self._emit(event)

    def note_first_token(self) -> None:
        if self.first_token_seconds is None:
            self.first_token_seconds = time.perf_counter() - self.request.arrived

    def result(self, reuse: Reuse, warning: str) -> Result:
        prefilled = self.prompt_tokens if self.has_prefilled else self.prefilled
        return Result(
            tokens=self.ids[len(self.prompt.ids) :],
            text=Message.from_deltas(self.deltas).text,
            finish_reason=self.finish_reason or "cancelled",
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.reuse.tokens,
            computed_tokens=max(0, prefilled - self.reuse.tokens),
            prompt_logits=self.prompt_logits,
            reuse=reuse,
            first_token_seconds=self.first_token_seconds,
            warning=warning,
            dropped_messages=self.prompt.dropped_messages,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
        )


class Backend(Protocol):
    kind: str
    store: Store | None

    @property
    def name(self) -> str: ...

    @property
    def context(self) -> int: ...

    @property
    def geometry(self) -> Geometry: ...

    @property
    def caches(self) -> bool:
        """Whether its state can be stored."""

    @property
    def takes_pictures(self) -> bool: ...

    @property
    def takes_checkpoints(self) -> bool: ...

    @property
    def slots(self) -> "SlotPool": ...

    @property
    def sampling_defaults(self) -> Mapping[str, Any]:
        """The fields of `Sampling` that the model's makers recommend."""

    @property
    def session_metadata(self) -> Mapping[str, Any]:
        """What a session remembers, so that it can go back to this model."""

    @property
    def abilities(self) -> Abilities:
        """Those of its chat template."""

    @property
    def least_state_bytes(self) -> int:
        """The memory that it needs beside its weights, to serve a whole context."""

    def keep_state_within(self, size: int) -> None:
        """Give up idle conversations, or keep more of them. `size` is no less than `least_state_bytes`."""

    def refresh(self) -> None:
        """Notice a model that has changed since the last turn, before anything is rendered for it."""

    def why_unreadable(self, part: Media) -> str:
        """Empty if the model can be given it."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...

    def render(
        self, request: Request, history: History, settings: Settings, stored: Session | None
    ) -> Prompt:
        """The ids of the request's prompt, or else those that ask for a reply to the history's messages."""

    def start(self, request: Request, prompt: Prompt, emit: Emit) -> Generation[Any]: ...

    def embed(
        self, inputs: Sequence[str | list[int]], *, truncates: bool, cancel: threading.Event
    ) -> Embeddings: ...

    def health(self) -> dict[str, Any]:
        """Facts for an operator. Raises StoreError if it cannot answer requests."""

    def close(self) -> None: ...
