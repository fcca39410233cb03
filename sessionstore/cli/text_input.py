"""Read people's text from a file or a pipe."""

import os
import stat
import sys
import threading
from collections.abc import Iterator
from typing import BinaryIO

from sessionstore import InvalidInput
from sessionstore.cli import output
from sessionstore.common.text import decoded
from sessionstore.store.transcript import MAX_MESSAGE_BYTES

_SECONDS_BEFORE_NOTE = 2
_WAITING = "waiting for the text on stdin to end; to send the message alone, run the command with </dev/null"


def whole(stream: BinaryIO) -> str:
    return _decoded(_blocking(stream).read(MAX_MESSAGE_BYTES + 1))


def lines(stream: BinaryIO) -> Iterator[str]:
    while line := _blocking(stream).readline(MAX_MESSAGE_BYTES + 1):
        yield _decoded(line).strip()


def piped_document(*, is_asked_for: bool) -> str:
    """All that stdin holds, however long it takes. A terminal is read only if that was asked for."""
    if sys.stdin is None or (sys.stdin.isatty() and not is_asked_for):
        return ""
    # A program may start us with a pipe that it never closes, and its author needs to know what we wait for.
    note = threading.Timer(_SECONDS_BEFORE_NOTE, output.note, [_WAITING])
    try:
        if not is_asked_for:
            note.start()
        return whole(sys.stdin.buffer).rstrip().lstrip("\n")
    finally:
        note.cancel()


def is_piped() -> bool:
    """Whether stdin is a pipe or a file, and not a terminal or /dev/null."""
    return sys.stdin is not None and not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)


def _blocking(stream: BinaryIO) -> BinaryIO:
    """A pipe may be inherited in non-blocking mode, where a pause would read as its end."""
    os.set_blocking(stream.fileno(), True)
    return stream


def _decoded(data: bytes) -> str:
    if len(data) > MAX_MESSAGE_BYTES:
        raise InvalidInput(f"the message is longer than the limit of {MAX_MESSAGE_BYTES:,} bytes")
    try:
        return decoded(data)
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"the input is not {error.encoding.upper()} text at byte {error.start:,}"
        ) from None
