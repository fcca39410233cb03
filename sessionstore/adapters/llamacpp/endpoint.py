"""Talk to a llama-server."""

import contextlib
import json
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx

from sessionstore import InvalidInput, StoreError
from sessionstore.common.paths import expanded

_TIMEOUT = httpx.Timeout(None, connect=5)  # A board's prefill takes as long as it takes.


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
def _reaching(url: object) -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise Unreachable(
            f"llama-server at {url} does not answer ({str(error) or type(error).__name__})"
        ) from None


def _answer_of(response: httpx.Response) -> Any:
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
        # Each of the server's threads serves one connection at a time, so none is kept open.
        headers = {"Connection": "close"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._client = httpx.Client(headers=headers, timeout=_TIMEOUT, trust_env=False)

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with _reaching(self.url):
            return _answer_of(
                self._client.request("GET" if body is None else "POST", self.url + path, json=body)
            )

    def stream(self, path: str, body: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        """The chunks of a reply. Closing this hangs up, which stops the server's work."""
        with _reaching(self.url), self._client.stream("POST", self.url + path, json=body) as response:
            if response.is_error:
                response.read()
                _answer_of(response)
            pending = b""
            for data in response.iter_bytes():  # iter_lines would also split at a reply's U+2028.
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    if line.startswith((b"data: {", b"error: {")):
                        chunk = json.loads(line.partition(b" ")[2].decode(errors="replace"))
                        if "choices" not in chunk and "content" not in chunk:
                            raise Rejected(chunk.get("error", chunk).get("code", 500), chunk)
                        yield chunk

    def tokenize(self, text: str, *, add_special: bool = True) -> list[int]:
        ids: list[int] = self.call("/tokenize", {"content": text, "add_special": add_special})["tokens"]
        return ids

    def detokenize(self, ids: list[int]) -> str:
        text: str = self.call("/detokenize", {"tokens": ids})["content"]
        return text

    def without_reply(self) -> dict[str, Any]:
        """Fields for a prefill alone. A token is sampled all the same, and some builds fail if it is no text."""
        harmless = self.tokenize("a", add_special=False)[-1]
        return {"max_tokens": 1, "n_predict": 1, "temperature": 0, "logit_bias": [[harmless, 1000]]}

    def describe(self) -> tuple[int, Any]:
        """How often this has started the server, and the server's properties."""
        return 0, self.call("/props")

    @property
    def is_in_our_hands(self) -> bool:
        """Whether it is a running child of this process, whose model and adapters nobody else can change."""
        return False

    def reload(self) -> bool:
        """Make the server read its model's files again. False if that is not in our power."""
        return False

    def close(self) -> None:
        self._client.close()


class Attached(Endpoint):
    """A server that someone else runs."""

    def __init__(
        self, url: str, key: str | None, slot_dir: Path, model_file: Path | None, flags: Sequence[str]
    ) -> None:
        if not expanded(slot_dir).is_dir():
            raise InvalidInput(f"{slot_dir} is no folder; give llama-server's --slot-save-path")
        super().__init__(key, expanded(slot_dir).absolute(), model_file, flags)
        self.url = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/v1")
        try:
            httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise InvalidInput(f"{url!r} is no URL: {error}") from None
