"""A conversation as a turn sees it: read from a session, changed by a request, or carried over to a new one."""

import bisect
import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sessionstore import Geometry, InvalidInput, Session, SessionSummary
from sessionstore.chat.messages import Message
from sessionstore.common import checks
from sessionstore.foreign import IMPORTED_ROLE, is_unbound

_FIRST_SESSION = "carried_from"
"""A key of the metadata. It tells which sessions carry on the same conversation, and holds no name."""


def _starting_now() -> dict[str, Any]:
    return {"started": datetime.datetime.now().isoformat(timespec="seconds")}


@dataclass(frozen=True)
class History:
    """The messages are the record. The ids are used again as far as they still spell the messages."""

    name: str = ""
    messages: tuple[Message, ...] = ()
    ids: list[int] = field(default_factory=list, repr=False)
    metadata: dict[str, Any] = field(default_factory=_starting_now)
    revision: int = 0
    """0 until the session is first saved."""
    source: str | None = None
    """Until then, the session from which it was carried over."""

    @classmethod
    def of(cls, session: Session, geometry: Geometry, decode: Callable[[list[int]], str]) -> Self:
        """A turn replaces a session's ids, so it refuses one whose only record is ids that it cannot read."""
        require_bound(session)
        messages = tuple(map(Message.from_json, session.messages))
        if session.tokens and not messages:
            if session.geometry != geometry:
                raise InvalidInput(
                    f"session {session.name!r} has no messages, only the token ids of {session.model}; "
                    "go on with that model, or choose another session"
                )
            messages = (replace(Message.of(IMPORTED_ROLE, decode(session.tokens)), end=session.length),)
        return cls(
            session.name, messages, session.tokens, _starting_now() | session.metadata, session.revision
        )

    @property
    def thinking(self) -> bool | None:
        return self.metadata.get("thinking")

    @property
    def started(self) -> datetime.datetime:
        """The date that a chat template prints. With today's, midnight would change the whole prefix."""
        try:
            return datetime.datetime.fromisoformat(self.metadata["started"])
        except (TypeError, ValueError):  # Another program wrote this metadata.
            return datetime.datetime.now()

    @property
    def system(self) -> tuple[Message, ...]:
        return self.messages[:1] if self.messages and self.messages[0].role == "system" else ()

    def changed(
        self, *, keep: int | None = None, system: str | None = None, thinking: bool | None = None
    ) -> Self:
        """With only the first `keep` messages, and these settings. An empty system prompt removes it."""
        history = self
        if keep is not None:
            history = replace(
                self, messages=self.messages[: checks.integer(keep, "keep", high=len(self.messages))]
            )
        if system is not None and [message.text for message in history.system] != [system]:
            if history.messages and history.messages[0].role == IMPORTED_ROLE:
                raise InvalidInput("this session was imported, and its system prompt cannot be changed")
            opening = (Message.of("system", system),) if system else ()
            history = replace(history, messages=opening + history.messages[len(history.system) :])
        if thinking is not None:
            history = replace(history, metadata=history.metadata | {"thinking": thinking})
        return history

    def followed_by(self, messages: Sequence[Message]) -> Self:
        return replace(self, messages=(*self.messages, *messages))

    def carried_over(self, name: str, first: Session | None, fits: Callable[["History"], bool]) -> "History":
        """A new session with the system prompt, and as many of the latest turns as still fit."""
        metadata = _starting_now() | ({_FIRST_SESSION: conversation_of(first)} if first else {})
        messages = tuple(replace(message, start=None, end=None) for message in self.messages)

        def from_message(number: int) -> History:
            kept = messages[: len(self.system)] + messages[number:]
            return History(name, kept, metadata=metadata, source=first.name if first else None).changed(
                thinking=self.thinking
            )

        turns = [number for number, message in enumerate(messages) if message.role == "user"]
        oldest = bisect.bisect_left(turns, True, key=lambda number: fits(from_message(number)))
        return from_message([*turns, len(messages)][oldest])


def conversation_of(session: SessionSummary) -> object:
    """Equal for a session and for all that it was carried over to."""
    return session.metadata.get(_FIRST_SESSION, session.created_at)


def require_bound(session: Session) -> None:
    if is_unbound(session.geometry):
        raise InvalidInput(
            f"session {session.name!r} is bound to no model; import its file with --model to chat"
        )
