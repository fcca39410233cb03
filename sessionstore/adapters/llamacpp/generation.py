"""One reply from llama-server: restore a slot, pass its stream on as events, and hand its rows to the store."""

import contextlib
import logging
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sessionstore import Reason, StoreError
from sessionstore.adapters.llamacpp import chunks, media
from sessionstore.adapters.llamacpp.attempts import attempts, lent_position
from sessionstore.adapters.llamacpp.calling import Asking
from sessionstore.adapters.llamacpp.endpoint import Unreachable
from sessionstore.adapters.llamacpp.prompts import ChatPrompt
from sessionstore.adapters.llamacpp.slotfile import Contents
from sessionstore.adapters.llamacpp.slots import LlamaSlot, SlotApi, copied
from sessionstore.conversation import thinking
from sessionstore.conversation.calls import HERMES
from sessionstore.conversation.events import Delta, Emit, Prefill, TextDelta
from sessionstore.conversation.prompts import Prompt
from sessionstore.conversation.reading import ReplyParser
from sessionstore.runtime.generation import Generation, Rows
from sessionstore.runtime.requests import ContextFull, Finish, Request
from sessionstore.runtime.sampling import BANNING_BIAS
from sessionstore.store import pictures
from sessionstore.store.geometry import State
from sessionstore.store.results import no_checkpoint

if TYPE_CHECKING:
    from sessionstore.adapters.llamacpp.backend import LlamaBackend

log = logging.getLogger(__name__)

_NATIVE_ROUTE = "/completion"
_LONG_PREFILL_TOKENS = 256


class _TooLittleReused(Exception):
    """Another attempt will do better."""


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
        self._has_own_adapters = "lora" in request.options
        self._why_not_stored = prompt.why_not_stored if isinstance(prompt, ChatPrompt) else ""
        if self._has_own_adapters:
            self._why_not_stored = "the request chooses its own LoRA adapters"
        self._why_not_stored = self._why_not_stored or self._probed.why_no_cache
        self._store = None if self._why_not_stored else backend.store
        self._before_reply: dict[int, State] = {}
        # llama-server would find a stop string inside a thought too, and not every build says which one it met.
        self._own_stops = request.sampling.stops if isinstance(prompt, ChatPrompt) else ()
        asking = prompt.asking if isinstance(prompt, ChatPrompt) else Asking()
        self._parser = ReplyParser(self._own_stops, request.toolset, asking.form, is_parsed=asking.is_parsed)
        if asking.is_bare_call and self._parser.calls:
            self._parser.calls.push([TextDelta(HERMES.marker)])
        self._drops_newlines = isinstance(prompt, ChatPrompt) and prompt.may_follow_thought
        self._prefill_ms = 0.0
        self._least: int | None = None
        """The attempt's, until llama-server has said how much it reuses."""

    def run(self, slot: LlamaSlot, save_early: Callable[[Rows], None]) -> None:
        if self._backend.current() is not self._probed or self._probed.geometry != self.prompt.geometry:
            raise Unreachable("llama-server was restarted while the request waited; send it again")
        if self._has_own_adapters:
            slot.clear()
        self.warning = self._why_not_stored if self._backend.store or self._has_own_adapters else ""
        for attempt in attempts(slot, self._store, self.prompt, saves=self.request.save):
            self.reuse, self._least = attempt.reuse, attempt.least
            slot.ids = []  # What it holds is unknown until the reply has ended.
            with contextlib.suppress(_TooLittleReused):
                if self._prefill(slot, attempt.stops, save_early) and self._share_prompt(slot, save_early):
                    self._relay(slot)
                break
        if self._why_not_stored and not self.reuse.tokens:
            self.reuse = replace(self.reuse, detail=self._why_not_stored)
        if self._has_own_adapters:
            # A slot drops its rows when its adapters change, so they change back before the next restore.
            SlotApi(self._endpoint).compute(slot.number, self._endpoint.tokenize("."))
            slot.clear()
        elif self.finish_reason:
            slot.ids = list(self.ids)

    def _prefill(self, slot: LlamaSlot, stops: dict[int, bool], save_early: Callable[[Rows], None]) -> bool:
        """Compute the prompt up to the last stop. False if the request was cancelled."""
        for stop, is_checkpoint in stops.items():
            prompt: Any = self.prompt.ids[:stop]
            if isinstance(self.prompt, ChatPrompt) and self.prompt.media:
                marker = self._probed.facts.media_marker
                prompt = media.as_prompt(self._endpoint, marker, self.prompt.tokens[:stop], self.prompt.media)
            body = {"prompt": prompt, **self._endpoint.without_reply()}
            with contextlib.closing(self._chunks(_NATIVE_ROUTE, body, slot)) as stream:
                for chunk in stream:
                    self._prefill_ms += chunk.get("timings", {}).get("prompt_ms", 0)
                    if self.request.cancel.is_set():
                        return False
            if is_checkpoint:
                self._take_checkpoint(slot, save_early if stop < self.prompt.landmarks.before_reply else None)
        return True

    def _share_prompt(self, slot: LlamaSlot, save_early: Callable[[Rows], None]) -> bool:
        """Pause after a long prefill, and save it for the requests of other slots. False if it was cancelled."""
        ids, end = self.prompt.ids, len(self.prompt.ids) - 1
        has_use = self._store and self.request.save and self._probed.facts.slots > 1
        can_pause = not (self.prompt.geometry.checkpointed or pictures.end_of_pictures(ids))
        if not (has_use and can_pause and end - self.reuse.tokens >= _LONG_PREFILL_TOKENS):
            return True
        if not self._prefill(slot, {end: False}, save_early):
            return False
        if self.is_awaited or 2 * self.reuse.tokens < end:
            self._take_checkpoint(slot, save_early)
        return True

    def _take_checkpoint(self, slot: LlamaSlot, save_early: Callable[[Rows], None] | None) -> None:
        """Without `save_early`, it waits for the reply, so that no fsync delays the first token."""
        try:
            with slot.saved(self.prompt.ids, len(self.prompt.ids)) as found:
                if found and save_early:
                    save_early(self._rows_of(slot, found))
                elif found:
                    self._before_reply = {found.length: copied(found.checkpoint)}
        except (StoreError, OSError) as error:  # The save at the end of the turn reports what lasts.
            log.info("%s", error)
        slot.ids = []

    @contextlib.contextmanager
    def rows(self, slot: LlamaSlot) -> Iterator[Rows | None]:
        if self._store is None:
            yield None
            return
        most = len(self.ids) + (self.completion_tokens if self.finish_reason != "cancelled" else self._most)
        with slot.saved(self.prompt.ids, most) as found:
            self.ids = max(self.ids, slot.ids, key=len)
            yield self._rows_of(slot, found) if found else None

    def _rows_of(self, slot: LlamaSlot, found: Contents) -> Rows:
        assert self._store is not None
        if self._backend.current() is not self._probed:
            raise StoreError("llama-server's model or adapters changed during the reply")
        taken = {at: arrays for at, arrays in self._before_reply.items() if at < found.length}
        lent = lent_position(slot, self.prompt)
        if lent and self.reuse.tokens < lent < found.length and lent in found.own_checkpoints:
            taken[lent] = found.own_checkpoints[lent]
        if found.checkpoint:
            taken[found.length] = found.checkpoint
        stored = self._store.match(slot.geometry, slot.ids, user=slot.user, rows_only=True)
        # A checkpoint at the end of shared rows needs one row of the user's own.
        start = 0 if self.request.shared else max(0, stored - 1)
        return Rows(found.state(start), start, found.length, taken)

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

    def _chunks(
        self, path: str, body: dict[str, Any], slot: LlamaSlot
    ) -> Generator[dict[str, Any], None, None]:
        """The server can stop only between two batches, and sends a chunk after each. So that is when to hang up."""
        reuses = self._least is None or self.reuse.tokens > 0
        body |= {"id_slot": slot.number, "cache_prompt": reuses, "n_cache_reuse": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}, "return_progress": True}
        with contextlib.closing(self._endpoint.stream(path, body)) as stream:
            for chunk in stream:
                if progress := chunk.get("prompt_progress"):
                    self._count_reused(progress["cache"])
                    total = max(progress["total"], len(self.prompt.ids))
                    self.emit(Prefill(total, self.reuse.tokens, progress["processed"]))
                yield chunks.in_openai_form(chunk) if path == _NATIVE_ROUTE else chunk

    def _relay(self, slot: LlamaSlot) -> None:
        path = "/v1/chat/completions"
        if not isinstance(self.prompt, ChatPrompt):  # Beside a projector, OpenAI's route takes no ids.
            path = _NATIVE_ROUTE if self._probed.facts.modalities else "/v1/completions"
        with contextlib.closing(self._chunks(path, self._body(), slot)) as stream:
            for chunk in stream:
                if timings := chunk.get("timings"):
                    self._count_reused(timings.get("cache_n", self.reuse.tokens))
                    self.timings = self._with_earlier_requests(timings) if self._prefill_ms else timings
                    self.completion_tokens = timings.get("predicted_n", self.completion_tokens)
                if usage := chunk.get("usage"):
                    self.prompt_tokens, self.completion_tokens = (
                        usage["prompt_tokens"],
                        usage["completion_tokens"],
                    )
                for choice in chunk["choices"]:
                    self._take(choice)
                if self._parser.has_ended:
                    return None
                if self.request.cancel.is_set() and not self.finish_reason:
                    return self._pass_on([], "cancelled")
        if not self.finish_reason:
            raise Unreachable("llama-server ended the reply early")

    def _take(self, choice: dict[str, Any]) -> None:
        for logprob in chunks.logprobs(choice, self.request.logprobs):
            self.emit(logprob)
        self._pass_on(list(chunks.deltas(choice)), choice.get("finish_reason"))

    def _pass_on(self, deltas: list[Delta], reason: Finish | None) -> None:
        found = self._parser.push(list(map(self._trimmed, deltas)))
        self.stop_text = self._parser.stops.found
        if reason := "stop" if self._parser.has_ended else reason:
            found += self._parser.finish(is_whole=reason == "stop")
        for delta in found:
            self.emit(delta)
        if deltas or reason not in (None, "cancelled"):
            self.note_first_token()
        if reason not in (None, "cancelled"):
            self.finish_reason = "tool_calls" if reason == "stop" and self._parser.has_calls else reason

    def _trimmed(self, delta: Delta) -> Delta:
        if self._drops_newlines and isinstance(delta, TextDelta):
            delta = TextDelta(delta.text.lstrip("\n"))
            self._drops_newlines = not delta.text
        return delta

    def _count_reused(self, count: int) -> None:
        """An attempt's first report counts. Its later requests find the work of the earlier ones, which is no reuse."""
        reuse, least, self._least = self.reuse, self._least, None
        if least is not None and count < least:
            raise _TooLittleReused
        if least is not None or count < reuse.tokens:
            self.reuse = replace(reuse, tokens=count, source=reuse.source if count else "none")
        if count < reuse.tokens and self.prompt.geometry.checkpointed:
            self.reuse = replace(
                self.reuse, reason=Reason.NO_CHECKPOINT, detail=no_checkpoint(reuse.matched, count)
            )

    def _with_earlier_requests(self, timings: dict[str, Any]) -> dict[str, Any]:
        """llama-server has timed only the last piece of the prefill."""
        count = max(1, timings.get("cache_n", 0) + timings.get("prompt_n", 0) - self.reuse.tokens)
        spent = timings.get("prompt_ms", 0) + self._prefill_ms
        rates = {"prompt_per_token_ms": spent / count, "prompt_per_second": 1000 * count / max(spent, 1e-3)}
        return timings | {"cache_n": self.reuse.tokens, "prompt_n": count, "prompt_ms": spent} | rates

    def _body(self) -> dict[str, Any]:
        request, sampling = self.request, self.request.sampling
        names = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty")
        biases = [
            [token, False if bias <= BANNING_BIAS else bias] for token, bias in sampling.logit_bias.items()
        ]
        optional: dict[str, Any] = {
            "seed": sampling.seed,
            "logit_bias": biases or None,
            # Its field `logprobs` is refused beside tools in a stream.
            "n_probs": None if request.logprobs is None else max(1, request.logprobs),
            # A reply that we end gets no count otherwise.
            "timings_per_token": True if self._own_stops or self._parser.calls else None,
        }
        if not isinstance(self.prompt, ChatPrompt):
            optional |= {"prompt": self.prompt.ids, "json_schema": request.schema}
        return {
            "repeat_penalty": sampling.repetition_penalty,
            **request.options,
            **(self.prompt.fields if isinstance(self.prompt, ChatPrompt) else {}),
            **{name: getattr(sampling, name) for name in names},
            **{name: value for name, value in optional.items() if value is not None},
            "stop": () if self._own_stops else sampling.stops,
            "max_tokens": self._most,
            "n_predict": self._most,
        }
