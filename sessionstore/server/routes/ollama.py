"""Ollama's routes, but for its embeddings."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from sessionstore.runtime import requests
from sessionstore.server.bodies import Json, checked
from sessionstore.server.dialects import ollama, ollama_models
from sessionstore.server.errors import Refusal
from sessionstore.server.replies import JSON_LINES, Dialect
from sessionstore.server.services import Served, Services, User

router = APIRouter(prefix="/api")

_OPERATORS_TASK = "only whoever runs this server chooses its models, with --model and --models-dir"


@router.api_route("/version", methods=["GET", "HEAD"])
async def version() -> dict[str, str]:
    return {"version": ollama.VERSION}


@router.api_route("/tags", methods=["GET", "HEAD"])
async def tags(http: Request, services: Served) -> dict[str, Any]:
    services.gate.user(http.headers, end_user_needed=False)
    return {"models": list(map(ollama_models.listed, services.registry.models))}


@router.get("/ps")
async def running(http: Request, services: Served) -> dict[str, Any]:
    services.gate.user(http.headers, end_user_needed=False)
    return {"models": [ollama_models.running(model) for model in services.registry.models if model.backend]}


@router.post("/show")
async def show(http: Request, services: Served) -> dict[str, Any]:
    services.gate.user(http.headers, end_user_needed=False)
    async with services.bodies.read(http) as body:
        asked = checked(body, ollama.Named)
    return ollama_models.shown(services.registry.find(asked.model))


@router.post("/chat")
async def chat(http: Request, services: Served, user: User, body: Json) -> Response:
    asked = await asyncio.to_thread(checked, body, ollama.Chat)
    if not asked.messages:
        return await _load_or_unload(http, services, user, asked)
    return await _answer(http, services, asked, lambda chosen: ollama.read_chat(chosen, user, asked))


@router.post("/generate")
async def generate(http: Request, services: Served, user: User, body: Json) -> Response:
    asked = await asyncio.to_thread(checked, body, ollama.Generate)
    if not (asked.prompt or asked.suffix or asked.images):
        return await _load_or_unload(http, services, user, asked)
    return await _answer(http, services, asked, lambda chosen: ollama.read_generate(chosen, user, asked))


async def _answer(
    http: Request,
    services: Services,
    asked: ollama.Named,
    read: Callable[[Services], tuple[requests.Request, Dialect]],
) -> Response:
    services = services.on(asked.model, keep_seconds=asked.keep_seconds)
    return services.answer(http, *await asyncio.to_thread(read, services), JSON_LINES)


async def _load_or_unload(
    http: Request, services: Services, user: str, asked: ollama.Chat | ollama.Generate
) -> Response:
    services = services.on(asked.model, embeds=None, keep_seconds=asked.keep_seconds)
    if asked.keep_seconds == 0:
        services.registry.keep(services.model, user, 0)
        await asyncio.to_thread(services.registry.unload_idle)
    else:
        await services.call(http, user, lambda backend, cancel: None)
    reason = "unload" if asked.keep_seconds == 0 else "load"
    return JSONResponse(ollama.without_reply(asked, ollama.name_in(services, asked), reason))


@router.post("/pull")
async def pull(services: Served, _: User, body: Json) -> Response:
    """Clients pull a model to be sure that it is there."""
    asked = checked(body, ollama.Named)
    if services.registry.named(asked.model) is None:
        names = services.registry.names
        raise Refusal(404, "model_not_found", f"nothing is downloaded: {_OPERATORS_TASK}. It offers {names}")
    return Response(json.dumps({"status": "success"}) + "\n", media_type="application/json")


@router.post("/create")
@router.post("/copy")
@router.post("/push")
@router.delete("/delete")
@router.api_route("/blobs/{digest}", methods=["HEAD", "POST"])
async def change_models(_: User) -> Response:
    raise Refusal(403, "models_are_fixed", f"nothing was changed: {_OPERATORS_TASK}")
