"""The routes that reply without a session, in OpenAI's dialect and in Anthropic's, and the list of models."""

import asyncio
from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, Request, Response

from sessionstore.runtime import turn
from sessionstore.server.bodies import Json
from sessionstore.server.dialects import anthropic, openai
from sessionstore.server.errors import Refusal
from sessionstore.server.services import Served, User

router = APIRouter(prefix="/v1")


@router.get("/models")
async def models(http: Request, services: Served) -> dict[str, Any]:
    services.gate.user(http.headers, end_user_needed=False)
    backend = services.backend
    model = {"id": backend.name, "object": "model", "created": 0, "owned_by": "sessionstore"}
    model |= {"max_model_len": backend.context, "sampling_defaults": backend.sampling_defaults}
    model["takes_pictures"] = backend.takes_pictures
    # Anthropic's clients ask at the same path.
    model |= {"type": "model", "display_name": backend.name, "created_at": "1970-01-01T00:00:00Z"}
    model |= {"lifecycle": "active", "max_input_tokens": backend.context}
    return {"object": "list", "data": [model], "has_more": False}


@router.get("/models/{name:path}")
async def model(http: Request, services: Served, name: str) -> Any:
    (served,) = (await models(http, services))["data"]
    if unquote(name) != served["id"]:
        raise Refusal(404, "model_not_found", f"this server's one model is {served['id']!r}", "model")
    return served


@router.post("/chat/completions")
async def chat_completions(http: Request, services: Served, user: User, body: Json) -> Response:
    # Thousands of messages take a while to read, so that happens on another thread.
    return services.answer(http, *await asyncio.to_thread(openai.read_chat, services, user, body))


@router.post("/completions")
async def completions(http: Request, services: Served, user: User, body: Json) -> Response:
    return services.answer(http, *openai.read_completion(services, user, body))


@router.post("/messages")
async def messages(http: Request, services: Served, user: User, body: Json) -> Response:
    return services.answer(http, *await asyncio.to_thread(anthropic.read, services, user, body))


@router.post("/messages/count_tokens")
def count_tokens(services: Served, user: User, body: Json) -> dict[str, int]:
    return {
        "input_tokens": turn.count_tokens(services.backend, anthropic.read_to_count(services, user, body))
    }
