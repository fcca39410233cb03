"""How much of a prompt was reused, and why no more. An answer's `cache` object and `sessionstore why` both say so."""

import contextlib
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sessionstore import Divergence, Reason, Session, Store, StoreError
from sessionstore.conversation.prompts import Prompt, Span
from sessionstore.store import pictures, tokens

Decode: TypeAlias = Callable[[list[int]], str]
Source: TypeAlias = Literal["memory", "disk", "remote", "none"]
Cause: TypeAlias = Literal["date", "dropped_turns"]

_TOKENS_BEFORE, _TOKENS_AFTER, _MOST_CHARS = 12, 16, 80
_SHIFTED_TOKENS = 32
_FEW_TOKENS = 32  # A checkpoint lies before the header of the message that follows it.
_CHECKPOINT_SLACK = 4  # llama-server's own checkpoint before a reply may lie so far inside the last message.
_TOKENS_WITHOUT_ROWS = 4  # A reply's last token has none, and neither have those that close it.
_SAME_PLACE_TOKENS = 24  # A timestamp parts from the last one at any of its digits.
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
class DivergenceReport:
    """Where a prompt left a stored one, in words."""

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
    """Only for the divergences that have a known remedy."""

    @classmethod
    def of(cls, found: Divergence, message: int | None, role: str | None, decode: Decode) -> Self:
        """Each side is decoded with the words before it, since a token may hold part of a character."""
        lead = found.before[-_TOKENS_BEFORE:]
        before = _text_of(lead, decode).rstrip("\ufffd")
        stored, new = (
            _text_of(np.concatenate([lead, ids[:_TOKENS_AFTER]]), decode).removeprefix(before)[:_MOST_CHARS]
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


@dataclass(frozen=True)
class Reuse:
    """How much of a prompt needed no computing, and why no more."""

    tokens: int
    source: Source
    seconds: float
    reason: Reason
    detail: str
    matched: int = 0
    """How far the prompt's ids were known. It is past `tokens` only if no checkpoint lies that far."""
    fork: DivergenceReport | None = None
    """Where the prompt left a stored one, if it did."""
    evicted_tokens: int = 0
    """Of the conversation's earlier turns, whose state is no longer stored, or never was."""

    @property
    def was_loaded(self) -> bool:
        """Whether the state came from the disk or a remote."""
        return self.source in ("disk", "remote")

    @property
    def is_healthy(self) -> bool:
        """Whether the prompt went on from a stored one, and lost nothing."""
        is_free = self.fork is not None and not self.fork.cost and self.matched - self.tokens < _FEW_TOKENS
        has_lost = self.evicted_tokens or not (is_free or self.reason in (Reason.COMPLETE, Reason.NOT_STORED))
        return self.tokens > 0 and not has_lost


NEVER_RAN = Reuse(0, "none", 0, Reason.NOT_STORED, "it never ran")


def of_session(reuse: Reuse, prompt: Prompt, session: Session | None) -> Reuse | None:
    """None unless the session has never had ids, or its ids go further with the prompt than any state did."""
    if session is None or reuse.reason is Reason.DAMAGED or reuse is NEVER_RAN:
        return None
    if not session.length and reuse.reason is not Reason.COMPLETE:
        return replace(reuse, reason=Reason.NOT_STORED, detail="this conversation is read for the first time")
    if session.geometry != prompt.geometry:
        return None
    known = tokens.common_length(session.tokens, prompt.ids)
    if known - max(reuse.matched, reuse.tokens) <= _TOKENS_WITHOUT_ROWS:
        return None
    return _as_evicted(reuse, known, "was evicted, or was never kept")


def _as_evicted(reuse: Reuse, known: int, fate: str) -> Reuse:
    detail = f"the state of the earlier turns from token {reuse.tokens:,} on {fate}"
    return replace(reuse, reason=Reason.NOT_STORED, detail=detail, evicted_tokens=known - reuse.tokens)


def explained(
    reuse: Reuse,
    prompt: Prompt,
    roles: list[str],
    user: str,
    held: list[int],
    store: Store | None,
    decode: Decode,
) -> Reuse:
    """With a better reason than a slot can give. `held` has the ids that the slot began with.

    A turn asks once the reply is made, so that this never delays the first token.
    """
    if reuse.reason not in (Reason.DIVERGED, Reason.NO_CHECKPOINT):
        return reuse
    with contextlib.suppress(StoreError):  # The plainer reason stands, as for a model that has no tokenizer.
        position, spans = reuse.matched, prompt.spans
        if position == tokens.common_length(held, prompt.ids) < len(held):
            ids, rest = tokens.pack(prompt.ids), tokens.pack(held[position:])
            found: Divergence | None = Divergence.at(position, prompt.geometry, user, ids, rest)
        else:
            found = store.divergence(prompt.geometry, prompt.ids, position, user=user) if store else None
        number, role = _message_at(position, roles, spans)
        if (
            number
            and role == "assistant"
            and role not in roles[number + 1 :]
            and reuse.tokens >= spans[number - 1].end - _CHECKPOINT_SLACK
            and (found is None or _only_respells_reply(found, decode, spans[number].end - position))
        ):
            detail = (
                f"the prompt continues a stored one; its last reply is spelt differently from token {position:,}, "
                "as when the chat template drops the thinking"
            )
            return replace(reuse, reason=Reason.NOT_STORED, detail=detail)
        if found and not roles and reuse.reason is Reason.DIVERGED and _only_retokenises(found, decode):
            return replace(reuse, reason=Reason.NOT_STORED, detail="the prompt continues a stored one")
        # It shares only its opening with some other conversation, so nothing is stored of its own earlier turns.
        is_in_opening = "assistant" in roles and position < spans[max(0, roles.index("assistant") - 1)].end
        if found and is_in_opening and not found.cost:
            last_reply = max(number for number, role in enumerate(roles) if role == "assistant")
            return _as_evicted(reuse, spans[last_reply].end, "was evicted, or was never computed here")
        if found:
            report = DivergenceReport.of(found, number, role, decode)
            detail = (
                report.sentence if reuse.reason is Reason.DIVERGED else f"{report.sentence}; {reuse.detail}"
            )
            if prompt.dropped_messages and report.cause == "dropped_turns":
                detail = (
                    "truncation has dropped further turns, and the next requests will go on from this one"
                )
            return replace(reuse, detail=detail, fork=report)
    return reuse


def by_place(
    latest_first: list[Divergence], decode: Decode
) -> list[tuple[DivergenceReport, list[Divergence]]]:
    """One cause makes every prompt diverge, so a user's divergences at one place get one report."""
    places: list[tuple[DivergenceReport, list[Divergence]]] = []
    for found in latest_first:
        for report, group in places:
            if group[0].user == found.user and abs(report.position - found.position) <= _SAME_PLACE_TOKENS:
                group.append(found)
                break
        else:
            roles = _roles_in(found.before, decode)
            number, role = (len(roles) - 1, roles[-1]) if roles else (None, None)
            if role != "assistant" or not _only_respells_reply(found, decode):
                places.append((DivergenceReport.of(found, number, role, decode), [found]))
    return places


def _only_respells_reply(found: Divergence, decode: Decode, rest_of_reply: int = 0) -> bool:
    """A divergence inside a reply is harmless if it costs nothing past that reply, or the stored prompt ends there."""
    if not replace(found, new=found.new[rest_of_reply:]).cost:
        return True
    return not _roles_in(found.stored, decode) and bool(_roles_in(found.before, decode))


def _has_date_at(text: str, at: int) -> bool:
    return any(found.start() <= at < found.end() for found in _DATE.finditer(text))


def _drops_turns(found: Divergence, decode: Decode) -> bool:
    """Whether the new prompt goes on as the stored one does a turn or more later."""
    following = found.new[:_SHIFTED_TOKENS].tobytes()
    skipped = found.stored.tobytes().find(following) // found.stored.itemsize
    return bool(found.cost) and skipped > 0 and "assistant" in _roles_in(found.stored[:skipped], decode)


def _text_of(ids: NDArray[np.int32], decode: Decode) -> str:
    runs = itertools.groupby(ids.tolist(), pictures.is_picture)
    return "".join("[picture]" if is_picture else decode(list(run)) for is_picture, run in runs)


def _message_at(position: int, roles: Sequence[str], spans: Sequence[Span]) -> tuple[int | None, str | None]:
    """The number and the role of the message that has this token. Templates put tools before the first user's words."""
    for number, (role, (start, end)) in enumerate(zip(roles, spans, strict=False)):
        if position < (start or 0) and set(roles[:number]) <= {"system"}:
            return 0 if roles[0] == "system" else None, "system"
        if position < end:
            return number, role
    return None, None


def _roles_in(ids: NDArray[np.int32], decode: Decode) -> list[str]:
    """Of the messages in a rendered prompt. Only the ids of a prompt without a session are stored."""
    # A user's text may spell the headers of another template than the one that opens the prompt.
    headers = list(_HEADER.finditer(_text_of(ids, decode)))
    style = next((name for name in ("named", "tagged", "bracketed") if headers and headers[0][name]), 0)
    names = ("tool" if found["result"] else found[style].lower() for found in headers if found[style])
    return [_ROLES.get(name, name) for name in names]


def _only_retokenises(found: Divergence, decode: Decode) -> bool:
    """Whether the new text goes on from all of the stored one. The last stored token may be an end token."""
    lead = found.before[-1:]
    if len(found.stored) > len(found.new) * 2 + 1:
        return False
    stored, new = (_text_of(np.concatenate([lead, ids]), decode) for ids in (found.stored[:-1], found.new))
    return new.startswith(stored.rstrip("\ufffd"))
