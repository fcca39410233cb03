"""Find a stop string in a text that comes in pieces."""

from collections.abc import Sequence


class StopFinder:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found: str | None = None
        self.withheld = 0
        """How many of the characters so far it has not given back."""

    def push(self, new: str, *, final: bool = False) -> str:
        """The text before any stop string. What may yet turn out to be one is held back."""
        released = "" if self.found else self._released(self._held + new, final=final)
        self.withheld += len(new) - len(released)
        return released

    def _released(self, text: str, *, final: bool) -> str:
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            end, self.found = min(found)
            return text[:end]
        starts = range(0 if self._stops and not final else len(text), len(text))
        safe = next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self._held = text[safe:]
        return text[:safe]
