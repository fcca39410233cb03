"""A named conversation of messages, kept in the store turn by turn."""

import contextlib
import dataclasses
import datetime
from typing import Any

from sessionstore import Geometry, InvalidInput, Session, SessionConflict, StoreError
from sessionstore.common import checks
from sessionstore.common.foreign import IMPORTED_ROLE, is_unbound
from sessionstore.engine.conversation import erase_unclaimed
from sessionstore.engine.engine import Engine, Watcher
from sessionstore.engine.errors import ContextFull
from sessionstore.engine.generation import Generation, Result
from sessionstore.engine.sampling import Sampling
from sessionstore.engine.template import Prompt
from sessionstore.results import DEFAULT_USER, Message
from sessionstore.transcript import without_end

_REPLY_ROOM = 256


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """None leaves the system prompt as it is, and empty text removes it."""
    first = messages[0] if messages else {"role": None}
    if system is None or (first["role"], first.get("content")) == ("system", system):
        return messages
    if first["role"] == IMPORTED_ROLE:
        raise InvalidInput("this session was imported, and its system prompt cannot be changed")
    return [{"role": "system", "content": system}] * bool(system) + messages[first["role"] == "system" :]


def require_continuable(session: Session, geometry: Geometry | None) -> None:
    """A turn replaces a session's ids, so they must not be the only record of something that it cannot read."""
    if is_unbound(session.geometry):
        raise InvalidInput(
            f"session {session.name!r} is bound to no model; import its file with --model to chat"
        )
    if session.tokens and not session.messages and session.geometry != geometry:
        raise InvalidInput(
            f"session {session.name!r} has no messages, only the token ids of {session.model}; "
            "go on with that model, or choose another session"
        )


class Chat:
    """Resumes `session` if it exists. Its messages are the record, and its ids are reused where they still fit.

    `system` and `thinking` change what the session remembers; None leaves them as they are.
    """

    def __init__(
        self,
        engine: Engine,
        session: str,
        *,
        user: str = DEFAULT_USER,
        system: str | None = None,
        thinking: bool | None = None,
    ) -> None:
        self.engine = engine
        self.session = checks.name(session, "a session's name")
        self.user = checks.name(user, "a user's name")
        self.messages: list[Message] = []
        self.geometry = engine.geometry
        self._ids: list[int] = []
        self.revision = 0
        self._metadata: dict[str, Any] = {"started": datetime.datetime.now().isoformat(timespec="seconds")}
        self.reload()
        self.messages = with_system(self.messages, system)
        if thinking is not None:
            self._metadata["thinking"] = thinking

    def reload(self) -> None:
        """Take up the session as the store has it now."""
        self._erasures = self.engine.store.erasures() if self.engine.store else 0
        stored = self.engine.stored_session(self.session, self.user)
        self.geometry = self.engine.geometry_of(stored)
        if stored:
            require_continuable(stored, self.geometry)
            self.messages, self._ids, self.revision = stored.messages, stored.tokens, stored.revision
            self._metadata |= stored.metadata
            if stored.tokens and not stored.messages:
                text = self.engine.tokenizer.decode(stored.tokens)
                self.messages = [{"role": IMPORTED_ROLE, "content": text, "end": stored.length}]
        elif self.revision:
            self.messages, self._ids, self.revision = [], [], 0

    def say(self, text: str, *, watcher: Watcher | None = None, **sampling: Any) -> Result:
        """Add a message, make the reply, and save both. Other options are the fields of `Sampling`.

        Raises ContextFull if there is no room for the reply, and SessionConflict if someone else
        changed the session meanwhile.
        """
        options = Sampling(**sampling)
        with self.engine.lock:
            messages, ids = self.prepare(text, options)
            generation = self.engine.begin(self.engine.conversation(self.user, self.geometry), ids, options)
            self.engine.run(generation, watcher)
            return self.record(messages, generation)

    def prepare(self, text: str, sampling: Sampling) -> tuple[list[Message], list[int]]:
        """The messages with a new one, and the ids that ask for the reply."""
        if not isinstance(text, str) or not text.strip():
            raise InvalidInput("the message is empty")
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = self._prompt(messages)
        self.engine.check_prompt(prompt.ids, self._reply_room(sampling))
        return [
            message | {"end": end} for message, end in zip(messages, prompt.ends, strict=True)
        ], prompt.ids

    def record(self, messages: list[Message], generation: Generation, notes: Message | None = None) -> Result:
        """Save a finished turn, with `notes` in its reply. One cancelled before any token keeps only state."""
        result, ids = generation.result(), generation.ids
        if not result.tokens:
            _, warning = generation.conversation.save(ids)
            if self.revision and not self.engine.stored_session(self.session, self.user):
                self._erase_turn(ids)
            return dataclasses.replace(result, warning=warning)
        messages = [
            *messages,
            {"role": "assistant", "content": result.text, "end": len(ids), **(notes or {})},
        ]
        self._metadata |= self.engine.model.session_metadata
        try:
            saved, warning = generation.conversation.save(
                ids,
                session=self.session,
                messages=messages,
                metadata=self._metadata,
                if_revision=self.revision,
            )
        except SessionConflict:
            self._erase_turn(ids)
            raise
        self.messages, self._ids, self.revision = messages, ids, saved.revision or 0 if saved else 0
        return dataclasses.replace(result, warning=warning)

    def carry_over(self, session: str, text: str, **sampling: Any) -> "Chat":
        """A new session with the system prompt, and as many of the latest turns as leave `text` half the context.

        This one stays as it is. The new one is saved with its first turn.
        """
        successor = Chat(self.engine, session, user=self.user, thinking=self._metadata.get("thinking"))
        if successor.revision:
            raise InvalidInput(f"session {session!r} already exists; choose another name")
        plain = [without_end(message) for message in self.messages]
        system, question = plain[: self._has_system()], {"role": "user", "content": text}
        room = self._reply_room(Sampling(**sampling))
        successor.messages = system
        if (least := len(successor._prompt([*system, question]).ids)) + room > self.engine.context:
            raise ContextFull(
                f"this message alone takes {least:,} tokens, and with {room:,} for the reply that is more than "
                f"the context of {self.engine.context:,}; shorten it"
            )
        budget = least + (self.engine.context - room - least) // 2
        for first in reversed([at for at, message in enumerate(plain) if message["role"] == "user"]):
            if len(successor._prompt([*system, *plain[first:], question]).ids) > budget:
                break
            successor.messages = system + plain[first:]
        return successor

    def _erase_turn(self, ids: list[int]) -> None:
        if self.engine.store:
            with contextlib.suppress(StoreError):
                erase_unclaimed(self.engine.store, self.geometry, ids, self.user, self._erasures)

    def _has_system(self) -> bool:
        return bool(self.messages) and self.messages[0]["role"] == "system"

    def _reply_room(self, sampling: Sampling) -> int:
        """A generous max_tokens is a ceiling, not a demand."""
        usual = max(1, min(_REPLY_ROOM, self.engine.context // 4))
        return (
            usual
            if sampling.max_tokens is None
            else min(sampling.max_tokens, max(usual, self.engine.context // 2))
        )

    def _prompt(self, messages: list[Message]) -> Prompt:
        try:
            started = datetime.datetime.fromisoformat(self._metadata["started"])
        except (TypeError, ValueError):  # another program's metadata
            started = None
        # Ids of another model's tokenizer may not even be ids of this one.
        stored = self._ids if max(self._ids, default=0) < self.engine.model.family.vocabulary else []
        return self.engine.template.prompt(
            messages, stored=stored, thinking=self._metadata.get("thinking"), now=started
        )
