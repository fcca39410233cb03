"""Turn a JSON schema's `pattern`, which may match anywhere in a text, into one for the whole text."""

import re

_ANYTHING = "(?s:.*)"
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
# JSON Schema's classes are ASCII, and llguidance's are Unicode.
_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
_BETWEEN_SLASHES = {"/": r"\/", "\n": r"\n", "\r": r"\r"}


def for_whole_text(pattern: str) -> str:
    """As Lark writes it. An anchor that opens or ends no top-level branch stays, and llguidance refuses it."""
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
