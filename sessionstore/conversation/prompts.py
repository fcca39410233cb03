"""What back ends share when they turn messages into ids: settings, a bound on the text, and each message's place."""

import bisect
import datetime
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from sessionstore import Geometry
from sessionstore.conversation import thinking
from sessionstore.errors import ContextFull, InvalidInput

_OURS = ("messages", "tools", "add_generation_prompt")
_MOST_CHARS_A_TOKEN = 64
_WINDOW_CHARS = 2**15
_SPACES = re.compile(r"\s*", re.ASCII)


@dataclass(frozen=True)
class Settings:
    """What a chat template is told beside the messages and the tools."""

    now: datetime.datetime = field(default_factory=datetime.datetime.now)
    thinking: bool | None = None
    others: Mapping[str, Any] = field(default_factory=dict)
    """A request's own variables."""

    def __post_init__(self) -> None:
        for name in self.others.keys() & _OURS:
            raise InvalidInput(f"chat_template_kwargs cannot set {name!r}, which the request itself gives")

    @property
    def variables(self) -> dict[str, Any]:
        """Without the first, Llama 3.1's template says that it is July 2024."""
        dates = {"date_string": self.now.strftime("%d %b %Y"), "datetime": self.now.strftime("%b %d %Y")}
        switches = () if self.thinking is None else ("enable_thinking", "thinking")  # Qwen and GLM; DeepSeek
        return {**dates, **self.others, **dict.fromkeys(switches, self.thinking)}


class Span(NamedTuple):
    """Where a message's own words begin, and where it ends, with the control token that closes it."""

    start: int | None
    end: int


@dataclass(frozen=True)
class Landmarks:
    """Positions in a prompt that are worth a checkpoint. Each is 0 if the prompt has no such place."""

    first_message: int = 0
    """Where the system prompt and the tools have ended, and the first message's own words begin."""
    last_message: int = 0
    after_documents: int = 0
    """Where the last message's documents end."""
    before_reply: int = 0
    """The end of what the next turn's prompt will repeat, even if the reply is spelt differently there."""


@dataclass(frozen=True)
class Prompt:
    ids: list[int] = field(repr=False)
    geometry: Geometry
    find_spans: Callable[[], list[Span]] = field(default=list, repr=False)
    """They may take a while to find, and only a session, a checkpoint or the report of a divergence needs them."""
    landmarks: Landmarks = field(default_factory=Landmarks, kw_only=True)
    settings: Settings = field(default_factory=Settings, kw_only=True)
    dropped_messages: int = field(default=0, kw_only=True)

    @cached_property
    def spans(self) -> list[Span]:
        """One for each message."""
        return self.find_spans()


def require_tokenisable(texts: Sequence[str], context: int, tokenise: Callable[[str], list[int]]) -> None:
    """Refuse text that is far too long, before a tokenizer spends a hundred times its size on it.

    The bounds are well above the context, because a template may drop much of the text, such as old thinking.
    """
    too_long = ContextFull(f"the prompt is far longer than the context of {context:,} tokens")
    if sum(map(len, texts)) > _MOST_CHARS_A_TOKEN * max(context, 1024):
        raise too_long
    most_tokens, size = (
        max(2**17, 3 * context // 2),
        sum(len(text.encode(errors="replace")) for text in texts),
    )
    if size > 8 * most_tokens:
        raise too_long
    if size > most_tokens:
        for window in windows(texts):
            most_tokens -= len(tokenise(window))
            if most_tokens < 0:
                raise too_long


def windows(texts: Sequence[str]) -> Iterator[str]:
    """Pieces that are quick to tokenise. They overlap a little, so that every token lies whole in one."""
    whole = "\n".join(texts)
    for first in range(0, len(whole), _WINDOW_CHARS):
        yield whole[first : first + _WINDOW_CHARS + _MOST_CHARS_A_TOKEN]


def texts_in(value: Any) -> list[str]:
    """Every string in some JSON, its keys included."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return [text for item in value for text in texts_in(item)]
    return [value] if isinstance(value, str) else []


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Some JSON with each of those strings changed."""
    if isinstance(value, dict):
        return {change(key): map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def texts_to_tokenise(messages: Sequence[dict[str, Any]]) -> list[str]:
    """Every string in the messages' JSON, but for the encoded bytes of media."""
    texts = []
    for message in messages:
        content = message["content"]
        said = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
        texts += texts_in(message | {"content": said})
    return texts


class Words(NamedTuple):
    """The part of a message that every template prints as it is."""

    text: str
    kind: Literal["said", "call", "result"]


def words_of(message: dict[str, Any]) -> Words:
    """Its last words, or the name of the last tool that it calls."""
    if calls := message.get("tool_calls"):
        return Words(calls[-1]["function"]["name"], "call")
    text = str(message["content"])
    text = text.rpartition(thinking.CLOSE)[2] if message["role"] == "assistant" else text
    return Words(text.strip(), "result" if message["role"] == "tool" else "said")


def locate(
    messages_words: Sequence[Words],
    rendered: str,
    token_ends: Sequence[int],
    control_token: re.Pattern[str],
    first_position: int = 0,
    closer: str = "",
) -> list[Span]:
    """Find each message's words in the rendered prompt. `token_ends` has the character where each token ends.

    If it is only the rest of a prompt, `closer` is the control token that closed the message before it.
    """
    spans, position = [], 0
    for number, (words, kind) in enumerate(messages_words):
        start, found = position, rendered.find(words, position) if words else -1
        if found >= 0 and kind != "call":
            start, position, closing = _closed(
                words, rendered, found, control_token, is_result=kind == "result"
            )
            closer = closing if closing and kind == "said" else closer
        else:
            # A call, or an empty message, ends as those before it did, unless the next one begins first.
            position = found + len(words) if found >= 0 else position
            following = next((later.text for later in messages_words[number + 1 : number + 2]), "")
            end = rendered.find(closer, position) if closer and kind != "result" else -1
            if end >= 0 and not (following and rendered.find(following, end) < 0):
                position = end + len(closer)
        spans.append(
            Span(*(first_position + bisect.bisect_right(token_ends, at) for at in (start, position)))
        )
    return spans


def _closed(
    words: str, rendered: str, first: int, control_token: re.Pattern[str], *, is_result: bool
) -> tuple[int, int, str]:
    """Where the words begin, where the message ends, and the control token that closes it, if one does."""
    found = first
    # A short message may also occur in the template's own words, where nothing closes it.
    while found >= 0:
        spaces = _SPACES.match(rendered, found + len(words))
        if spaces and (closing := control_token.match(rendered, spaces.end())):
            return found, closing.end(), closing[0]
        # Plain tags may close a result, and the same words may be those of a later one.
        found = -1 if is_result else rendered.find(words, found + len(words))
    return first, first + len(words), ""
