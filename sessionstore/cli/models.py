"""What the commands that run a model share: their options, and a warning about the store's limits."""

import enum
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sessionstore import Store
from sessionstore.cli import options, output
from sessionstore.common.units import format_size
from sessionstore.runtime.loading import DEFAULT_MODEL

if TYPE_CHECKING:
    from sessionstore.runtime.backend import Backend


class BackendKind(enum.StrEnum):
    ENGINE = "engine"
    LLAMA_CPP = "llama.cpp"


BackendChoice = Annotated[
    BackendKind | None,
    typer.Option(
        "--backend",
        case_sensitive=False,
        help="What runs a GGUF file; by default llama.cpp if it is installed, and otherwise the engine.",
    ),
]
Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        metavar="MODEL",
        help="A Hugging Face name or a folder; or a GGUF file, its folder or REPO:QUANT. "
        f"By default {DEFAULT_MODEL}.",
    ),
]
Context = Annotated[
    int | None,
    options.count_option(
        "Tokens in a conversation; by default what the model and memory allow, or 8,192 on llama.cpp."
    ),
]
Threads = Annotated[int | None, options.count_option("Threads to compute on; by default the big cores.")]
LlamaServer = Annotated[
    str | None, typer.Option(metavar="URL", help="Use this running llama-server; its key is $LLAMA_API_KEY.")
]
SlotDir = Annotated[Path | None, typer.Option(metavar="DIR", help="That server's --slot-save-path.")]
LlamaArgs = Annotated[
    str | None,
    typer.Option(
        metavar="FLAGS",
        help="Further flags for the llama-server of a GGUF file, or those that a running one has.",
    ),
]


def warn_of_small_limits(backend: "Backend", store: Store | None, user: str) -> None:
    context = backend.context
    if store is None or not backend.caches:
        return
    limits, needed = store.limits(), context * backend.geometry.bytes_per_token
    enough = f"{math.ceil(needed * 1.05 / 2**20)}MiB"  # Files have headers too.
    for limit, least, change in (
        (limits.max_bytes, needed, f"--max-bytes {enough}"),
        (limits.quota_of(user), needed, f"--user {shlex.quote(user)} --max-user-bytes {enough}"),
        (limits.max_tokens, context, f"--max-tokens {context}"),
    ):
        if limit is not None and limit < least:
            output.note(
                f"the store's limits keep {limit * context // least:,} tokens of a full context of {context:,} "
                f"({format_size(needed)}); raise them with: "
                f"sessionstore limits --store {shlex.quote(str(store.path))} {change}"
            )
