"""A model in a GGUF file, or in the parts of a split one."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sessionstore.engine.kernels.reference import Stored
from sessionstore.engine.sources.checkpoint import Checkpoint, MappedFile
from sessionstore.engine.sources.gguf import architectures, tensors
from sessionstore.engine.sources.gguf.header import TYPES, read_header
from sessionstore.engine.sources.gguf.vocabulary import Vocabulary
from sessionstore.engine.sources.source import Source
from sessionstore.engine.text.tokenizer import Tokenizer
from sessionstore.errors import ModelError
from sessionstore.runtime import ggufs

_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_TRANSFORMED_WEIGHTS = "prism."


class Gguf(Source):
    comes_quantised = True

    def __init__(self, path: Path, *, write_caches: bool = False) -> None:
        super().__init__(str(path), write_caches)
        try:
            self._files = [MappedFile(part, remember_digest=write_caches) for part in ggufs.parts(path)]
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {path}: {error}") from None
        headers = [read_header(file.memory, file.path) for file in self._files]
        self.keys, self.parameters = headers[0].keys, sum(header.parameters for header in headers)
        self._tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
        for number, (file, header) in enumerate(zip(self._files, headers, strict=True)):
            place = [str(header.keys.get(f"split.{key}", 0)) for key in ("no", "count")]
            if place != [str(number), str(len(headers))] and (place != ["0", "0"] or len(headers) > 1):
                raise ModelError(
                    f"{file.path} is not part {number + 1} of {len(headers)}; the parts of a split file must keep "
                    "their names, which end as in -00001-of-00002.gguf"
                )

    @contextlib.contextmanager
    def declining(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            raise ModelError(
                f"the engine cannot run {self.name}: {error}. llama.cpp may run it: "
                "install llama-server, and give --backend llama.cpp"
            ) from None

    @cached_property
    def _architecture(self) -> str:
        name, kind = self.keys.get("general.architecture"), self.keys.get("general.type", "model")
        if str(kind) != "model":
            raise ModelError(f"it holds no model, but has the type {kind!r:.40}")
        if not isinstance(name, str) or name not in architectures.ARCHITECTURES:
            raise ModelError(
                f"its architecture {name!r:.40} is none of {', '.join(architectures.ARCHITECTURES)}"
            )
        for key in filter(lambda key: key.startswith(_TRANSFORMED_WEIGHTS), self.keys):
            raise ModelError(f"the setting {key!r:.100} is not supported")
        return name

    @cached_property
    def _known_tensors(self) -> dict[str, Stored]:
        if others := sorted({kind for kind in self._tensors.values() if isinstance(kind, str)}):
            raise ModelError(
                f"it has weights of type {', '.join(others):.100}, and the engine runs {', '.join(TYPES)}"
            )
        return {name: tensor for name, tensor in self._tensors.items() if not isinstance(tensor, str)}

    @cached_property
    def config(self) -> dict[str, Any]:
        return architectures.config_of(self._architecture, self.keys, self._known_tensors)

    def checkpoint(self) -> Checkpoint:
        named = tensors.renamed(self._architecture, self.config, self._known_tensors)
        return Checkpoint(self.name, self._files, named, write_caches=self.write_caches)

    @cached_property
    def _text(self) -> tuple[Tokenizer | None, frozenset[int]]:
        if str(self.keys.get("tokenizer.ggml.model", "none")) in ("none", "no_vocab"):
            return None, frozenset()
        vocabulary = Vocabulary(self.keys)
        read = vocabulary.tokenizer(), vocabulary.end_tokens
        # The lists take tens of megabytes, and the tokenizer has them now.
        self.keys = {key: value for key, value in self.keys.items() if not isinstance(value, list)}
        return read

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._text[0]

    @property
    def end_tokens(self) -> frozenset[int]:
        return self._text[1]

    def _suppressed(self) -> list[Any]:
        listed = self.keys.get("tokenizer.ggml.suppress_tokens")
        return listed.tolist() if isinstance(listed, np.ndarray) else []

    def _recommended(self) -> dict[str, Any]:
        given = {ours: self.keys.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
        # A float32 of 0.6 stands for 0.6.
        return {name: round(value, 6) if isinstance(value, float) else value for name, value in given.items()}
