"""A named conversation on the bundled engine. It is a thin front to the turn in `sessionstore.chat`."""

from typing import Any

from sessionstore import InvalidInput
from sessionstore.common import checks
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Message
from sessionstore.engine.engine import Engine, Watcher
from sessionstore.runtime import turn
from sessionstore.runtime.requests import Request, Result, SessionOptions
from sessionstore.runtime.sampling import Sampling
from sessionstore.store.results import DEFAULT_USER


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
        stored = turn.read_history(self.engine, self.user, self.session)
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
            SessionConflict: Someone else has changed the session meanwhile.
        """
        reply = self.engine.run_watched(self._request(text, sampling), watcher or Watcher())
        self._history = reply.history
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
        history = turn.carry_over(self.engine, self._request(text, sampling), self._history, session)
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
