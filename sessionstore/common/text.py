"""Text as people's editors save it."""

import codecs

UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def decoded(data: bytes) -> str:
    """Windows calls UTF-16 with a BOM "Unicode", and its shell writes that."""
    return with_plain_lines(data.decode("utf-16" if data.startswith(UTF16_BOMS) else "utf-8"))


def with_plain_lines(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
