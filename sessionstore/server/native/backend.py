"""The back end that runs the bundled engine."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sessionstore import Geometry, InvalidInput, StoreError
from sessionstore.common.units import format_size
from sessionstore.engine import Chat, ContextFull, Engine, Sampling, Watcher
from sessionstore.engine.conversation import Conversation, capacity_for
from sessionstore.engine.generation import Generation
from sessionstore.results import DEFAULT_USER, Message
from sessionstore.server import thoughts
from sessionstore.server.errors import unsupported
from sessionstore.server.native.residents import Resident, Residents
from sessionstore.server.native.scheduler import Scheduler
from sessionstore.server.seating import Seating
from sessionstore.server.turn import Accepted, Delta, Footprint, Outcome, Turn

_SHORTEST_CONTEXT = 64
_CHARS_IN_A_TOKEN_AT_MOST = 64

# Fields that would change the reply, each with the values that do not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "json_schema": (),
    "grammar": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "echo": (False,),
    "suffix": ("",),
    "top_k": (0, -1),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "repeat_penalty": (1,),
}


@dataclass(frozen=True)
class _Prompt:
    ids: list[int]
    geometry: Geometry
    chat: Chat | None = None
    messages: list[Message] | None = None


class NativeBackend:
    def __init__(self, engine: Engine, memory: int | None) -> None:
        self._engine = engine
        self.geometry = engine.geometry
        self.name = engine.geometry.label
        engine.template  # noqa: B018 - a model that cannot chat is refused now, not at the first request
        row_bytes = self.geometry.bytes_per_token
        self._budget_rows = (
            max(engine.context, engine.state_memory // row_bytes) if memory is None else memory // row_bytes
        )
        if self._budget_rows < min(_SHORTEST_CONTEXT, engine.context):
            raise InvalidInput(
                f"--memory must be at least {format_size(_SHORTEST_CONTEXT * row_bytes)} for this model"
            )
        self.context = engine.context = min(engine.context, self._budget_rows)
        self._residents = Residents(engine.store, self._budget_rows)
        self._seating: Seating[Resident] = Seating(self._residents.give_back)
        self._scheduler = Scheduler(engine.model)

    async def run(self, turn: Turn) -> Outcome:
        _refuse_unsupported(turn)
        prompt = await asyncio.to_thread(self._prompt, turn)
        turn.footprint = Footprint(
            prompt.geometry, prompt.ids, had_session=bool(prompt.chat and prompt.chat.revision)
        )
        turn.emit(Accepted())
        say = self._speaker(turn, prompt.ids)
        generation: Generation | None = None
        # A reply that outgrows its memory is saved, and queues again for more.
        while True:
            await self.forget_erased()
            ids = generation.ids if generation else prompt.ids
            take = partial(
                self._residents.take,
                turn.user,
                prompt.geometry,
                ids,
                min(capacity_for(len(ids)), self.context),
            )
            async with self._seating.seat(turn, take) as resident:
                if resident:
                    generation = await asyncio.to_thread(self._resume, turn, prompt, resident, generation)
                    await self._scheduler.drive(turn, generation, say)
                elif generation:  # its state is saved, and its memory may be another turn's by now
                    generation.conversation = Conversation(prompt.geometry, turn.user, self._engine.store)
                else:
                    return Outcome.never_ran(len(ids))
                if generation.finish_reason or turn.cancelled.is_set():
                    say("" if generation.finish_reason else generation.finish("cancelled"), final=True)
                    return await asyncio.to_thread(self._save, turn, prompt, generation)
                await asyncio.to_thread(generation.conversation.save, generation.ids)

    async def prompt_ids(self, messages: list[Message]) -> list[int]:
        return self._engine.template.prompt(messages).ids

    async def share(self, ids: list[int], on_prefill: Callable[[int, int], object]) -> None:
        engine = self._engine
        assert engine.store is not None
        conversation = Conversation(self.geometry, DEFAULT_USER, None)
        engine.run(engine.begin(conversation, ids, Sampling(max_tokens=0)), Watcher(on_prefill=on_prefill))
        engine.store.save(self.geometry, ids, conversation.state, shared=True)

    async def forget_erased(self) -> None:
        with contextlib.suppress(StoreError):  # a failing store slows replies down; it does not stop them
            self._residents.forget_erased()

    async def health(self) -> dict[str, Any]:
        row_bytes = self.geometry.bytes_per_token
        memory = {
            "conversations": len(self._residents),
            "bytes": self._residents.rows * row_bytes,
            "limit": self._budget_rows * row_bytes,
        }
        return {
            "backend": "engine",
            "caching": self._engine.store is not None,
            "kernels": self._engine.model.kernels.version,
            "memory": memory,
        }

    def close(self) -> None:
        self._scheduler.close()

    def _prompt(self, turn: Turn) -> _Prompt:
        engine, subject = self._engine, turn.session or turn.messages or turn.prompt
        longest = _CHARS_IN_A_TOKEN_AT_MOST * max(self.context, 1024)
        if len(str(subject)) > longest:  # spares tokenising megabytes
            raise ContextFull(f"the prompt is far longer than the context of {self.context:,} tokens")
        if turn.session:
            chat = Chat(engine, turn.session.name, user=turn.user, thinking=turn.thinking)
            chat.messages = turn.session.history(chat.messages, chat.revision)
            messages, ids = chat.prepare(turn.session.content, turn.sampling)
            return _Prompt(ids, chat.geometry, chat, messages)
        if turn.messages is not None:
            ids = engine.template.prompt(turn.messages, thinking=turn.thinking).ids
        elif isinstance(turn.prompt, str):
            ids = engine.tokenizer.encode(turn.prompt, add_special_tokens=True)
        else:
            ids = turn.prompt or []
        return _Prompt(engine.check_prompt(ids), self.geometry)

    def _opens_thought(self, ids: list[int]) -> bool:
        return self._engine.tokenizer.decode(ids[-4:]).rstrip().endswith(thoughts.OPEN)

    def _speaker(self, turn: Turn, ids: list[int]) -> Callable[..., None]:
        tokenizer = self._engine.tokenizer
        thinks = turn.prompt is None and tokenizer.id_of(thoughts.CLOSE) is not None
        splitter = thoughts.ThoughtSplitter(begun=self._opens_thought(ids))

        def say(text: str, *, final: bool = False) -> None:
            fields = splitter.push(text, final=final) if thinks else {"content": text}
            if any(fields.values()):
                turn.emit(Delta(fields))

        return say

    def _resume(
        self, turn: Turn, prompt: _Prompt, resident: Resident, generation: Generation | None
    ) -> Generation:
        conversation = resident.conversation
        conversation.saves = turn.save
        conversation.grow_to(resident.rows)
        if generation is None:
            return self._engine.begin(conversation, prompt.ids, turn.sampling)
        generation.move_to(conversation)
        return generation

    def _save(self, turn: Turn, prompt: _Prompt, generation: Generation) -> Outcome:
        result = generation.result()
        if prompt.chat and prompt.messages and turn.is_allowed():
            notes: Message = {"cache": turn.cache_report(result.prompt_tokens, result.reuse)}
            notes |= thoughts.mark(result.text, begun=self._opens_thought(prompt.ids))
            warning = prompt.chat.record(prompt.messages, generation, notes).warning
        else:
            _, warning = generation.conversation.save(generation.ids)
        return Outcome(result.finish_reason, result.prompt_tokens, len(result.tokens), result.reuse, warning)


def _refuse_unsupported(turn: Turn) -> None:
    why = "the bundled engine cannot honour it; llama.cpp as the back end may"
    for name, neutral in _UNSUPPORTED.items():
        if name in turn.fields and turn.fields[name] not in neutral:
            raise unsupported(name, why)
    if set(turn.fields.get("chat_template_kwargs", ())) - {"enable_thinking", "thinking"}:
        raise unsupported("chat_template_kwargs", "beyond enable_thinking, " + why)
    if any(message["role"] == "tool" or message.get("tool_calls") for message in turn.messages or []):
        raise unsupported("messages", "with tool calls, " + why)
