"""Turn one of our requests into llama-server's. What we do not know passes through."""

from dataclasses import dataclass
from typing import Any

from sessionstore import InvalidInput, Session, Store, tokens
from sessionstore.adapters.llamacpp import prompts
from sessionstore.adapters.llamacpp.endpoint import Endpoint
from sessionstore.engine import ContextFull
from sessionstore.results import Message
from sessionstore.server.errors import unsupported
from sessionstore.server.llamacpp import sessions
from sessionstore.server.turn import Turn

# Ours alone, or ways around the slot and the limit that we choose.
_WITHHELD = {
    "save",
    "content",
    "system",
    "keep",
    "revision",
    "user",
    "model",
    "prompt",
    "messages",
    "n_predict",
    "max_completion_tokens",
}


@dataclass(frozen=True)
class LlamaRequest:
    path: str
    body: dict[str, Any]
    ids: list[int]
    bypass: str
    """Why the ids do not describe its rows, so that the store must stay out of it; empty if they do."""
    messages: list[Message]
    session: Session | None


def prepare(endpoint: Endpoint, store: Store | None, turn: Turn, context: int) -> LlamaRequest:
    body = {name: value for name, value in turn.fields.items() if name not in _WITHHELD}
    body |= {name: getattr(turn.sampling, name) for name in ("temperature", "top_p")}
    body |= {
        "stream": True,
        "stream_options": {"include_usage": True},
        "return_progress": True,
        "n_cache_reuse": 0,
    }
    bypass = "the request chooses its own LoRA adapters" if "lora" in body else ""
    session, messages = sessions.history(store, turn)
    if turn.prompt is None:
        thinking = session.metadata.get("thinking") if session and turn.thinking is None else turn.thinking
        if thinking is not None:
            body["chat_template_kwargs"] = body.get("chat_template_kwargs", {}) | {
                "enable_thinking": thinking
            }
        if media := _media(messages):
            _refuse_remote(media)
            bypass = "the request holds media"
        sent = [
            {key: value for key, value in message.items() if key not in ("end", "cache")}
            for message in messages
        ]
        body["messages"] = prompts.guarded(endpoint, sent)
        ids = prompts.chat_ids(endpoint, body)
    else:
        text_or_ids = turn.prompt
        ids = body["prompt"] = (
            prompts.tokenize(endpoint, text_or_ids)
            if isinstance(text_or_ids, str)
            else tokens.unpack(tokens.pack(text_or_ids))
        )
    if not ids:
        raise InvalidInput("the prompt is empty; give at least one token")
    # A reply that stays inside the context never makes the server shift its rows.
    room = context - len(ids) - 1
    if room < 1:
        raise ContextFull(f"{len(ids):,} tokens, and a reply, do not fit the context of {context:,}")
    body["max_tokens"] = room if turn.sampling.max_tokens is None else min(room, turn.sampling.max_tokens)
    path = "/v1/chat/completions" if turn.prompt is None else "/v1/completions"
    return LlamaRequest(path, body, ids, bypass, messages, session)


def _media(messages: list[Message]) -> list[dict[str, Any]]:
    return [
        part
        for m in messages
        if isinstance(m.get("content"), list)
        for part in m["content"]
        if part.get("type") != "text"
    ]


def _refuse_remote(media: list[dict[str, Any]]) -> None:
    """llama-server would fetch any address on the user's behalf."""
    for source in (value for part in media for value in part.values() if isinstance(value, dict)):
        if (
            not str(source.get("url", "data:")).startswith("data:")
            or "://" in str(source.get("data", ""))[:16]
        ):
            raise unsupported("messages", "media must be in the request, as a data: URL")
