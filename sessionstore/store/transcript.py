"""The messages that a caller offers for a session."""

import json
import re
from collections.abc import Sequence
from typing import Any

import xxhash

from sessionstore.common import checks
from sessionstore.errors import InvalidInput
from sessionstore.store.results import Message

MAX_MESSAGES = 1_000_000
MAX_MESSAGE_BYTES = 16 * 2**20
MAX_METADATA_BYTES = 2**20

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Transcript:
    """A turn offers its whole history again. One encoding of it tells which part is stored already,
    and only the rest is checked and written message by message."""

    def __init__(
        self, messages: Sequence[Message], length: int, entries: Sequence[tuple[int, str]] = ()
    ) -> None:
        """`entries` are those of messages that were read from the catalogue."""
        if not isinstance(messages, list | tuple):
            raise InvalidInput(f"messages must be a list of JSON objects, not {type(messages).__name__}")
        if len(messages) > MAX_MESSAGES:
            raise InvalidInput(f"{len(messages):,} messages are more than the limit of {MAX_MESSAGES:,}")
        self._messages = messages
        self._length = length
        self._entries = dict(enumerate(entries))
        try:
            # Without the closing bracket, an earlier history is a prefix of this text.
            self._text = _encode(messages)[:-1]
        except (TypeError, ValueError, RecursionError) as error:
            for number in range(len(messages)):
                self.entry(number)
            raise InvalidInput(f"messages cannot be stored as JSON: {error}") from None
        self.digest = self._digest(len(self._text))

    def __len__(self) -> int:
        return len(self._messages)

    def detach(self) -> None:
        """From here on, the caller may change the messages. What is no message at all is refused now."""
        self._messages = json.loads(f"{self._text}]")
        for number, message in enumerate(self._messages):
            if not isinstance(message, dict) or "role" not in message:
                self.entry(number)

    def _digest(self, chars: int) -> bytes:
        return xxhash.xxh3_128_digest(self._text[:chars].encode()) + chars.to_bytes(8, "little")

    def starts_with(self, count: int, digest: bytes) -> bool:
        """Whether the first `count` messages are those of a transcript that had this digest."""
        return count == 0 or self._digest(int.from_bytes(digest[-8:], "little")) == digest

    def check_new(self, count: int, digest: bytes) -> None:
        """The stored messages were checked before, but against the ids of then, which may have been more."""
        stored = count if self.starts_with(count, digest) else 0
        for number, message in enumerate(self._messages):
            if number >= stored or message.get("end", 0) > self._length:
                self.entry(number)

    def entry(self, number: int) -> tuple[int, str]:
        """The position where a message ends, and its JSON. It is kept, so that it is not made under the write lock."""
        if number not in self._entries:
            self._entries[number] = self._checked(number)
        return self._entries[number]

    def _checked(self, number: int) -> tuple[int, str]:
        message, what = self._messages[number], f"message {number}"
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InvalidInput(
                f"{what} must be a JSON object with a role, like {{'role': 'user', 'content': 'Hi'}}"
            )
        stop = checks.integer(message.get("end", self._length), f"the end of {what}", high=self._length)
        return stop, checks.json_text(message, what, max_bytes=MAX_MESSAGE_BYTES)


def positions(message: Message) -> tuple[int | None, int | None]:
    """Where in the session's ids the message's own words begin, and where it ends, as far as it says."""
    start, end = message.get("start"), message.get("end")
    if type(end) is not int:
        return None, None
    return start if type(start) is int and 0 <= start <= end else None, end


def without_positions(message: Message) -> Message:
    """For a message that leaves the ids in which those were positions."""
    own = ("end",) if positions(message)[0] is None else ("start", "end")
    return {key: value for key, value in message.items() if key not in own}


def has_guessed_ends(identity: str, metadata: dict[str, Any]) -> bool:
    """Whether this is a llama.cpp session of the first release, whose messages' ends only kept their order."""
    is_ours = re.fullmatch(r"llama\.cpp( weights=.* probe=\w+|, without state)", identity)
    return bool(is_ours) and "llama_args" not in metadata


def metadata_text(metadata: object) -> str:
    if not isinstance(metadata, dict):
        raise InvalidInput(f"metadata must be a JSON object, not {type(metadata).__name__}")
    return checks.json_text(metadata, "metadata", max_bytes=MAX_METADATA_BYTES)
