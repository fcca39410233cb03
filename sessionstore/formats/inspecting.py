"""Explain a file field by field, also when it is wrong."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sessionstore.errors import InvalidInput
from sessionstore.formats import detection
from sessionstore.store.files import checkpoints, layout, reading
from sessionstore.store.geometry import Geometry, describe, describe_arrays

Fields = dict[str, int | str]


@dataclass(frozen=True)
class Inspection:
    """What `inspect_file` has found."""

    fields: Fields
    expected_size: int
    size: int
    problem: str
    """Why the file cannot be used; empty if it can."""
    warning: str = ""


def inspect_file(path: str | os.PathLike[str]) -> Inspection:
    """Explain a file field by field.

    Args:
        path: Any file that `import_session` takes, or a payload of a store.

    Returns:
        Its fields, and what is wrong with it.
    """
    try:
        with detection.opened(Path(path)) as source:
            try:
                source.check()
            except InvalidInput as error:
                return Inspection(source.fields, source.expected_size, source.size, str(error))
            fields = source.fields | {"geometry": describe(source.geometry)}
            return Inspection(fields, source.expected_size, source.size, "", source.warning)
    except detection.IsPayload:
        root, name = Path(path).parent, Path(path).name
        try:
            return _checkpoint(root, name) if checkpoints.is_one(root, name) else _segment(root, name)
        except layout.Damage as damage:
            raise InvalidInput(f"payload {path} {damage}") from None


def _segment(root: Path, name: str) -> Inspection:
    header, file = reading.identify(root, name)
    place = header.place
    own: Fields = {"start": place.start, "tokens": file.rows, "prefix hash": place.prefix_hash.hex()}
    fields = _fields(layout.FORMAT, file, place.geometry, place.owner, own)
    return Inspection(
        fields, header.file_size, file.size, _problem(root / name, lambda: reading.read(root, file, place))
    )


def _checkpoint(root: Path, name: str) -> Inspection:
    header, file = checkpoints.identify(root, name)
    place = header.place
    arrays = describe_arrays(header.shapes)
    own: Fields = {"position": place.position, "arrays": arrays, "token hash": place.token_hash.hex()}
    fields = _fields(checkpoints.FORMAT, file, place.geometry, place.owner, own)
    problem = _problem(root / name, lambda: checkpoints.read(root, file, place))
    return Inspection(fields, header.file_size, file.size, problem)


def _problem(path: Path, read: Callable[[], object]) -> str:
    try:
        read()
    except layout.Damage as damage:
        return f"payload {path} {damage}"
    return ""


def _fields(format_name: str, file: layout.File, geometry: Geometry, owner: str, own: Fields) -> Fields:
    return {
        "format": format_name,
        "codec": file.codec,
        "model": geometry.label,
        "identity": geometry.model,
        "fingerprint": geometry.fingerprint,
        "geometry": describe(geometry),
        "owner": owner or "(shared)",
        **own,
        "checksum": file.checksum.hex(),
    }
