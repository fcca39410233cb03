"""What a search takes for a word, and the terms under which the index finds it.

Case and accents do not count. A word of three letters or more also finds the longer words that begin with it. In the
scripts that have no spaces, such as Chinese, any run of characters finds itself.
"""

import bisect
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

MAX_QUERY_CHARS = 256

_PASSAGE_CHARS = 2**18
_SHORTEST_PREFIX, _LONGEST_PREFIX = 3, 16
# Thai, Lao, Burmese, Khmer, kana, Han and emoji.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\U00020000-\U0003ffff"
    "\u2600-\u27bf\U0001f300-\U0001faff"
)
_WORD = re.compile(f"[{_UNSPACED}]+|[^ {_UNSPACED}]+")
_is_unspaced = re.compile(f"[{_UNSPACED}]").match
_VOICING_MARKS = "\u3099\u309a"  # They make another kana, where an accent leaves the same letter.


class _Folding(dict[int, str]):
    """A table for `str.translate`, which is filled as characters come. What parts words becomes a space."""

    def __missing__(self, code: int) -> str:
        parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code)).casefold())
        self[code] = folded = "".join(map(_without_accent, parts))
        return folded


def _without_accent(char: str) -> str:
    category, name = unicodedata.category(char), unicodedata.name(char, "")
    is_accent = unicodedata.combining(char) and char not in _VOICING_MARKS
    if is_accent or name.startswith(("VARIATION SELECTOR", "SOFT HYPHEN")):
        return ""
    # Unicode does not split ø, ł or ı.
    if plain := re.match(r"LATIN SMALL LETTER (?:DOTLESS )?(\w)\b", name):
        return plain[1].lower()
    return char if category[0] in "LMN" or (category == "So" and _is_unspaced(char)) else " "


_FOLDING = _Folding()


def words_of(text: str) -> list[str]:
    """Each once, without case and accents."""
    return list(dict.fromkeys(_WORD.findall(text.translate(_FOLDING))))


def text_of(body: bytes) -> str:
    """What is searched of a stored message. A system prompt is left out, since it would match every conversation."""
    try:
        message = dict(json.loads(body))
    except (ValueError, TypeError, RecursionError):  # A damaged catalogue must still be copied.
        return ""
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = [
        *(part.get("text") for part in parts if isinstance(part, dict)),
        message.get("reasoning_content"),
    ]
    said = "\n".join(text for text in texts if isinstance(text, str))
    return "" if message.get("role") == "system" else said


def passages(text: str) -> Iterator[str]:
    """A long text is searched a part at a time, in bounded memory. Every word lies whole in one of them."""
    start = 0
    while len(text) - start > _PASSAGE_CHARS:
        stop = start + _PASSAGE_CHARS
        space = max(text.rfind(char, start + MAX_QUERY_CHARS, stop) for char in " \n")
        yield text[start : stop if space < 0 else space]
        start = stop - MAX_QUERY_CHARS if space < 0 else space
    yield text[start:]


def terms_of_text(text: str) -> list[bytes]:
    return list(dict.fromkeys(_term(word) for passage in passages(text) for word in words_of(passage)))


def _term(word: str) -> bytes:
    """A capital marks where a word begins. A scan stops at it far less often than it would at each space."""
    is_whole = len(word) <= _LONGEST_PREFIX or _is_unspaced(word)
    return (word if is_whole else word[:_LONGEST_PREFIX]).encode().capitalize()


def listed(terms: Iterable[bytes]) -> bytes:
    return b" ".join((b"", *terms, b""))


def needle(word: str) -> bytes:
    """The listed terms of a text that holds the word contain this. So may those of a few others."""
    term = _term(word)
    if _is_unspaced(word):
        return term
    return (b"" if term[:1].isupper() else b" ") + term + (b" " if len(word) < _SHORTEST_PREFIX else b"")


def may_hold(text: str, word: str) -> bool:
    """Far quicker than `occurrences`."""
    return word in text.translate(_FOLDING)


def occurrences(text: str, words: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each of the words where it stands in the text, from the start to the stop."""
    patterns = {word: re.compile(_pattern(word)) for word in words}
    folded = text.translate(_FOLDING)
    # Where each character of the text begins in the folded one.
    edges = list(itertools.accumulate((len(_FOLDING[ord(char)]) for char in text), initial=0))
    for word, pattern in patterns.items():
        for found in pattern.finditer(folded):
            start, last = (bisect.bisect_right(edges, at) - 1 for at in (found.start(), found.end() - 1))
            yield word, start, bisect.bisect_right(edges, edges[last + 1]) - 1


def _pattern(word: str) -> str:
    if _is_unspaced(word):
        return re.escape(word)
    letter = f"[^ {_UNSPACED}]"
    return f"(?<!{letter}){re.escape(word)}" + (
        f"{letter}*" if len(word) >= _SHORTEST_PREFIX else f"(?!{letter})"
    )
