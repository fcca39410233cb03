"""Read files as documents. The same file gives the same text, however it was saved and whoever brings it."""

import base64
import codecs
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from sessionstore import InvalidInput
from sessionstore.common.paths import expanded
from sessionstore.common.text import UTF16_BOMS, decoded
from sessionstore.conversation import pdf_text
from sessionstore.conversation.messages import Document, Media, Message, Part

MAX_FILE_BYTES = 64 * 2**20
MAX_CHARS = 4 * 2**20
"""Of the documents that come together. That is about a million tokens."""
MAX_FILES = 1000
MAX_PDF_SECONDS = 60

_OPENING_BYTES = 1024
_one_pdf_at_a_time = threading.Lock()


class NoText(InvalidInput):
    """A file of some other kind, an empty one, or a PDF that cannot be opened."""


def of_bytes(name: str, data: bytes) -> Document:
    what = name or "the file"
    if len(data) > MAX_FILE_BYTES:
        raise InvalidInput(f"{what} is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    document = Document.of(name, _text_of_pdf(what, data) if _is_pdf(data) else _plain_text(what, data))
    if not document.text:
        raise NoText(f"{what} is empty")
    return document


def of_paths(paths: Sequence[Path], on_skip: Callable[[str], None]) -> list[Document]:
    """In the order given. A folder gives its files by their paths, but for hidden ones and those that have no text."""
    found: list[Document] = []
    for path in (expanded(path) for path in paths):
        before, is_folder = len(found), path.is_dir()
        for file in _files_in(path) if is_folder else [path]:
            name = Path(path.resolve().name, file.relative_to(path)).as_posix() if is_folder else path.name
            try:
                found.append(of_bytes(name, _read(file)))
            except NoText as error:
                if not is_folder:
                    raise
                on_skip(str(error))
            _require_within_limits(found)
        if len(found) == before:
            raise InvalidInput(f"the folder {path} has no file with text")
    return found


def read_in(messages: Sequence[Message], *, refuses_last: bool = True) -> list[Message]:
    """With a document for each file that came as base64. Only the user's last message is refused for a bad one."""
    found: list[Document] = []

    def read(part: Part, *, is_refused: bool) -> Part:
        if not _is_file(part):
            return part
        assert isinstance(part, Media)
        try:
            found.append(of_base64(str(part.source.get("filename") or ""), part.source["file_data"]))
        except InvalidInput:
            if is_refused:
                raise
            return Media("file", {})
        _require_within_limits(found)
        return found[-1]

    def with_documents(message: Message, *, is_last: bool) -> Message:
        is_refused = refuses_last and is_last and message.role == "user"
        changed = replace(message, parts=tuple(read(part, is_refused=is_refused) for part in message.parts))
        return replace(changed, source=message.source and message.source | changed.plain())

    if sum(_is_file(part) for message in messages for part in message.parts) > MAX_FILES:
        raise InvalidInput(f"there are more than the limit of {MAX_FILES:,} documents")
    return [
        with_documents(message, is_last=number == len(messages))
        if any(map(_is_file, message.parts))
        else message
        for number, message in enumerate(messages, start=1)
    ]


def of_base64(name: str, encoded: str) -> Document:
    """It may be a data URL."""
    try:
        data = base64.b64decode("".join(encoded.rpartition(",")[2].split()), validate=True)
    except ValueError:
        raise InvalidInput(f"{name or 'the file':.256} is not base64") from None
    return of_bytes(name[:256], data)


def _is_file(part: Part) -> bool:
    return isinstance(part, Media) and part.kind == "file" and isinstance(part.source.get("file_data"), str)


def _require_within_limits(found: Sequence[Document]) -> None:
    if len(found) > MAX_FILES or sum(len(document.text) for document in found) > MAX_CHARS:
        raise InvalidInput(
            f"with {found[-1].name or 'the last one'}, the documents are too long: "
            f"the limits are {MAX_FILES:,} files and {MAX_CHARS:,} characters"
        )


def _files_in(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InvalidInput(f"cannot read {error.filename}: {error.strerror}")

    for place, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if name[0] != ".")
        yield from (
            file for name in sorted(names) if name[0] != "." and (file := Path(place, name)).is_file()
        )


def _read(path: Path) -> bytes:
    """Its opening is enough to refuse a binary one."""
    try:
        with open(path, "rb") as file:
            opening = file.read(_OPENING_BYTES)
            return opening if _is_binary(opening) else opening + file.read(MAX_FILE_BYTES + 1 - len(opening))
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None


def _is_binary(opening: bytes) -> bool:
    if opening.startswith(UTF16_BOMS) or _is_pdf(opening):
        return False
    try:
        return "\0" in codecs.getincrementaldecoder("utf-8")().decode(opening)
    except UnicodeDecodeError:
        return True


def _is_pdf(data: bytes) -> bool:
    return data[:_OPENING_BYTES].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-")


def _plain_text(what: str, data: bytes) -> str:
    if len(data) > 4 * MAX_CHARS:
        raise InvalidInput(f"{what} is too long: the limit is {MAX_CHARS:,} characters")
    try:
        text = decoded(data)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise NoText(f"{what} is binary, or is not saved as UTF-8; only text and PDF files can be read")
    return text


def _text_of_pdf(what: str, data: bytes) -> str:
    command = [sys.executable, "-P", pdf_text.__file__, str(MAX_CHARS)]
    try:
        with _one_pdf_at_a_time:
            done = subprocess.run(command, input=data, capture_output=True, timeout=MAX_PDF_SECONDS)
    except subprocess.TimeoutExpired:
        raise InvalidInput(f"{what} takes more than the limit of {MAX_PDF_SECONDS} seconds to read") from None
    if done.returncode == pdf_text.REFUSED:
        cause = done.stdout.decode().strip()
        raise (InvalidInput if "the limit" in cause else NoText)(f"{what} {cause}")
    if done.returncode:
        raise InvalidInput(
            f"{what} is a damaged PDF, or needs more than the limit of {pdf_text.MAX_MEMORY_BYTES // 2**20} MiB to read"
        )
    return done.stdout.decode()
