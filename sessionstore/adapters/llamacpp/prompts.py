"""Get a request's ids from llama-server, with users' text kept as text."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sessionstore.adapters.llamacpp import media, template
from sessionstore.adapters.llamacpp.calling import Asking
from sessionstore.adapters.llamacpp.endpoint import Endpoint
from sessionstore.adapters.llamacpp.media import Placed
from sessionstore.adapters.llamacpp.probing import Probed
from sessionstore.conversation import templating, thinking
from sessionstore.conversation.abilities import Abilities, ToolSupport, with_arguments_as_text
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Media
from sessionstore.conversation.prompts import (
    Prompt,
    Settings,
    Span,
    locate,
    map_texts,
    require_tokenisable,
    texts_in,
    texts_to_tokenise,
    windows,
    words_of,
)
from sessionstore.errors import ContextFull
from sessionstore.runtime.requests import Request
from sessionstore.store import pictures

_ZERO_WIDTH_SPACE = "\u200b"
# llama-server does not list its control tokens. In every template that we know, they look like this.
_CONTROL_TOKEN = re.compile(r"<[^<>\s]{1,64}>|\[[^\[\]\s]{1,64}\]", re.ASCII)


@dataclass(frozen=True)
class ChatPrompt(Prompt):
    fields: dict[str, Any] = field(default_factory=dict, repr=False)
    """The part of a request's body from which llama-server renders these ids."""
    media: Sequence[Placed] = field(default=(), repr=False)
    tokens: list[int] = field(default_factory=list, repr=False)
    """The ids, before those of the media were drawn from their digests."""
    why_not_stored: str = ""
    asking: Asking = field(default_factory=Asking, kw_only=True, repr=False)
    may_follow_thought: bool = field(default=False, kw_only=True)
    """llama-server then begins the answer with the newlines after the thought, even with those of the prompt."""


def chat_prompt(
    endpoint: Endpoint,
    probed: Probed,
    able: Abilities,
    request: Request,
    history: History,
    settings: Settings,
) -> ChatPrompt:
    parts = [part for message in history.messages for part in message.find(Media)]
    plain, tools = templating.fields_of(history.messages, able), request.toolset.to_json()
    context, texts = probed.facts.context, texts_to_tokenise(plain) + texts_in([tools, dict(settings.others)])
    require_tokenisable(texts, context, endpoint.tokenize)
    messages, tools, others = _guarded(endpoint, [plain, tools, dict(settings.others)], texts)
    asking = Asking.of(request, tools, able.tools if tools else ToolSupport())
    fields = {
        "messages": list(map(with_arguments_as_text, templating.fitted(messages, tools, able))),
        "chat_template_kwargs": template.variables(probed.facts.template, replace(settings, others=others)),
        **asking.fields,
    }
    text = template.rendered(endpoint, {**request.options, **fields})
    may_follow_thought = thinking.CLOSE in probed.facts.template and history.messages[-1].role != "assistant"
    require_tokenisable([text], context, endpoint.tokenize)  # The template has added the tools.
    if not parts:
        return ChatPrompt(
            endpoint.tokenize(text),
            probed.geometry,
            lambda: _spans(messages, _with_pieces(endpoint, text, add_special=True)[1]),
            fields,
            asking=asking,
            may_follow_thought=may_follow_thought,
        )

    texts, why_not_stored = text.split(probed.facts.media_marker), probed.why_no_media
    if len(texts) != len(parts) + 1:
        texts, parts, why_not_stored = [text], [], "the chat template does not place each piece of media once"
    tokens, pieces = _with_pieces(endpoint, texts[0], add_special=True)
    placed: list[Placed] = []
    for part, following in zip(parts, texts[1:], strict=True):
        placed.append(media.place(endpoint, probed, part, len(tokens), request.user))
        count = placed[-1].picture.stop - len(tokens)
        if placed[-1].picture.stop > context:
            raise ContextFull(f"the prompt and its media are longer than the context of {context:,} tokens")
        more_tokens, more_pieces = _with_pieces(endpoint, following, add_special=False)
        tokens += [0] * count + more_tokens
        pieces += [_stand_in(len(placed)).encode(), *[b""] * (count - 1), *more_pieces]
    ids = pictures.with_pictures(tokens, [each.picture for each in placed])
    return ChatPrompt(
        ids,
        probed.geometry,
        lambda: _spans(messages, pieces),
        fields,
        placed,
        tokens,
        why_not_stored,
        asking=asking,
        may_follow_thought=may_follow_thought,
    )


def _with_pieces(endpoint: Endpoint, text: str, *, add_special: bool) -> tuple[list[int], list[bytes]]:
    found = endpoint.call("/tokenize", {"content": text, "add_special": add_special, "with_pieces": True})[
        "tokens"
    ]
    pieces = [
        bytes(piece) if isinstance(piece := token["piece"], list) else piece.encode() for token in found
    ]
    return [token["id"] for token in found], pieces


def _stand_in(number: int) -> str:
    """The text that takes the place of a piece of media while messages are located."""
    return f"\0{number}\0"


def _spans(messages: list[dict[str, Any]], pieces: list[bytes]) -> list[Span]:
    """A token may hold part of a character, so the search runs over bytes, each spelt as one Latin-1 letter."""
    words, count = [], 0
    for message in messages:
        content = message["content"]
        if isinstance(content, list):  # It ends where its last part does.
            count += sum(part["type"] != "text" for part in content)
            content = content[-1].get("text", _stand_in(count))
        own = words_of(message | {"content": content})
        words.append(own._replace(text=own.text.encode().decode("latin-1")))
    ends = list(itertools.accumulate(map(len, pieces)))
    spans = locate(words, b"".join(pieces).decode("latin-1"), ends, _CONTROL_TOKEN)
    for number, message in enumerate(messages):
        if isinstance(message["content"], list):  # Its other parts lie before the words that were found.
            spans[number] = spans[number]._replace(start=spans[number - 1].end if number else 0)
    return spans


def _guarded(endpoint: Endpoint, value: Any, texts: list[str]) -> Any:
    """llama-server takes any text that spells a control token for one. An invisible space in it prevents that."""
    controls = set()
    # Its tokenizer's time grows with the square of the control tokens in one text.
    for window in set(windows([text for text in texts if "<" in text or "[" in text])):
        plain = set(endpoint.call("/tokenize", {"content": window, "parse_special": False})["tokens"])
        parsed = endpoint.call("/tokenize", {"content": window, "with_pieces": True})["tokens"]
        pieces = (token["piece"] for token in parsed if token["id"] not in plain)
        controls |= {
            piece for piece in pieces if isinstance(piece, str) and len(piece) > 2 and piece[0] in "<["
        }

    def broken(text: str) -> str:
        for control in sorted(controls):
            text = text.replace(control, control[0] + _ZERO_WIDTH_SPACE + control[1:])
        return text

    return map_texts(value, broken) if controls else value
