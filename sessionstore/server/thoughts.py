"""Tell a model's thinking from its answer, while the text comes in pieces."""

from sessionstore.results import Message

OPEN, CLOSE = "<think>", "</think>"
BEGUN = "begins_in_thought"
"""Marks a stored reply whose template opened the thought."""


class ThoughtSplitter:
    def __init__(self, *, begun: bool) -> None:
        """`begun`: the template has opened the thought itself."""
        self._field = "reasoning_content" if begun else None
        self._held = ""
        self._after_marker = begun

    def push(self, text: str, *, final: bool = False) -> dict[str, str]:
        self._held += text
        found: dict[str, str] = {}
        if self._field is None:
            opening = self._held.lstrip()
            if opening.startswith(OPEN):
                self._field, self._held, self._after_marker = (
                    "reasoning_content",
                    opening.removeprefix(OPEN),
                    True,
                )
            elif OPEN.startswith(opening) and not final:
                return found
            else:
                self._field = "content"
        if self._field == "reasoning_content":
            thought, closed, rest = self._held.partition(CLOSE)
            if not closed and not final:  # the marker may have begun
                kept = next(size for size in reversed(range(len(CLOSE))) if thought.endswith(CLOSE[:size]))
                thought, rest = thought[: len(thought) - kept], CLOSE[:kept]
            found["reasoning_content"], self._held = self._trimmed(thought), rest
            if closed:
                self._field, self._after_marker = "content", True
        if self._field == "content":
            found["content"], self._held = self._trimmed(self._held), ""
        return {field: text for field, text in found.items() if text}

    def _trimmed(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text


def mark(reply: str, *, begun: bool) -> Message:
    """What to store beside a reply, so that `split` need not guess."""
    return {BEGUN: begun} if begun or CLOSE in reply else {}


def split(message: Message) -> dict[str, str]:
    """Of a whole stored reply."""
    reply = message["content"]
    begun = message.get(BEGUN, CLOSE in reply and OPEN not in reply)
    return {"content": ""} | ThoughtSplitter(begun=begun).push(reply, final=True)
