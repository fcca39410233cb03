"""Every error that the package raises on purpose. Each message says what to do about it."""

import contextlib
from collections.abc import Iterator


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


class ModelError(StoreError):
    """A model that cannot be found, read or computed right."""


class ModelNotFound(StoreError, LookupError):
    """A server offers no model of that name."""


class LoadFailed(ModelError):
    """One of a server's models did not load. The others go on."""


class LoadCancelled(StoreError):
    """A request was cancelled before it had anything to give."""


class ContextFull(StoreError):
    """The prompt, with room for the reply, does not fit the context."""


class StaleSession(SessionConflict):
    """The session is not the one that the request knew. Nothing has been computed."""


class Unsupported(InvalidInput):
    """The request asks for something that this back end cannot do."""

    def __init__(self, option: str, why: str) -> None:
        super().__init__(f"{option} is not supported: {why}")
        self.option = option


class BadOptions(InvalidInput):
    """Options that do not go together. A command reports it as wrong usage."""


class MissingPart(StoreError, ModuleNotFoundError):
    """A part of the product needs a package that is not installed."""


@contextlib.contextmanager
def needing(part: str, extra: str = "") -> Iterator[None]:
    """Around the imports of a part that the store alone lacks, or that comes with an extra."""
    try:
        yield
    except MissingPart:
        raise
    except ModuleNotFoundError as error:
        wanted = f'".[{extra}]"' if extra else "."
        raise MissingPart(
            f"{part} needs {error.name}, which is not installed; run `pip install {wanted}` in sessionstore's folder"
        ) from None
