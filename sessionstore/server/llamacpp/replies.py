"""Pass llama-server's stream on to a turn."""

import json
from dataclasses import dataclass, field
from typing import Any

import httpx

from sessionstore.adapters.llamacpp.endpoint import Rejected, Unreachable, answer_of, reaching
from sessionstore.server.turn import Delta, Prefill, Turn, merge


@dataclass
class Reply:
    message: dict[str, Any] = field(default_factory=lambda: {"content": ""})
    finish_reason: str = "cancelled"
    last: dict[str, Any] = field(default_factory=dict)
    """The latest usage, timings and progress."""

    async def relay(self, client: httpx.AsyncClient, url: str, body: dict[str, Any], turn: Turn) -> None:
        with reaching(url):
            async with client.stream("POST", url, json=body) as response:
                if response.is_error:
                    await response.aread()
                    answer_of(response)
                pending = b""
                async for data in response.aiter_bytes():  # aiter_lines would also split at a reply's U+2028
                    *lines, pending = (pending + data).split(b"\n")
                    for line in lines:
                        if line.startswith((b"data: {", b"error: {")):
                            self._take(json.loads(line.partition(b" ")[2].decode(errors="replace")), turn)
        if self.finish_reason == "cancelled":
            raise Unreachable("llama-server ended the reply early")

    def _take(self, chunk: dict[str, Any], turn: Turn) -> None:
        if "choices" not in chunk:
            raise Rejected(chunk.get("error", chunk).get("code", 500), chunk)
        self.last |= {
            name: chunk[name] for name in ("usage", "timings", "prompt_progress") if chunk.get(name)
        }
        if progress := chunk.get("prompt_progress"):
            turn.emit(Prefill(progress["total"], progress["cache"], progress["processed"]))
        for choice in chunk["choices"]:
            delta = choice.get("delta", {"content": choice.get("text")})
            if fields := {name: value for name, value in delta.items() if value and name != "role"}:
                merge(self.message, fields)
                turn.emit(Delta(fields, choice.get("logprobs")))
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
