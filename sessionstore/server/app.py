"""Put the server together: routes, the page, and what every request passes through."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import prometheus_client
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sessionstore import Store, StoreError
from sessionstore.server.api import openai_routes, session_routes
from sessionstore.server.api.access import Gate
from sessionstore.server.api.services import Served, Services
from sessionstore.server.dispatcher import Dispatcher
from sessionstore.server.errors import refusal_of
from sessionstore.server.metrics import Metrics
from sessionstore.server.turn import Backend

_PAGE = Path(__file__).parent / "page"
_IO_THREADS = 16
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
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
    facts = {
        "status": "ok",
        "model": backend.name,
        "context": backend.context,
        "queue": len(services.dispatcher),
    }
    facts |= {
        "saving": services.store is not None,
        "needs_key": services.gate.needs_key(),
    } | await backend.health()
    return JSONResponse(facts, 200 if facts["status"] == "ok" else 503)


@router.get("/metrics")
def metrics(services: Served) -> Response:
    text = prometheus_client.generate_latest(services.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


ROUTERS = (router, openai_routes.router, session_routes.router)


class _Doorway:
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
            return await refusal_of(error).response()(scope, receive, with_headers)
        # Routes match the path as it was sent, so that a %2F in a session's name is no separator.
        with contextlib.suppress(ClientDisconnect):
            await self._app({**scope, "path": scope["raw_path"].decode("latin-1")}, receive, with_headers)


def create_app(backend: Backend, store: Store | None, gate: Gate) -> FastAPI:
    measures = Metrics(store)
    services = Services(backend, store, gate, measures, Dispatcher(backend, store, measures))

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(
            ThreadPoolExecutor(_IO_THREADS, "sessionstore-server")
        )
        await backend.health()  # so that the first request pays for no lazy import
        watcher = asyncio.create_task(services.dispatcher.watch_store())
        yield
        watcher.cancel()

    async def refuse(_: Request, error: Exception) -> Response:
        return refusal_of(error).response()

    app = FastAPI(
        openapi_url=None, lifespan=lifespan, redirect_slashes=False
    )  # its docs page would load outside assets
    app.state.services = services
    for routes in ROUTERS:
        app.include_router(routes)
    app.mount("/page", StaticFiles(directory=_PAGE))
    for kind in (StoreError, HTTPException):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(_Doorway, gate=gate)
    return app
