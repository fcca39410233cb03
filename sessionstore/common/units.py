"""Sizes and ages as people type and read them."""

import re
from decimal import Decimal

from sessionstore.errors import InvalidInput

_SIZE_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_AGE_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        7 * 86400: "w wk wks week weeks",
        30 * 86400: "mo month months",
        365 * 86400: "y yr yrs year years",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"((?:\d{1,3}(?:[,_]\d{3}){1,6}|\d{1,20})(?:\.\d{0,20})?|\.\d{1,20})"


def parse_size(text: str) -> int:
    """`2GB` counts in thousands; `2GiB`, and `2G` as in `du`, in 1,024s."""
    found = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])(i?b|i)?|b|bytes?)?", text.strip().lower())
    if not found:
        raise InvalidInput(f"{text!r:.40} is not a size; write it like 500MB, 2G or 1.5GiB")
    number, prefix, suffix = found.groups("")
    return int(_decimal(number) * (1000 if suffix == "b" else 1024) ** _SIZE_POWERS[prefix])


def parse_count(text: str) -> int:
    """`8192`, `8,192`, or `8k` as contexts are counted, in 1,024s."""
    found = re.fullmatch(r"(\d{1,3}(?:[,_]\d{3}){1,5}|\d{1,15})\s*(k?)", text.strip().lower())
    if not found:
        raise InvalidInput(f"{text!r:.40} is not a count; write a whole number like 8 or 8,192")
    return int(_decimal(found[1])) * (1024 if found[2] else 1)


def parse_age(text: str) -> float:
    """Seconds, from text such as `7d`, `12 hours` or `1h 30m`."""
    part = _NUMBER + r"\s*([a-z]+)\s*"
    tidy = text.strip().lower()
    if re.fullmatch(_NUMBER + r"\s*M", text.strip()):
        raise InvalidInput(f"{text!r:.40} could be minutes or months; write min or mo")
    if tidy == "0":
        return 0.0
    parts = re.findall(part, tidy) if re.fullmatch(f"(?:{part})+", tidy) else []
    if not parts or any(unit not in _AGE_SECONDS for _, unit in parts):
        raise InvalidInput(f"{text!r:.40} is not an age; write it like 30m, 12 hours or 7d")
    return float(sum(_decimal(number) * _AGE_SECONDS[unit] for number, unit in parts))


def _decimal(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("_", ""))


def format_size(size: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}"
    return f"{size} B"


def format_limit(size: int | None) -> str:
    return "none" if size is None else format_size(size)


def format_age(seconds: float) -> str:
    for length, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= length:
            return f"{int(seconds // length)} {unit} ago"
    return "just now"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
