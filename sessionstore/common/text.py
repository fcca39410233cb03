"""Text as people's editors save it."""


def decoded(data: bytes) -> str:
    """Windows calls UTF-16 with a BOM "Unicode", and its shell writes that."""
    return with_plain_lines(data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8"))


def with_plain_lines(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
