"""Tell a model's thinking from its answer, also while the text comes in pieces."""

from typing import Any

from sessionstore.conversation.events import Delta, TextDelta, ThinkingDelta

OPEN, CLOSE = "<think>", "</think>"
BEGUN = "begins_in_thought"
"""The key of a stored reply that says whether the chat template had opened the thought."""


class ThinkingSplitter:
    def __init__(self, *, begun: bool) -> None:
        """With `begun`, the chat template has opened the thought, so the text starts inside it."""
        self._kind: type[Delta] | None = ThinkingDelta if begun else None
        self._held = ""
        self._after_marker = begun

    @property
    def undecided(self) -> int:
        """How many characters at the start may still turn out to open a thought."""
        return len(self._held) if self._kind is None else 0

    def push(self, text: str, *, final: bool = False) -> list[Delta]:
        """Text that may be the start of a marker is held back until the next piece, or the `final` one."""
        self._held += text
        found: list[Delta] = []
        if self._kind is None:
            opening = self._held.lstrip()
            if opening.startswith(OPEN):
                self._kind, self._held, self._after_marker = ThinkingDelta, opening.removeprefix(OPEN), True
            elif OPEN.startswith(opening) and not final:
                return found
            else:
                self._kind = TextDelta
        if self._kind is ThinkingDelta:
            thought, closed, self._held = self._held.partition(CLOSE)
            if not closed and not final:
                kept = next(size for size in reversed(range(len(CLOSE))) if thought.endswith(CLOSE[:size]))
                thought, self._held = thought[: len(thought) - kept], CLOSE[:kept]
            found.append(ThinkingDelta(self._trimmed(thought)))
            if closed:
                self._kind, self._after_marker = TextDelta, True
        if self._kind is TextDelta:
            found.append(TextDelta(self._trimmed(self._held)))
            self._held = ""
        return [delta for delta in found if delta.text]

    def _trimmed(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text


def mark(reply: str, *, begun: bool) -> dict[str, bool]:
    """What to store beside a reply, so that `split` need not guess."""
    return {BEGUN: begun} if begun or CLOSE in reply else {}


def split(stored: dict[str, Any]) -> tuple[str, str]:
    """The thinking and the answer in the content of a stored reply."""
    reply = stored["content"]
    begun = stored.get(BEGUN, CLOSE in reply and OPEN not in reply)
    texts = {type(delta): delta.text for delta in ThinkingSplitter(begun=begun).push(reply, final=True)}
    return texts.get(ThinkingDelta, ""), texts.get(TextDelta, "")
