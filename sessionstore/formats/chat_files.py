"""The JSON values in a file of chats, one at a time, since an export may be larger than a board's memory."""

import contextlib
import fnmatch
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from sessionstore.common import checks
from sessionstore.errors import InvalidInput, StoreError
from sessionstore.formats.chat_shapes import is_message
from sessionstore.formats.own import TRANSCRIPT_FORMAT

MAX_CONVERSATION_CHARS = 128 * 2**20

_OPENING_BYTES = 4096
_PIECE_CHARS = 2**20
_ZIP = b"PK\x03\x04"
_SPACES = re.compile(r"[ \t\r\n]*")


def may_hold_chats(path: Path) -> bool:
    """It is an archive, or JSON that is not our own export."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with open(path, "rb") as file:
                opening = file.read(_OPENING_BYTES)
                text = opening.decode(json.detect_encoding(opening), "replace").lstrip()
                is_ours = text.startswith("{") and TRANSCRIPT_FORMAT in text
                is_json = re.match(r'\[\s*[\[\]{"]|\{\s*["}]', text)
                return opening.startswith(_ZIP) or bool(is_json and not is_ours)
    return False


def values_in(path: Path) -> Iterator[Any]:
    """The file's value, or each line's. A list of other things than messages gives its items. A ZIP is ChatGPT's."""
    try:
        with open(path, "rb") as file:
            if file.peek(len(_ZIP)).startswith(_ZIP):
                with zipfile.ZipFile(file) as archive:
                    for name in sorted(archive.namelist()):
                        if fnmatch.fnmatch(Path(name).name.lower(), "conversations*.json"):
                            with archive.open(name) as member:
                                yield from _Reader(member).values()
            else:
                yield from _Reader(file).values()
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror or error}") from None
    except RecursionError:
        raise InvalidInput(f"{path}: its JSON is nested too deeply") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InvalidInput(f"{path}: the archive cannot be read: {error}") from None
    except ValueError as error:
        raise InvalidInput(f"{path}: its JSON cannot be read: {error}") from None


class _Reader:
    def __init__(self, file: IO[bytes]) -> None:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        self._file, self._text, self._at, self._passed = io.TextIOWrapper(file, encoding), "", 0, 0

    def values(self) -> Iterator[Any]:
        while mark := self._next_mark():
            items = self._items() if mark == "[" else iter([self._value()])
            for item in items:
                yield [item, *items] if mark == "[" and is_message(item) else item

    def _items(self) -> Iterator[Any]:
        self._at += 1
        while self._next_mark() != "]":
            yield self._value()
            if (mark := self._next_mark()) not in (",", "]"):
                raise ValueError(
                    f"a list is cut short, or lacks a comma, at character {self._passed + self._at:,}"
                )
            self._at += mark == ","
        self._at += 1

    def _next_mark(self) -> str:
        """The next character that is no space. It is empty at the file's end."""
        while True:
            self._at = _SPACES.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not is_cut or not self._read_more():
                    raise ValueError(
                        f"{error.msg.removesuffix(' at')} at character {self._passed + error.pos:,}"
                    ) from None
            else:
                spelt, self._at = self._text[self._at : end], end
                mended = checks.whole_characters(spelt)
                return value if mended == spelt else json.loads(mended)

    def _read_more(self) -> bool:
        """As much again as is held, so that a long value is parsed only a few times."""
        held = len(self._text) - self._at
        if held >= MAX_CONVERSATION_CHARS:
            raise ValueError(
                f"one conversation is longer than the limit of {MAX_CONVERSATION_CHARS:,} characters"
            )
        if more := self._file.read(max(_PIECE_CHARS, min(held, MAX_CONVERSATION_CHARS - held))):
            self._text, self._at, self._passed = self._text[self._at :] + more, 0, self._passed + self._at
        return bool(more)
