"""The engine's own errors."""

from sessionstore.errors import StoreError


class ModelError(StoreError):
    """A model that cannot be found, read or computed right."""


class NotFinite(ModelError):
    def __init__(self) -> None:
        super().__init__(
            "the model's output is not finite; its weights are damaged, or float16 state overflowed"
        )
