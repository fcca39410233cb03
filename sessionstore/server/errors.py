"""Give each error its HTTP status and its code."""

import logging

from starlette.exceptions import HTTPException

from sessionstore import InvalidInput, SessionConflict, SessionNotFound, StoreError, StoreFull
from sessionstore.adapters.llamacpp.endpoint import Rejected, Unreachable
from sessionstore.errors import ContextFull, LoadCancelled, LoadFailed, ModelNotFound, Unsupported

log = logging.getLogger(__name__)

_KNOWN: list[tuple[type[Exception], int, str]] = [
    (InvalidInput, 400, "invalid_value"),
    (SessionNotFound, 404, "session_not_found"),
    (ModelNotFound, 404, "model_not_found"),
    (LoadFailed, 503, "model_failed"),
    (LoadCancelled, 503, "cancelled"),
    (SessionConflict, 409, "session_conflict"),
    (StoreFull, 507, "store_full"),
    (Unreachable, 502, "backend_unreachable"),
    (StoreError, 500, "store_error"),
    (MemoryError, 503, "out_of_memory"),
]
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}}


class Refusal(StoreError):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status, self.code, self.param = status, code, param
        self.headers = _HEADERS.get(status, {})


def refusal_of(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        code = "method_not_allowed" if error.status_code == 405 else "no_such_route"
        refusal = Refusal(error.status_code, code, str(error.detail))
        refusal.headers = dict(error.headers or {})
        return refusal
    if isinstance(error, ContextFull):  # LiteLLM knows a full context only by such words.
        return Refusal(
            400, "context_length_exceeded", f"the request exceeds the available context size: {error}"
        )
    if isinstance(error, Unsupported):
        return Refusal(400, "unsupported_parameter", str(error), error.option)
    if isinstance(error, Rejected):  # A 401 from llama-server is about our key, not the client's.
        return Refusal(400 if error.status == 400 else 502, "backend_error", str(error))
    for kind, status, code in _KNOWN:
        if isinstance(error, kind):
            return Refusal(status, code, str(error) or "there is not enough memory")
    log.error("a request failed", exc_info=error)
    return Refusal(500, "internal_error", "the server failed; its log says why")
