"""Fill in the middle: ask a model for code for what goes between a prefix and a suffix."""

from collections.abc import Callable
from typing import NamedTuple

from sessionstore.errors import Unsupported


class Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str


KNOWN = (
    Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
)


def markers_of(is_token: Callable[[str], bool]) -> Markers | None:
    return next((markers for markers in KNOWN if all(map(is_token, markers))), None)


def prompt(prefix: str, suffix: str, encode: Callable[[str], list[int]]) -> str:
    """The prefix comes first, so its state is reused while someone types at its end."""
    markers = markers_of(lambda marker: len(encode(marker)) == 1)
    if markers is None:
        raise Unsupported("suffix", "this model has no tokens for filling in the middle")
    return f"{markers.prefix}{prefix}{markers.suffix}{suffix}{markers.middle}"
