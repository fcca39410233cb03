"""The routes that reply without a session, in OpenAI's dialect and in Anthropic's, and the list of models."""

import asyncio
from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, Request, Response

from sessionstore.runtime import turn
from sessionstore.runtime.registry import OfferedModel
from sessionstore.server.bodies import Json
from sessionstore.server.dialects import anthropic, openai
from sessionstore.server.errors import Refusal
from sessionstore.server.services import Served, User

router = APIRouter(prefix="/v1")


def _described(model: OfferedModel) -> dict[str, Any]:
    about = {"id": model.name, "object": "model", "created": 0, "owned_by": "sessionstore"}
    about |= {
        "max_model_len": model.context,
        "sampling_defaults": model.sampling_defaults,
        "state": model.state,
    }
    about |= {"takes_pictures": model.takes_pictures, "embeds": model.offer.description.embeds}
    # Anthropic's clients ask at the same path.
    about |= {"type": "model", "display_name": model.name, "created_at": "1970-01-01T00:00:00Z"}
    return about | {"lifecycle": "active", "max_input_tokens": model.context}


@router.get("/models")
async def models(http: Request, services: Served) -> dict[str, Any]:
    services.gate.user(http.headers, end_user_needed=False)
    return {"object": "list", "data": list(map(_described, services.registry.models)), "has_more": False}


@router.get("/models/{name:path}")
async def model(http: Request, services: Served, name: str) -> dict[str, Any]:
    services.gate.user(http.headers, end_user_needed=False)
    if found := services.registry.named(unquote(name)):
        return _described(found)
    raise Refusal(404, "model_not_found", f"this server offers only {services.registry.names}", "model")


@router.post("/chat/completions")
async def chat_completions(http: Request, services: Served, user: User, body: Json) -> Response:
    services = services.on(body.get("model"))
    # Thousands of messages take a while to read, so that happens on another thread.
    return services.answer(http, *await asyncio.to_thread(openai.read_chat, services, user, body))


@router.post("/completions")
async def completions(http: Request, services: Served, user: User, body: Json) -> Response:
    services = services.on(body.get("model"))
    return services.answer(http, *openai.read_completion(services, user, body))


@router.post("/messages")
async def messages(http: Request, services: Served, user: User, body: Json) -> Response:
    services = services.on(body.get("model"))
    return services.answer(http, *await asyncio.to_thread(anthropic.read, services, user, body))


@router.post("/messages/count_tokens")
async def count_tokens(http: Request, services: Served, user: User, body: Json) -> dict[str, int]:
    services = services.on(body.get("model"))
    request = services.with_system(await asyncio.to_thread(anthropic.read_to_count, services, user, body))
    return {
        "input_tokens": await services.ask(http, user, lambda backend: turn.count_tokens(backend, request))
    }
