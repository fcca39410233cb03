"""The only way to the remote. Calls run side by side, each has a deadline, and any can be given up."""

import asyncio
import contextlib
import errno
import os
import random
import re
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from sessionstore.errors import InvalidInput, RemoteError
from sessionstore.remote.client import Client, Refused
from sessionstore.remote.folder_client import FolderClient
from sessionstore.remote.s3_client import S3Client

Outcome = TypeVar("Outcome")

MAX_OBJECT_BYTES = 2**30
"""An object is one request, and is held in memory. So no part of an upload is ever left behind."""
AT_ONCE = 8
_STALL_SECONDS = 15
_SLOWEST_BYTES_A_SECOND = 2**15
_REFUSALS = (errno.EACCES, errno.EDQUOT, errno.ENOENT, errno.ENOSPC, errno.EPERM, errno.EROFS)

_CLAIM_LAPSE_SECONDS = 60
"""Far longer than a try may take, so an older claim is a dead writer's."""
_CLAIM_TRIES = 8
_FIRST_PAUSE_SECONDS = 0.05
_WITHDRAWAL_SECONDS = 2


class Listed(NamedTuple):
    name: str
    written_at: float
    """By the remote's own clock."""


class Bucket:
    def __init__(self, url: str) -> None:
        self.url = url
        with self._explained("reach"):
            folder = folder_of(url)
            self._client: Client = FolderClient(folder) if folder else S3Client(url, _STALL_SECONDS)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="sessionstore-bucket", daemon=True
        )
        self._thread.start()
        self._running: set[Future[Any]] = set()
        self._starting, self._is_closed = threading.Lock(), False

    def close(self) -> None:
        """Calls that are under way fail."""
        with self._starting:
            if self._is_closed:
                return
            self._is_closed = True
        for call in list(self._running):
            call.cancel()
        asyncio.run_coroutine_threadsafe(_calls_ended(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def get(self, name: str, arrived: Callable[[int], object] = int) -> Future[bytes | None]:
        """Gives None if there is no such object. `arrived` hears of each piece's size."""

        async def call(deadline: asyncio.Timeout) -> bytes | None:
            def progress(size: int) -> None:
                arrived(size)
                self._renew(deadline)

            return await self._client.get(name, MAX_OBJECT_BYTES, progress)

        return self._start("read from", call)

    def put(self, name: str, data: bytes, *, only_if_absent: bool = False) -> Future[None]:
        """`only_if_absent` takes five requests, and is for small objects."""

        async def call(deadline: asyncio.Timeout) -> None:
            if only_if_absent:
                await _put_if_absent(self._client, name, data, lambda: self._renew(deadline))
            else:
                self._renew(deadline, len(data) / _SLOWEST_BYTES_A_SECOND)
                await self._client.put(name, data)

        return self._start("write to", call)

    def delete(self, name: str) -> Future[None]:
        return self._start("delete from", lambda _: self._client.delete(name))

    def listing(self, folder: str) -> list[Listed]:
        call = self._start(
            "list", lambda deadline: self._client.listing(folder, lambda _: self._renew(deadline))
        )
        return [Listed(*found) for found in sorted(outcome(call).items())]

    def sweep(self, before: float) -> None:
        """Remove what killed writers had staged before that time of the remote's clock. No listing shows it."""
        outcome(
            self._start("sweep", lambda deadline: self._client.sweep(before, lambda _: self._renew(deadline)))
        )

    def _renew(self, deadline: asyncio.Timeout, more_seconds: float = 0) -> None:
        if not deadline.expired():
            deadline.reschedule(self._loop.time() + _STALL_SECONDS + more_seconds)

    def _start(
        self, action: str, call: Callable[[asyncio.Timeout], Coroutine[Any, Any, Outcome]]
    ) -> Future[Outcome]:
        async def bounded() -> Outcome:
            with self._explained(action):
                async with asyncio.timeout(_STALL_SECONDS) as deadline:
                    return await call(deadline)

        with self._starting:
            if self._is_closed:
                raise RemoteError("the store was closed or disconnected")
            future = asyncio.run_coroutine_threadsafe(bounded(), self._loop)
            self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        failed = f"cannot {action} the remote {self.url}"
        try:
            yield
        except RemoteError as error:
            raise type(error)(f"{failed}: {error}") from None
        except OSError as error:
            kind = Refused if error.errno in _REFUSALS else RemoteError
            raise kind(f"{failed}: {error.strerror or 'it does not answer'}") from None


def checked_url(text: str) -> str:
    scheme, _, rest = str(text).strip().partition("://")
    if scheme.lower() == "file" and rest.startswith("/") and "\0" not in unquote(rest):
        return Path(os.path.normpath(unquote(rest))).as_uri()
    if (
        scheme.lower() == "s3"
        and re.fullmatch(r"[\w.-]+(/[\w.=+-]+)*/?", rest, re.ASCII)
        and "/." not in rest
    ):
        return f"s3://{rest.removesuffix('/')}"
    raise InvalidInput(
        "a remote is s3://BUCKET/PREFIX or file:///FOLDER; credentials go in the AWS_ variables"
    )


def folder_of(url: str) -> Path | None:
    return Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None


def outcome(call: Future[Outcome], seconds: float | None = None) -> Outcome:
    try:
        return call.result(seconds)
    except CancelledError:
        raise RemoteError("the store was closed or disconnected") from None


def each(start: Callable[[str], Future[Outcome]], names: Iterable[str]) -> list[Outcome]:
    """The outcomes of a call for each name, a few at once. No call is under way when this returns or raises."""
    calls: list[Future[Outcome]] = []
    try:
        for name in names:
            if len(calls) >= AT_ONCE:
                outcome(calls[-AT_ONCE])
            calls.append(start(name))
        return list(map(outcome, calls))
    finally:
        for call in calls[-AT_ONCE:]:
            call.cancel()


async def _calls_ended() -> None:
    await asyncio.sleep(0.01)  # obstore's threads learn meanwhile that their requests were cancelled.
    if ending := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(ending)


async def _put_if_absent(
    client: Client, name: str, data: bytes, renew_deadline: Callable[[], object]
) -> None:
    """The remote may have no such request.

    Backblaze B2 refuses `If-None-Match`, other servers ignore it, and exFAT has no hard links. So a writer leaves a
    claim and then lists the claims. Of two that do so at once, at least one sees the other's, and steps back.
    """
    prefix = f"{name}-claim-"
    for attempt in range(_CLAIM_TRIES):
        renew_deadline()
        claim = prefix + os.urandom(8).hex()
        try:
            await client.put(claim, b"")
            is_alone = await _is_alone(client, prefix, claim)
            if await client.get(name, 0, int) is not None:
                return
            if is_alone:
                return await client.put(name, data)
        finally:
            with contextlib.suppress(RemoteError, TimeoutError):  # A claim that stays lapses.
                await asyncio.wait_for(client.delete(claim), _WITHDRAWAL_SECONDS)
        await asyncio.sleep(random.uniform(0, _FIRST_PAUSE_SECONDS * 2**attempt))
    raise Refused("another board is setting it up; try again in a minute")


async def _is_alone(client: Client, prefix: str, claim: str) -> bool:
    claims = await client.starting_with(prefix)
    if (now := claims.pop(claim, None)) is None:  # A listing that lags may lack a rival's claim too.
        return False
    lapsed = [rival for rival, written_at in claims.items() if written_at < now - _CLAIM_LAPSE_SECONDS]
    for rival in lapsed:
        await client.delete(rival)
    return len(lapsed) == len(claims)
