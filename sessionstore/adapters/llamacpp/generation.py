"""One reply from llama-server: restore a slot, pass its stream on as events, and hand its rows to the store."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sessionstore import StoreError
from sessionstore.adapters.llamacpp.endpoint import Unreachable
from sessionstore.adapters.llamacpp.prompts import ChatPrompt
from sessionstore.adapters.llamacpp.slots import LlamaSlot, SlotApi
from sessionstore.chat import thinking
from sessionstore.chat.events import Delta, Emit, Prefill, TextDelta, ThinkingDelta, ToolCallDelta
from sessionstore.chat.generation import Generation, Rows
from sessionstore.chat.prompts import Prompt
from sessionstore.chat.requests import ContextFull, Request

if TYPE_CHECKING:
    from sessionstore.adapters.llamacpp.backend import LlamaBackend


class _SlotDropped(Exception):
    """llama-server has emptied the slot by itself, as it does to sleep or to make room for another."""


class LlamaGeneration(Generation[LlamaSlot]):
    def __init__(self, request: Request, prompt: Prompt, emit: Emit, backend: "LlamaBackend") -> None:
        super().__init__(request, prompt, emit)
        self._backend, self._endpoint, self._probed = backend, backend.endpoint, backend.probed
        # A reply that stays inside the context never makes the server shift its rows.
        room = backend.context - len(prompt.ids) - 1
        if room < 1:
            raise ContextFull(
                f"{len(prompt.ids):,} tokens, and a reply, do not fit the context of {backend.context:,}"
            )
        self._most = room if request.sampling.max_tokens is None else min(room, request.sampling.max_tokens)
        self._bypass = ""  # Why the ids do not describe the rows, so that the store must stay out of it.
        if "lora" in request.options:
            self._bypass = "the request chooses its own LoRA adapters"
        elif isinstance(prompt, ChatPrompt) and prompt.has_media:
            self._bypass = "the request holds media"

    def run(self, slot: LlamaSlot, save_early: Callable[[Rows], None]) -> None:
        if self._backend.current() is not self._probed or self._probed.geometry != self.prompt.geometry:
            raise Unreachable("llama-server was restarted while the request waited; send it again")
        if self._bypass:
            slot.clear()
        no_cache = self._bypass or self._probed.why_no_cache
        self.warning = no_cache if self._backend.store or self._bypass else ""
        for may_retry in (not no_cache, False):
            self.reuse = slot.restore(None if no_cache else self._backend.store, self.ids)
            if no_cache and not self.reuse.tokens:
                self.reuse = replace(self.reuse, detail=no_cache)
            slot.ids = []  # What it holds is unknown until the reply has ended.
            with contextlib.suppress(_SlotDropped):
                self._relay(slot, may_retry=may_retry)
                break
        if self._bypass:
            # A slot drops its rows when its adapters change, so they change back before the next restore.
            SlotApi(self._endpoint).compute(slot.number, self.ids[:1])
            slot.clear()
        elif self.finish_reason:
            slot.ids = list(self.ids)

    @contextlib.contextmanager
    def rows(self, slot: LlamaSlot) -> Iterator[Rows | None]:
        store = self._backend.store
        if store is None or slot.files is None or self._bypass:
            yield None
            return
        if self._backend.current() is not self._probed:
            raise StoreError("llama-server's model or adapters changed during the reply")
        most = len(self.ids) + (self.completion_tokens if self.finish_reason != "cancelled" else self._most)
        with slot.saved(self.prompt.ids, most) as found:
            if found is None:
                yield None
                return
            self.ids = max(self.ids, found.ids, key=len)
            start = 0 if self.request.shared else store.match(slot.geometry, found.ids, user=slot.user)
            yield Rows(found.state(start), start, len(found.ids))

    def transcript(self) -> tuple[list[int], dict[str, Any]]:
        """The slot has no row for the last token, and the stream has no ids. So that token is made from the text."""
        ids, reply = super().transcript()
        text, spelt = reply["content"], self._endpoint.detokenize(ids[len(self.prompt.ids) :])
        missing = ""
        if text not in spelt:
            missing = text[next(size for size in reversed(range(len(text))) if spelt.endswith(text[:size])) :]
        if self.finish_reason in ("stop", "tool_calls") and not self.request.sampling.stops:
            missing += self._probed.facts.end_token
        last = self._endpoint.tokenize(missing, add_special=False)
        return ids + last, reply | thinking.mark(text, begun=False)

    def _relay(self, slot: LlamaSlot, *, may_retry: bool) -> None:
        """The server can stop only between two batches, and sends a chunk after each. So that is when to hang up."""
        path = "/v1/chat/completions" if isinstance(self.prompt, ChatPrompt) else "/v1/completions"
        with contextlib.closing(self._endpoint.stream(path, self._body(slot))) as chunks:
            for chunk in chunks:
                if progress := chunk.get("prompt_progress"):
                    if may_retry and progress["cache"] < self.reuse.tokens:
                        raise _SlotDropped
                    self._count_reused(progress["cache"])
                    self.emit(Prefill(progress["total"], progress["cache"], progress["processed"]))
                if timings := chunk.get("timings"):
                    self.timings = timings
                    self._count_reused(timings.get("cache_n", self.reuse.tokens))
                if usage := chunk.get("usage"):
                    self.prompt_tokens, self.completion_tokens = (
                        usage["prompt_tokens"],
                        usage["completion_tokens"],
                    )
                for choice in chunk["choices"]:
                    for number, delta in enumerate(
                        _deltas(choice.get("delta", {"content": choice.get("text")}))
                    ):
                        self.emit(replace(delta, logprobs=choice.get("logprobs")) if number == 0 else delta)
                    if choice.get("finish_reason"):
                        self.finish_reason = choice["finish_reason"]
                        self.note_first_token()
                if self.request.cancel.is_set() and not self.finish_reason:
                    return
        if not self.finish_reason:
            raise Unreachable("llama-server ended the reply early")

    def _count_reused(self, tokens: int) -> None:
        self.reuse = replace(self.reuse, tokens=tokens, source=self.reuse.source if tokens else "none")

    def _body(self, slot: LlamaSlot) -> dict[str, Any]:
        sampling = self.request.sampling
        names = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty")
        return {
            "repeat_penalty": sampling.repetition_penalty,
            **self.request.options,
            **(self.prompt.fields if isinstance(self.prompt, ChatPrompt) else {"prompt": self.prompt.ids}),
            **{name: getattr(sampling, name) for name in names},
            **({} if sampling.seed is None else {"seed": sampling.seed}),
            "stop": sampling.stops,
            "max_tokens": self._most,
            "n_predict": self._most,
            "id_slot": slot.number,
            "cache_prompt": self.reuse.tokens > 0,
            "n_cache_reuse": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_progress": True,
        }


def _deltas(fields: dict[str, Any]) -> Iterator[Delta]:
    if thought := fields.get("reasoning_content"):
        yield ThinkingDelta(thought)
    if text := fields.get("content"):
        yield TextDelta(text)
    for call in fields.get("tool_calls") or ():
        function = call.get("function", {})
        yield ToolCallDelta(
            function.get("arguments", ""), call["index"], call.get("id", ""), function.get("name", "")
        )
