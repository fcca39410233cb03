"""A conversation as a turn sees it: read from a session, changed by a request, or carried over to a new one."""

import bisect
import contextlib
import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sessionstore import Geometry, InvalidInput, Session, SessionNotFound, SessionSummary, Store
from sessionstore.common import checks
from sessionstore.conversation.messages import Message, with_results_in_order
from sessionstore.store.foreign import IMPORTED_ROLE, is_unbound

_FIRST_SESSION = "carried_from"
"""A key of the metadata. It tells which sessions carry on the same conversation, and holds no name."""


def starting(day: datetime.date | None = None) -> dict[str, Any]:
    """Metadata for a conversation that begins on that day, or today."""
    return {"started": (day or datetime.date.today()).isoformat()}


@dataclass(frozen=True)
class History:
    """The messages are the record. The ids are used again as far as they still spell the messages."""

    name: str = ""
    messages: tuple[Message, ...] = ()
    ids: list[int] = field(default_factory=list, repr=False)
    metadata: dict[str, Any] = field(default_factory=starting)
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
        return cls(session.name, messages, session.tokens, starting() | session.metadata, session.revision)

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

    def asked(self, messages: Sequence[Message], today: datetime.date) -> Self:
        """With a request's messages. The starting date stays once there is a reply, and a later day is noted."""
        has_reply = any(message.role == "assistant" for message in self.messages)
        history = self if has_reply else replace(self, metadata=self.metadata | starting(today))
        days = [history.started.date(), *(message.new_day for message in self.messages if message.new_day)]
        added, is_known = [], days[-1] == today
        for message in with_results_in_order([*self.messages[-1:], *messages])[bool(self.messages) :]:
            is_first = not is_known and message.role in ("user", "tool")
            added.append(replace(message, new_day=today if is_first else None))
            is_known |= is_first
        return history.followed_by(added)

    def carried_over(
        self, name: str, first: Session | None, today: datetime.date, fits: Callable[["History"], bool]
    ) -> "History":
        """A new session with the system prompt, and as many of the latest turns as still fit."""
        metadata = starting(today) | ({_FIRST_SESSION: conversation_of(first)} if first else {})
        messages = tuple(replace(message, start=None, end=None, new_day=None) for message in self.messages)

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


def has_no_model(session: SessionSummary) -> bool:
    """It has only messages, as an imported chat has, and so goes on with any."""
    return not session.length and "model" not in session.metadata


def require_bound(session: Session) -> None:
    if is_unbound(session.geometry):
        raise InvalidInput(
            f"session {session.name!r} is bound to no model; import its file with --model to chat"
        )


def stored_session(store: Store | None, user: str, name: str) -> Session | None:
    with contextlib.suppress(SessionNotFound):
        return store.session(name, user=user) if store else None
    return None
