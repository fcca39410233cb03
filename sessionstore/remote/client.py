"""What `Bucket` needs of S3 or a folder. It adds the deadlines, and names the remote in the errors."""

from collections.abc import Callable
from typing import Protocol

from sessionstore.errors import RemoteError

PIECE_BYTES = 2**17

Progress = Callable[[int], object]
"""Hears how many more bytes or names have arrived."""
Times = dict[str, float]
"""Objects' names, each with when it was written by the remote's own clock."""


class Refused(RemoteError):
    """The remote said no. After any other failure, the request may still take effect."""


class Client(Protocol):
    """A call ends at once when it is cancelled. It fails with a RemoteError that gives only the cause."""

    async def get(self, name: str, most_bytes: int, progress: Progress) -> bytes | None:
        """None if there is no such object, and no bytes if it is too large."""

    async def put(self, name: str, data: bytes) -> None: ...

    async def delete(self, name: str) -> None: ...

    async def listing(self, folder: str, progress: Progress) -> Times: ...

    async def starting_with(self, prefix: str) -> Times:
        """Only those in the prefix's own folder."""

    async def sweep(self, before: float, progress: Progress) -> None: ...
