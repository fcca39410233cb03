"""The `inspect` command: a file's fields, or a model's sizes, what of them fits here, and what its template can do."""

import contextlib
import tempfile
from typing import TYPE_CHECKING, Annotated

import typer

from sessionstore import Geometry, Store, StoreError
from sessionstore.cli import models, options, output
from sessionstore.cli.options import Json, StoreDir
from sessionstore.common import checks
from sessionstore.common.paths import expanded
from sessionstore.common.units import format_size
from sessionstore.errors import ModelError
from sessionstore.runtime import ggufs
from sessionstore.runtime.loading import ModelOptions
from sessionstore.store.geometry import Shapes, describe, describe_arrays, size_of
from sessionstore.store.results import DEFAULT_MAX_BYTES, MAX_CHECKPOINTS

if TYPE_CHECKING:
    from sessionstore.conversation.abilities import Abilities
    from sessionstore.engine.models.decoder import Family
    from sessionstore.engine.sources.source import Source

commands = typer.Typer()

Facts = dict[str, int | str]


@commands.command()
def inspect(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="FILE|MODEL", help="A file, or a model's name, folder, config.json or GGUF file."
        ),
    ],
    store: StoreDir = None,
    context: Annotated[
        int | None, options.count_option("Size a session of N tokens; by default the model's most.")
    ] = None,
    runs_on: models.BackendChoice = None,
    weights: options.Weights = None,
    kv_type: options.KvType = None,
    as_json: Json = False,
) -> None:
    """Explain a file field by field, or say how large a model and its state are and what fits this machine."""
    path, problem = expanded(subject), ""
    if context is not None:
        checks.integer(context, "the context", low=1)
    choice = ModelOptions(subject, weights=weights, kv_type=kv_type, backend=runs_on).check()
    if choice.is_llama:
        facts = _on_llama_cpp(choice, store, context)
    elif path.is_file() and path.name != "config.json" and not ggufs.is_one(subject):
        from sessionstore.formats import inspect_file

        if (context, weights, kv_type) != (None, None, None):
            raise typer.BadParameter("--context, --weights and --kv-type size a model, and this file is none")
        found = inspect_file(path)
        facts, problem = (
            found.fields | {"expected size": found.expected_size, "actual size": found.size},
            found.problem,
        )
        if found.warning:
            output.note(found.warning)
    else:
        facts = _on_the_engine(
            str(path.parent) if path.is_file() and path.name == "config.json" else subject,
            store,
            context,
            str(weights or "original"),
            str(kv_type or "float32"),
        )
    if as_json:
        output.as_json({name.replace(" ", "_"): value for name, value in facts.items()})
    else:
        output.pairs(
            {
                name: f"{value:,} ({format_size(value)})"
                if isinstance(value, int) and "size" in name
                else value
                for name, value in facts.items()
            }
        )
    if problem:
        raise StoreError(problem)


def _on_the_engine(name: str, store: str | None, context: int | None, weights: str, kv_type: str) -> Facts:
    """Its weights are not read."""
    from sessionstore.engine import model

    source = model.find_source(name)
    family = model.read_family(source, to_run=False)
    geometry = family.geometry(name, kv_type, "inspected")
    facts: Facts = {"file": source.name} if source.comes_quantised else {}
    facts |= {"family": family.config.used["model_type"], "layers": family.layers}
    facts |= _sizes(geometry, family.recurrent_shapes, context or family.context, store)
    if family.expanded_values:
        latent = sum(plane.shape[0] for plane in geometry.planes[:2])
        facts["before index rows"] = family.layers * sum(plane.row_bytes for plane in geometry.planes[:2])
        facts["against expanded"] = (
            f"{family.expanded_values / latent:.1f}× smaller: {latent:,} values a layer for "
            f"{family.expanded_values:,} (a size, not a speed)"
        )
    with source.declining():
        return facts | _fit_in_memory(source, family, weights, kv_type) | _template_of(source)


def _fit_in_memory(source: "Source", family: "Family", weights: str, kv_type: str) -> Facts:
    """For the chosen settings as numbers, and for all of them in words."""
    from sessionstore.engine import memory, model

    geometries = {kind: family.geometry("inspected", kind, "inspected") for kind in options.StateType}
    facts: Facts = {"size of free memory": memory.available()}
    choices: Facts = {}
    for kind in ["original"] if source.comes_quantised else model.WEIGHT_BITS:
        tensors = source.checkpoint() if source.comes_quantised else None
        size = memory.footprint_of(family, model.WEIGHT_BITS[kind], tensors)
        tokens = {
            state: max(
                0,
                memory.rows_that_fit(memory.row_bytes(geometry), size.always_used)
                - memory.checkpoint_rows(memory.row_bytes(geometry), family.recurrent_shapes),
            )
            for state, geometry in geometries.items()
        }
        if kind == weights:
            facts["size of weights"] = size.always_used
            if size.routed:
                facts["size of routed experts"] = size.routed
            facts["tokens that fit in memory"] = tokens[options.StateType(kv_type)]
        room = ", ".join(f"{count:,} {state}" for state, count in tokens.items())
        experts = f" (and {format_size(size.routed)} of experts, read when chosen)" if size.routed else ""
        verdict = f"leave room for {room} tokens" if any(tokens.values()) else "do not fit"
        choices[f"with {kind} weights"] = f"{format_size(size.always_used)}{experts} {verdict}"
    return facts | choices


def _on_llama_cpp(choice: ModelOptions, store: str | None, context: int | None) -> Facts:
    """Only llama-server knows what it keeps for a model, so it is started and probed."""
    from sessionstore.adapters.llamacpp.backend import LlamaBackend
    from sessionstore.engine import memory

    with (
        tempfile.TemporaryDirectory() as folder,
        Store(folder) as scratch,
        contextlib.closing(choice.only_to_ask().start(scratch)) as backend,
    ):
        assert isinstance(backend, LlamaBackend)
        probed, (served,) = backend.probed, backend.endpoint.call("/v1/models")["data"]
        of_template = _abilities(backend.abilities)
    if probed.files is None:
        raise StoreError(f"this model's state cannot be stored: {probed.why_no_cache}")
    facts: Facts = {"file": str(backend.session_metadata["model"]), "size of weights": served["meta"]["size"]}
    facts |= _sizes(
        probed.geometry, probed.checkpoint_shapes, context or served["meta"]["n_ctx_train"], store
    )
    facts["size of free memory"] = memory.available()
    facts["tokens that fit in memory"] = memory.rows_that_fit(
        memory.row_bytes(probed.geometry), served["meta"]["size"]
    )
    if probed.geometry.checkpointed:
        facts["note"] = (
            "the checkpoint is that of a short prompt; a sliding window's grows until the window is full"
        )
    return facts | of_template


def _sizes(geometry: Geometry, checkpoint: Shapes, context: int, store: str | None) -> Facts:
    size = context * geometry.bytes_per_token + MAX_CHECKPOINTS * size_of(checkpoint)
    with options.store_if_any(store) as opened:
        limit = opened.limits().max_bytes if opened else DEFAULT_MAX_BYTES
    facts: Facts = {"geometry": describe(geometry), "bytes per token": geometry.bytes_per_token}
    if checkpoint:
        facts |= {"checkpoint": describe_arrays(checkpoint), "checkpoint size": size_of(checkpoint)}
    facts |= {"context": context, "session size": size}
    return facts if limit is None else facts | {"store size limit": limit, "sessions that fit": limit // size}


def _abilities(able: "Abilities") -> Facts:
    abilities = {
        "template lists tools": able.tools.lists_tools,
        "template prints calls": able.tools.prints_calls,
        "template prints results": able.tools.prints_results,
        "template switches thinking": able.switches_thinking,
        "template prints the date": able.prints_date,
    }
    return {name: "yes" if has_it else "no" for name, has_it in abilities.items()}


def _template_of(source: "Source") -> Facts:
    from sessionstore.engine.text.template import ChatTemplate

    try:
        if source.tokenizer is None:
            raise ModelError(f"{source.name} has no tokenizer")
        return _abilities(ChatTemplate(source.name, source.tokenizer, source.end_tokens).abilities)
    except ModelError as error:  # A config alone is enough for the sizes.
        return {"template": f"unknown: {error}"}
