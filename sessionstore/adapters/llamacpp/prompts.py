"""Get a request's ids from llama-server, with users' text kept as text."""

from collections.abc import Callable
from typing import Any

from sessionstore.adapters.llamacpp.endpoint import Endpoint

_ZERO_WIDTH_SPACE = "\u200b"


def tokenize(endpoint: Endpoint, text: str) -> list[int]:
    ids: list[int] = endpoint.call("/tokenize", {"content": text, "add_special": True})["tokens"]
    return ids


def chat_ids(endpoint: Endpoint, body: dict[str, Any]) -> list[int]:
    return tokenize(endpoint, endpoint.call("/apply-template", body)["prompt"])


def guarded(endpoint: Endpoint, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """llama-server takes any text that spells a control token for one. An invisible space in it prevents that."""
    texts: list[str] = []
    joined_parts = [_with_parts_joined(message) for message in messages]
    _map_texts(joined_parts, lambda text: texts.append(text))
    suspects = "\n".join(text for text in texts if "<" in text or "[" in text)
    if not suspects:
        return joined_parts
    parsed, plain = (
        endpoint.call("/tokenize", {"content": suspects, "parse_special": special, "with_pieces": True})[
            "tokens"
        ]
        for special in (True, False)
    )
    ordinary = {token["id"] for token in plain}
    pieces = [token["piece"] for token in parsed if token["id"] not in ordinary]
    controls = sorted(
        {piece for piece in pieces if isinstance(piece, str) and len(piece) > 2 and piece[0] in "<["}
    )

    def broken(text: str) -> str:
        for control in controls:
            text = text.replace(control, control[0] + _ZERO_WIDTH_SPACE + control[1:])
        return text

    safe: list[dict[str, Any]] = _map_texts(joined_parts, broken)
    return safe


def _with_parts_joined(message: dict[str, Any]) -> dict[str, Any]:
    """So that a control token cannot be spelt across two parts."""
    parts = message.get("content")
    if isinstance(parts, list) and all(
        part.get("type") == "text" and isinstance(part.get("text"), str) for part in parts
    ):
        return message | {"content": "".join(part["text"] for part in parts)}
    return message


def _map_texts(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
