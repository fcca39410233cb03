"""A model as Ollama's lists and its `show` describe one."""

import hashlib
import json
import math
import time
from typing import Any

from sessionstore.conversation import thinking
from sessionstore.runtime.registry import OfferedModel
from sessionstore.server.dialects.ollama import timestamp

_FOR_EVER_SECONDS = 100 * 365 * 86400
# Clients look for this word in the template, to tell whether a model fills in the middle.
_WITH_SUFFIX = "\n{# {{ .Suffix }} #}"


def listed(model: OfferedModel) -> dict[str, Any]:
    about = model.offer.description
    return _common(model) | {"modified_at": timestamp(about.modified), "size": about.file_bytes}


def running(model: OfferedModel) -> dict[str, Any]:
    left = math.inf if model.is_busy else model.expires_at - time.monotonic()
    expires = timestamp(time.time() + min(left, _FOR_EVER_SECONDS))
    return _common(model) | {
        "size": model.least_bytes,
        "expires_at": expires,
        "size_vram": 0,
        "context_length": model.context,
    }


def shown(model: OfferedModel) -> dict[str, Any]:
    offer, about = model.offer, model.offer.description
    defaults = {"num_ctx": model.context} | {
        name.replace("repetition", "repeat"): value for name, value in model.sampling_defaults.items()
    }
    parameters = [
        f"{name:<30} {json.dumps(value)}"
        for name, values in defaults.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    facts = {"general.architecture": about.family, "general.parameter_count": about.parameters}
    # Clients size their prompts by this, so it is the context that is served.
    facts |= {
        f"{about.family}.context_length": model.context,
        f"{about.family}.embedding_length": about.width,
    }
    return {
        "modelfile": f"FROM {_tagged(model)}\n",
        "parameters": "\n".join(parameters),
        "template": about.template + _WITH_SUFFIX * about.fills_in,
        "details": _details(model),
        "model_info": facts,
        "capabilities": _capabilities(model),
        "modified_at": timestamp(about.modified),
    } | ({"system": offer.system} if offer.system else {})


def _tagged(model: OfferedModel) -> str:
    """Clients add the tag to a name that has none, and then look for that in the list."""
    return model.name if ":" in model.name else f"{model.name}:latest"


def _common(model: OfferedModel) -> dict[str, Any]:
    about = model.offer.description
    digest = hashlib.sha256(ascii((model.name, about.file_bytes, about.modified)).encode()).hexdigest()
    return {"name": _tagged(model), "model": _tagged(model), "digest": digest, "details": _details(model)}


def _details(model: OfferedModel) -> dict[str, Any]:
    about = model.offer.description
    size = f"{about.parameters / 1e9:.1f}B" if about.parameters >= 1e9 else f"{about.parameters / 1e6:.2f}M"
    return {
        "parent_model": "",
        "format": about.format,
        "family": about.family,
        "families": [about.family],
        "parameter_size": size,
        "quantization_level": about.quantisation,
    }


def _capabilities(model: OfferedModel) -> list[str]:
    """Any model can be given tools, since the server writes what its template does not."""
    about = model.offer.description
    has = {
        "completion": True,
        "tools": True,
        "vision": model.takes_pictures,
        "thinking": any(markers.closing in about.template for markers in thinking.KNOWN),
        "insert": about.fills_in,
    }
    return ["embedding"] if about.embeds else [name for name, has_it in has.items() if has_it]
