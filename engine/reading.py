"""Read a reply token by token: its text, thinking and calls, and what its next token may be."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sessionstore.chat import thinking
from sessionstore.chat.calls import CallParser
from sessionstore.chat.events import Delta, TextDelta
from sessionstore.chat.requests import Request
from sessionstore.engine.kernels.reference import Floats
from sessionstore.engine.textstream import TextStream

if TYPE_CHECKING:
    from sessionstore.engine.constraints import Constraint
    from sessionstore.engine.engine import Engine


class ReplyReader:
    def __init__(self, engine: "Engine", request: Request, prompt: list[int]) -> None:
        tokenizer, toolset = engine.tokenizer, request.toolset
        self._engine, self._toolset = engine, toolset
        self._written: list[str] = []
        last_words = tokenizer.decode(prompt[-4:]).rstrip() if request.prompt is None else ""
        self._begins_in_thought = last_words.endswith(thinking.OPEN)
        can_think = request.prompt is None and tokenizer.id_of(thinking.CLOSE) is not None
        self._splitter = self._parser = self._banned = None
        if can_think and request.splits_thinking:
            self._splitter = thinking.ThinkingSplitter(begun=self._begins_in_thought)
        self._form = engine.template.call_format if toolset.tools else None
        if self._form and toolset.callable:
            self._parser = CallParser(self._form, toolset)
            engine.vocabulary  # noqa: B018 - It is built now, and not in a step that others wait for.
        elif self._form and self._form.marker:
            self._banned = tokenizer.id_of(self._form.marker)
        self._text = TextStream(
            tokenizer, request.sampling.stops, kept=self._form.text if self._form and self._parser else ""
        )
        self._constraint: Constraint | None = None
        self._is_free = request.schema is None and toolset.choice != "required"
        if not self._is_free:
            from sessionstore.engine import constraints

            self._constraint = constraints.Constraint.of_reply(
                engine.vocabulary,
                request,
                self._form,
                in_thought=self._begins_in_thought and can_think,
                may_think=can_think
                and request.thinking is not False
                and not last_words.endswith(thinking.CLOSE),
            )

    @property
    def stop_text(self) -> str | None:
        return self._text.stop_text

    @property
    def has_calls(self) -> bool:
        return bool(self._parser and self._parser.calls)

    @property
    def has_ended(self) -> bool:
        """A model that has an end token writes it also after a complete call, as the next prompt will have it."""
        if self._constraint and self._constraint.is_complete and not self._engine.vocabulary.end_tokens:
            return True
        return self.stop_text is not None

    def allowed(self, logits: Floats) -> Floats:
        if self._banned is not None:
            logits = logits.copy()
            logits[self._banned] = -np.inf
        return self._constraint.masked(logits) if self._constraint else logits

    def push(self, token: int) -> list[Delta]:
        if self._constraint:
            self._constraint.advance(token)
        deltas = self._read(self._text.push(token))
        if self._is_free and self._form and self._parser and self._parser.announced:
            from sessionstore.engine import constraints

            self._is_free = False
            self._constraint = constraints.Constraint.of_begun_calls(
                self._engine.vocabulary, self._toolset, self._form, self._parser.announced
            )
        return deltas

    def finish(self) -> list[Delta]:
        return self._read(self._text.finish(), final=True)

    def as_written(self) -> dict[str, Any]:
        """A reply is stored as it was written, so that its ids still spell it in the next turn."""
        text = "".join(self._written)
        return {"role": "assistant", "content": text} | thinking.mark(text, begun=self._begins_in_thought)

    def _read(self, text: str, *, final: bool = False) -> list[Delta]:
        self._written.append(text)
        deltas: list[Delta] = [TextDelta(text)] if text else []
        if self._splitter:
            deltas = self._splitter.push(text, final=final)
        return self._parser.push(deltas, final=final) if self._parser else deltas
