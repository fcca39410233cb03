"""Measure one's own disk and model."""

import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sessionstore import Store
from sessionstore.cli import backends, options, output
from sessionstore.cli.options import Json, KvType, StoreDir
from sessionstore.common.units import format_size
from sessionstore.results import Progress

if TYPE_CHECKING:
    from sessionstore.engine import Engine

commands = typer.Typer()

_HISTORY, _NEW, _DECODED = 2056, 24, 8
_PREFILL_SECONDS, _PREFILL_STEP = 25, 64


@commands.command()
def bench(
    store: StoreDir = None,
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", metavar="MODEL", help="A Hugging Face name or a folder."),
    ] = None,
    kv_type: KvType = None,
    threads: backends.Threads = None,
    as_json: Json = False,
) -> None:
    """Measure in about a minute how much sooner a stored conversation resumes here. It works in a scratch folder."""
    path = options.store_path(store)
    on_same_disk = next(folder for folder in path.parents if folder.is_dir()) if not path.is_dir() else path
    with (
        tempfile.TemporaryDirectory(prefix="sessionstore-bench-", dir=on_same_disk) as folder,
        Store(folder) as scratch,
        output.progress("computing a history") as progress,
    ):
        engine = backends.Choice(model, kv_type=kv_type, threads=threads).engine(scratch)
        found = _measure(engine, scratch, progress)
    if as_json:
        return output.as_json(found)
    tokens, size = found["history_tokens"], found["state_bytes"]
    output.pairs(
        {
            "model": f"{engine.geometry.label}, {engine.model.kv_type} state, {engine.model.threads} threads",
            "disk": str(on_same_disk),
            "history": f"{tokens:,} tokens, {format_size(int(size))}",
            "prefill": f"{found['prefill_seconds']:.2f} s, {tokens / found['prefill_seconds']:.1f} tokens/s",
            "decode": f"{found['decode_tokens_per_second']:.1f} tokens/s",
            "synced save": f"{found['save_seconds']:.2f} s, {format_size(int(size / found['save_seconds']))}/s",
            "cold restore": f"{found['restore_seconds']:.2f} s, {format_size(int(size / found['restore_seconds']))}/s",
            "first token": f"{found['first_token_seconds']:.2f} s with {_NEW} new tokens, "
            f"{found['sooner']:.1f}× sooner than with no store",
        }
    )


def _measure(engine: "Engine", store: Store, progress: Progress) -> dict[str, float]:
    from sessionstore.engine.memory import KvCache
    from sessionstore.engine.models.batch import Chunk

    usable = [
        token
        for token in range(min(1000, engine.model.family.vocabulary))
        if token not in engine.model.family.media_tokens
    ]
    ids = random.Random(0).choices(usable, k=_HISTORY + _NEW)
    most = max(1, min(_HISTORY, engine.context - _NEW - 1))
    fed = Chunk([], 0, KvCache(engine.geometry, most + _NEW).state)

    def feed(after: Chunk, count: int, *, logits: bool = False) -> tuple[Chunk, float]:
        chunk = Chunk(ids[after.stop : after.stop + count], after.stop, after.state, logits, after.after)
        return chunk, _seconds(lambda: engine.model.forward([chunk]))

    prefill = decode = 0.0
    while fed.stop < most and prefill < _PREFILL_SECONDS:  # A slow board gets a shorter history.
        fed, taken = feed(fed, min(most - fed.stop, _PREFILL_STEP))
        prefill += taken
        progress(fed.stop, most)
    length, checkpoint, tail = fed.stop, fed.after, feed(fed, _NEW, logits=True)[1]
    for _ in range(_DECODED):
        fed, taken = feed(fed, 1, logits=True)
        decode += taken
    checkpoints = {length: checkpoint} if checkpoint else None
    save = _seconds(lambda: store.save(engine.geometry, ids[:length], fed.state, checkpoints=checkpoints))
    for segment in store.segments():
        for path in (segment.path, *(found.path for found in segment.checkpoints)):
            _drop_from_page_cache(store.path / path)
    resumed = engine.generate(ids[: length + _NEW], max_tokens=1)
    first_token = resumed.first_token_seconds or 0
    return {
        "history_tokens": length,
        "state_bytes": length * engine.geometry.bytes_per_token
        + sum(array.nbytes for array in checkpoint.values()),
        "prefill_seconds": prefill,
        "decode_tokens_per_second": _DECODED / decode,
        "save_seconds": save,
        "restore_seconds": resumed.reuse.seconds,
        "first_token_seconds": first_token,
        "sooner": (prefill + tail) / first_token,
    }


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _drop_from_page_cache(path: Path) -> None:
    if hasattr(os, "posix_fadvise"):  # macOS has no such call, so its restore is warm.
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
