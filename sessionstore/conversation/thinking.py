"""Tell a model's thinking from its answer, also while the text comes in pieces."""

from typing import Any, NamedTuple

from sessionstore.conversation.events import Delta, TextDelta, ThinkingDelta


class Markers(NamedTuple):
    opening: str
    closing: str


OPEN, CLOSE = USUAL = Markers("<think>", "</think>")
KNOWN = (USUAL, Markers("<|channel>thought", "<channel|>"), Markers("[THINK]", "[/THINK]"))
"""The others are Gemma 4's and Mistral's."""
CLOSED_BY = "thought_ends_with"
"""The key of a stored reply that names its markers, if they are not the usual ones."""
BEGUN = "begins_in_thought"
"""The key of a stored reply that says whether the chat template had opened the thought."""


class ThinkingSplitter:
    def __init__(self, markers: Markers = USUAL, *, begun: bool) -> None:
        """With `begun`, the chat template has opened the thought, so the text starts inside it."""
        self._kind: type[Delta] | None = ThinkingDelta if begun else None
        self._markers, self._held = markers, ""
        self._after_marker = begun

    @property
    def undecided(self) -> int:
        """How many characters at the start may still turn out to open a thought."""
        return len(self._held) if self._kind is None else 0

    def push(self, text: str, *, final: bool = False) -> list[Delta]:
        """Text that may be the start of a marker is held back until the next piece, or the `final` one."""
        self._held += text
        found: list[Delta] = []
        opening, closing = self._markers
        if self._kind is None:
            start = self._held.lstrip()
            if start.startswith(opening):
                self._kind, self._held, self._after_marker = ThinkingDelta, start.removeprefix(opening), True
            elif opening.startswith(start) and not final:
                return found
            else:
                self._kind = TextDelta
        if self._kind is ThinkingDelta:
            thought, closed, self._held = self._held.partition(closing)
            if not closed and not final:
                kept = next(
                    size for size in reversed(range(len(closing))) if thought.endswith(closing[:size])
                )
                thought, self._held = thought[: len(thought) - kept], closing[:kept]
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


def mark(reply: str, markers: Markers = USUAL, *, begun: bool) -> dict[str, bool | str]:
    """What to store beside a reply, so that `split` need not guess."""
    if markers != USUAL and (begun or markers.opening in reply):
        return {BEGUN: begun, CLOSED_BY: markers.closing}
    return {BEGUN: begun} if begun or CLOSE in reply else {}


def split(stored: dict[str, Any]) -> tuple[str, str]:
    """The thinking and the answer in the content of a stored reply."""
    reply = stored["content"]
    begun = stored.get(BEGUN, CLOSE in reply and OPEN not in reply)
    markers = next((each for each in KNOWN if each.closing == stored.get(CLOSED_BY)), USUAL)
    texts = {
        type(delta): delta.text for delta in ThinkingSplitter(markers, begun=begun).push(reply, final=True)
    }
    return texts.get(ThinkingDelta, ""), texts.get(TextDelta, "")
