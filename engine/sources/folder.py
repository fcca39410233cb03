"""A model in a Hugging Face folder: config.json, safetensors files, and tokenizer.json."""

from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from sessionstore.engine.sources import hub
from sessionstore.engine.sources.checkpoint import Checkpoint, MappedFile
from sessionstore.engine.sources.source import Source
from sessionstore.engine.text.tokenizer import Tokenizer
from sessionstore.errors import InvalidInput, ModelError

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Folder(Source):
    def __init__(self, model: str, *, write_caches: bool = False) -> None:
        super().__init__(hub.canonical(model), write_caches)

    @cached_property
    def config(self) -> dict[str, Any]:
        """It is fetched alone, so that a model can be declined before its weights are downloaded."""
        return hub.read_json(hub.locate(self.name, config_only=True) / "config.json")

    @cached_property
    def _folder(self) -> Path:
        """It may still lack the weights."""
        return hub.locate_template(self.name)

    def checkpoint(self) -> Checkpoint:
        self._folder = hub.locate(self.name)
        paths = hub.weight_files(self._folder)
        if not paths:
            raise ModelError(f"{self._folder} has no {hub.WEIGHTS} or {hub.WEIGHTS_INDEX}, and no GGUF file")
        try:
            files = [MappedFile(path, remember_digest=self.write_caches) for path in paths]
            tensors = {name: tensor for file in files for name, tensor in file.safetensors().items()}
        except (OSError, InvalidInput) as error:
            raise ModelError(f"cannot read the weights: {error}") from None
        return Checkpoint(str(self._folder), files, tensors, write_caches=self.write_caches)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return tokenizer_in(self._folder) if (self._folder / "tokenizer.json").exists() else None

    @cached_property
    def _generation(self) -> dict[str, Any]:
        return hub.read_json(self._folder / "generation_config.json")

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        ends: list[Any] = []
        for settings in (self._generation, self.config.get("text_config"), self.config):
            named = settings.get("eos_token_id") if isinstance(settings, dict) else None
            ends += named if isinstance(named, list) else [named]
        if self.tokenizer and (token := self.tokenizer.named_tokens.get("eos_token")):
            ends.append(self.tokenizer.id_of(token))
        return frozenset(end for end in ends if isinstance(end, int))

    def _suppressed(self) -> list[Any]:
        listed = self._generation.get("suppress_tokens")
        return listed if isinstance(listed, list) else []

    def _recommended(self) -> dict[str, Any]:
        greedy = {"temperature": 0.0} if self._generation.get("do_sample") is False else {}
        return {name: self._generation.get(name) for name in _SAMPLING} | greedy


def tokenizer_in(folder: Path) -> Tokenizer:
    try:
        read = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
    settings = hub.read_json(folder / "special_tokens_map.json") | _settings_in(folder)
    spelt = {
        key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()
    }
    named = {key: value for key, value in spelt.items() if key.endswith("_token") and isinstance(value, str)}
    return Tokenizer(read, named, lambda: templates_in(folder))


def _settings_in(folder: Path) -> dict[str, Any]:
    return hub.read_json(folder / "tokenizer_config.json")


def templates_in(folder: Path) -> dict[str, str]:
    if (file := folder / "chat_template.jinja").exists():
        named = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
        return {
            name: path.read_text(encoding="utf-8-sig", errors="replace")
            for name, path in (named | {"default": file}).items()
        }
    given = _settings_in(folder).get("chat_template") or hub.read_json(folder / "chat_template.json").get(
        "chat_template"
    )
    entries = given if isinstance(given, list) else [{"name": "default", "template": given}]
    return {
        str(entry.get("name")): entry["template"]
        for entry in entries
        if isinstance(entry, dict) and isinstance(entry.get("template"), str)
    }
