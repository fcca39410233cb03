"""Keep a reply within a schema or a tool's format while it is sampled, with llguidance."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import replace

import llguidance
import numpy as np

from sessionstore.chat.calls import CallFormat
from sessionstore.chat.requests import Request
from sessionstore.chat.tools import Tool, Toolset
from sessionstore.engine.errors import ModelError
from sessionstore.engine.grammar import Grammar
from sessionstore.engine.kernels.reference import Floats
from sessionstore.engine.tokenizer import Tokenizer
from sessionstore.errors import InvalidInput

# Its default bounds on a schema's work stay, since one reply's mask holds up all that are in its batch.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Vocabulary:
    """The bytes of every token. It takes about a second to build, so it is made at its first use."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self.size = tokenizer, size
        self.end_tokens = sorted(token for token in end_tokens if token < size)
        try:
            self.trie = llguidance.LLTokenizer(
                tokenizer.to_json(), max(size, tokenizer.size), self.end_tokens or None
            )
        except ValueError as error:
            raise ModelError(f"llguidance cannot read the model's tokenizer: {error}") from None

    def bytes_of(self, token: int) -> bytes:
        return self.trie.decode_bytes([token])

    def pieces(self, text: str) -> list[str | int]:
        pieces: list[str | int] = []
        for piece in filter(None, re.split(f"({self._tokenizer.added.pattern})", text)):
            token = self._tokenizer.id_of(piece)
            pieces.append(token if token is not None and self.trie.is_special_token(token) else piece)
        return pieces


class Constraint:
    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self._vocabulary = vocabulary
        self._matcher = llguidance.LLMatcher(vocabulary.trie, grammar, log_level=0, limits=_LIMITS)

    @classmethod
    def of_reply(
        cls,
        vocabulary: Vocabulary,
        request: Request,
        form: CallFormat | None,
        *,
        in_thought: bool,
        may_think: bool,
    ) -> "Constraint":
        """For a request that asks for a call or for JSON. Raises InvalidInput if a schema cannot be enforced."""
        grammar, toolset, alternatives = Grammar(vocabulary.pieces), request.toolset, []
        if form and toolset.callable:
            alternatives.append(grammar.calls(form, toolset))
        if request.schema is not None and toolset.choice != "required":
            alternatives.append(grammar.json(request.schema))
        constraint = cls(
            vocabulary, grammar.finished(alternatives, in_thought=in_thought, may_think=may_think)
        )
        constraint._require_no_error()
        return constraint

    @classmethod
    def of_begun_calls(
        cls, vocabulary: Vocabulary, toolset: Toolset, form: CallFormat, written: str
    ) -> "Constraint | None":
        """For calls that the model chose to make. It is too late to refuse a schema, so each is kept if it can be."""

        def compiled(tools: Iterable[Tool]) -> "Constraint | None":
            grammar = Grammar(vocabulary.pieces, lenient=True)
            with contextlib.suppress(InvalidInput):
                calls = grammar.calls(form, Toolset(tuple(tools), parallel=toolset.parallel))
                constraint = cls(vocabulary, grammar.finished([calls]))
                constraint._require_no_error()
                return constraint
            return None

        constraint = compiled(toolset.callable) or compiled(
            tool if compiled([tool]) else replace(tool, parameters={}) for tool in toolset.callable
        )
        begun = vocabulary.trie.tokenize_str(written, parse_special=True)
        return constraint if constraint and constraint._matcher.consume_tokens(begun) else None

    @property
    def is_complete(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped()

    def masked(self, logits: Floats) -> Floats:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._require_no_error()
        return np.where(
            np.unpackbits(bits, count=len(logits), bitorder="little").view(bool), logits, np.float32("-inf")
        )

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._require_no_error()

    def _require_no_error(self) -> None:
        if self._matcher.is_error():
            # Its message goes on to quote our grammar, which would tell the caller nothing.
            cause = re.sub(r"^at \d+\(\d+\): ", "", self._matcher.get_error().strip().partition("\n")[0])
            raise InvalidInput(f"the schema cannot be enforced: {cause:.300}")
