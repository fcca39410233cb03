"""Find a model's folder. What is already downloaded works with no network."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sessionstore.common.paths import expanded
from sessionstore.errors import ModelError

MAX_JSON_BYTES = 64 * 2**20
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
]


def canonical(model: str | os.PathLike[str]) -> str:
    """A folder's absolute path, so that a session finds it from anywhere; else the name as it is."""
    text = os.fspath(model).strip()
    folder = os.path.expanduser(text)
    return os.path.abspath(folder) if text and os.path.isdir(folder) else text


def locate(model: str, *, config_only: bool = False) -> Path:
    if os.path.isdir(model):
        if not (Path(model) / "config.json").is_file():
            raise ModelError(f"{model} has no config.json; give the folder of a Hugging Face model")
        return Path(model)
    if os.path.isfile(model):
        raise ModelError(
            f"{model} is a file, and not a GGUF one; give the folder of a model, or a Hugging Face name"
        )
    if not _NAME.fullmatch(model):
        raise ModelError(f"there is no folder {model!r}, and it is not a Hugging Face name like owner/model")
    folder = downloaded(model)
    if folder and (folder / "config.json").exists() and (config_only or _is_complete(folder)):
        return folder
    return download(model, ["config.json"] if config_only else [*_SMALL_FILES, "model*.safetensors*"])


def locate_tokenizer(model: str) -> Path:
    for folder in (Path(model), downloaded(model)):
        if folder and (folder / "tokenizer.json").is_file():
            return folder
    if "/" not in model or not _NAME.fullmatch(model):
        raise ModelError(f"there is no folder {model!r} with a tokenizer.json")
    return download(model, ["tokenizer.json"])


def locate_template(model: str) -> Path:
    """A folder with all but the weights."""
    folder = locate(model, config_only=True)
    return (
        folder
        if os.path.isdir(model) or (folder / "tokenizer_config.json").exists()
        else download(model, _SMALL_FILES)
    )


def read_json(path: Path) -> dict[str, Any]:
    """A file's JSON object; empty if there is no such file."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ModelError(f"{path} is larger than the limit of {MAX_JSON_BYTES:,} bytes")
        value = json.loads(path.read_bytes())  # Given bytes, json detects a BOM and UTF-16.
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return value


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    shards = read_json(folder / WEIGHTS_INDEX).get("weight_map")
    return (
        [folder / name for name in sorted(set(map(str, shards.values())))] if isinstance(shards, dict) else []
    )


def _is_complete(folder: Path) -> bool:
    files = weight_files(folder)
    needed = [*files, folder / "tokenizer.json", folder / "tokenizer_config.json"]
    return bool(files) and all(file.exists() for file in needed)


def downloaded(name: str) -> Path | None:
    """Read the hub's cache directly: importing its client would be much of a resumed chat's wait."""
    home = os.environ.get("HF_HOME") or os.path.join(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"
    )
    cache = (
        os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    )
    repository = expanded(os.path.expandvars(cache)) / f"models--{name.replace('/', '--')}"
    try:
        return repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None


def download(name: str, patterns: list[str]) -> Path:
    """Returns the repository's folder. A single pattern is the name of a file."""
    with _client(name) as client:
        if len(patterns) == 1:
            return Path(client.hf_hub_download(name, patterns[0])).parents[patterns[0].count("/")]
        return Path(client.snapshot_download(name, allow_patterns=patterns))


def files_of(name: str) -> list[str]:
    with _client(name) as client:
        return list(client.list_repo_files(name))


@contextlib.contextmanager
def _client(name: str) -> Iterator[Any]:
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        yield huggingface_hub
    except GatedRepoError as error:
        raise ModelError(
            f"model {name!r} is gated; accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from error
    except Exception as error:  # The client passes on the errors of several HTTP libraries.
        cause, advice = (
            str(error.__cause__ or error).strip().partition("\n")[0],
            "check the name and the network",
        )
        if isinstance(error, RepositoryNotFoundError):
            advice = "check the name, and for a private model run `hf auth login`"
        raise ModelError(
            f"model {name!r} is no folder here and cannot be downloaded ({cause:.120}); {advice}"
        ) from error
