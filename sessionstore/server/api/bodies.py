"""Read and check a request's JSON, within limits, before any work starts."""

import json
from typing import Annotated, Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sessionstore.common import checks
from sessionstore.engine import Sampling
from sessionstore.server.errors import Refusal

MAX_BODY_BYTES = 16 * 2**20
MAX_MESSAGES = 10_000

Shape = TypeVar("Shape", bound=BaseModel)
Count = Annotated[int, Field(ge=0)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")


class StreamOptions(Body):
    include_usage: bool | None = None


class Options(Body):
    """What every request for a reply may say. Defaults are OpenAI's."""

    max_tokens: Annotated[int, Field(ge=-1)] | None = None
    max_completion_tokens: Count | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | list[str] = []
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    return_progress: bool = False
    save: bool = True
    """Not OpenAI's `store`, which clients send as false without meaning this."""

    def sampling(self) -> Sampling:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        shared = self.model_dump(
            include={"temperature", "top_p", "seed", "presence_penalty", "frequency_penalty"}
        )
        return Sampling(max_tokens=None if limit == -1 else limit, stop=self.stop or (), **shared)

    def thinking(self) -> bool | None:
        given = self.chat_template_kwargs.get("enable_thinking", self.chat_template_kwargs.get("thinking"))
        if given is None:
            return None if self.reasoning_effort is None else self.reasoning_effort != "none"
        return bool(given)


async def read(request: Request, shape: type[Shape]) -> tuple[Shape, dict[str, Any]]:
    """The checked fields, and all of them. A field that is null counts as absent."""
    too_large = Refusal(
        413, "body_too_large", f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes"
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    try:
        fields = json.loads(data)
    except RecursionError:
        raise Refusal(
            400, "invalid_json", f"the body is nested deeper than {checks.MAX_JSON_DEPTH} levels"
        ) from None
    except ValueError as error:
        raise Refusal(400, "invalid_json", f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal(400, "invalid_json", "the body must be a JSON object")
    checks.json_text(fields, "the body", max_bytes=2 * MAX_BODY_BYTES)
    fields = {name: value for name, value in fields.items() if value is not None}
    try:
        return shape.model_validate(fields), fields
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise Refusal(400, "invalid_value", f"{place}: {first['msg']}", str(first["loc"][0])) from None
