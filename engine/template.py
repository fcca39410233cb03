"""Turn messages into token ids with the checkpoint's own chat template."""

import datetime
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox

from sessionstore.chat import templating
from sessionstore.chat.calls import HERMES, PYTHON, CallFormat, KeyedFormat
from sessionstore.chat.messages import Media, Message
from sessionstore.chat.prompts import Span, locate, map_texts, require_tokenisable, texts_in, words_of
from sessionstore.chat.templating import Abilities, Fields
from sessionstore.engine import callformats, hub
from sessionstore.engine.errors import ModelError
from sessionstore.engine.tokenizer import Tokenizer
from sessionstore.errors import InvalidInput
from sessionstore.foreign import IMPORTED_ROLE
from sessionstore.tokens import MAX_TOKENS

# These are Unicode's noncharacters. One that the messages lack marks where the tokenizer must start afresh.
_BREAKS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
_LONGEST_CLOSING = 32  # A template ends a reply with at most this many characters.


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, end_tokens: Iterable[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._end_marks = [mark for token in end_tokens if (mark := tokenizer.decode([token]))]
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        environment.globals["raise_exception"] = _refuse
        # {% generation %} only marks text for training.
        source = re.sub(r"({%-?\s*)(end)?generation(?=\s*-?%})", _as_condition, _source(folder, tokenizer))
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise ModelError(f"the chat template in {folder} does not compile: {error}") from None

    @property
    def call_format(self) -> CallFormat:
        """How the model is told, or was taught, to call a tool."""
        return self._learnt[1]

    @cached_property
    def _learnt(self) -> tuple[Abilities, CallFormat]:
        def reply(message: Fields) -> str:
            return self._apply(
                [templating.PROBE_USER, message], templating.PROBE_TOOLS, add_generation_prompt=False
            )

        able, form = Abilities.probe(self._apply), callformats.learn(reply, self._end_marks)
        if form and able.prints_calls and (able.lists_tools or not isinstance(form, KeyedFormat)):
            return able, form
        if able.lists_tools and self._tokenizer.id_of(PYTHON.marker) is not None:
            return replace(able, prints_calls=False), PYTHON
        return replace(able, lists_tools=False, prints_calls=False), HERMES

    def prompt(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Fields] = (),
        continues_reply: bool = False,
        stored: Sequence[int] = (),
        thinking: bool | None = None,
        now: datetime.datetime | None = None,
        context: int = MAX_TOKENS,
    ) -> tuple[list[int], list[Span]]:
        """The ids that ask for the next reply, and where each message lies in them.

        Sampled ids often differ from the ids of their own text. So as many messages as still read the
        same keep their `stored` ids, and only the rest is tokenised. `now` is the date that a template may print.
        With `continues_reply`, the last message is the beginning of that reply.
        """
        plain, now = [_fields(message) for message in messages], now or datetime.datetime.now()
        texts = texts_in([plain, list(tools)])
        require_tokenisable(texts, context, self._tokenizer.encode)
        mark = next((mark for mark in _BREAKS if not any(mark in text for text in texts)), None)
        if mark is None:
            raise InvalidInput("the messages use all of Unicode's noncharacters; remove them")
        guarded = [self._guarded(message, mark) for message in plain]
        guarded_tools = [self._guarded(tool, mark) for tool in tools]
        if guarded != plain or guarded_tools != list(
            tools
        ):  # A control token that is broken up becomes many tokens.
            require_tokenisable(texts_in([guarded, guarded_tools]), context, self._tokenizer.encode)
        settings: dict[str, Any] = {"strftime_now": now.strftime}
        if thinking is not None:
            settings |= {"enable_thinking": thinking, "thinking": thinking}  # Qwen and GLM; DeepSeek
        if plain and plain[0]["role"] == IMPORTED_ROLE:
            if tools:
                raise InvalidInput("this session was imported, and its prompt has no place for tools")
            guarded[0] = plain[0]  # Its control tokens are real ones.
            marked = self._after_import(guarded, mark, settings)
        elif continues_reply:
            marked = self._render(guarded[:-1], guarded_tools, settings) + guarded[-1]["content"]
        else:
            marked = self._render(guarded, guarded_tools, settings)
        text = marked.replace(mark, "")

        spans, chars = self._unchanged(messages, stored, text)
        kept = list(stored[: spans[-1].end]) if spans else []
        rest = marked[_marked_position(marked, mark, chars) :]
        ids, token_ends = self._encode(rest, mark, kept[-1:])
        decode = self._tokenizer.decode
        if kept and decode(kept[-1:] + ids) != decode(kept[-1:]) + text[chars:]:
            # This tokenizer changes the text where it joins the stored ids, so they cannot be used.
            return self.prompt(
                messages, tools=tools, continues_reply=continues_reply, thinking=thinking, now=now
            )
        words = list(map(words_of, guarded[len(spans) :]))
        special = self._tokenizer.special
        closer = last if special.fullmatch(last := decode(kept[-1:])) else ""
        return kept + ids, spans + locate(words, rest, token_ends, special, len(kept), closer)

    def _guarded(self, message: Fields, mark: str) -> Fields:
        """Break up text that looks like a control token, so that it stays text."""

        def broken(value: Any, pattern: re.Pattern[str]) -> Any:
            return map_texts(
                value, lambda text: pattern.sub(lambda found: found[0][0] + mark + found[0][1:], text)
            )

        guarded: Fields = broken(message, self._tokenizer.added)
        if message.get("role") == "assistant":  # Its thinking has real markers.
            own = {key: message[key] for key in ("content", "reasoning_content") if key in message}
            guarded |= broken(own, self._tokenizer.special)
        return guarded

    def _render(self, messages: list[Fields], tools: list[Fields], settings: dict[str, Any]) -> str:
        if templating.fits_any(messages, tools):
            return self._apply(messages, [], **settings)
        able, form = self._learnt
        return self._apply(
            templating.fitted(messages, tools, able, form), tools if able.lists_tools else [], **settings
        )

    def _apply(self, messages: list[Fields], tools: list[Fields], **settings: Any) -> str:
        variables: dict[str, Any] = {
            "add_generation_prompt": True,
            "strftime_now": datetime.datetime.now().strftime,
        }
        variables |= {**self._tokenizer.named_tokens(), **({"tools": tools} if tools else {}), **settings}
        try:
            try:
                return self._template.render(messages=messages, **variables)
            except TypeError:  # DeepSeek's templates join a call's arguments to text.
                return self._template.render(
                    messages=list(map(templating.with_arguments_as_text, messages)), **variables
                )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InvalidInput(f"the model's chat template cannot render these messages: {error}") from None

    def _after_import(self, messages: list[Fields], mark: str, settings: dict[str, Any]) -> str:
        """Imported text is rendered already. The rest follows it as it would follow a reply."""
        stand_in = [{"role": "user", "content": "."}, {"role": "assistant", "content": mark * 2}]
        rest = self._render([*stand_in, *messages[1:]], [], settings).partition(mark * 2)[2]
        imported: str = messages[0]["content"]
        overlap = max(
            size for size in range(min(len(rest), _LONGEST_CLOSING) + 1) if imported.endswith(rest[:size])
        )
        return imported + rest[overlap:]

    def _unchanged(
        self, messages: Sequence[Message], stored: Sequence[int], text: str
    ) -> tuple[list[Span], int]:
        """The leading messages whose stored ids spell the start of `text`, and how many characters they spell."""
        spans: list[Span] = []
        chars = previous = 0
        for message in messages:
            if message.end is None or not previous <= message.end <= len(stored):
                break
            # Some tokenizers drop a space at the start, so the id before the message is decoded with it.
            before = stored[max(0, previous - 1) : previous]
            piece = self._tokenizer.decode([*before, *stored[previous : message.end]])
            piece = piece[len(self._tokenizer.decode(before)) :]
            if not piece or not text.startswith(piece, chars):
                break
            spans.append(Span(message.start, message.end))
            chars, previous = chars + len(piece), message.end
        return spans, chars

    def _encode(self, marked: str, mark: str, before: list[int]) -> tuple[list[int], list[int]]:
        """The ids that follow those `before`, and the character of `marked` where each ends."""
        ids, ends, offset = list(before), [], 0
        for part in marked.split(mark):
            part_ids, part_ends = self._tokenizer.encode_after(ids[-1] if ids else None, part)
            ids += part_ids
            ends += [offset + end for end in part_ends]
            offset += len(part) + 1
        return ids[len(before) :], ends


def _fields(message: Message) -> Fields:
    for media in message.find(Media):
        raise InvalidInput(
            f"content of type {media.kind!r:.40} is not supported: the engine reads no images or audio, only text"
        )
    return templating.fields_of(message)


def _marked_position(marked: str, mark: str, chars: int) -> int:
    position = chars
    for found in re.finditer(mark, marked):
        if found.start() >= position:
            break
        position += 1
    return position


def _source(folder: Path, tokenizer: Tokenizer) -> str:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8-sig", errors="replace")
    source = tokenizer.settings.get("chat_template") or hub.read_json(folder / "chat_template.json").get(
        "chat_template"
    )
    if isinstance(source, list):
        source = next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
    if not isinstance(source, str):
        raise ModelError(f"the model in {folder} has no chat template; choose an instruction-tuned one")
    return source


def _as_condition(found: re.Match[str]) -> str:
    return found[1] + ("endif" if found[2] else "if true")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
