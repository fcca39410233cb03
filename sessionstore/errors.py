"""Every error that the package raises on purpose. Each message says what to do about it."""


class StoreError(Exception):
    """The base of all errors."""


class InvalidInput(StoreError, ValueError):
    """An argument or a file that cannot be accepted. Nothing was changed."""


class SessionNotFound(StoreError, LookupError):
    """The user has no session of that name."""


class SessionConflict(StoreError):
    """The session changed, was deleted or already exists. Nothing was changed."""


class StoreFull(StoreError):
    """The disk, or a limit that must hold whole, has no room."""


class CatalogueDamaged(StoreError):
    """The catalogue is lost or corrupt; `Store.rebuild` recovers what it can."""


class RemoteError(StoreError):
    """The remote cannot be reached, refuses, or holds something that cannot be read. Nothing here is lost."""
