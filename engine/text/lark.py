"""Build a grammar rule by rule, in the Lark dialect that llguidance compiles."""

import json
import re
from collections.abc import Callable, Sequence

from sessionstore.conversation.calls import ANY_ID, ANY_NUMBER
from sessionstore.conversation.tools import Schema
from sessionstore.errors import InvalidInput

ANY_CHARACTER = "(?s:.)"

# JSON gets the spelling that a template gives it, so that a reply's tokens are also those of the next prompt.
_JSON_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "coerce_one_of": True,
}
_MOST_CHARS = 2**22  # Each argument that refers to definitions needs its own copy of them.
_PLACEHOLDERS = {ANY_ID: f"/[A-Za-z0-9]{{{len(ANY_ID)}}}/", ANY_NUMBER: "/[0-9]+/"}
_PARAMETER_BITS = 64
_ANYTHING = "(?s:.*)"
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
# JSON Schema's classes are ASCII, and llguidance's are Unicode.
_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
_BETWEEN_SLASHES = {"/": r"\/", "\n": r"\n", "\r": r"\r"}

Pieces = Callable[[str], Sequence[str | int]]
"""Splits a text into plain text and the ids of the tokens that no plain text stands for."""


class Rules:
    """Each method returns an expression that another rule can use."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._rules: dict[str, str] = {}
        self._chars = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + rest for name, rest in self._rules.items())])

    def declare(self, kind: str = "rule") -> str:
        """For a rule that refers to itself."""
        self._rules[name := f"{kind}{len(self._rules)}"] = ""
        return name

    def define(self, name: str, body: str, options: str = "") -> str:
        self._chars += len(body)
        if self._chars > _MOST_CHARS:
            raise InvalidInput(
                f"the schemas make a grammar of more than the limit of {_MOST_CHARS:,} characters"
            )
        self._rules[name] = f"{options}: {body}"
        return name

    def one_of(self, *alternatives: str) -> str:
        return self.define(self.declare(), " | ".join(alternatives))

    def terminal(self, body: str) -> str:
        """Only a terminal can intersect expressions, and its name has capitals."""
        return self.define(self.declare("TEXT"), body)

    def json(self, schema: Schema, *, lenient: bool = False) -> str:
        """With `lenient`, the keywords that llguidance cannot enforce are passed over."""
        return self.one_of(
            f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS | {'lenient': lenient}})}"
        )

    def literal(self, text: str) -> str:
        words: list[str] = []
        for part in filter(None, re.split(f"({ANY_ID}|{ANY_NUMBER})", text)):
            if part in _PLACEHOLDERS:
                words.append(_PLACEHOLDERS[part])
            else:
                words += [
                    f"<[{piece}]>" if isinstance(piece, int) else quoted(piece)
                    for piece in self._pieces(part)
                ]
        return " ".join(words) or '""'

    def text_up_to(self, end: str, text: str = f"/{ANY_CHARACTER}*/") -> str:
        if any(isinstance(piece, int) for piece in self._pieces(end)):
            return f"{text} {self.literal(end)}"
        return self.define(self.declare(), f"{text} {quoted(end)}", "[lazy]")

    def in_any_order(
        self,
        required: Sequence[str],
        optional: Sequence[str],
        repeated: Sequence[str],
        *,
        opening: str,
        between: str,
        closing: str,
        empty: str,
    ) -> str:
        """Each of the first two kinds of member comes once at most. The rule's parameter has a bit for each."""
        if len(required) > _PARAMETER_BITS:
            raise InvalidInput(
                f"the schema cannot be enforced: an object requires over {_PARAMETER_BITS} properties"
            )
        members, rest = [*required, *optional], self.declare()
        counted, uncounted = members[:_PARAMETER_BITS], [*members[_PARAMETER_BITS:], *repeated]
        later = [
            f"{between} {each} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, each in enumerate(counted)
        ]
        later += [f"{between} {each} {rest}::_" for each in uncounted]
        later.append(f"{closing} %if is_ones([0:{len(required)}])" if required else closing)
        first = [f"{opening} {each} {rest}::{1 << bit:#x}" for bit, each in enumerate(counted)]
        first += [f"{opening} {each} {rest}::0x0" for each in uncounted]
        if not counted:  # A parameter that nothing reads is an error.
            anything = f"({' | '.join(uncounted)})"
            first, later = (
                [f"{opening} {anything} ({between} {anything})* {rest}"] * bool(uncounted),
                [closing],
            )
        self.define(rest, " | ".join(later), "::_" if counted else "")
        return self.one_of(*first, *([] if required else [empty]))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def for_whole_text(pattern: str) -> str:
    """A JSON schema's `pattern`, which may match anywhere in a text, as a Lark pattern for the whole text.

    An anchor that opens or ends no top-level branch stays, and llguidance refuses it.
    """
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    spelt = _CLASSES | _BETWEEN_SLASHES
    whole = "|".join(map(_anchored, branches))
    return "/" + re.sub(r"\\.|[/\n\r]", lambda found: spelt.get(found[0], found[0]), whole) + "/"


def _anchored(pieces: list[str]) -> str:
    pieces = pieces[1:] if pieces[:1] == ["^"] else [_ANYTHING, *pieces]
    return "".join(pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, _ANYTHING])
