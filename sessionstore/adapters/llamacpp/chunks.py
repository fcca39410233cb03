"""Translate the chunks of llama-server's streams."""

from collections.abc import Iterator
from typing import Any

from sessionstore.conversation.events import Delta, Logprob, TextDelta, ThinkingDelta, ToolCallDelta


def in_openai_form(chunk: dict[str, Any]) -> dict[str, Any]:
    """For a chunk of its native route."""
    choice = {"text": chunk.get("content")}
    if listed := chunk.get("completion_probabilities"):
        choice["logprobs"] = {"content": listed}
    if chunk.get("stop"):
        choice["finish_reason"] = "length" if chunk["stop_type"] == "limit" else "stop"
        chunk["usage"] = {
            "prompt_tokens": chunk["tokens_evaluated"],
            "completion_tokens": chunk["tokens_predicted"],
        }
    return chunk | {"choices": [choice]}


def deltas(choice: dict[str, Any]) -> Iterator[Delta]:
    fields = choice.get("delta", {"content": choice.get("text")})
    if thought := fields.get("reasoning_content"):
        yield ThinkingDelta(thought)
    if text := fields.get("content"):
        yield TextDelta(text)
    for call in fields.get("tool_calls") or ():
        function = call.get("function", {})
        yield ToolCallDelta(
            function.get("arguments", ""), call["index"], call.get("id", ""), function.get("name", "")
        )


def logprobs(choice: dict[str, Any], rivals: int | None) -> list[Logprob]:
    """With `rivals` of the likeliest tokens for each, or all that it lists."""

    def read(entry: dict[str, Any]) -> Logprob:
        likeliest = tuple(map(read, entry.get("top_logprobs", [])[:rivals]))
        others: dict[str, Any] = {name: entry[name] for name in ("prob", "top_probs") if name in entry}
        return Logprob(entry["id"], bytes(entry["bytes"]), entry.get("logprob"), likeliest, others)

    return list(map(read, (choice.get("logprobs") or {}).get("content") or ()))
