"""Checks of callers' arguments, and the limits of size that they enforce."""

import itertools
import json
import math
import operator
import re
from typing import Any

from sessionstore.errors import InvalidInput

MAX_NAME_CHARS = 256
MAX_JSON_DEPTH = 64
MAX_INTEGER = 2**63 - 1  # SQLite's

_SURROGATE = re.compile("[\ud800-\udfff]")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_ESCAPE = re.compile(r"\\(?:\\|ud[89ab]..\\ud[c-f]..|(?P<half>ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)


def name(value: object, what: str, *, max_chars: int = MAX_NAME_CHARS) -> str:
    """Any printable text, taken exactly as it is."""
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be text, not {type(value).__name__}")
    if not 1 <= len(value) <= max_chars:
        raise InvalidInput(f"{what} must have 1 to {max_chars:,} characters, not {len(value):,}")
    if found := _UNPRINTABLE.search(value):
        raise InvalidInput(f"{what} must be printable, but holds U+{ord(found.group()):04X}")
    return value


def integer(value: Any, what: str, *, low: int = 0, high: int = MAX_INTEGER) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidInput(f"{what} must be a whole number, not {value!r:.40}")
    number = operator.index(value)
    if not low <= number <= high:
        bounds = f"at least {low:,}" if number < low and high == MAX_INTEGER else f"{low:,} to {high:,}"
        raise InvalidInput(f"{what} must be {bounds}, not {number:,}")
    return number


def seconds(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise InvalidInput(f"{what} must be a number of seconds, 0 or more, not {value!r:.40}")
    return float(value)


def whole_characters(json_: str) -> str:
    """JSON in which U+FFFD stands for each half of a character, as JavaScript leaves when it cuts a text short."""
    if "\\ud" not in json_ and "\\uD" not in json_:
        return json_
    return _ESCAPE.sub(lambda found: "\\ufffd" if found["half"] else found[0], json_)


def stored_json(value: object) -> str:
    """The one spelling of JSON in the catalogue, where messages are compared as text."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def json_text(value: object, what: str, *, max_bytes: int) -> str:
    """`value` as JSON that reads back equal."""
    json_value(value, what)
    try:
        text = stored_json(value)
        size = len(text.encode())
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{what} cannot be stored as JSON: {error}") from None
    if size > max_bytes:
        raise InvalidInput(f"{what} takes {size:,} bytes as JSON; the limit is {max_bytes:,}")
    return text


def json_value(value: object, what: str, levels_left: int = MAX_JSON_DEPTH) -> None:
    """Refuse what Python's JSON lets through and others' does not. It makes no copy of any text."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise InvalidInput(f"{what} cannot be stored as JSON: surrogates are not allowed in text")
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidInput(f"{what} cannot be stored as JSON: {value} is not a JSON number")
    elif isinstance(value, dict | list | tuple):
        if levels_left == 0:
            raise InvalidInput(f"{what} is nested deeper than {MAX_JSON_DEPTH} levels")
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            raise InvalidInput(f"{what} has a key that is not text")
        for item in itertools.chain(value, value.values()) if isinstance(value, dict) else value:
            json_value(item, what, levels_left - 1)
