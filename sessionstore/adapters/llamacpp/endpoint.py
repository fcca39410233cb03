"""Talk to a llama-server."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx

from sessionstore import InvalidInput, StoreError

TIMEOUT = httpx.Timeout(None, connect=5)  # a board's prefill takes as long as it takes


class Unreachable(StoreError):
    """llama-server is not running, or died during the request."""


class Rejected(StoreError):
    def __init__(self, status: int, answer: Any) -> None:
        error = answer.get("error", answer) if isinstance(answer, dict) else answer
        super().__init__(
            f"llama-server: {error.get('message', error) if isinstance(error, dict) else error!s:.500}"
        )
        self.status = status


@contextlib.contextmanager
def reaching(url: object) -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise Unreachable(
            f"llama-server at {url} does not answer ({str(error) or type(error).__name__})"
        ) from None


def answer_of(response: httpx.Response) -> Any:
    try:
        answer = response.json()
    except ValueError:
        raise Rejected(502, f"status {response.status_code}, and no JSON; is it one?") from None
    if response.is_error:
        raise Rejected(response.status_code, answer)
    return answer


class Endpoint:
    def __init__(
        self, key: str | None, slot_dir: Path | None, model_file: Path | None, flags: Sequence[str]
    ) -> None:
        self.url = ""
        self.slot_dir = slot_dir
        self.model_file = model_file
        self.flags = flags
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._client = httpx.Client(headers=self.headers, timeout=TIMEOUT, trust_env=False)

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with reaching(self.url):
            # Its threads each serve one connection at a time, so none is kept open.
            method, headers = "GET" if body is None else "POST", {"Connection": "close"}
            return answer_of(self._client.request(method, self.url + path, json=body, headers=headers))

    def describe(self) -> tuple[int, Any]:
        """How often this has started the server, and the server's properties."""
        return 0, self.call("/props")

    def close(self) -> None:
        self._client.close()


class Attached(Endpoint):
    """A server that someone else runs."""

    def __init__(
        self, url: str, key: str | None, slot_dir: Path, model_file: Path | None, flags: Sequence[str]
    ) -> None:
        if not slot_dir.expanduser().is_dir():
            raise InvalidInput(f"{slot_dir} is no folder; give llama-server's --slot-save-path")
        super().__init__(key, slot_dir.expanduser().absolute(), model_file, flags)
        self.url = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/v1")
        try:
            httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise InvalidInput(f"{url!r} is no URL: {error}") from None
