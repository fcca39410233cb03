"""The models that an operator offers: their names, and the options of each."""

import logging
import re
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sessionstore import InvalidInput
from sessionstore.common import checks
from sessionstore.common.paths import expanded
from sessionstore.errors import BadOptions
from sessionstore.runtime import ggufs
from sessionstore.runtime.loading import DEFAULT_MODEL, ENGINE, LLAMA_CPP, Description, ModelOptions

log = logging.getLogger(__name__)

SHARED_CONTEXT = 8192
"""The default with several models, since each that is loaded is granted one whole context."""
_EMBEDDING_CONTEXT = 2048
_MAX_OPTIONS_BYTES = 2**20
_LATEST = ":latest"
_NAMED = re.compile(r"\s*([\w][\w./:@+-]*)\s*=(.+)", re.DOTALL)
_OPTION_TYPES: dict[str, type | tuple[str, ...]] = {
    **dict.fromkeys(("model", "draft", "llama_args", "system"), str),
    **dict.fromkeys(("context", "threads"), int),
    "backend": (ENGINE, LLAMA_CPP),
    "weights": ("original", "int8", "int4"),
    "kv_type": ("float32", "float16", "int8"),
}


@dataclass(frozen=True)
class Listing:
    """A model as an argument or a folder names it, with the options that are its own."""

    name: str | None
    own: Mapping[str, Any]
    """By the keys of the options' file."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    is_optional: bool = False
    """Whether the server starts without it if it cannot be read."""


@dataclass(frozen=True)
class Offer:
    name: str | None
    """None for a llama-server that runs already, and so has its own."""
    options: ModelOptions
    description: Description
    system: str = ""
    """For a conversation that brings none."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """These replace the model's own defaults."""


def key_of(name: str) -> str:
    """Names that have the same key mean the same model."""
    return name.strip().casefold().removesuffix(_LATEST)


def listed(arguments: Sequence[str], found: Sequence[Listing], options_file: Path | None) -> list[Listing]:
    """In order: the `[NAME=]MODEL` arguments, the further ones of the options' file, and those of a folder."""
    by_key: dict[str, Listing] = {}
    for listing in map(_of_argument, arguments):
        if by_key.setdefault(key_of(listing.name or ""), listing) is not listing:
            raise BadOptions(f"two models have the name {listing.name!r}; name them as in --model NAME=MODEL")
    in_folder: dict[str, Listing] = {}
    for listing in found:
        if in_folder.setdefault(key_of(listing.name or ""), listing) is not listing:
            log.warning(
                "%s is not offered: another has its name", listing.own["model"], extra={"notice": True}
            )
    for name, own in (_read_options(options_file) if options_file else {}).items():
        known = by_key.get(key_of(name)) or (None if "model" in own else in_folder.get(key_of(name)))
        if (known is None) != ("model" in own):
            cause = (
                "has its model from --model already"
                if known
                else "names no offered model, and has no key `model`"
            )
            raise InvalidInput(f"in {options_file}, the table {name!r} {cause}")
        if known and known.is_optional:
            in_folder[key_of(name)] = replace(known, own={**known.own, **own})
        else:
            by_key[key_of(name)] = replace(known, own={**known.own, **own}) if known else Listing(name, own)
    return [*by_key.values(), *(listing for key, listing in in_folder.items() if key not in by_key)]


def _of_argument(argument: str) -> Listing:
    named = None if expanded(argument).exists() else _NAMED.fullmatch(argument)
    model = named[2].strip() if named else argument
    return Listing(checks.name(named[1], "a model's name") if named else _usual_name(model), {"model": model})


def _usual_name(model: str) -> str:
    path = expanded(model.strip())
    return (path.absolute().name if path.exists() else model.strip())[: checks.MAX_NAME_CHARS]


def _read_options(path: Path) -> dict[str, dict[str, Any]]:
    try:
        with open(expanded(path), "rb") as file:
            data = file.read(_MAX_OPTIONS_BYTES + 1)
        if len(data) > _MAX_OPTIONS_BYTES:
            raise InvalidInput(f"it is larger than the limit of {_MAX_OPTIONS_BYTES:,} bytes")
        tables = tomllib.loads(data.decode("utf-8-sig"))
        if len(set(map(key_of, tables))) < len(tables):
            raise InvalidInput("two tables have the same name")
        return {
            checks.name(name.strip(), "a model's name"): _checked(name, table, path)
            for name, table in tables.items()
        }
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"cannot read {path}: {error}") from None


def _checked(name: str, table: Any, path: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InvalidInput(f"{name!r:.60} must be a table of one model's options")
    own: dict[str, Any] = {}
    for typed, value in table.items():
        key = typed.strip().lower().replace("-", "_")
        wanted = _OPTION_TYPES.get(key)
        if wanted is None or key in own:
            cause = "is given twice" if wanted else f"is none of {', '.join(_OPTION_TYPES)}"
            advice = '; quote a name that has a dot, as in ["a.b"]' if isinstance(value, dict) else ""
            raise InvalidInput(f"in {name!r:.60}, the key {typed!r:.60} {cause}{advice}")
        own[key] = _checked_value(value, wanted, f"in {name!r:.60}, {key}")
        if key in ("model", "draft"):
            beside = expanded(path).absolute().parent / value.strip()
            own[key] = str(beside) if beside.exists() else value
    return own


def _checked_value(value: Any, wanted: type | tuple[str, ...], what: str) -> Any:
    if isinstance(wanted, tuple):
        if (word := str(value).strip().lower()) in wanted:
            return word
        raise InvalidInput(f"{what} must be {' or '.join(wanted)}, not {value!r:.40}")
    if type(value) is not wanted or (isinstance(value, int) and value < 1):
        raise InvalidInput(
            f"{what} must be {'text' if wanted is str else 'a number above 0'}, not {value!r:.40}"
        )
    return value


def offer_of(listing: Listing, usual: ModelOptions, *, is_alone: bool) -> Offer:
    """Download and describe it now, so that no request has to. `usual` has the options of the command."""
    own = dict(listing.own)
    system, model = own.pop("system", ""), own.get("model", DEFAULT_MODEL)
    options = replace(usual if is_alone else _fitted(usual, model, own), **own).check()
    if options.llama_server is not None:
        return Offer(
            listing.name if listing.name != _usual_name(model) else None, options, Description(), system
        )
    options, description = options.described()
    name = _usual_name(options.model or "") if listing.name in (None, _usual_name(model)) else listing.name
    checks.name(name or "", "a model's name")
    if description.embeds:
        if {"rank", "--rerank", "--reranking"} & {*shlex.split(own.get("llama_args", ""))}:
            raise BadOptions(f"{name} would rank texts, and its scores are no embeddings")
        context = min(description.context or _EMBEDDING_CONTEXT, own.get("context", _EMBEDDING_CONTEXT))
        # An encoder takes each text in one batch.
        flags = [
            *shlex.split(own.get("llama_args", "")),
            "--embeddings",
            "-b",
            str(context),
            "-ub",
            str(context),
        ]
        options = ModelOptions(options.model, context, threads=options.threads, llama_args=shlex.join(flags))
    elif not is_alone and (
        options.context or not {"-c", "--ctx-size"} & {*shlex.split(options.llama_args or "")}
    ):
        wanted = options.context or SHARED_CONTEXT
        options = replace(options, context=min(wanted, description.context or wanted))
    return Offer(name, options, description, system, listing.sampling)


def _fitted(usual: ModelOptions, model: str, own: Mapping[str, Any]) -> ModelOptions:
    """With several models, each takes those of the command's options that can apply to it."""
    if usual.llama_server is not None:
        raise BadOptions("--llama-server has one model, and cannot be offered beside others")
    if not ggufs.is_one(model):
        return replace(usual, backend=None, llama_args=None)
    backend = own.get("backend", LLAMA_CPP if own.get("llama_args") else usual.backend)
    options = replace(usual, model=model, weights=None, backend=backend)
    return replace(options, draft=None) if options.is_llama else replace(options, llama_args=None)
