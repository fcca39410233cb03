"""How large a model and its state are, and how much of them this machine's memory and the store would hold."""

import contextlib
import tempfile
from dataclasses import replace
from typing import TYPE_CHECKING

from sessionstore import Geometry, Store, StoreError
from sessionstore.cli import backends, options, templates
from sessionstore.common.units import format_size
from sessionstore.store.geometry import Shapes, describe, describe_arrays, size_of
from sessionstore.store.results import DEFAULT_MAX_BYTES, MAX_CHECKPOINTS

if TYPE_CHECKING:
    from sessionstore.engine.models.decoder import Family

Facts = dict[str, int | str]


def of_checkpoint(name: str, store: str | None, context: int | None, weights: str, kv_type: str) -> Facts:
    """Its weights are not read."""
    from sessionstore.engine import model
    from sessionstore.engine.sources import hub

    family = model.read_family(hub.canonical(name), to_run=False)
    geometry = family.geometry(name, kv_type, "inspected")
    facts: Facts = {"family": family.config.used["model_type"], "layers": family.layers}
    facts |= _sizes(geometry, family.recurrent_shapes, context or family.context, store)
    if family.expanded_values:
        latent = sum(plane.shape[0] for plane in geometry.planes[:2])
        facts["before index rows"] = family.layers * sum(plane.row_bytes for plane in geometry.planes[:2])
        facts["against expanded"] = (
            f"{family.expanded_values / latent:.1f}× smaller: {latent:,} values a layer for "
            f"{family.expanded_values:,} (a size, not a speed)"
        )
    return facts | _fit_in_memory(family, weights, kv_type) | templates.of_checkpoint(name)


def _fit_in_memory(family: "Family", weights: str, kv_type: str) -> Facts:
    """For the chosen settings as numbers, and for all of them in words."""
    from sessionstore.engine import memory, model
    from sessionstore.engine.sources import footprint

    geometries = {kind: family.geometry("inspected", kind, "inspected") for kind in options.StateType}
    facts: Facts = {"size of free memory": memory.available()}
    choices: Facts = {}
    for kind, bits in model.WEIGHT_BITS.items():
        size = footprint.of(family, bits)
        tokens = {
            state: max(
                0,
                memory.rows_that_fit(geometry, size.always_used)
                - memory.checkpoint_rows(geometry, family.recurrent_shapes),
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


def of_gguf(choice: backends.Choice, store: str | None, context: int | None) -> Facts:
    """Only llama-server knows what it keeps for a model, so it is started and probed."""
    from sessionstore.adapters.llamacpp.backend import LlamaBackend
    from sessionstore.engine import memory

    light = replace(choice, context=backends.LEAST_CONTEXT, llama_args=backends.LIGHT_FLAGS)
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(folder) as scratch,
        contextlib.closing(light.start(scratch)) as backend,
    ):
        assert isinstance(backend, LlamaBackend)
        probed, (served,) = backend.probed, backend.endpoint.call("/v1/models")["data"]
        of_template = templates.facts(backend.abilities)
    if probed.files is None:
        raise StoreError(f"this model's state cannot be stored: {probed.why_no_cache}")
    facts: Facts = {"file": str(backend.session_metadata["model"]), "size of weights": served["meta"]["size"]}
    facts |= _sizes(
        probed.geometry, probed.checkpoint_shapes, context or served["meta"]["n_ctx_train"], store
    )
    facts["size of free memory"] = memory.available()
    facts["tokens that fit in memory"] = memory.rows_that_fit(probed.geometry, served["meta"]["size"])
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
