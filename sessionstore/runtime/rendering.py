"""From a request and its conversation to a prompt that fits the context, on either back end."""

from dataclasses import replace

from sessionstore import InvalidInput, Session
from sessionstore.common import large_inputs
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Media, Message, Part, Text
from sessionstore.conversation.prompts import Prompt, Settings, texts_in, texts_to_tokenise
from sessionstore.errors import ContextFull
from sessionstore.runtime import truncation
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.requests import Request

_USUAL_REPLY_TOKENS = 256
_LONG_PROMPT_CHARS = 2**15
_MEDIA_NAMES = {"image_url": "A picture", "input_audio": "A sound", "file": "A file"}


def fitting(backend: Backend, request: Request, history: History, stored: Session | None) -> Prompt:
    """Raises ContextFull if it leaves no room for the reply."""
    room, most = reply_room(backend, request), request.sampling.max_tokens
    if _truncates(request):
        wanted = backend.context // 4 if most is None else min(most, backend.context // 4)
        prompt = truncation.fitting(
            history,
            lambda kept: render(backend, request, kept, stored),
            backend.encode,
            backend.context - max(room, wanted + 1),
        )
    else:
        prompt = render(backend, request, history, stored)
    if not prompt.ids:
        raise InvalidInput("the prompt is empty; give at least one token")
    if len(prompt.ids) + room > backend.context:
        raise ContextFull(
            f"{len(prompt.ids):,} tokens, and {room:,} for the reply, do not fit the context of {backend.context:,}"
        )
    return prompt


def render(backend: Backend, request: Request, history: History, stored: Session | None = None) -> Prompt:
    thinking = history.thinking if request.policy.thinking is None else request.policy.thinking
    settings = Settings(history.started, thinking, request.template_variables)
    history = replace(history, messages=_readable(backend, history.messages))
    texts = texts_to_tokenise([message.for_template() for message in history.messages])
    texts += texts_in([request.toolset.to_json(), dict(settings.others)])
    if isinstance(request.prompt, str):
        texts.append(request.prompt)
    if sum(map(len, texts)) > _LONG_PROMPT_CHARS:
        return large_inputs.submit(lambda: backend.render(request, history, settings, stored)).result()
    return backend.render(request, history, settings, stored)


def reply_room(backend: Backend, request: Request) -> int:
    """A session wants room for a reply of usual length. A generous max_tokens is a ceiling, not a demand."""
    most = request.sampling.max_tokens
    if request.session is None or request.session.is_response or request.prompt is not None:
        return 0 if most == 0 else 1
    usual = max(1, min(_USUAL_REPLY_TOKENS, backend.context // 4))
    return usual if most is None or request.session.is_unsent else min(most, max(usual, backend.context // 2))


def _truncates(request: Request) -> bool:
    if request.prompt is not None or (request.session and request.session.continue_as):
        return False
    return request.policy.truncates if request.truncates is None else request.truncates


def _readable(backend: Backend, messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """A person can send their last message again without a picture. An agent resends its history as it is, for ever."""

    def readable(part: Part, *, is_refused: bool) -> Part:
        if not isinstance(part, Media) or not (why := backend.why_unreadable(part)):
            return part
        if is_refused:
            raise InvalidInput(f"content of type {part.kind!r:.40} is not supported: {why}")
        name = _MEDIA_NAMES.get(part.kind, f"Content of type {part.kind:.40}")
        return Text(f"[{name} was left out here, since you cannot read it.]")

    def with_notes(message: Message, *, is_last: bool) -> Message:
        is_refused = is_last and message.role == "user"
        return replace(message, parts=tuple(readable(part, is_refused=is_refused) for part in message.parts))

    return tuple(
        with_notes(message, is_last=number == len(messages)) if message.find(Media) else message
        for number, message in enumerate(messages, start=1)
    )
