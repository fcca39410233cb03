"""Objects on an S3 server, with only the requests that every server has."""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from obstore import exceptions
from obstore.store import S3Store

from sessionstore.errors import RemoteError
from sessionstore.remote import s3_variables
from sessionstore.remote.client import PIECE_BYTES, Progress, Refused, Times

# The last two are not used, but a bad value of their variables would stop obstore.
_FIXED = {"disable_bulk_delete": "true", "conditional_put": "etag", "copy_if_not_exists": "multipart"}
_ADVICE = {
    "AuthorizationHeaderMalformed|IllegalLocationConstraint|InvalidRegion|configured region": (
        "set AWS_REGION to the bucket's region"
    ),
    "InvalidAccessKeyId": "check AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "check AWS_SECRET_ACCESS_KEY and AWS_REGION",
    "ExpiredToken|InvalidToken": "check AWS_SESSION_TOKEN",
    "Zone suffix": "check AWS_S3_EXPRESS",
    "error sending request": "check the network and AWS_ENDPOINT",
}


class S3Client:
    def __init__(self, url: str, retry_seconds: float) -> None:
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        settings = s3_variables.read(os.environ)
        config: Any = settings.config | _FIXED
        # Only a provider can say that there is no token, where AWS_SESSION_TOKEN is set but empty.
        provider: Any = (lambda: {**keys._asdict(), "expires_at": None}) if (keys := settings.keys) else None
        with _explained():
            self._store = S3Store(
                bucket,
                prefix=prefix or None,
                config=config,
                credential_provider=provider,
                # Objects are sealed, so plain HTTP shows no more than the server sees anyway.
                client_options={
                    "allow_http": True,
                    "connect_timeout": timedelta(seconds=5),
                    "timeout": timedelta(days=1),
                },
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=retry_seconds)},
            )

    async def get(self, name: str, most_bytes: int, progress: Progress) -> bytes | None:
        with _explained(), contextlib.suppress(FileNotFoundError):
            found, pieces = await self._store.get_async(name), []
            if found.meta["size"] > most_bytes:
                return b""
            async for piece in found.stream(PIECE_BYTES):
                pieces.append(piece)
                progress(len(piece))
            return b"".join(pieces)
        return None

    async def put(self, name: str, data: bytes) -> None:
        with _explained():
            await self._store.put_async(name, data, use_multipart=False)

    async def delete(self, name: str) -> None:
        with _explained(), contextlib.suppress(FileNotFoundError):
            await self._store.delete_async(name)

    async def listing(self, folder: str, progress: Progress) -> Times:
        found: Times = {}
        with _explained():
            async for page in self._store.list(folder, chunk_size=1000):
                found |= {each["path"]: each["last_modified"].timestamp() for each in page}
                progress(len(page))
        return found

    async def starting_with(self, prefix: str) -> Times:
        with _explained():
            found = (await self._store.list_with_delimiter_async(prefix.rpartition("/")[0] or None))[
                "objects"
            ]
        return {
            each["path"]: each["last_modified"].timestamp()
            for each in found
            if each["path"].startswith(prefix)
        }

    async def sweep(self, before: float, progress: Progress) -> None:
        """An object is one request, so nothing is staged."""


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (exceptions.BaseError, OSError) as error:
        text = str(error)
        # obstore's message is a page long. The server's own words, or else the system's, name the cause.
        found = re.findall(r"<Code>(\w+)</Code>\s*<Message>([^<]*)", text) or re.findall(
            r'(message): "([^"]*)', text
        )
        cause = ": ".join(found[-1]).removeprefix("message: ") if found else text.partition("\n")[0]
        advice = [words for sign, words in _ADVICE.items() if re.search(sign, text)]
        kind = Refused if re.search(r"status code: (4\d\d|501|507)", text) else RemoteError
        raise kind("; ".join([" ".join(cause.split())[:300].rstrip("."), *advice[:1]])) from None
