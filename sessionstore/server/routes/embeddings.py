"""Embeddings, in OpenAI's dialect and in Ollama's two."""

import asyncio
import base64
import threading
import time
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from numpy.typing import NDArray
from pydantic import Field

from sessionstore import InvalidInput
from sessionstore.runtime.backend import Backend, Embeddings
from sessionstore.server.bodies import Body, Json, checked
from sessionstore.server.dialects import ollama
from sessionstore.server.services import Served, Services, User
from sessionstore.store import tokens

router = APIRouter()

MAX_INPUTS = 2048


class _Inputs(Body):
    input: Any = None
    dimensions: Annotated[int, Field(ge=0)] = 0

    def listed(self) -> list[str | list[int]]:
        given = self.input or []
        is_one = not isinstance(given, list) or (given and isinstance(given[0], int))
        found = [given] if is_one else given
        if len(found) > MAX_INPUTS or not all(isinstance(each, str | list) for each in found):
            raise InvalidInput(
                f"input must be a text, token ids, or a list of at most {MAX_INPUTS:,} of them"
            )
        return [each if isinstance(each, str) else tokens.unpack(tokens.pack(each)) for each in found]

    def of_unit_length(self, vector: NDArray[np.float32]) -> NDArray[np.float32]:
        if self.dimensions > len(vector):
            raise InvalidInput(f"dimensions must be at most {len(vector):,} for this model")
        kept = vector[: self.dimensions or None]
        return kept / (np.linalg.norm(kept) or np.float32(1))


class _OpenAis(_Inputs):
    model: Any = None
    encoding_format: Literal["float", "base64"] = "float"


class _Ollamas(_Inputs, ollama.Named):
    truncate: bool = True
    prompt: str = ""
    """The older route's one input."""


async def _embedded(
    http: Request, services: Services, user: str, inputs: list[str | list[int]], *, truncates: bool
) -> tuple[Embeddings, float]:
    """With the seconds that the model took to be ready."""
    began = time.perf_counter()

    def job(backend: Backend, cancel: threading.Event) -> tuple[Embeddings, float]:
        waited = time.perf_counter() - began
        return backend.embed(inputs, truncates=truncates, cancel=cancel), waited

    return await services.call(http, user, job)


@router.post("/v1/embeddings")
async def embeddings(http: Request, services: Served, user: User, body: Json) -> Response:
    asked = checked(body, _OpenAis)
    if not (inputs := asked.listed()):
        raise InvalidInput("input is empty")
    services = services.on(asked.model, embeds=True)
    found, _ = await _embedded(http, services, user, inputs, truncates=False)

    def answer() -> Response:
        vectors = map(asked.of_unit_length, found.vectors)
        spelt = [
            base64.b64encode(each.data).decode() if asked.encoding_format == "base64" else each.tolist()
            for each in vectors
        ]
        data = [
            {"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(spelt)
        ]
        usage = {"prompt_tokens": found.tokens, "total_tokens": found.tokens}
        return JSONResponse({"object": "list", "model": services.model.name, "data": data, "usage": usage})

    return await asyncio.to_thread(answer)


@router.post("/api/embed")
async def embed(http: Request, services: Served, user: User, body: Json) -> Response:
    began, asked = time.perf_counter(), checked(body, _Ollamas)
    services = services.on(asked.model, embeds=True, keep_seconds=asked.keep_seconds)
    found, waited = await _embedded(http, services, user, asked.listed(), truncates=asked.truncate)

    def answer() -> Response:
        return JSONResponse(
            {
                "model": ollama.name_in(services, asked),
                "embeddings": [asked.of_unit_length(vector).tolist() for vector in found.vectors],
                "total_duration": ollama.nanoseconds(time.perf_counter() - began),
                "load_duration": ollama.nanoseconds(waited),
                "prompt_eval_count": found.tokens,
            }
        )

    return await asyncio.to_thread(answer)


@router.post("/api/embeddings")
async def embed_one(http: Request, services: Served, user: User, body: Json) -> dict[str, list[float]]:
    """As in Ollama, this one does not scale the vector."""
    asked = checked(body, _Ollamas)
    services = services.on(asked.model, embeds=True, keep_seconds=asked.keep_seconds)
    found, _ = await _embedded(http, services, user, [asked.prompt] if asked.prompt else [], truncates=True)
    return {"embedding": found.vectors[0].tolist() if found.vectors else []}
