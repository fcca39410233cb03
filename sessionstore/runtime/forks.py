"""Put into words where a prompt left a stored one. An answer's `cache` object and `sessionstore why` both do so."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sessionstore import Divergence
from sessionstore.store import pictures

Decode: TypeAlias = Callable[[list[int]], str]
Cause: TypeAlias = Literal["date", "dropped_turns"]

_TOKENS_BEFORE, _TOKENS_AFTER, _MOST_CHARS = 12, 16, 80
_SHIFTED_TOKENS = 32
_DATE = re.compile(r" ?(\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]{2,8} \d{4}|[A-Z][a-z]{2,8} \d\d?,? \d{4})")
_CAUSES: dict[Cause | None, str] = {
    None: "",
    "date": "; the date has changed, and `serve --date` fixes the one that a chat template prints",
    "dropped_turns": "; old turns were dropped there, and a client that does so at each request is always cold; "
    'have it send them all, with `truncation: "auto"` or `serve --truncate`',
}
# How templates open a message. Several of them give a tool's result as a user's message.
_HEADER = re.compile(
    r"<(?:\|im_start\||\|start_header_id\||\|start_of_role\||\|start\||start_of_turn|\|turn)>(?P<named>[a-z]+)"
    r"(?P<result>\s*<tool_response>)?"
    r"|<[|｜](?P<tagged>system|user|assistant|observation)[|｜]>|(?P<bracketed>\[(?:SYSTEM_PROMPT|/?INST|TOOL_RESULTS)\])",
    re.IGNORECASE,
)
_ROLES = {"model": "assistant", "developer": "system", "ipython": "tool", "observation": "tool"}
_ROLES |= {"[system_prompt]": "system", "[inst]": "user", "[/inst]": "assistant", "[tool_results]": "tool"}


@dataclass(frozen=True)
class Fork:
    """Where a prompt left a stored one."""

    message: int | None
    """Counted from 0. None if the place lies in no message."""
    role: str | None
    position: int
    cost: int
    """How many tokens were computed again although the stored prompt had them too."""
    before: str
    """The last words that both have."""
    stored: str | None
    """None if they are those of shared state."""
    new: str
    cause: Cause | None = None
    """Only for the forks that have a known remedy."""

    @classmethod
    def of(cls, found: Divergence, message: int | None, role: str | None, decode: Decode) -> Self:
        """Each side is decoded with the words before it, since a token may hold part of a character."""
        lead = found.before[-_TOKENS_BEFORE:]
        before = text_of(lead, decode).rstrip("\ufffd")
        stored, new = (
            text_of(np.concatenate([lead, ids[:_TOKENS_AFTER]]), decode).removeprefix(before)[:_MOST_CHARS]
            for ids in (found.stored, found.new)
        )
        quoted = None if found.is_shared else stored
        cause: Cause | None = None
        if all(_has_date_at(before + rest, len(before)) for rest in (stored, new)):
            cause = "date" if role == "system" else None
        if role != "system" and _drops_turns(found, decode):
            cause = "dropped_turns"
        return cls(message, role, found.position, found.cost, before[-_MOST_CHARS:], quoted, new, cause)

    @property
    def sentence(self) -> str:
        """It quotes nobody, and so may be logged or stored."""
        where = "" if self.message is None else f" in message {self.message} ({self.role})"
        if self.role == "system" and not self.message:
            where = " in the system prompt or the tools"
        cost = f", which cost {self.cost:,} tokens" if self.cost else ""
        return f"the prompt leaves a stored one{where}, at token {self.position:,}{cost}{_CAUSES[self.cause]}"


def _has_date_at(text: str, at: int) -> bool:
    return any(found.start() <= at < found.end() for found in _DATE.finditer(text))


def _drops_turns(found: Divergence, decode: Decode) -> bool:
    """Whether the new prompt goes on as the stored one does a turn or more later."""
    following = found.new[:_SHIFTED_TOKENS].tobytes()
    skipped = found.stored.tobytes().find(following) // found.stored.itemsize
    return (
        bool(found.cost) and skipped > 0 and "assistant" in roles_in(text_of(found.stored[:skipped], decode))
    )


def text_of(ids: NDArray[np.int32], decode: Decode) -> str:
    runs = itertools.groupby(ids.tolist(), pictures.is_picture)
    return "".join("[picture]" if is_picture else decode(list(run)) for is_picture, run in runs)


def message_at(
    position: int, roles: Sequence[str], spans: Sequence[tuple[int | None, int]]
) -> tuple[int | None, str | None]:
    """The number and the role of the message that has this token. Templates put tools before the first user's words."""
    for number, (role, (start, end)) in enumerate(zip(roles, spans, strict=False)):
        if position < (start or 0) and set(roles[:number]) <= {"system"}:
            return 0 if roles[0] == "system" else None, "system"
        if position < end:
            return number, role
    return None, None


def roles_in(text: str) -> list[str]:
    """Of the messages in a rendered prompt. Only the ids of a prompt without a session are stored."""
    # A user's text may spell the headers of another template than the one that opens the prompt.
    headers = list(_HEADER.finditer(text))
    style = next((name for name in ("named", "tagged", "bracketed") if headers and headers[0][name]), 0)
    names = ("tool" if found["result"] else found[style].lower() for found in headers if found[style])
    return [_ROLES.get(name, name) for name in names]


def only_retokenises(found: Divergence, decode: Decode) -> bool:
    """Whether the new text goes on from all of the stored one. The last stored token may be an end token."""
    lead = found.before[-1:]
    if len(found.stored) > len(found.new) * 2 + 1:
        return False
    stored, new = (text_of(np.concatenate([lead, ids]), decode) for ids in (found.stored[:-1], found.new))
    return new.startswith(stored.rstrip("\ufffd"))
