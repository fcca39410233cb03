"""Turn messages into token ids with the model's own chat template."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from sessionstore.conversation import callformats, templating
from sessionstore.conversation.abilities import Abilities, Fields
from sessionstore.conversation.jinja import JinjaTemplate
from sessionstore.conversation.messages import Message
from sessionstore.conversation.prompts import (
    Settings,
    Span,
    locate,
    map_texts,
    require_tokenisable,
    texts_in,
    words_of,
)
from sessionstore.engine.text.tokenizer import Tokenizer
from sessionstore.errors import InvalidInput, ModelError
from sessionstore.store.foreign import IMPORTED_ROLE
from sessionstore.store.tokens import MAX_TOKENS

# These are Unicode's noncharacters. One that the messages lack marks where the tokenizer must start afresh.
_BREAKS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
_LONGEST_CLOSING = 32  # A template ends a reply with at most this many characters.


class ChatTemplate:
    def __init__(self, model: str, tokenizer: Tokenizer, end_tokens: Iterable[int] = ()) -> None:
        self._tokenizer = tokenizer
        if "default" not in tokenizer.chat_templates:
            raise ModelError(f"{model} has no chat template; choose an instruction-tuned one")
        try:
            self._jinja = JinjaTemplate(tokenizer.chat_templates, tokenizer.named_tokens)
        except InvalidInput as error:
            raise ModelError(f"in {model}, {error}") from None
        end_marks = [mark for token in end_tokens if (mark := tokenizer.decode([token]))]
        self.abilities = Abilities(
            self._jinja.render,
            lambda: callformats.learn(self._jinja, end_marks),
            lambda text: tokenizer.id_of(text) is not None,
        )

    def prompt(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Fields] = (),
        continues_reply: bool = False,
        stored: Sequence[int] = (),
        settings: Settings | None = None,
        context: int = MAX_TOKENS,
    ) -> tuple[list[int], list[Span]]:
        """The ids that ask for the next reply, and where each message lies in them.

        Sampled ids often differ from the ids of their own text. So as many messages as still read the
        same keep their `stored` ids, and only the rest is tokenised.
        With `continues_reply`, the last message is the beginning of that reply.
        """
        plain, given = templating.fields_of(messages, self.abilities), settings or Settings()
        texts = texts_in([plain, list(tools), dict(given.others)])
        require_tokenisable(texts, context, self._tokenizer.encode)
        mark = next((mark for mark in _BREAKS if not any(mark in text for text in texts)), None)
        if mark is None:
            raise InvalidInput("the messages use all of Unicode's noncharacters; remove them")
        guarded = [self._guarded(message, mark) for message in plain]
        guarded_tools = [self._guarded(tool, mark) for tool in tools]
        # A control token that is broken up becomes many tokens.
        if guarded != plain or guarded_tools != list(tools):
            require_tokenisable(texts_in([guarded, guarded_tools]), context, self._tokenizer.encode)
        settings = replace(given, others=self._guarded(dict(given.others), mark))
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
        if kept and text[chars:] not in self._tokenizer.spellings(kept[-1:], ids):
            # This tokenizer changes the text where it joins the stored ids, so they cannot be used.
            return self.prompt(messages, tools=tools, continues_reply=continues_reply, settings=given)
        words = list(map(words_of, guarded[len(spans) :]))
        special = self._tokenizer.special
        closer = last if special.fullmatch(last := self._tokenizer.decode(kept[-1:])) else ""
        return kept + ids, spans + locate(words, rest, token_ends, special, len(kept), closer)

    def _guarded(self, message: Fields, mark: str) -> Fields:
        """Break up text that looks like a control token, so that it stays text."""

        def broken(value: Any, pattern: re.Pattern[str]) -> Any:
            return map_texts(
                value, lambda text: pattern.sub(lambda found: found[0][0] + mark + found[0][1:], text)
            )

        guarded: Fields = broken(message, self._tokenizer.markers)
        if message.get("role") == "assistant":  # Its thinking has real markers.
            own = {key: message[key] for key in ("content", "reasoning_content") if key in message}
            guarded |= broken(own, self._tokenizer.special)
        return guarded

    def _render(self, messages: list[Fields], tools: list[Fields], settings: Settings) -> str:
        given = tools if tools and self.abilities.tools.takes_tools else []
        return self._jinja.render(templating.fitted(messages, tools, self.abilities), given, settings)

    def _after_import(self, messages: list[Fields], mark: str, settings: Settings) -> str:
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
            spellings = self._tokenizer.spellings(before, stored[previous : message.end])
            piece = next((each for each in spellings if text.startswith(each, chars)), "")
            if not piece:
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


def _marked_position(marked: str, mark: str, chars: int) -> int:
    position = chars
    for found in re.finditer(mark, marked):
        if found.start() >= position:
            break
        position += 1
    return position
