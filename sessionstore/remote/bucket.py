"""The only calls to the object store. They run side by side on one thread, and any can be given up."""

import asyncio
import contextlib
import os
import re
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import CancelledError, Future
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from obstore import exceptions
from obstore.store import LocalStore, S3Store

from sessionstore.errors import InvalidInput, RemoteError

Outcome = TypeVar("Outcome")

MAX_OBJECT_BYTES = 2**30
"""An object is one request, and is held in memory. So no part of an upload is ever left behind."""
AT_ONCE = 8
_STALL_SECONDS = 15
_SLOWEST_BYTES_A_SECOND = 2**15
_PIECE_BYTES = 2**17
# Without one of these, the client would ask a cloud's metadata address, and a board would wait for that in vain.
_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


class Listed(NamedTuple):
    name: str
    written_at: float
    """By the remote's own clock."""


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


class Bucket:
    def __init__(self, url: str) -> None:
        self.url = url
        try:
            self._store = LocalStore(folder) if (folder := folder_of(url)) else _s3(url)
        except exceptions.BaseError as error:
            raise self._failure("reach", error) from None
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
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), self._loop).result()  # They end meanwhile.
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def get(self, name: str, arrived: Callable[[int], object] = int) -> Future[bytes | None]:
        """Gives None if there is no such object. `arrived` hears of each piece's size."""

        async def call(deadline: asyncio.Timeout) -> bytes | None:
            with contextlib.suppress(FileNotFoundError):
                found, pieces = await self._store.get_async(name), []
                if found.meta["size"] > MAX_OBJECT_BYTES:
                    return b""
                async for piece in found.stream(_PIECE_BYTES):
                    pieces.append(piece)
                    arrived(len(piece))
                    deadline.reschedule(self._loop.time() + _STALL_SECONDS)
                return b"".join(pieces)
            return None

        return self._start("read from", call)

    def put(self, name: str, data: bytes, *, only_if_absent: bool = False) -> Future[None]:
        async def call(deadline: asyncio.Timeout) -> None:
            deadline.reschedule(self._loop.time() + _STALL_SECONDS + len(data) / _SLOWEST_BYTES_A_SECOND)
            with contextlib.suppress(*[exceptions.AlreadyExistsError] * only_if_absent):
                mode: Any = "create" if only_if_absent else "overwrite"
                await self._store.put_async(name, data, mode=mode, use_multipart=False)

        return self._start("write to", call)

    def delete(self, name: str) -> Future[None]:
        async def call(_: asyncio.Timeout) -> None:
            with contextlib.suppress(FileNotFoundError):
                await self._store.delete_async(name)

        return self._start("delete from", call)

    def listing(self, folder: str) -> list[Listed]:
        async def call(deadline: asyncio.Timeout) -> list[Listed]:
            found = []
            async for page in self._store.list(folder, chunk_size=1000):
                found += [Listed(each["path"], each["last_modified"].timestamp()) for each in page]
                deadline.reschedule(self._loop.time() + _STALL_SECONDS)
            return found

        return outcome(self._start("list", call))

    def _start(
        self, action: str, call: Callable[[asyncio.Timeout], Coroutine[Any, Any, Outcome]]
    ) -> Future[Outcome]:
        async def bounded() -> Outcome:
            try:
                async with asyncio.timeout(_STALL_SECONDS) as deadline:
                    return await call(deadline)
            except (exceptions.BaseError, OSError) as error:
                raise self._failure(action, error) from None

        with self._starting:
            if self._is_closed:
                raise RemoteError("the store was closed or disconnected")
            future = asyncio.run_coroutine_threadsafe(bounded(), self._loop)
            self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    def _failure(self, action: str, error: Exception) -> RemoteError:
        text = str(error) or "it does not answer"
        # The client's message is a page long. The server's own words, or else the system's, name the cause.
        found = re.findall(r"<Code>(\w+)</Code>\s*<Message>([^<]*)", text) or re.findall(
            r'(message): "([^"]*)', text
        )
        cause = ": ".join(found[-1]).removeprefix("message: ") if found else text.partition("\n")[0]
        return RemoteError(f"cannot {action} the remote {self.url}: {cause[:300]}")


def _s3(url: str) -> S3Store:
    if not any(map(os.environ.get, _CREDENTIALS)):
        raise RemoteError(
            f"the remote {url} needs credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    return S3Store(
        bucket,
        prefix=prefix or None,
        # Objects are sealed, so plain HTTP shows no more than the server sees anyway.
        client_options={
            "allow_http": True,
            "connect_timeout": timedelta(seconds=5),
            "timeout": timedelta(days=1),
        },
        retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=_STALL_SECONDS)},
    )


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
