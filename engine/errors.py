"""The engine's own errors."""

from sessionstore.errors import StoreError


class ModelError(StoreError):
    """A model that cannot be found, read or computed right."""


class ContextFull(StoreError):
    """The prompt, with room for the reply, does not fit the context."""
