"""Find the GGUF file that a name means: a file, a folder, a part of a split file, or `repo:quant` on the hub."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from sessionstore import InvalidInput

_USUAL_QUANT = "Q4_K_M"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_REPOSITORY = re.compile(r"(?:hf\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")


def is_one(model: str) -> bool:
    """Whether the name means a GGUF file. Nothing is downloaded to tell."""
    path, quant = _on_disk(model)
    if path is None:
        remote = _REPOSITORY.fullmatch(model.strip())
        return model.strip().lower().endswith("gguf") or bool(remote and remote[2])
    if path.is_dir():
        return bool(quant) or (not any(path.glob("*.safetensors")) and any(_ggufs_in(path)))
    return path.suffix.lower() == ".gguf" or _has_magic(path)


def locate(model: str) -> Path:
    """The absolute path of the file, or of its first part. What is already downloaded works with no network."""
    path, quant = _on_disk(model)
    if path is None:
        remote = _REPOSITORY.fullmatch(model.strip())
        if remote is None or (model.strip().lower().endswith(".gguf") and not remote[2]):
            raise InvalidInput(f"there is no file {os.path.abspath(model)}")
        path = _from_hub(remote[1], remote[2] or "")
    elif path.is_dir():
        path /= _chosen(_ggufs_in(path), quant, str(path))
    return parts(path)[0]


def parts(path: Path) -> list[Path]:
    """Of a split file, in order. Any other file is its own one part."""
    found = [path.with_name(name) for name in _parts_of(path.name)]
    for part in found:
        if not part.is_file():
            raise InvalidInput(f"{part} is missing, which is one of the model's {len(found)} parts")
    return found


def models_in(folder: Path) -> list[Path]:
    """The file, or the first part, of each."""
    return [folder / name for name in _with_quant(_ggufs_in(folder), "")]


def stem_of(path: Path) -> str:
    return _PART.sub("", path.name).rpartition(".")[0]


def _on_disk(model: str) -> tuple[Path | None, str]:
    """The file or folder, and the quantisation that follows a folder's name."""
    text = os.path.expanduser(model.strip())
    for name in (text, f"{text}.gguf"):
        if text and os.path.exists(name):
            return Path(os.path.abspath(name)), ""
    folder, _, quant = text.rpartition(":")
    return (Path(os.path.abspath(folder)), quant) if os.path.isdir(folder) else (None, "")


def _has_magic(path: Path) -> bool:
    """Ollama and the hub's cache name their files after a digest."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"GGUF"


def _ggufs_in(folder: Path) -> list[str]:
    """The parts of a split file often have a folder of their own."""
    files = (file for pattern in ("*", "*/*") for file in folder.glob(f"{pattern}.[gG][gG][uU][fF]"))
    return [str(file.relative_to(folder)) for file in files]


def _parts_of(name: str) -> list[str]:
    split = _PART.search(name)
    if split is None:
        return [name]
    return [_PART.sub(f"-{number:05}-of-{split[2]}", name) for number in range(1, max(1, int(split[2])) + 1)]


def _with_quant(names: Iterable[str], quant: str) -> list[str]:
    """Each model once, without projectors. Q4_K is not Q4_K_M, and F16 is not BF16."""
    ending = re.compile(rf"(^|[-_./]){re.escape(quant)}(\.gguf$|[-./]|$)" if quant else "", re.IGNORECASE)
    models = (name for name in names if name.lower().endswith(".gguf") and "mmproj" not in name.lower())
    return sorted({_parts_of(name)[0] for name in models if ending.search(name)})


def _chosen(names: list[str], quant: str, place: str) -> str:
    found = _with_quant(names, quant)
    if len(found) == 1:
        return found[0]
    if not _with_quant(names, ""):
        raise InvalidInput(f"{place} has no model in a GGUF file")
    cause = f"has several models{quant and f' of {quant}'}" if found else f"has no model of {quant}"
    listed = ", ".join(found or _with_quant(names, ""))
    raise InvalidInput(
        f"{place} {cause}; name one by its end, as in {place}:{_USUAL_QUANT}. It has {listed:.600}"
    )


def _from_hub(repository: str, quant: str) -> Path:
    from sessionstore.engine.sources import hub

    if folder := hub.downloaded(repository):
        found = _with_quant(_ggufs_in(folder), quant or _USUAL_QUANT)
        if len(found) == 1 and all((folder / part).exists() for part in _parts_of(found[0])):
            return folder / found[0]
    names = hub.files_of(repository)
    name = _chosen(names, quant or (_USUAL_QUANT if _with_quant(names, _USUAL_QUANT) else ""), repository)
    return hub.download(repository, _parts_of(name)) / name
