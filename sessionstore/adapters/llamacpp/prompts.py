"""Get a request's ids from llama-server, with users' text kept as text."""

import itertools
import re
from dataclasses import dataclass, field
from typing import Any

from sessionstore import Geometry
from sessionstore.adapters.llamacpp.endpoint import Endpoint
from sessionstore.chat.history import History
from sessionstore.chat.messages import Media
from sessionstore.chat.prompts import (
    Prompt,
    Span,
    locate,
    require_tokenisable,
    texts_in,
    texts_to_tokenise,
    windows,
    words_of,
)
from sessionstore.chat.requests import Request, Unsupported

_ZERO_WIDTH_SPACE = "\u200b"
# llama-server does not list its control tokens. In every template that we know, they look like this.
_CONTROL_TOKEN = re.compile(r"<[^<>\s]{1,64}>|\[[^\[\]\s]{1,64}\]", re.ASCII)


@dataclass(frozen=True)
class ChatPrompt(Prompt):
    fields: dict[str, Any] = field(default_factory=dict, repr=False)
    """The part of a request's body from which llama-server renders these ids."""
    has_media: bool = False


def chat_prompt(
    endpoint: Endpoint, request: Request, history: History, geometry: Geometry, context: int
) -> ChatPrompt:
    media = [part for message in history.messages for part in message.find(Media)]
    for part in media:  # llama-server would fetch any address on the user's behalf.
        if (
            not str(part.source.get("url", "data:")).startswith("data:")
            or "://" in str(part.source.get("data"))[:16]
        ):
            raise Unsupported("messages", "media must be in the request, as a data: URL")
        if not all(text.isascii() for text in texts_in(part.source)):
            raise Unsupported("messages", "media must be encoded, as base64 is")
    messages = [message.for_template() for message in history.messages]
    require_tokenisable(texts_to_tokenise(messages), context, endpoint.tokenize)
    fields: dict[str, Any] = {"messages": _guarded(endpoint, messages)}
    if history.thinking is not None:
        given = request.options.get("chat_template_kwargs", {})
        fields["chat_template_kwargs"] = given | {"enable_thinking": history.thinking}
    text = endpoint.call("/apply-template", {**request.options, **fields})["prompt"]
    require_tokenisable([text], context, endpoint.tokenize)  # The template has added the tools.
    ids, spans = (
        _located(endpoint, text, fields["messages"]) if request.session else (endpoint.tokenize(text), [])
    )
    return ChatPrompt(ids, geometry, spans, fields, bool(media))


def _located(endpoint: Endpoint, text: str, messages: list[dict[str, Any]]) -> tuple[list[int], list[Span]]:
    """A token may hold part of a character, so the search runs over bytes, each spelt as one Latin-1 letter."""
    found = endpoint.call("/tokenize", {"content": text, "add_special": True, "with_pieces": True})["tokens"]
    pieces = [
        bytes(piece) if isinstance(piece := token["piece"], list) else piece.encode() for token in found
    ]
    contents = [words_of(message).encode().decode("latin-1") for message in messages]
    ends = list(itertools.accumulate(map(len, pieces)))
    return [token["id"] for token in found], locate(
        contents, b"".join(pieces).decode("latin-1"), ends, _CONTROL_TOKEN
    )


def _guarded(endpoint: Endpoint, messages: list[dict[str, Any]]) -> Any:
    """llama-server takes any text that spells a control token for one. An invisible space in it prevents that."""
    controls = set()
    # Its tokenizer's time grows with the square of the control tokens in one text.
    for window in set(windows([text for text in texts_to_tokenise(messages) if "<" in text or "[" in text])):
        plain = set(endpoint.call("/tokenize", {"content": window, "parse_special": False})["tokens"])
        parsed = endpoint.call("/tokenize", {"content": window, "with_pieces": True})["tokens"]
        pieces = (token["piece"] for token in parsed if token["id"] not in plain)
        controls |= {
            piece for piece in pieces if isinstance(piece, str) and len(piece) > 2 and piece[0] in "<["
        }

    def broken(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: broken(item) for key, item in value.items()}
        if isinstance(value, list):
            return [broken(item) for item in value]
        for control in sorted(controls) if isinstance(value, str) else ():
            value = value.replace(control, control[0] + _ZERO_WIDTH_SPACE + control[1:])
        return value

    return broken(messages) if controls else messages
