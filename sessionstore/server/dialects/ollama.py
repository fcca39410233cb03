"""Ollama's chat and generate: the shapes of their requests, answers and errors."""

import contextlib
import datetime
import json
import math
import re
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import xxhash
from pydantic import Field

from sessionstore import InvalidInput
from sessionstore.conversation.events import Event, Logprob, TextDelta, ThinkingDelta
from sessionstore.conversation.messages import Media, Message, Part, Text, Thinking, ToolCall, ToolResult
from sessionstore.conversation.tools import Schema, Toolset, checked_schema, spelt
from sessionstore.errors import Unsupported
from sessionstore.runtime.requests import Reply, Request, Sampling
from sessionstore.server.bodies import MAX_MESSAGES, Body
from sessionstore.server.dialects import openai_forms
from sessionstore.server.errors import Refusal
from sessionstore.server.replies import Dialect, cache_object
from sessionstore.server.services import Services

PATH = "/api/"
VERSION = "0.24.0"
"""Of the Ollama whose API this is. Clients choose their requests by it."""

_USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = re.compile(r"(\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h)")
_MAX_CONTEXT_BYTES = 250_000
_Listed = Field(max_length=MAX_MESSAGES, fail_fast=True)


class Options(Body):
    """The others, such as num_ctx, are the operator's to set, or have no effect in Ollama either."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: float | None = None
    min_p: float | None = None
    seed: float | int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    num_predict: float | None = None
    stop: list[str] | str | None = None

    def sampling(self, services: Services) -> Sampling:
        """Ollama takes a float for a whole number, and a negative one for none."""
        given = self.model_dump(exclude={"repeat_penalty", "num_predict"})
        given |= {"repetition_penalty": self.repeat_penalty or None, "max_tokens": self.num_predict or None}
        for name in ("top_k", "seed", "max_tokens"):
            if given[name] is not None:
                given[name] = int(given[name]) if given[name] >= 0 else 0 if name == "top_k" else None
        return services.sampling(_USUAL_SAMPLING, **given)


class Named(Body):
    model: str | None = None
    name: str | None = None
    """An older word for it."""
    keep_alive: Any = None

    def model_post_init(self, _: Any) -> None:
        self.model = self.model or self.name

    @property
    def keep_seconds(self) -> float | None:
        """Seconds, or a duration such as 1h30m. A negative one means for ever."""
        given = self.keep_alive
        if isinstance(given, str) and (text := given.strip().lower()):
            spans = _SPAN.findall(unsigned := text.lstrip("+-")[:64])
            if "".join(map("".join, spans)) == unsigned and spans:
                given = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in spans) * (
                    -1 if text[0] == "-" else 1
                )
            elif re.fullmatch(r"[+-]?\d{1,18}(\.\d*)?", text):
                given = float(text)
        if given in (None, ""):
            return None
        if type(given) not in (int, float):
            raise InvalidInput(f"keep_alive must be seconds, or a duration such as 5m, not {given!r:.40}")
        return math.inf if not 0 <= given < 2**63 else float(given)


class _Asked(Named):
    stream: bool = True
    options: Options = Options()
    format: Any = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    save: bool = True

    def request(self, services: Services, user: str, **own: Any) -> Request:
        return Request(
            sampling=self.options.sampling(services),
            user=user,
            thinking=None if self.think is None else bool(self.think),
            template_variables={"reasoning_effort": self.think} if isinstance(self.think, str) else {},
            truncates=self.truncate,
            policy=services.policy,
            schema=self._schema(),
            logprobs=self.top_logprobs if self.logprobs else None,
            save=self.save,
            **own,
        )

    def _schema(self) -> Schema | None:
        if self.format in (None, ""):
            return None
        if self.format != "json" and not isinstance(self.format, dict):
            raise InvalidInput(f'format must be "json" or a JSON schema, not {self.format!r:.40}')
        return checked_schema(self.format) if self.format != "json" and self.format else {"type": "object"}


class _Function(Body):
    name: str
    arguments: dict[str, Any] | None = None


class _Call(Body):
    id: str | None = None
    function: _Function


class _Said(Body):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class Chat(_Asked):
    messages: Annotated[list[_Said], _Listed] = []
    tools: Any = []


class Generate(_Asked):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: list[str] = []
    context: list[int] = []


def read_chat(services: Services, user: str, asked: Chat) -> tuple[Request, Dialect]:
    messages = _messages(asked.messages)
    request = asked.request(
        services,
        user,
        messages=messages,
        toolset=Toolset.from_json(asked.tools),
        continues_reply=messages[-1].role == "assistant" and not messages[-1].find(ToolCall),
    )
    return request, _Answer(asked, request, name_in(services, asked))


def read_generate(services: Services, user: str, asked: Generate) -> tuple[Request, Dialect]:
    if asked.template:
        raise Unsupported("template", "the model's own is used; send a finished prompt with raw: true")
    if asked.raw or asked.suffix:
        for name in filter(lambda name: getattr(asked, name), ("images", "context", *["system"] * asked.raw)):
            raise Unsupported(name, "a raw prompt, or one with a suffix, has no place for it")
        request = asked.request(services, user, prompt=asked.prompt, suffix=asked.suffix or None)
        return request, _Answer(asked, request, name_in(services, asked))
    earlier = _from_context(asked.context)
    if asked.system:
        earlier = [["system", asked.system], *(said for said in earlier if said[0] != "system")]
    last = Message("user", (*map(_picture, asked.images), Text(asked.prompt)))
    request = asked.request(services, user, messages=[*(Message.of(*said) for said in earlier), last])
    return request, _Answer(asked, request, name_in(services, asked), [*earlier, ["user", asked.prompt]])


def _as_context(said: list[list[str]]) -> list[int]:
    """The oldest turns go once the client could not send them back."""
    system = said[: said[0][0] == "system"]
    kept = said[len(system) :]
    while True:
        spelling = json.dumps([*system, *kept], ensure_ascii=False).encode(errors="replace")
        if len(spelling) <= _MAX_CONTEXT_BYTES or not kept:
            return list(spelling)
        kept = kept[2 * (len(kept) // 8 + 1) :]


def _is_said(said: object) -> bool:
    match said:
        case ["system" | "user" | "assistant", str(text)]:
            return not re.search("[\ud800-\udfff]", text)
    return False


def _from_context(context: list[int]) -> list[list[str]]:
    """To a client, a context is only numbers to send back. Ours spell the conversation, so they outlive the model."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(bytes(context).decode() or "[]"):
            case list(earlier) if all(map(_is_said, earlier)):
                return earlier
    raise InvalidInput("context must be the one that an earlier answer of this server gave")


def _messages(listed: Sequence[_Said]) -> list[Message]:
    """A call may come without an id, and a result without an id or a name. Results then answer the calls in order."""
    messages: list[Message] = []
    unanswered: list[ToolCall] = []
    for said in listed:
        role, text, pictures = (
            said.role.strip().lower(),
            said.content or "",
            [*map(_picture, said.images or ())],
        )
        if role not in ("system", "user", "assistant", "tool"):
            raise InvalidInput(
                f"a message's role must be system, user, assistant or tool, not {said.role!r:.40}"
            )
        parts: list[Part] = [*pictures, Text(text)]
        if role == "tool":
            matching = [call for call in unanswered if call.id == said.tool_call_id]
            matching += [call for call in unanswered if call.name == said.tool_name] + unanswered
            parts = [ToolResult(matching[0].id if matching else said.tool_call_id or "", text), *pictures]
            unanswered = [call for call in unanswered if call is not matching[0]]
        elif role == "assistant":
            unanswered = [_call(number, call) for number, call in enumerate(said.tool_calls or ())]
            parts = [*([Thinking(said.thinking)] if said.thinking else []), *parts, *unanswered]
        messages.append(Message(role, tuple(parts)))
    return messages


def _call(number: int, call: _Call) -> ToolCall:
    """A made-up id depends only on the call, so that the prompt is the same each time."""
    name, arguments = call.function.name, spelt(call.function.arguments or {})
    return ToolCall(
        call.id or f"call_{xxhash.xxh3_64_hexdigest(ascii((number, name, arguments)).encode())}",
        name,
        arguments,
    )


def _picture(encoded: str) -> Media:
    """Its kind is told from its bytes."""
    return Media(
        "image_url", {"url": encoded if encoded.startswith("data:") else f"data:image/png;base64,{encoded}"}
    )


def name_in(services: Services, asked: Named) -> str:
    return asked.model or services.model.name


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))


def error(refusal: Refusal) -> dict[str, Any]:
    return {"error": str(refusal)}


def without_reply(asked: Chat | Generate, model: str, reason: str) -> dict[str, Any]:
    return _chunk(asked, model) | {"done": True, "done_reason": reason}


def _chunk(asked: Chat | Generate, model: str, text: str = "", **others: Any) -> dict[str, Any]:
    given = {name: value for name, value in others.items() if value}
    said = (
        {"message": {"role": "assistant", "content": text} | given}
        if isinstance(asked, Chat)
        else {"response": text} | given
    )
    return {"model": model, "created_at": timestamp(time.time())} | said | {"done": False}


class _Answer:
    def __init__(
        self, asked: Chat | Generate, request: Request, model: str, earlier: list[list[str]] | None = None
    ) -> None:
        self.streams, self._asked, self._model = asked.stream, asked, model
        self._arrived, self._earlier = request.arrived, earlier
        self._logprobs: list[Logprob] = []

    def whole(self, events: list[Event], reply: Reply) -> dict[str, Any]:
        self._logprobs = [event for event in events if isinstance(event, Logprob)]
        thought = "".join(part.text for part in reply.message.find(Thinking))
        return self._chunk(reply.message.text, thinking=thought, tool_calls=_calls(reply)) | self._ending(
            reply
        )

    def opening(self) -> list[object]:
        return []

    def items(self, event: Event | Reply | Refusal) -> list[object]:
        if isinstance(event, TextDelta):
            return [self._chunk(event.text)]
        if isinstance(event, ThinkingDelta):
            return [self._chunk(thinking=event.text)]
        if isinstance(event, Logprob):
            self._logprobs.append(event)
        if isinstance(event, Refusal):
            return [error(event)]
        if isinstance(event, Reply):
            calls = [self._chunk(tool_calls=found)] if (found := _calls(event)) else []
            return [*calls, self._chunk() | self._ending(event)]
        return []

    def keep_alive(self) -> object:
        return _chunk(self._asked, self._model)

    def _chunk(self, text: str = "", **others: Any) -> dict[str, Any]:
        listed, self._logprobs = [_without_ids(openai_forms.logprob(each)) for each in self._logprobs], []
        return _chunk(self._asked, self._model, text, **others) | ({"logprobs": listed} if listed else {})

    def _ending(self, reply: Reply) -> dict[str, Any]:
        result, total = reply.result, time.perf_counter() - self._arrived
        first = total if result.first_token_seconds is None else result.first_token_seconds
        ending: dict[str, Any] = {
            "done": True,
            "done_reason": "length" if result.finish_reason == "length" else "stop",
            "total_duration": nanoseconds(total),
            "load_duration": nanoseconds(reply.load_seconds),
            "prompt_eval_count": result.prompt_tokens,
            "prompt_eval_duration": nanoseconds(first - reply.load_seconds),
            "eval_count": reply.completion_tokens,
            "eval_duration": nanoseconds(total - first),
            "cache": cache_object(reply),
        }
        if self._earlier is not None:
            ending["context"] = _as_context([*self._earlier, ["assistant", reply.message.text]])
        return ending


def _calls(reply: Reply) -> list[dict[str, Any]]:
    """A call arrives whole, so one that was cut off is left out."""
    calls: list[dict[str, Any]] = []
    for call in reply.message.find(ToolCall):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(arguments := json.loads(call.arguments), dict):
                calls.append(
                    {
                        "id": call.id,
                        "function": {"index": len(calls), "name": call.name, "arguments": arguments},
                    }
                )
    return calls


def _without_ids(logprob: dict[str, Any]) -> dict[str, Any]:
    rivals = (
        {"top_logprobs": list(map(_without_ids, logprob["top_logprobs"]))}
        if logprob.get("top_logprobs")
        else {}
    )
    return {name: logprob[name] for name in ("token", "logprob", "bytes")} | rivals
