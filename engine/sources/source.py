"""What a model is loaded from."""

import abc
import contextlib
from typing import Any

from sessionstore.engine.sources.checkpoint import Checkpoint
from sessionstore.engine.text.tokenizer import Tokenizer
from sessionstore.errors import InvalidInput, ModelError
from sessionstore.runtime.requests import Sampling


class Source(abc.ABC):
    """Each part is read when it is first asked for."""

    comes_quantised = False
    """Whether its weights are used as they are, and never quantised by the engine."""

    def __init__(self, name: str, write_caches: bool) -> None:
        self.name = name
        """By which it is found from anywhere."""
        self.write_caches = write_caches

    @property
    @abc.abstractmethod
    def config(self) -> dict[str, Any]:
        """In the words of a config.json."""

    @abc.abstractmethod
    def checkpoint(self) -> Checkpoint: ...

    @property
    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    @abc.abstractmethod
    def end_tokens(self) -> frozenset[int]: ...

    @abc.abstractmethod
    def _recommended(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _suppressed(self) -> list[Any]: ...

    def suppressed_tokens(self, vocabulary: int) -> list[int]:
        """Those that the model's makers never let it write."""
        return [token for token in self._suppressed() if type(token) is int and 0 <= token < vocabulary]

    def sampling_defaults(self) -> dict[str, Any]:
        """The fields of `Sampling` that the model's makers recommend."""
        found = {name: value for name, value in self._recommended().items() if value is not None}
        if str(found.get("top_k")) == "-1":
            found["top_k"] = 0
        try:
            Sampling(**found)
        except InvalidInput as error:
            raise ModelError(f"in the sampling that {self.name} recommends, {error}") from None
        return found

    def declining(self) -> contextlib.AbstractContextManager[None]:
        """Within it, an error about the model gets this source's advice."""
        return contextlib.nullcontext()
