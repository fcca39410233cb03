"""Put the server together: routes, the page, and what every request passes through."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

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
from sessionstore.runtime.loading import ENGINE, LLAMA_CPP
from sessionstore.runtime.registry import OfferedModel, Registry
from sessionstore.runtime.requests import Policy
from sessionstore.server.access import Gate
from sessionstore.server.bodies import BodyReader
from sessionstore.server.chores import Chores
from sessionstore.server.dialects import anthropic, ollama, openai
from sessionstore.server.dispatcher import Dispatcher
from sessionstore.server.errors import refusal_of
from sessionstore.server.metrics import Metrics
from sessionstore.server.routes import completions, documents, embeddings, responses, sessions, storage
from sessionstore.server.routes import ollama as ollama_routes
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

_PROBE_SECONDS = 3
_probes: dict[OfferedModel, asyncio.Task[dict[str, Any]]] = {}

router = APIRouter()


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return FileResponse(_PAGE / "index.html")


@router.get("/health")
async def health(services: Served) -> Response:
    """The facts at the top are the first model's. With several, a model that is down does not take the server down."""
    registry = services.registry
    models = await asyncio.gather(*(_health_in_time(registry, model) for model in registry.models))
    facts = {name: value for name, value in models[0].items() if name != "state"}
    try:
        facts |= {"needs_key": services.gate.needs_key()} | ({"status": "ok"} if registry.has_several else {})
    except StoreError as error:
        facts |= _down(error)
    facts |= {"queue": len(services.dispatcher), "saving": services.store is not None, "models": models}
    return JSONResponse(facts, 200 if facts["status"] == "ok" else 503)


async def _health_in_time(registry: Registry, model: OfferedModel) -> dict[str, Any]:
    """A model that hangs holds up neither the answer nor more than one thread."""
    if model not in _probes:
        _probes[model] = asyncio.create_task(asyncio.to_thread(_health_of, registry, model))
        _probes[model].add_done_callback(lambda _: _probes.pop(model))
    done, _ = await asyncio.wait([_probes[model]], timeout=_PROBE_SECONDS if registry.has_several else None)
    facts = done.pop().result() if done else _down(f"it has not answered for {_PROBE_SECONDS} seconds")
    about = {"status": "ok", "model": model.name, "state": model.state, "context": model.context}
    return about | {"backend": LLAMA_CPP if model.offer.options.is_llama else ENGINE} | facts


def _down(cause: object) -> dict[str, Any]:
    return {"status": "down", "detail": str(cause), "caching": False}


def _health_of(registry: Registry, model: OfferedModel) -> dict[str, Any]:
    try:
        facts = registry.run_if_loaded(model, lambda backend: backend.health() | {"caching": backend.caches})
    except StoreError as error:
        return _down(error)
    return _down(model.failure) if model.state == "failed" else facts or {}


@router.get("/metrics")
def metrics(services: Served) -> Response:
    text = prometheus_client.generate_latest(services.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


ROUTERS = (
    router,
    completions.router,
    documents.router,
    embeddings.router,
    ollama_routes.router,
    responses.router,
    sessions.router,
    storage.router,
)


def _error_response(scope: Scope, error: Exception) -> Response:
    refusal = refusal_of(error)
    dialect = next((each for each in (anthropic, ollama) if scope["path"].startswith(each.PATH)), openai)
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


def create_app(registry: Registry, store: Store | None, gate: Gate, policy: Policy) -> FastAPI:
    measures, chores = Metrics(store, registry), Chores(registry, store, policy)
    bodies = BodyReader(lambda: max(model.context for model in registry.models))
    dispatcher = Dispatcher(registry, store, measures, chores)
    services = Services(registry, store, gate, bodies, measures, dispatcher, policy, registry.find(None))

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(
            ThreadPoolExecutor(_IO_THREADS, "sessionstore-server")
        )
        tasks = list(map(asyncio.create_task, (services.dispatcher.watch_store(), chores.run())))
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
