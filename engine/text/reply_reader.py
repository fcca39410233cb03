"""Read a reply token by token: its text, thinking and calls, and what its next token may be."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sessionstore.conversation import thinking
from sessionstore.conversation.events import Delta, TextDelta
from sessionstore.conversation.prompts import Prompt
from sessionstore.conversation.reply_parser import ReplyParser
from sessionstore.engine.kernels.reference import Floats
from sessionstore.engine.model import Model
from sessionstore.engine.text.tokenizer import TextStream
from sessionstore.runtime.requests import Request

if TYPE_CHECKING:
    from sessionstore.engine.text.constraints import Constraint


class ReplyReader:
    def __init__(self, model: Model, request: Request, prompt: Prompt) -> None:
        tokenizer, toolset = model.tokenizer, request.toolset
        self._model, self._request = model, request
        self._written: list[str] = []
        self._unsettled = ""
        """Text that may yet turn out to be a stop string."""
        last_words = tokenizer.decode(prompt.ids[-4:]).rstrip() if request.prompt is None else ""
        self._markers = markers = tokenizer.thought_markers or thinking.USUAL
        self._begins_in_thought = last_words.endswith(markers.opening)
        can_think = request.prompt is None and tokenizer.thought_markers is not None
        self._splitter = (
            thinking.ThinkingSplitter(markers, begun=self._begins_in_thought) if can_think else None
        )
        form = model.template.abilities.tools.form if toolset.tools else None
        self._form, self._banned = form if toolset.callable else None, None
        if self._form:
            model.vocabulary  # noqa: B018 - It is built now, and not in a step that others wait for.
        elif form and form.marker:
            self._banned = tokenizer.id_of(form.marker)
        self._parser = ReplyParser(request.sampling.stops, toolset, self._form)
        kept = (self._form.text if self._form else "") + ("".join(markers) if can_think else "")
        self._text = TextStream(
            tokenizer, kept=kept, goes_on=request.prompt is not None or request.continues_reply
        )
        self._constraint: Constraint | None = None
        self._is_free = request.schema is None and toolset.choice != "required"
        if not self._is_free:
            from sessionstore.engine.text import constraints

            self._constraint = constraints.Constraint.of_reply(
                model.vocabulary,
                request,
                self._form,
                in_thought=self._begins_in_thought and can_think,
                may_think=can_think
                and prompt.settings.thinking is not False
                and not last_words.endswith(markers.closing),
            )

    @property
    def stop_text(self) -> str | None:
        return self._parser.stops.found

    @property
    def has_calls(self) -> bool:
        return self._parser.has_calls

    @property
    def has_ended(self) -> bool:
        """A model that has an end token writes it also after a complete call, as the next prompt will have it."""
        if self._constraint and self._constraint.is_complete and not self._model.vocabulary.end_tokens:
            return True
        return self._parser.has_ended

    def allowed(self, logits: Floats) -> Floats:
        if self._banned is not None:
            logits = logits.copy()
            logits[self._banned] = -np.inf
        return self._constraint.masked(logits) if self._constraint else logits

    def forced(self) -> list[int]:
        return self._constraint.forced() if self._constraint else []

    def push(self, token: int) -> list[Delta]:
        if self._constraint:
            self._constraint.advance(token)
        text = self._text.push(token)
        deltas, calls = self._parser.push(self._split(text)), self._parser.calls
        if self._is_free and self._form and calls and calls.announced:
            from sessionstore.engine.text import constraints

            self._is_free = False
            self._constraint = constraints.Constraint.of_begun_calls(
                self._model.vocabulary, self._request.toolset, self._form, calls.announced
            )
        return self._reported(text, deltas)

    def finish(self, *, is_whole: bool) -> list[Delta]:
        text = "" if self.stop_text else self._text.finish()
        deltas = self._parser.push(self._split(text, final=True))
        return self._reported(text, deltas + self._parser.finish(is_whole=is_whole))

    def as_written(self) -> dict[str, Any]:
        """A reply is stored as it was written, so that its ids still spell it in the next turn."""
        text = "".join(self._written)
        return {"role": "assistant", "content": text} | thinking.mark(
            text, self._markers, begun=self._begins_in_thought
        )

    def _split(self, text: str, *, final: bool = False) -> list[Delta]:
        return self._splitter.push(text, final=final) if self._splitter else [TextDelta(text)]

    def _reported(self, text: str, deltas: list[Delta]) -> list[Delta]:
        text = self._unsettled + text
        end = len(text) - self._parser.stops.withheld - (self._splitter.undecided if self._splitter else 0)
        settled, self._unsettled = text[:end], text[end:]
        self._written.append(settled)
        if self._request.splits_thinking:
            return deltas
        return [TextDelta(settled)] if settled else []
