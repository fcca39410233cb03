"""What a turn needs of a back end: the bundled engine, or llama.cpp's server."""

from collections.abc import Mapping
from typing import Any, Protocol

from sessionstore import Geometry, Session, Store
from sessionstore.conversation.abilities import Abilities
from sessionstore.conversation.events import Emit
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Media
from sessionstore.conversation.prompts import Prompt
from sessionstore.conversation.settings import Settings
from sessionstore.runtime.generation import Generation
from sessionstore.runtime.pool import SlotPool
from sessionstore.runtime.requests import Request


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
    def slots(self) -> SlotPool: ...

    @property
    def sampling_defaults(self) -> Mapping[str, Any]:
        """The fields of `Sampling` that the model's makers recommend."""

    @property
    def session_metadata(self) -> Mapping[str, Any]:
        """What a session remembers, so that it can go back to this model."""

    @property
    def abilities(self) -> Abilities:
        """Those of its chat template."""

    def why_unreadable(self, part: Media) -> str:
        """Empty if the model can be given it."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...

    def render(
        self, request: Request, history: History, settings: Settings, stored: Session | None
    ) -> Prompt:
        """The ids of the request's prompt, or else those that ask for a reply to the history's messages."""

    def start(self, request: Request, prompt: Prompt, emit: Emit) -> Generation[Any]: ...

    def health(self) -> dict[str, Any]:
        """Facts for an operator. Raises StoreError if it cannot answer requests."""

    def close(self) -> None: ...
