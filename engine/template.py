"""Turn messages into token ids with the checkpoint's own chat template."""

import bisect
import datetime
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2.ext
import jinja2.sandbox

from sessionstore.common.foreign import IMPORTED_ROLE
from sessionstore.engine import hub
from sessionstore.engine.errors import ModelError
from sessionstore.engine.tokenizer import Tokenizer
from sessionstore.errors import InvalidInput
from sessionstore.results import Message

# Unicode's noncharacters. One that the messages lack marks where the tokenizer must start afresh.
_BREAKS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
_THINK_END = "</think>"
_LONGEST_CLOSING = 32  # characters with which a template ends a reply


class Prompt(NamedTuple):
    ids: list[int]
    ends: list[int]
    """The position where each message ends."""


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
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

    def prompt(
        self,
        messages: Sequence[Message],
        *,
        stored: Sequence[int] = (),
        thinking: bool | None = None,
        now: datetime.datetime | None = None,
    ) -> Prompt:
        """The ids that ask for the next reply.

        Sampled ids often differ from the ids of their own text. So as many messages as still read the
        same keep their `stored` ids, and only the rest is tokenised. `now` is the date that a template
        may print; a session keeps its first, or midnight would change the whole prefix.
        """
        plain = [_plain(message) for message in messages]
        mark = next(
            (
                mark
                for mark in _BREAKS
                if not any(mark in text for message in plain for text in message.values())
            ),
            None,
        )
        if mark is None:
            raise InvalidInput("the messages use all of Unicode's noncharacters; remove them")
        guarded = [self._guarded(message, mark) for message in plain]
        if plain and plain[0]["role"] == IMPORTED_ROLE:
            guarded[0] = plain[0]  # its control tokens are real ones
            marked = self._after_import(guarded, mark, thinking, now or datetime.datetime.now())
        else:
            marked = self._render(guarded, thinking, now or datetime.datetime.now())
        text = marked.replace(mark, "")

        ends, chars = self._unchanged(messages, stored, text)
        kept = list(stored[: ends[-1]]) if ends else []
        rest = marked[_marked_position(marked, mark, chars) :]
        ids, token_ends = self._encode(rest, mark)
        if (
            kept
            and self._tokenizer.decode(kept[-1:] + ids) != self._tokenizer.decode(kept[-1:]) + text[chars:]
        ):
            return self.prompt(
                messages, thinking=thinking, now=now
            )  # this tokenizer cannot start in mid-text
        for char in self._message_ends(guarded[len(ends) :], rest):
            ends.append(len(kept) + bisect.bisect_right(token_ends, char))
        return Prompt(kept + ids, ends)

    def _guarded(self, message: Message, mark: str) -> Message:
        """Break up text that looks like a control token, so that it stays text."""
        pattern = self._tokenizer.special if message["role"] == "assistant" else self._tokenizer.added
        return {
            key: pattern.sub(lambda found: found[0][0] + mark + found[0][1:], text)
            for key, text in message.items()
        }

    def _render(self, messages: list[Message], thinking: bool | None, now: datetime.datetime) -> str:
        variables: dict[str, Any] = {**self._tokenizer.named_tokens(), "strftime_now": now.strftime}
        if thinking is not None:
            variables |= {"enable_thinking": thinking, "thinking": thinking}  # Qwen and GLM; DeepSeek
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **variables)
        except (jinja2.TemplateError, TypeError) as error:
            raise InvalidInput(f"the model's chat template cannot render these messages: {error}") from None

    def _after_import(
        self, messages: list[Message], mark: str, thinking: bool | None, now: datetime.datetime
    ) -> str:
        """Imported text is rendered already. The rest follows it as it would follow a reply."""
        stand_in = [{"role": "user", "content": "."}, {"role": "assistant", "content": mark * 2}]
        rest = self._render([*stand_in, *messages[1:]], thinking, now).partition(mark * 2)[2]
        imported: str = messages[0]["content"]
        overlap = max(
            size for size in range(min(len(rest), _LONGEST_CLOSING) + 1) if imported.endswith(rest[:size])
        )
        return imported + rest[overlap:]

    def _unchanged(
        self, messages: Sequence[Message], stored: Sequence[int], text: str
    ) -> tuple[list[int], int]:
        """The ends of the leading messages whose stored ids spell the start of `text`, and how much of it."""
        ends: list[int] = []
        chars = previous = 0
        for message in messages:
            end = message.get("end")
            if not isinstance(end, int) or not previous <= end <= len(stored):
                break
            # With the id before it, since some tokenizers drop a space at the start.
            context = stored[max(0, previous - 1) : previous]
            piece = self._tokenizer.decode([*context, *stored[previous:end]])[
                len(self._tokenizer.decode(context)) :
            ]
            if not piece or not text.startswith(piece, chars):
                break
            ends.append(end)
            chars, previous = chars + len(piece), end
        return ends, chars

    def _encode(self, marked: str, mark: str) -> tuple[list[int], list[int]]:
        """Ids, and the character of `marked` where each ends."""
        ids, ends, offset = [], [], 0
        for part in marked.split(mark):
            encoding = self._tokenizer.encoding(part)
            ids += encoding.ids
            ends += [offset + end for _, end in encoding.offsets]
            offset += len(part) + 1
        return ids, ends

    def _message_ends(self, messages: list[Message], marked: str) -> list[int]:
        """Where each message's text ends, with the control token that closes it."""
        ends, position = [], 0
        for message in messages:
            content = message["content"].rpartition(_THINK_END)[2].strip()
            first = found = marked.find(content, position)
            closing = None
            while found >= 0 and not closing:  # a short message may also occur in the template's own words
                after = found + len(content)
                while after < len(marked) and marked[after].isspace():
                    after += 1
                closing = self._tokenizer.special.match(marked, after)
                found = marked.find(content, found + max(1, len(content)))
            if first >= 0:
                position = closing.end() if closing else first + len(content)
            ends.append(position)
        return ends


def _plain(message: Message) -> Message:
    """The text fields that templates read."""
    content = message.get("content") or ""
    if isinstance(content, list):
        for part in content:
            if (
                not isinstance(part, dict)
                or part.get("type") != "text"
                or not isinstance(part.get("text"), str)
            ):
                kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise InvalidInput(
                    f"content of type {kind!r:.40} is not supported: the engine reads no images or audio, only text"
                )
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) or not isinstance(message.get("role"), str):
        raise InvalidInput("a message needs a role and text as its content")
    thoughts = message.get("reasoning_content")
    return {"role": message["role"], "content": content} | (
        {"reasoning_content": thoughts} if isinstance(thoughts, str) else {}
    )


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
