"""Tell a file's format from its bytes, and explain the file field by field, also when it is wrong."""

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sessionstore.common import tensorfile
from sessionstore.errors import InvalidInput, StoreError
from sessionstore.formats import chat_files, colibri, kestrel, own
from sessionstore.formats.source import Source
from sessionstore.store.files import disk, layout, reading
from sessionstore.store.geometry import describe, describe_arrays

Fields = dict[str, int | str]

_OPENING_BYTES = 128


@dataclass(frozen=True)
class Inspection:
    """What `inspect_file` has found."""

    fields: Fields
    expected_size: int
    size: int
    problem: str
    """Why the file cannot be used; empty if it can."""
    warning: str = ""


class UnknownFormat(InvalidInput):
    """Not a damaged file of a format that we know, but some other file."""


class _IsPayload(UnknownFormat):
    pass


def inspect_file(path: str | os.PathLike[str]) -> Inspection:
    """Explain a file field by field.

    Args:
        path: Any file that `import_session` takes, or a payload of a store.

    Returns:
        Its fields, and what is wrong with it.
    """
    try:
        with open_file(Path(path)) as source:
            try:
                source.check()
            except InvalidInput as error:
                return Inspection(source.fields, source.expected_size, source.size, str(error))
            fields = source.fields | {"geometry": describe(source.geometry)}
            return Inspection(fields, source.expected_size, source.size, "", source.warning)
    except _IsPayload:
        try:
            return _inspect_payload(Path(path))
        except layout.Damage as damage:
            raise InvalidInput(f"payload {path} {damage}") from None


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[Source]:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # A pipe would block, and cannot be read twice.
            raise UnknownFormat(f"{path} is not a regular file")
        with disk.closing(disk.open_existing(path)) as descriptor:
            yield _source(path, descriptor)
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror}") from error


def _source(path: Path, descriptor: int) -> Source:
    opening = disk.read_bytes(descriptor, 0, min(_OPENING_BYTES, disk.size(descriptor) or 0))
    if opening.startswith(kestrel.MAGIC):
        return kestrel.KestrelFile(path, descriptor)
    if opening.startswith(colibri.MAGIC):
        return colibri.ColibriFile(path, descriptor)
    if opening[4:9] == b"\0\0\0\0{":
        for mark, what in ((layout.SEGMENT_FORMAT, "segment"), (layout.CHECKPOINT_FORMAT, "checkpoint")):
            if mark.encode() in opening:
                raise _IsPayload(
                    f"{path} is one {what} of a store, not a session; use `sessionstore export` there"
                )
        contents = tensorfile.read_header(path, whole=False)
        if (name := contents.metadata.get("format")) != own.SESSION_FORMAT:
            raise UnknownFormat(
                f"{path} is a safetensors file of format {name!r:.40}, not {own.SESSION_FORMAT}"
            )
        return own.SessionFile(path, descriptor, contents)
    if chat_files.may_hold_chats(path):
        raise UnknownFormat(
            f"{path} is no export of one session; if it holds chats, `import` or `import_chats` takes it"
        )
    if opening.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"[")):
        return own.TranscriptFile(path, descriptor)
    raise UnknownFormat(
        f"{path} begins with {opening[:8]!r}, which is not how a file of Kestrel's, Colibrì's or ours begins, or JSON"
    )


def _inspect_payload(path: Path) -> Inspection:
    header, file = reading.identify(path.parent, path.name)
    geometry, owner, start, prefix_hash, _ = header.place
    particular: Fields
    if file.rows:
        particular = {"start": start, "tokens": file.rows, "prefix hash": prefix_hash.hex()}
    else:
        particular = {
            "position": start,
            "arrays": describe_arrays(header.shapes),
            "token hash": prefix_hash.hex(),
        }
    fields = {
        "format": layout.SEGMENT_FORMAT if file.rows else layout.CHECKPOINT_FORMAT,
        "codec": file.codec,
        "model": geometry.label,
        "identity": geometry.model,
        "fingerprint": geometry.fingerprint,
        "geometry": describe(geometry),
        "owner": owner or "(shared)",
        **particular,
        "checksum": file.checksum.hex(),
    }
    try:
        reading.verify(path.parent, file, header.place)
    except layout.Damage as damage:
        return Inspection(fields, header.file_size, file.size, f"payload {path} {damage}")
    return Inspection(fields, header.file_size, file.size, "")
