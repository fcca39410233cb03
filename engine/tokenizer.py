"""A checkpoint's tokenizer and end tokens."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from sessionstore.engine import hub
from sessionstore.engine.errors import ModelError
from sessionstore.errors import InvalidInput


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.settings = hub.read_json(folder / "special_tokens_map.json") | hub.read_json(
            folder / "tokenizer_config.json"
        )
        added = self._tokenizer.get_added_tokens_decoder().values()
        self.special = _any_of(token.content for token in added if token.special)
        """Control tokens, such as the end of a turn."""
        self.added = _any_of(token.content for token in added if token.content.strip())
        """Those, and markers that a model also writes inside its reply, such as <think>."""

    def named_tokens(self) -> dict[str, str]:
        """bos_token, eos_token and their kin, as templates know them."""
        named = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self.settings.items()
        }
        return {
            key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)
        }

    def id_of(self, token: str) -> int | None:
        id_: int | None = self._tokenizer.token_to_id(token)
        return id_

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(self.encoding(text, add_special_tokens=add_special_tokens).ids)

    def encoding(self, text: str, *, add_special_tokens: bool = False) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInput(f"the text is not valid Unicode at character {error.start:,}") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, ids: Sequence[int], *, keep_special: bool = True) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=not keep_special))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((text for text in texts if len(text) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def end_tokens(folder: Path, config: dict[str, Any], tokenizer: Tokenizer | None) -> frozenset[int]:
    ends: list[Any] = []
    for source in (hub.read_json(folder / "generation_config.json"), config):
        named = source.get("eos_token_id")
        ends += named if isinstance(named, list) else [named]
    if tokenizer and (token := tokenizer.named_tokens().get("eos_token")):
        ends.append(tokenizer.id_of(token))
    return frozenset(end for end in ends if isinstance(end, int))
