"""Read people's text from a file or a pipe."""

import select
import sys
from collections.abc import Iterator
from typing import BinaryIO

from sessionstore import InvalidInput
from sessionstore.cli import output
from sessionstore.transcript import MAX_MESSAGE_BYTES

# A program may start us with a pipe that it never writes to or closes, so this wait has an end.
_PIPE_WAIT_SECONDS = 2


def whole(stream: BinaryIO) -> str:
    return _decoded(stream.read(MAX_MESSAGE_BYTES + 1))


def lines(stream: BinaryIO) -> Iterator[str]:
    while line := stream.readline(MAX_MESSAGE_BYTES + 1):
        yield _decoded(line).strip()


def piped_document(*, wait: bool) -> str:
    """What stdin holds, unless it is a terminal. Without `wait`, a pipe that stays silent is left alone."""
    if sys.stdin is None or (sys.stdin.isatty() and not wait):
        return ""
    if not wait and not select.select([sys.stdin], [], [], _PIPE_WAIT_SECONDS)[0]:
        output.note("nothing has come on stdin, so the message is sent alone; --stdin waits for a slow pipe")
        return ""
    return whole(sys.stdin.buffer).strip()


def _decoded(data: bytes) -> str:
    if len(data) > MAX_MESSAGE_BYTES:
        raise InvalidInput(f"the message is longer than the limit of {MAX_MESSAGE_BYTES:,} bytes")
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"the input is not {error.encoding.upper()} text at byte {error.start:,}"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
