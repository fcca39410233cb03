"""Errors as HTTP answers, in OpenAI's shape."""

import logging
from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from sessionstore import InvalidInput, SessionConflict, SessionNotFound, StoreError, StoreFull
from sessionstore.engine import ContextFull

log = logging.getLogger(__name__)

_KNOWN: list[tuple[type[Exception], int, str]] = [
    (ContextFull, 400, "context_length_exceeded"),
    (InvalidInput, 400, "invalid_value"),
    (SessionNotFound, 404, "session_not_found"),
    (SessionConflict, 409, "session_conflict"),
    (StoreFull, 507, "store_full"),
    (StoreError, 500, "store_error"),
    (MemoryError, 503, "out_of_memory"),
]
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}}


class Refusal(StoreError):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers = _HEADERS.get(status, {})

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message = str(self).encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self.headers)


def unsupported(param: str, why: str) -> Refusal:
    return Refusal(400, "unsupported_parameter", f"{param} is not supported: {why}", param)


def refusal_of(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        code = "method_not_allowed" if error.status_code == 405 else "no_such_route"
        refusal = Refusal(error.status_code, code, str(error.detail))
        refusal.headers = dict(error.headers or {})
        return refusal
    for kind, status, code in _KNOWN:
        if isinstance(error, kind):
            return Refusal(status, code, str(error))
    log.error("a request failed", exc_info=error)
    return Refusal(500, "internal_error", "the server failed; its log says why")
