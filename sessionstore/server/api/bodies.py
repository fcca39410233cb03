"""Read and check a request's JSON, within limits, before any work starts."""

import json
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sessionstore.common import checks
from sessionstore.server.errors import Refusal

MAX_BODY_BYTES = 16 * 2**20
MAX_MESSAGES = 10_000

Shape = TypeVar("Shape", bound=BaseModel)
Count = Annotated[int, Field(ge=0)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")


async def _read(request: Request) -> dict[str, Any]:
    """A field that is null counts as absent."""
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
    return {name: value for name, value in fields.items() if value is not None}


Json = Annotated[dict[str, Any], Depends(_read)]


def checked(fields: dict[str, Any], shape: type[Shape]) -> Shape:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise Refusal(400, "invalid_value", f"{place}: {first['msg']}", str(first["loc"][0])) from None
