"""Keep a reply within a schema or a tool's format while it is sampled, with llguidance."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import llguidance
import numpy as np

from sessionstore.conversation import thinking
from sessionstore.conversation.calls import CallFormat
from sessionstore.conversation.tools import Tool, Toolset
from sessionstore.engine.kernels.reference import Floats
from sessionstore.engine.text import grammar
from sessionstore.engine.text.lark import Rules
from sessionstore.engine.text.tokenizer import Tokenizer
from sessionstore.errors import InvalidInput, ModelError
from sessionstore.runtime.requests import Request

# Its default bounds on a schema's work stay, since one reply's mask holds up all that are in its batch.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Vocabulary:
    """The bytes of every token. It takes about a second to build, so it is made at its first use."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self.size = tokenizer, size
        self.thought_markers = tokenizer.thought_markers or thinking.USUAL
        self.end_tokens = sorted(token for token in end_tokens if token < size)
        try:
            self.trie = llguidance.LLTokenizer(
                _with_markers_alone(tokenizer), max(size, tokenizer.size), self.end_tokens or None
            )
        except ValueError as error:
            raise ModelError(f"llguidance cannot read the model's tokenizer: {error}") from None

    def bytes_of(self, token: int) -> bytes:
        return self.trie.decode_bytes([token])

    def pieces(self, text: str) -> list[str | int]:
        pieces: list[str | int] = []
        for piece in filter(None, re.split(f"({self._tokenizer.markers.pattern})", text)):
            token = self._tokenizer.id_of(piece)
            pieces.append(token if token is not None and self.trie.is_special_token(token) else piece)
        return pieces


def _with_markers_alone(tokenizer: Tokenizer) -> str:
    """llguidance takes every added token that looks like a tag for a control token, and masks it in strings."""
    described = json.loads(tokenizer.to_json())
    added, vocabulary = described["added_tokens"], described["model"].get("vocab")
    if isinstance(vocabulary, dict):  # The ids of those that stay must not shift.
        vocabulary |= {token["content"]: token["id"] for token in added}
    described["added_tokens"] = [
        token
        for token in added
        if tokenizer.markers.fullmatch(token["content"]) or not re.fullmatch("<[!-~]*>", token["content"])
    ]
    return json.dumps(described)


class Constraint:
    def __init__(self, vocabulary: Vocabulary, lark: str) -> None:
        self._vocabulary = vocabulary
        self._matcher = llguidance.LLMatcher(vocabulary.trie, lark, log_level=0, limits=_LIMITS)
        self._require_no_error()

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
        toolset = request.toolset
        is_required = toolset.choice == "required"

        def compiled(tools: Sequence[Tool]) -> Constraint:
            rules, alternatives = Rules(vocabulary.pieces), []
            if form and tools:
                alternatives.append(
                    grammar.calls(rules, form, tools, parallel=toolset.parallel, lenient=not is_required)
                )
            if request.schema is not None and not is_required:
                alternatives.append(rules.json(request.schema))
            return cls(
                vocabulary,
                grammar.reply(
                    rules,
                    alternatives,
                    vocabulary.thought_markers,
                    in_thought=in_thought,
                    may_think=may_think,
                ),
            )

        if is_required or not toolset.callable:
            return compiled(toolset.callable)
        compiled([])  # A fault of the reply's own schema is nothing to blame each tool for.
        return _as_strict_as_can_be(compiled, toolset.callable)

    @classmethod
    def of_begun_calls(
        cls, vocabulary: Vocabulary, toolset: Toolset, form: CallFormat, written: str
    ) -> "Constraint | None":
        """For calls that the model chose to make. None if it has begun them in some other way."""

        def compiled(tools: Sequence[Tool]) -> Constraint:
            rules = Rules(vocabulary.pieces)
            calls = grammar.calls(rules, form, tools, parallel=toolset.parallel, lenient=True)
            return cls(vocabulary, grammar.reply(rules, [calls]))

        with contextlib.suppress(InvalidInput):
            constraint = _as_strict_as_can_be(compiled, toolset.callable)
            if constraint._matcher.consume_tokens(vocabulary.trie.tokenize_str(written, parse_special=True)):
                return constraint
        return None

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

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return self._matcher.compute_ff_tokens()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._require_no_error()

    def _require_no_error(self) -> None:
        if self._matcher.is_error():
            # Its message goes on to quote our grammar, which would tell the caller nothing.
            cause = re.sub(r"^at \d+\(\d+\): ", "", self._matcher.get_error().strip().partition("\n")[0])
            raise InvalidInput(f"the schema cannot be enforced: {cause:.300}")


def _as_strict_as_can_be(
    compiled: Callable[[Sequence[Tool]], Constraint], tools: Sequence[Tool]
) -> Constraint:
    """A tool that may never be called must not spoil a request. If its schema does not compile, it has none."""

    def compilable(tool: Tool) -> Tool:
        with contextlib.suppress(InvalidInput):
            compiled([tool])
            return tool
        return replace(tool, parameters={})

    with contextlib.suppress(InvalidInput):
        return compiled(tools)
    with contextlib.suppress(InvalidInput):
        return compiled(list(map(compilable, tools)))
    return compiled([replace(tool, parameters={}) for tool in tools])
