"""OpenAI's completions: the shapes of their requests, answers and errors."""

import itertools
import os
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from sessionstore import InvalidInput
from sessionstore.conversation.events import Delta, Event, Logprob, Prefill, ThinkingDelta, ToolCallDelta
from sessionstore.conversation.messages import Message, without_billing_line
from sessionstore.errors import Unsupported
from sessionstore.runtime.requests import Reply, Request, SessionOptions
from sessionstore.server.bodies import MAX_MESSAGES, Body, Count, checked
from sessionstore.server.dialects import openai_forms as forms
from sessionstore.server.dialects.shared_fields import SharedFields
from sessionstore.server.errors import Refusal
from sessionstore.server.replies import Dialect, cache_object
from sessionstore.server.services import Services

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class StreamOptions(Body):
    include_usage: bool | None = None


class Options(SharedFields):
    """What every request for a completion may say. Any other field goes to the back end as it is."""

    model: Any = None
    user: Any = None
    max_tokens: Annotated[int, Field(ge=-1)] | None = None
    max_completion_tokens: Count | None = None
    n_predict: Annotated[int, Field(ge=-1)] | None = None
    """llama-server's name for it."""
    stop: Any = None
    stream_options: StreamOptions = StreamOptions()
    reasoning_effort: str | None = None
    tools: Any = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: Any = None
    logprobs: bool | Annotated[int, Field(ge=0, le=forms.MAX_TOP_LOGPROBS)] = False
    """The older route gives the number of the likeliest tokens here."""
    top_logprobs: Annotated[int, Field(ge=0, le=forms.MAX_TOP_LOGPROBS)] = 0
    logit_bias: Any = None
    return_progress: bool = False

    @property
    def most_tokens(self) -> int | None:
        limits = (self.max_completion_tokens, self.n_predict, self.max_tokens, -1)
        limit = next(each for each in limits if each is not None)
        return None if limit == -1 else limit

    def biases(self) -> dict[int, Any] | None:
        """None unless they have OpenAI's form. llama-server has others."""
        if isinstance(self.logit_bias, dict) and all(
            re.fullmatch("[0-9]{1,10}", key) for key in self.logit_bias
        ):
            return {int(token): -100 if bias is False else bias for token, bias in self.logit_bias.items()}
        return None

    def rivals(self) -> int | None:
        if self.logprobs is False and self.top_logprobs:
            raise InvalidInput("top_logprobs needs logprobs: true")
        if isinstance(self.logprobs, bool):
            return self.top_logprobs if self.logprobs else None
        return self.logprobs


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]


class ChatRequest(Options):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class CompletionRequest(Options):
    prompt: Any
    suffix: str = ""
    max_tokens: Annotated[int, Field(ge=-1)] | None = 16


def read_chat(services: Services, user: str, body: dict[str, Any]) -> tuple[Request, Dialect]:
    options = checked(body, ChatRequest)
    messages = [
        Message.from_json(message | {"role": "system"} if message["role"] == "developer" else message)
        for message in body["messages"]
    ]
    first = messages[0]  # A proxy may have translated Claude Code's request.
    if first.role == "system" and (system := without_billing_line(first.text)) != first.text:
        messages[0] = Message.of("system", system)
    return read(services, user, options, body, messages=messages)


def read_completion(services: Services, user: str, body: dict[str, Any]) -> tuple[Request, Dialect]:
    options = checked(body, CompletionRequest)
    prompt = options.prompt
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise Unsupported("prompt", "a list of several; send one a request")
        prompt = prompt[0]
    if not isinstance(prompt, str | list):
        raise Refusal(400, "invalid_value", "prompt must be text or a list of token ids", "prompt")
    if options.tools:
        raise Unsupported("tools", "a prompt without messages has no place for them")
    if options.truncation == "auto":
        raise Unsupported("truncation", "a prompt without messages has no turns to drop")
    if options.suffix and not isinstance(prompt, str):
        raise Unsupported("suffix", "it goes with a prompt of text")
    request, answer = read(services, user, options, body, prompt=prompt)
    return replace(request, suffix=options.suffix or None), answer


def read(
    services: Services,
    user: str,
    options: Options,
    body: dict[str, Any],
    *,
    messages: Sequence[Message] = (),
    prompt: str | list[int] | None = None,
    session: SessionOptions | None = None,
) -> tuple[Request, Dialect]:
    if not isinstance(options.stop, str | list | None):
        raise InvalidInput("stop must be a string or a list of strings")
    also_passed = {
        "reasoning_effort",
        "parallel_tool_calls",
        *(["logit_bias"] if options.biases() is None else []),
    }
    taken = {*type(options).model_fields, "prompt", "messages"} - also_passed
    if services.policy.thinking is not None:  # llama-server would take it for a word on thinking.
        taken.add("reasoning_effort")
    passed = {name: value for name, value in body.items() if name not in taken}
    request = options.request(
        services,
        passed,
        sampling=options.sampling(
            services, max_tokens=options.most_tokens, stop=options.stop or (), logit_bias=options.biases()
        ),
        user=user,
        messages=messages,
        prompt=prompt,
        session=session,
        thinking=None if options.reasoning_effort is None else options.reasoning_effort != "none",
        toolset=forms.toolset(options.tools, options.tool_choice, parallel=options.parallel_tool_calls),
        schema=forms.schema(options.response_format, "response_format"),
        logprobs=options.rivals(),
        options=passed,
    )
    return request, _Answer(options, services.model.name, is_chat=prompt is None)


def error(refusal: Refusal) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(
        refusal.status, "invalid_request_error" if refusal.status < 500 else "server_error"
    )
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


class _Answer:
    def __init__(self, options: Options, model: str, *, is_chat: bool) -> None:
        self.streams = options.stream
        self._options, self._is_chat = options, is_chat
        prefix, kind = "cmpl", "text_completion"
        if is_chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if options.stream else "chat.completion"
        self._head = {"id": f"{prefix}-{os.urandom(12).hex()}", "object": kind, "created": int(time.time())}
        self._head["model"] = model
        self._logprobs: list[Logprob] = []
        """Those of the tokens whose text is yet to be sent."""
        self._text_offset = 0

    def whole(self, events: list[Event], reply: Reply) -> dict[str, Any]:
        self._logprobs = [event for event in events if isinstance(event, Logprob)]
        said = {"message": reply.message.plain()} if self._is_chat else {"text": reply.message.text}
        choice = {
            "index": 0,
            **said,
            "logprobs": self._take_logprobs(),
            "finish_reason": reply.result.finish_reason,
        }
        return self._head | {"choices": [choice], "usage": _usage(reply)} | _notes(reply)

    def opening(self) -> list[object]:
        return [self._chunk({"role": "assistant", "content": ""}) if self._is_chat else ": accepted"]

    def items(self, event: Event | Reply | Refusal) -> list[object]:
        if isinstance(event, Delta):
            return [self._chunk(_delta(event))]
        if isinstance(event, Logprob):
            self._logprobs.append(event)
        if isinstance(event, Prefill) and self._options.return_progress:
            progress = {"total": event.total, "cache": event.cached, "processed": event.processed}
            return [self._chunk({}) | {"prompt_progress": progress}]
        if isinstance(event, Refusal):
            return [error(event)]
        if isinstance(event, Reply):
            last: list[object] = [self._chunk({}, finish_reason=event.result.finish_reason) | _notes(event)]
            if self._options.stream_options.include_usage:
                last.append(self._head | {"choices": [], "usage": _usage(event)})
            return [*last, "data: [DONE]"]
        return []

    def keep_alive(self) -> object:
        return ": keep-alive"

    def _take_logprobs(self) -> dict[str, Any] | None:
        listed, self._logprobs = list(map(forms.logprob, self._logprobs)), []
        if self._is_chat or not listed:
            return {"content": listed} if listed else None
        words = [entry["token"] for entry in listed]
        *offsets, self._text_offset = itertools.accumulate(map(len, words), initial=self._text_offset)
        return {
            "content": listed,
            "tokens": words,
            "token_logprobs": [entry["logprob"] for entry in listed],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in listed
            ],
            "text_offset": offsets,
        }

    def _chunk(self, delta: dict[str, Any], **others: Any) -> dict[str, Any]:
        said = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return self._head | {
            "choices": [
                {"index": 0, **said, "logprobs": self._take_logprobs(), "finish_reason": None, **others}
            ]
        }


def _delta(event: Delta) -> dict[str, Any]:
    if isinstance(event, ToolCallDelta):
        function = {"arguments": event.text} | ({"name": event.name} if event.name else {})
        opening = {"id": event.id, "type": "function"} if event.id else {}
        return {"tool_calls": [{"index": event.index, **opening, "function": function}]}
    return {"reasoning_content" if isinstance(event, ThinkingDelta) else "content": event.text}


def _usage(reply: Reply) -> dict[str, Any]:
    return {
        "prompt_tokens": reply.result.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.result.prompt_tokens + reply.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.result.cached_tokens},
    }


def _notes(reply: Reply) -> dict[str, Any]:
    """The fields that OpenAI's answers do not have."""
    notes = {"timings": reply.timings, "session": reply.history.name}
    return {"cache": cache_object(reply)} | {name: value for name, value in notes.items() if value}
