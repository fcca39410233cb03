"""One reply from llama-server: restore a slot, pass its stream on as events, and hand its rows to the store."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sessionstore import Reason, StoreError
from sessionstore.adapters.llamacpp import chunks, media
from sessionstore.adapters.llamacpp.calling import Asking
from sessionstore.adapters.llamacpp.endpoint import Unreachable
from sessionstore.adapters.llamacpp.prefill import Plan, Planner, Stop, lent_position
from sessionstore.adapters.llamacpp.prompts import ChatPrompt
from sessionstore.adapters.llamacpp.slotfile import Contents
from sessionstore.adapters.llamacpp.slots import LlamaSlot, SlotApi, copied
from sessionstore.conversation import thinking
from sessionstore.conversation.calls import HERMES
from sessionstore.conversation.events import Delta, Emit, Prefill, TextDelta
from sessionstore.conversation.prompts import Prompt
from sessionstore.conversation.reply_parser import ReplyParser
from sessionstore.errors import ContextFull
from sessionstore.runtime.backend import Generation, SlotState
from sessionstore.runtime.misses import Reuse
from sessionstore.runtime.requests import BANNING_BIAS, Finish, Request
from sessionstore.store.geometry import State
from sessionstore.store.results import no_checkpoint

if TYPE_CHECKING:
    from sessionstore.adapters.llamacpp.backend import LlamaBackend

log = logging.getLogger(__name__)

_NATIVE_ROUTE = "/completion"
_STREAMED = {
    "stream": True,
    "stream_options": {"include_usage": True},
    "return_progress": True,
    "n_cache_reuse": 0,
}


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

    def run(self, slot: LlamaSlot, save_early: Callable[[SlotState], None]) -> None:
        if not self._backend.still_runs(self._probed) or self._probed.geometry != self.prompt.geometry:
            raise Unreachable("llama-server was restarted while the request waited; send it again")
        if self._has_own_adapters:
            slot.clear()
        self.warning = self._why_not_stored if self._backend.store or self._has_own_adapters else ""
        planner = Planner(
            slot, self._store, self.prompt, saves=self.request.save, slots=self._probed.facts.slots
        )
        for start in planner.starts:
            if self._generate(slot, planner.prepare(start), save_early):
                break
        if self._why_not_stored and not self.reuse.tokens:
            self.reuse = replace(self.reuse, detail=self._why_not_stored)
        if self._has_own_adapters:
            # A slot drops its rows when its adapters change, so they change back before the next restore.
            SlotApi(self._endpoint).compute(slot.number, self._endpoint.tokenize("."))
            slot.clear()
        elif self.finish_reason:
            slot.ids = list(self.ids)

    def _generate(self, slot: LlamaSlot, plan: Plan, save_early: Callable[[SlotState], None]) -> bool:
        """Ask for the prompt up to each stop, and then for the reply. False if llama-server reuses too little.

        It can stop only between two batches, and sends a chunk after each. So that is when to hang up.
        """
        self.reuse, has_reported = plan.reuse, False
        slot.lose_track()
        for position, stop in [*plan.stops.items(), (0, None)]:
            path, body = self._prefill_request(position) if stop else self._reply_request()
            body |= _STREAMED | {
                "id_slot": slot.number,
                "cache_prompt": has_reported or self.reuse.tokens > 0,
            }
            with contextlib.closing(self._endpoint.stream(path, body)) as stream:
                for chunk in stream:
                    progress, timings = chunk.get("prompt_progress"), chunk.get("timings", {})
                    reused = progress["cache"] if progress else timings.get("cache_n")
                    # The later requests find the work of the earlier ones, which is no reuse.
                    if reused is not None and (not has_reported or reused < self.reuse.tokens):
                        if not has_reported and reused < plan.least:
                            return False
                        self.reuse, has_reported = self._corrected_reuse(reused), True
                    if progress:
                        total = max(progress["total"], len(self.prompt.ids))
                        self.emit(Prefill(total, self.reuse.tokens, progress["processed"]))
                    if stop:
                        self._prefill_ms += timings.get("prompt_ms", 0)
                    else:
                        self._take(chunks.in_openai_form(chunk) if path == _NATIVE_ROUTE else chunk)
                    if self._parser.has_ended:
                        return True
                    if self.request.cancel.is_set() and not self.finish_reason:
                        if not stop:
                            self._pass_on([], "cancelled")
                        return True
            if stop is Stop.CHECKPOINT:
                self._take_checkpoint(
                    slot, save_early if position < self.prompt.landmarks.before_reply else None
                )
            elif stop is Stop.SHARE and (
                2 * self.reuse.tokens < position or self._backend.slots.is_awaited(self)
            ):
                self._take_checkpoint(slot, save_early)
        if not self.finish_reason:
            raise Unreachable("llama-server ended the reply early")
        return True

    def _take_checkpoint(self, slot: LlamaSlot, save_early: Callable[[SlotState], None] | None) -> None:
        """Without `save_early`, it waits for the reply, so that no fsync delays the first token."""
        try:
            with slot.saved(self.prompt.ids, len(self.prompt.ids)) as found:
                if found and save_early:
                    save_early(self._rows_of(slot, found))
                elif found:
                    self._before_reply = {found.length: copied(found.checkpoint)}
        except (StoreError, OSError) as error:  # The save at the end of the turn reports what lasts.
            log.info("%s", error)
        slot.lose_track()

    @contextlib.contextmanager
    def rows(self, slot: LlamaSlot) -> Iterator[SlotState | None]:
        if self._store is None:
            yield None
            return
        most = len(self.ids) + (self.completion_tokens if self.finish_reason != "cancelled" else self._most)
        with slot.saved(self.prompt.ids, most) as found:
            self.ids = max(self.ids, slot.ids, key=len)
            yield self._rows_of(slot, found) if found else None

    def _rows_of(self, slot: LlamaSlot, found: Contents) -> SlotState:
        assert self._store is not None
        if not self._backend.still_runs(self._probed):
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
        return SlotState(found.state(start), start, found.length, taken)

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

    def _take(self, chunk: dict[str, Any]) -> None:
        if timings := chunk.get("timings"):
            self.timings = self._with_earlier_requests(timings) if self._prefill_ms else timings
            if "prompt_progress" not in chunk:  # Some builds count one token before there is any.
                self.completion_tokens = timings.get("predicted_n", self.completion_tokens)
            self.drafted_tokens, self.accepted_tokens = (
                timings.get("draft_n", 0),
                timings.get("draft_n_accepted", 0),
            )
        if usage := chunk.get("usage"):
            self.prompt_tokens, self.completion_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        for choice in chunk["choices"]:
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

    def _corrected_reuse(self, count: int) -> Reuse:
        reuse = replace(self.reuse, tokens=count, source=self.reuse.source if count else "none")
        if count < self.reuse.tokens and self.prompt.geometry.checkpointed:
            return replace(reuse, reason=Reason.NO_CHECKPOINT, detail=no_checkpoint(reuse.matched, count))
        return reuse

    def _with_earlier_requests(self, timings: dict[str, Any]) -> dict[str, Any]:
        """llama-server has timed only the last piece of the prefill."""
        count = max(1, timings.get("cache_n", 0) + timings.get("prompt_n", 0) - self.reuse.tokens)
        spent = timings.get("prompt_ms", 0) + self._prefill_ms
        rates = {"prompt_per_token_ms": spent / count, "prompt_per_second": 1000 * count / max(spent, 1e-3)}
        return timings | {"cache_n": self.reuse.tokens, "prompt_n": count, "prompt_ms": spent} | rates

    def _prefill_request(self, stop: int) -> tuple[str, dict[str, Any]]:
        prompt: Any = self.prompt.ids[:stop]
        if isinstance(self.prompt, ChatPrompt) and self.prompt.media:
            marker = self._probed.facts.media_marker
            prompt = media.as_prompt(self._endpoint, marker, self.prompt.tokens[:stop], self.prompt.media)
        return _NATIVE_ROUTE, {"prompt": prompt, **self._endpoint.without_reply()}

    def _reply_request(self) -> tuple[str, dict[str, Any]]:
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
            "timings_per_token": True,  # A reply that is stopped gets no count otherwise.
        }
        path = "/v1/chat/completions"
        if not isinstance(self.prompt, ChatPrompt):  # Beside a projector, OpenAI's route takes no ids.
            path = _NATIVE_ROUTE if self._probed.facts.modalities else "/v1/completions"
            optional |= {"prompt": self.prompt.ids, "json_schema": request.schema}
        return path, {
            "repeat_penalty": sampling.repetition_penalty,
            **request.options,
            **(self.prompt.fields if isinstance(self.prompt, ChatPrompt) else {}),
            **{name: getattr(sampling, name) for name in names},
            **{name: value for name, value in optional.items() if value is not None},
            "stop": () if self._own_stops else sampling.stops,
            "max_tokens": self._most,
            "n_predict": self._most,
        }
