"""Explain a file field by field, also when it is wrong."""

import os
from dataclasses import dataclass
from pathlib import Path

from sessionstore.errors import InvalidInput
from sessionstore.formats import detection
from sessionstore.geometry import describe
from sessionstore.payload import layout, reading


@dataclass(frozen=True)
class Inspection:
    fields: dict[str, int | str]
    expected_size: int
    size: int
    problem: str
    """Why the file cannot be used; empty if it can."""
    warning: str = ""


def inspect_file(path: str | os.PathLike[str]) -> Inspection:
    """Any file that `import_session` takes, or a payload of a store."""
    try:
        with detection.opened(Path(path)) as source:
            try:
                source.check()
            except InvalidInput as error:
                return Inspection(source.fields, source.expected_size, source.size, str(error))
            fields = source.fields | {"geometry": describe(source.geometry)}
            return Inspection(fields, source.expected_size, source.size, "", source.warning)
    except detection.IsPayload:
        return _payload(Path(path))


def _payload(path: Path) -> Inspection:
    try:
        header, file = reading.identify(path.parent, path.name)
    except layout.Damage as damage:
        raise InvalidInput(f"payload {path} {damage}") from None
    place, problem = header.place, ""
    try:
        reading.read(path.parent, file, place)
    except layout.Damage as damage:
        problem = f"payload {path} {damage}"
    fields: dict[str, int | str] = {
        "format": layout.FORMAT,
        "codec": header.codec,
        "model": place.geometry.label,
        "identity": place.geometry.model,
        "fingerprint": place.geometry.fingerprint,
        "geometry": describe(place.geometry),
        "owner": place.owner or "(shared)",
        "start": place.start,
        "tokens": file.rows,
        "prefix hash": place.prefix_hash.hex(),
        "checksum": file.checksum.hex(),
    }
    return Inspection(fields, header.file_size, file.size, problem)
