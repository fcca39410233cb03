"""The models in a folder, which may be Ollama's own. It is only read."""

import json
import logging
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sessionstore import InvalidInput
from sessionstore.common.paths import expanded
from sessionstore.runtime import ggufs
from sessionstore.runtime.offers import Listing
from sessionstore.runtime.requests import Sampling

log = logging.getLogger(__name__)

_MAX_SMALL_FILE_BYTES = 2**20
_OLLAMA_HOST, _OLLAMA_NAMESPACE = "registry.ollama.ai", "library"
_LAYER = "application/vnd.ollama.image."
_SAMPLING = {"repeat_penalty": "repetition_penalty"} | {
    name: name
    for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "stop")
}


def listings_in(folder: Path, *, takes_projectors: bool) -> list[Listing]:
    """Only llama.cpp `takes_projectors`. Without it, a model that sees is offered for its text."""
    folder = expanded(folder).absolute()
    if not folder.is_dir():
        raise InvalidInput(f"there is no folder {folder}")
    ollamas = next((each for each in (folder, folder / "models") if (each / "manifests").is_dir()), None)
    found = list(_of_ollama(ollamas, takes_projectors) if ollamas else _of_files(folder, takes_projectors))
    if not found:
        raise InvalidInput(f"{folder} has no GGUF file, no folder of a model, and no model of Ollama's")
    return found


def _of_files(folder: Path, takes_projectors: bool) -> Iterator[Listing]:
    """A GGUF file is named after itself, and a folder that holds one model gives it its own name."""
    for place in sorted(folder.glob("*/config.json")):
        if any(place.parent.glob("*.safetensors")):
            yield Listing(place.parent.name, {"model": str(place.parent)}, is_optional=True)
    files = ggufs.models_in(folder)
    for file in files:
        is_alone = file.parent != folder and [other.parent for other in files].count(file.parent) == 1
        is_alone = is_alone and not any(file.parent.glob("*.safetensors"))
        own = {"model": str(file)}
        projectors = sorted(file.parent.glob("*mmproj*.gguf")) if is_alone and takes_projectors else []
        if projectors:
            own["llama_args"] = shlex.join(["--mmproj", str(projectors[0])])
        name = file.parent.name if is_alone else str(file.relative_to(folder).with_name(ggufs.stem_of(file)))
        yield Listing(name, own, is_optional=True)


def _of_ollama(folder: Path, takes_projectors: bool) -> Iterator[Listing]:
    for manifest in sorted(folder.glob("manifests/*/*/*/[!.]*")):
        *path, tag = manifest.parts[-4:]
        name = (
            "/".join(path).removeprefix(f"{_OLLAMA_HOST}/").removeprefix(f"{_OLLAMA_NAMESPACE}/") + f":{tag}"
        )
        try:
            yield _of_manifest(name, manifest, folder / "blobs", takes_projectors)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            log.warning("%s is not offered: %s", name, error, extra={"notice": True})


def _of_manifest(name: str, manifest: Path, blobs: Path, takes_projectors: bool) -> Listing:
    """Its template is in Go's syntax, so the one in the GGUF file is used."""
    layers: dict[str, Path] = {}
    for layer in json.loads(_small(manifest))["layers"] or ():
        if not re.fullmatch("sha256:[0-9a-f]{64}", layer["digest"]):
            raise InvalidInput(f"its manifest has the digest {layer['digest']!r:.80}")
        layers[layer["mediaType"].removeprefix(_LAYER)] = blobs / layer["digest"].replace(":", "-")
    if "model" not in layers:
        raise InvalidInput("it has no GGUF file here")
    own: dict[str, Any] = {"model": str(layers["model"])}
    flags = ["--lora", str(layers["adapter"])] if "adapter" in layers else []
    flags += ["--mmproj", str(layers["projector"])] if "projector" in layers and takes_projectors else []
    parameters = json.loads(_small(layers["params"])) if "params" in layers else {}
    given = {
        "llama_args": shlex.join(flags),
        "system": _small(layers["system"]) if "system" in layers else "",
        "context": max(0, int(parameters.get("num_ctx", 0))),
    }
    sampling = {ours: parameters[theirs] for theirs, ours in _SAMPLING.items() if theirs in parameters}
    # Ollama turns these off with values that mean nothing here.
    sampling |= {"top_k": 0} if sampling.get("top_k", 0) < 0 else {}
    sampling |= {"repetition_penalty": 1.0} if sampling.get("repetition_penalty") == 0 else {}
    Sampling(**sampling)
    return Listing(
        name, own | {key: value for key, value in given.items() if value}, sampling, is_optional=True
    )


def _small(path: Path) -> str:
    if path.stat().st_size > _MAX_SMALL_FILE_BYTES:
        raise InvalidInput(f"{path} is larger than the limit of {_MAX_SMALL_FILE_BYTES:,} bytes")
    return path.read_text(encoding="utf-8-sig")
