"""Embeddings from a llama-server that runs a model for them. Nothing of them is stored."""

import threading
from collections.abc import Sequence

import numpy as np

from sessionstore.adapters.llamacpp.endpoint import Endpoint, Rejected
from sessionstore.errors import ContextFull, LoadCancelled
from sessionstore.runtime.backend import Embeddings

_LONGEST_TOKEN_CHARS = 64


def embed(
    endpoint: Endpoint,
    context: int,
    inputs: Sequence[str | list[int]],
    *,
    truncates: bool,
    cancel: threading.Event,
) -> Embeddings:
    """One text at a time, so that other requests get their turns and a client that has gone costs little."""
    vectors, count = [], 0
    for number, given in enumerate(inputs):
        if cancel.is_set():
            raise LoadCancelled("the request was cancelled")
        most_chars = _LONGEST_TOKEN_CHARS * context
        ids = endpoint.tokenize(given[:most_chars]) if isinstance(given, str) else given
        # llama-server keeps one position of its context free.
        if len(ids) >= context or len(given) > most_chars:
            if not truncates:
                raise ContextFull(f"input {number} has more than the model's limit of {context - 1:,} tokens")
            ids = _cut(endpoint, ids, context - 1)
        body = {"input": [ids or endpoint.tokenize(" ")], "embd_normalize": -1, "cache_prompt": False}
        vector = np.array(endpoint.call("/v1/embeddings", body)["data"][0]["embedding"], np.float32)
        if not np.isfinite(vector).all():
            raise Rejected(502, f"the embedding of input {number} is not finite")
        vectors.append(vector)
        count += len(ids)
    return Embeddings(vectors, count)


def _cut(endpoint: Endpoint, ids: list[int], most: int) -> list[int]:
    """The token that closes every text stays, since some models read the embedding off it."""
    closing = ids[-1:] if ids[-1:] == endpoint.tokenize("")[-1:] else []
    return ids[: min(len(ids), most) - len(closing)] + closing
