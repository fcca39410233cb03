"""One reply in the making, as steps that a loop or a scheduler drives."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from sessionstore.engine.conversation import Conversation, Reuse
from sessionstore.engine.kernels.reference import Floats
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.sampling import Sampler, Sampling
from sessionstore.engine.textstream import TextStream

Finish = Literal["stop", "length", "cancelled"]

PREFILL_CHUNK = 256
_SAVE_EVERY = 512


@dataclass(frozen=True)
class Result:
    tokens: list[int]
    """The reply's ids, with the end token if the model gave one."""
    text: str
    finish_reason: Finish
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int
    """Prompt tokens that entered the model."""
    prompt_logits: Floats | None = field(repr=False, compare=False)
    """After the last prompt token; None if the prefill was cancelled."""
    reuse: Reuse
    first_token_seconds: float | None
    warning: str = ""
    """Why some of the state was not saved."""


class Generation:
    def __init__(
        self,
        conversation: Conversation,
        prompt: Sequence[int],
        sampling: Sampling,
        text: TextStream | None,
        end_tokens: frozenset[int],
        context: int,
    ) -> None:
        self._began = time.perf_counter()
        self.conversation = conversation
        self.ids = list(prompt)
        """The prompt, then the reply so far."""
        self.prompt_length = len(prompt)
        self.finish_reason: Finish | None = None
        self._longest = (
            context if sampling.max_tokens is None else min(context, len(prompt) + sampling.max_tokens)
        )
        self._sampler = Sampler(sampling)
        self._text = text
        self._pieces: list[str] = []
        self._end_tokens = end_tokens
        self._prompt_logits: Floats | None = None
        self._first_token_seconds: float | None = None
        self.reuse = conversation.resume(prompt)
        self._saved_to = self.reuse.tokens

    @property
    def prefilling(self) -> bool:
        return len(self.conversation.ids) < self.prompt_length

    def move_to(self, conversation: Conversation) -> None:
        """Go on in other memory. Whatever cannot be restored into it is computed again."""
        self.conversation = conversation
        conversation.resume(self.ids)

    def next_chunk(self, most: int = PREFILL_CHUNK) -> Chunk:
        start = len(self.conversation.ids)
        stop = min(len(self.ids), start + most)
        self.conversation.reserve(stop)
        return Chunk(self.ids[start:stop], start, self.conversation.state, wants_logits=stop == len(self.ids))

    def advance(self, chunk: Chunk, logits: Floats | None) -> str:
        """Take the outcome of a forward pass over `chunk`. Returns any new text."""
        self.conversation.ids += chunk.tokens
        if logits is None:
            if chunk.stop - self._saved_to >= _SAVE_EVERY:
                self._saved_to = chunk.stop
                self.conversation.save_meanwhile()
            return ""
        if self._prompt_logits is None:
            self._prompt_logits = logits.copy()
            self._first_token_seconds = time.perf_counter() - self._began
        if len(self.ids) >= self._longest:
            return self.finish("length")
        token = self._sampler.choose(logits)
        self.ids.append(token)
        if token in self._end_tokens:
            return self.finish("stop")
        piece = self._text.push(token) if self._text else ""
        self._pieces.append(piece)
        if self._text and self._text.stopped:
            return piece + self.finish("stop")
        return piece + (self.finish("length") if len(self.ids) >= self._longest else "")

    def finish(self, reason: Finish) -> str:
        """End the reply here. Returns the text that was still held back."""
        self.finish_reason = reason
        self._pieces.append(self._text.finish() if self._text else "")
        return self._pieces[-1]

    def result(self) -> Result:
        assert self.finish_reason is not None
        return Result(
            tokens=self.ids[self.prompt_length :],
            text="".join(self._pieces),
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.reuse.tokens,
            computed_tokens=min(len(self.conversation.ids), self.prompt_length) - self.reuse.tokens,
            prompt_logits=self._prompt_logits,
            reuse=self.reuse,
            first_token_seconds=self._first_token_seconds,
        )
