"""Put the server together: routes, the page, and what every request passes through."""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import prometheus_client
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sessionstore import Store, StoreError
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.requests import Policy
from sessionstore.server.access import Gate
from sessionstore.server.bodies import BodyReader
from sessionstore.server.dialects import anthropic, openai
from sessionstore.server.dispatcher import Dispatcher
from sessionstore.server.errors import refusal_of
from sessionstore.server.metrics import Metrics
from sessionstore.server.routes import completions, responses, sessions, storage
from sessionstore.server.services import Served, Services

_PAGE = Path(__file__).parent / "page"
_IO_THREADS = 16
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]

router = APIRouter()


@router.get("/")
async def page() -> Response:
    return FileResponse(_PAGE / "index.html")


@router.get("/health")
async def health(services: Served) -> Response:
    backend = services.backend
    try:
        facts = {"status": "ok", "needs_key": services.gate.needs_key()} | await asyncio.to_thread(
            backend.health
        )
    except StoreError as error:
        facts = {"status": "down", "detail": str(error)}
    is_up = facts["status"] == "ok"
    facts |= {"backend": backend.kind, "model": backend.name, "context": backend.context}
    facts |= {
        "queue": len(services.dispatcher),
        "saving": services.store is not None,
        "caching": is_up and backend.caches,
    }
    return JSONResponse(facts, 200 if is_up else 503)


@router.get("/metrics")
def metrics(services: Served) -> Response:
    text = prometheus_client.generate_latest(services.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


ROUTERS = (
    router,
    completions.router,
    responses.router,
    sessions.router,
    storage.router,
)


def _error_response(scope: Scope, error: Exception) -> Response:
    refusal = refusal_of(error)
    dialect = anthropic if scope["path"].startswith(anthropic.PATH) else openai
    return JSONResponse(dialect.error(refusal), refusal.status, refusal.headers)


class _SecurityMiddleware:
    """Refuses requests from a foreign origin, and adds the security headers to every answer."""

    def __init__(self, app: ASGIApp, gate: Gate) -> None:
        self._app, self._gate = app, gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        try:
            self._gate.check_origin(Headers(scope=scope))
        except StoreError as error:
            return await _error_response(scope, error)(scope, receive, with_headers)
        # Routes match the path as it was sent, so that a %2F in a session's name is no separator.
        with contextlib.suppress(ClientDisconnect):
            await self._app({**scope, "path": scope["raw_path"].decode("latin-1")}, receive, with_headers)


def create_app(backend: Backend, store: Store | None, gate: Gate, policy: Policy) -> FastAPI:
    measures = Metrics(store)
    services = Services(
        backend,
        store,
        gate,
        BodyReader(backend.context),
        measures,
        Dispatcher(backend, store, measures),
        policy,
    )

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(
            ThreadPoolExecutor(_IO_THREADS, "sessionstore-server")
        )
        gc.freeze()  # What exists by now is here to stay, so collections need not look at it.
        chores = services.dispatcher.watch_store(), services.dispatcher.renew_preambles(policy)
        tasks = list(map(asyncio.create_task, chores))
        yield
        for task in tasks:
            task.cancel()

    async def refuse(request: Request, error: Exception) -> Response:
        return _error_response(request.scope, error)

    # FastAPI's page of documentation is off, since it would load scripts from elsewhere.
    app = FastAPI(openapi_url=None, lifespan=lifespan, redirect_slashes=False)
    app.state.services = services
    for routes in ROUTERS:
        app.include_router(routes)
    app.mount("/page", StaticFiles(directory=_PAGE))
    for kind in (StoreError, HTTPException, MemoryError):
        app.add_exception_handler(kind, refuse)
    if gate.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=gate.origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(_SecurityMiddleware, gate=gate)
    return app
