"""A model's tokenizer."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from sessionstore.conversation import thinking
from sessionstore.errors import InvalidInput

_LONG_TEXT_CHARS = 2**16
_INCOMPLETE = "\ufffd"
_MARKER = re.compile("[|｜]|^[<\\[].*(think|tool|start_of|end_of)", re.IGNORECASE)


class Tokenizer:
    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        named_tokens: dict[str, str],
        templates: Callable[[], dict[str, str]],
    ) -> None:
        self._tokenizer, self._templates = tokenizer, templates
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.named_tokens = named_tokens
        """bos_token, eos_token and their kin, as templates know them."""
        by_id = tokenizer.get_added_tokens_decoder()
        self._added = added = by_id.values()
        self.special_ids = frozenset(id_ for id_, token in by_id.items() if token.special)
        self.special = _any_of(token.content for token in added if token.special)
        """Control tokens, such as the end of a turn."""
        self._marks_the_start = len(self.encode("\n")) > 1

    @cached_property
    def markers(self) -> re.Pattern[str]:
        """Control tokens, and those that give a reply its form, such as <think>. Gemma's <table> is only a word."""
        source = " ".join(self.chat_templates.values())
        return _any_of(
            token.content
            for token in self._added
            if token.content.strip()
            and (token.special or _MARKER.search(token.content) or token.content in source)
        )

    @cached_property
    def thought_markers(self) -> thinking.Markers | None:
        """None for a model that does not think."""
        return next((each for each in thinking.KNOWN if self.id_of(each.closing) is not None), None)

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """By their names. The usual one is `default`."""
        return self._templates()

    def has_same_ids_as(self, other: "Tokenizer") -> bool:
        """Added tokens may differ, as they do between a base model and its tuned kin."""
        added = {token.content for each in (self, other) for token in each._added}
        ours, theirs = (each._tokenizer.get_vocab(with_added_tokens=False).items() for each in (self, other))
        return all(token in added for token, _ in ours ^ theirs)

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def to_json(self) -> str:
        return str(self._tokenizer.to_str())

    def id_of(self, token: str) -> int | None:
        id_: int | None = self._tokenizer.token_to_id(token)
        return id_

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(self.encoding(text, add_special_tokens=add_special_tokens).ids)

    def encode_after(self, previous: int | None, text: str) -> tuple[list[int], list[int]]:
        """The ids of text that follows another token, and the character where each ends.

        A tokenizer of TinyLlama's kind puts a ▁ before any text. So the text is encoded behind a lead, which
        takes that ▁ and is then dropped: the control token that really comes before it, or else a newline.
        """
        lead = ""
        if previous is not None and self._marks_the_start:
            lead = token if self.special.fullmatch(token := self.decode([previous])) else "\n"
        encoding = self.encoding(lead + text)
        if any(start < len(lead) < end for start, end in encoding.offsets):
            return self.encode_after(None, text)
        ends = [end - len(lead) for _, end in encoding.offsets]
        first = sum(end <= 0 for end in ends) if lead else 0
        return encoding.ids[first:], ends[first:]

    def encoding(self, text: str, *, add_special_tokens: bool = False) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInput(f"the text is not valid Unicode at character {error.start:,}") from None
        if len(text) > _LONG_TEXT_CHARS:  # Only the call for batches lets other threads run meanwhile.
            return self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def spellings(self, before: Sequence[int], ids: Sequence[int]) -> list[str]:
        """The texts that may have given these ids. Some tokenizers put a space after each added token."""
        text, lead = self.decode([*before, *ids]), len(self.decode(before))
        if not self._marks_the_start:
            return [text[lead:]]
        return [text[lead:], self._padded.sub(r"\1", text)[lead:]]

    @cached_property
    def _padded(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(token.content for token in self._added).pattern}) ")

    def decode(self, ids: Sequence[int], *, keep_special: bool = True) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=not keep_special))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((text for text in texts if len(text) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class TextStream:
    """Turns a reply's ids into text as they come, and holds back half a character."""

    def __init__(self, tokenizer: Tokenizer, *, kept: str = "", goes_on: bool = False) -> None:
        """Control tokens are left out, but for those that `kept` spells.

        Some tokenizers drop a space at the start. Text that `goes_on` from other text needs it, and so gets a lead.
        """
        self._kept = set(map(tokenizer.id_of, tokenizer.special.findall(kept)))
        self._tokenizer = tokenizer
        # The first `_context` ids are text already. The rest wait for a whole character.
        self._ids = tokenizer.encode(".") if goes_on else []
        self._context = len(self._ids)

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
