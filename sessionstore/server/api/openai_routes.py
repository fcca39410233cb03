"""OpenAI's routes. The server has one model, and answers with it whichever a request names."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from sessionstore.server.api import bodies
from sessionstore.server.api.bodies import Body, Options
from sessionstore.server.api.services import Served, User
from sessionstore.server.errors import unsupported

router = APIRouter(prefix="/v1")


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None


class ChatRequest(Options):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=bodies.MAX_MESSAGES)]


class CompletionRequest(Options):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: Annotated[int, Field(ge=-1)] | None = 16


@router.get("/models")
async def models(request: Request, services: Served) -> dict[str, Any]:
    services.gate.user(request.headers, end_user_needed=False)
    model = {"id": services.backend.name, "object": "model", "created": 0, "owned_by": "sessionstore"}
    return {"object": "list", "data": [model | {"max_model_len": services.backend.context}]}


@router.post("/chat/completions")
async def chat_completions(request: Request, services: Served, user: User) -> Response:
    options, fields = await bodies.read(request, ChatRequest)
    messages = [
        message | {"role": "system"} if message["role"] == "developer" else message
        for message in fields["messages"]
    ]
    return services.answer(request, user, options, fields, messages=messages)


@router.post("/completions")
async def completions(request: Request, services: Served, user: User) -> Response:
    options, fields = await bodies.read(request, CompletionRequest)
    prompt: Any = options.prompt
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise unsupported("prompt", "a list of several; send one a request")
        prompt = prompt[0]
    return services.answer(request, user, options, fields, prompt=prompt)
