"""Turn a reply's ids into text as they come."""

from sessionstore.engine.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"


class TextStream:
    """Holds back half a character."""

    def __init__(self, tokenizer: Tokenizer, *, kept: str = "") -> None:
        """Control tokens are left out, but for those that `kept` spells."""
        self._kept = set(map(tokenizer.id_of, tokenizer.special.findall(kept)))
        self._tokenizer = tokenizer
        # The first `_context` ids are text already. The rest wait for a whole character.
        self._ids: list[int] = []
        self._context = 0

    def push(self, token: int) -> str:
        if token in self._tokenizer.special_ids and token not in self._kept:
            return ""
        self._ids.append(token)
        new = self._waiting_text()
        if new.endswith(_INCOMPLETE) or not new:
            return ""
        self._ids = self._ids[self._context :]
        self._context = len(self._ids)
        return new

    def finish(self) -> str:
        """What was held back, but for a character that the reply ended in the middle of."""
        return self._waiting_text().rstrip(_INCOMPLETE)

    def _waiting_text(self) -> str:
        known = self._tokenizer.decode(self._ids[: self._context])
        return self._tokenizer.decode(self._ids)[len(known) :]
