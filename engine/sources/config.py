"""A model's settings. Each one that its family reads becomes part of its identity."""

import math
from typing import Any

import numpy as np

from sessionstore.errors import ModelError

MAX_SIZE = 2**24  # No count or width in a config may be larger.

_REQUIRED: Any = object()


class Config:
    def __init__(self, values: dict[str, Any], used: dict[str, Any] | None = None, prefix: str = "") -> None:
        self.values = values
        self.used = {} if used is None else used
        self._prefix = prefix

    def section(self, name: str, values: dict[str, Any]) -> "Config":
        return Config(values, self.used, f"{name}.")

    def get(self, key: str, default: Any = None) -> Any:
        """A setting that is null counts as absent."""
        value = self.values.get(key)
        if value is None:
            if default is _REQUIRED:
                raise ModelError(f"the config lacks {self._prefix}{key}")
            value = default
        self.used[self._prefix + key] = value
        return value

    def size(self, key: str, default: int = _REQUIRED, *, low: int = 1, high: int = MAX_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or not low <= value <= high:
            raise self._wrong(key, f"a whole number from {low} to {high:,}")
        return value

    def number(self, key: str, default: float = _REQUIRED) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self._wrong(key, "a number, 0 or more")
        self.used[self._prefix + key] = float(value)
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self._wrong(key, "true or false")
        return value

    def marks(self, key: str) -> bool:
        """A flag that only some sources have. Where it is absent, it is no part of the identity."""
        return key in self.values and self.flag(key, False)

    def sequence(self, key: str, default: list[Any]) -> list[Any]:
        value = self.get(key, default)
        if not isinstance(value, list | str):
            raise self._wrong(key, "a list")
        return list(value)

    def choice(self, key: str, *supported: Any) -> Any:
        """One of the values that the engine computes right; the first is the default."""
        value = self.get(key, supported[0])
        if isinstance(value, np.ndarray) or value not in supported:
            listed = ", ".join(map(repr, supported))
            raise ModelError(
                f"{self._prefix}{key} = {value!r:.60} is not supported; the engine runs {listed}"
            )
        return value

    def _wrong(self, key: str, wanted: str) -> ModelError:
        return ModelError(
            f"in the config, {self._prefix}{key} must be {wanted}, not {self.values.get(key)!r:.40}"
        )
