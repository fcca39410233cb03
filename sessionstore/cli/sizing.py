"""How large a model's state is, and how many sessions of it the store would keep."""

import contextlib
import tempfile
from dataclasses import replace

from sessionstore import Geometry, Store, StoreError
from sessionstore.cli import backends, options
from sessionstore.geometry import Shapes, describe, describe_arrays, size_of
from sessionstore.results import DEFAULT_MAX_BYTES, MAX_CHECKPOINTS

Facts = dict[str, int | str]


def of_checkpoint(name: str, store: str | None, context: int | None, kv_type: str) -> Facts:
    """From its config alone."""
    from sessionstore.engine import hub, model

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
    return facts


def of_gguf(choice: backends.Choice, store: str | None, context: int | None) -> Facts:
    """Only llama-server knows what it keeps for a model, so it is started and probed."""
    from sessionstore.adapters.llamacpp.backend import LlamaBackend

    light = replace(choice, context=backends.LEAST_CONTEXT, llama_args=backends.LIGHT_FLAGS)
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(folder) as scratch,
        contextlib.closing(light.start(scratch)) as backend,
    ):
        assert isinstance(backend, LlamaBackend)
        probed, (served,) = backend.probed, backend.endpoint.call("/v1/models")["data"]
    if probed.files is None:
        raise StoreError(f"this model's state cannot be stored: {probed.why_no_cache}")
    facts: Facts = {"file": str(backend.session_metadata["model"]), "size of weights": served["meta"]["size"]}
    facts |= _sizes(
        probed.geometry, probed.checkpoint_shapes, context or served["meta"]["n_ctx_train"], store
    )
    if probed.geometry.checkpointed:
        facts["note"] = (
            "the checkpoint is that of a short prompt; a sliding window's grows until the window is full"
        )
    return facts


def _sizes(geometry: Geometry, checkpoint: Shapes, context: int, store: str | None) -> Facts:
    size = context * geometry.bytes_per_token + MAX_CHECKPOINTS * size_of(checkpoint)
    with options.store_if_any(store) as opened:
        limit = opened.limits().max_bytes if opened else DEFAULT_MAX_BYTES
    facts: Facts = {"geometry": describe(geometry), "bytes per token": geometry.bytes_per_token}
    if checkpoint:
        facts |= {"checkpoint": describe_arrays(checkpoint), "checkpoint size": size_of(checkpoint)}
    facts |= {"context": context, "session size": size}
    return facts if limit is None else facts | {"store size limit": limit, "sessions that fit": limit // size}
