"""Read and check a request's JSON, within limits of size, memory and time, before any work starts."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sessionstore.common import checks, large_inputs
from sessionstore.server.errors import Refusal

MAX_BODY_BYTES = 16 * 2**20
MAX_MESSAGES = 10_000
MAX_VALUES = 2**18
"""Numbers, strings, lists and objects in a body, beside one for each token of the context."""
SILENCE_SECONDS = 10
UPLOAD_SECONDS = 120

# Parsed JSON takes several times its size, and a request keeps it until its reply ends. So large bodies share a budget.
_SMALL_BODY_BYTES = 2**16
_BUDGET_BYTES = 20 * 2**20
_VALUE_BYTES = 16
_CONTAINER_BYTES = 256
_UNPARSED_FACTOR = 12

Shape = TypeVar("Shape", bound=BaseModel)
Count = Annotated[int, Field(ge=0)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")


class BodyReader:
    def __init__(self, longest_context: Callable[[], int]) -> None:
        self._longest_context = longest_context
        self._shares: dict[Request, int] = {}
        self._freed = asyncio.Event()

    @property
    def _max_values(self) -> int:
        return MAX_VALUES + self._longest_context()

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[dict[str, Any]]:
        """The body's fields, which keep their share of the budget until the block ends. A null counts as absent."""
        try:
            yield await self._fields(request)
        finally:
            self._shares.pop(request, None)
            self._freed.set()

    async def _fields(self, request: Request) -> dict[str, Any]:
        data = await self._receive(request)
        if request not in self._shares:
            return _parsed(data, self._max_values)
        fields, weight = await asyncio.wrap_future(large_inputs.submit(lambda: self._parse_large(data)))
        self._shares[request] = min(self._shares[request], weight)
        self._freed.set()
        return fields

    def _parse_large(self, data: bytearray) -> tuple[dict[str, Any], int]:
        """The fields, and their share of the budget."""
        large_inputs.release_memory()
        containers, values = data.count(b"{") + data.count(b"["), data.count(b",")
        weight = len(data) + _VALUE_BYTES * values + _CONTAINER_BYTES * containers
        return _parsed(data, self._max_values), weight

    async def _receive(self, request: Request) -> bytearray:
        declared, data = int(request.headers.get("content-length", MAX_BODY_BYTES)), bytearray()
        pieces = aiter(request.stream())
        with _or_refuse(
            408, "upload_timeout", f"the body stalled, or took over {UPLOAD_SECONDS} seconds to arrive"
        ):
            async with asyncio.timeout(UPLOAD_SECONDS):
                while max(declared, len(data)) <= MAX_BODY_BYTES:
                    if len(data) > _SMALL_BODY_BYTES and request not in self._shares:
                        await self._take_share(request, declared)
                    async with asyncio.timeout(SILENCE_SECONDS):
                        if (piece := await anext(pieces, None)) is None:
                            return data
                    data += piece
        raise Refusal(413, "body_too_large", f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes")

    async def _take_share(self, request: Request, size: int) -> None:
        """Until it is parsed, a body counts as a dense one. Its upload pauses while it waits."""
        share = min(MAX_BODY_BYTES, _UNPARSED_FACTOR * size)
        with _or_refuse(
            429, "queue_full", "other large requests are using the server's memory; try again shortly"
        ):
            async with asyncio.timeout(UPLOAD_SECONDS / 2):
                while sum(self._shares.values()) + share > _BUDGET_BYTES:
                    self._freed.clear()
                    await self._freed.wait()
        self._shares[request] = share


@contextlib.contextmanager
def _or_refuse(status: int, code: str, message: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise Refusal(status, code, message) from None


def _parsed(data: bytearray, max_values: int) -> dict[str, Any]:
    if _count_values(data, max_values) > max_values:
        raise Refusal(400, "invalid_json", f"the body has more than the limit of {max_values:,} values")
    try:
        fields = json.loads(checks.whole_characters(data.decode("utf-8-sig")))
    except RecursionError:
        raise Refusal(
            400, "invalid_json", f"the body is nested deeper than {checks.MAX_JSON_DEPTH} levels"
        ) from None
    except ValueError as error:
        raise Refusal(400, "invalid_json", f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal(400, "invalid_json", "the body must be a JSON object")
    checks.json_value(fields, "the body")
    return {name: value for name, value in fields.items() if value is not None}


def _count_values(data: bytearray, most: int) -> int:
    """Without parsing. Each value but the first follows a comma or a bracket, which may also be part of a string."""

    def separators(text: bytes | bytearray) -> int:
        return sum(text.count(separator) for separator in b",[{")

    if (upper_bound := separators(data)) <= most:
        return upper_bound
    unescaped = bytes(data).replace(b"\\\\", b"").replace(b'\\"', b"")
    if (strings := unescaped.count(b'"') // 2) > 2 * most:  # A key comes with each value at most.
        return strings
    return separators(b"".join(unescaped.split(b'"')[::2]))


async def _read(request: Request) -> AsyncIterator[dict[str, Any]]:
    async with request.app.state.services.bodies.read(request) as fields:
        yield fields


Json = Annotated[dict[str, Any], Depends(_read)]


def checked(fields: dict[str, Any], shape: type[Shape]) -> Shape:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise Refusal(400, "invalid_value", f"{place}: {first['msg']}", str(first["loc"][0])) from None
