"""Tell a file's format from its bytes."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from sessionstore.common import tensorfile
from sessionstore.errors import InvalidInput, StoreError
from sessionstore.formats import colibri, kestrel, own
from sessionstore.formats.source import Source
from sessionstore.store.files import checkpoints, disk, layout

_OPENING_BYTES = 128


class UnknownFormat(InvalidInput):
    """Not a damaged file of a format that we know, but some other file."""


class IsPayload(UnknownFormat):
    pass


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Source]:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # A pipe would block, and cannot be read twice.
            raise UnknownFormat(f"{path} is not a regular file")
        with disk.closing(disk.open_existing(path)) as descriptor:
            yield _source(path, descriptor)
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror}") from error


def _source(path: Path, descriptor: int) -> Source:
    opening = layout.read_bytes(descriptor, 0, min(_OPENING_BYTES, disk.size(descriptor) or 0))
    if opening.startswith(kestrel.MAGIC):
        return kestrel.KestrelFile(path, descriptor)
    if opening.startswith(colibri.MAGIC):
        return colibri.ColibriFile(path, descriptor)
    if opening[4:9] == b"\0\0\0\0{":
        for mark, what in ((layout.FORMAT, "segment"), (checkpoints.FORMAT, "checkpoint")):
            if mark.encode() in opening:
                raise IsPayload(
                    f"{path} is one {what} of a store, not a session; use `sessionstore export` there"
                )
        contents = tensorfile.read_header(path, whole=False)
        if (name := contents.metadata.get("format")) != own.SESSION_FORMAT:
            raise UnknownFormat(
                f"{path} is a safetensors file of format {name!r:.40}, not {own.SESSION_FORMAT}"
            )
        return own.SessionFile(path, descriptor, contents)
    if opening.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"):
        return own.TranscriptFile(path, descriptor)
    raise UnknownFormat(
        f"{path}: magic {opening[:8]!r} is not that of Kestrel, Colibrì or an export of a session"
    )
