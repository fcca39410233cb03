"""Measure one's own disk and model."""

import contextlib
import os
import random
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from sessionstore import InvalidInput, Store, StoreError
from sessionstore.cli import models, options, output
from sessionstore.cli.options import Json, KvType, StoreDir
from sessionstore.common.units import format_size
from sessionstore.runtime.loading import ModelOptions
from sessionstore.store.results import Progress

if TYPE_CHECKING:
    from sessionstore.runtime.backend import Backend
    from sessionstore.runtime.requests import Result

commands = typer.Typer()

_HISTORY, _NEW, _DECODED = 2056, 24, 8
_PREFILL_SECONDS, _TRIAL_TOKENS = 25, 64
# Every vocabulary has these ids, and none of them ends a reply.
_PROMPT_IDS, _REPLY_ID = range(20, 256), 70


@commands.command()
def bench(
    store: StoreDir = None,
    model: models.Model = None,
    runs_on: models.BackendChoice = None,
    weights: options.Weights = None,
    kv_type: KvType = None,
    threads: models.Threads = None,
    llama_args: models.LlamaArgs = None,
    as_json: Json = False,
) -> None:
    """Measure in about a minute how much sooner a stored conversation resumes here. It works in a scratch folder."""
    choice = ModelOptions(
        model, kv_type=kv_type, threads=threads, llama_args=llama_args, weights=weights, backend=runs_on
    )
    path = options.store_path(store)
    on_same_disk = next(folder for folder in path.parents if folder.is_dir()) if not path.is_dir() else path
    with (
        tempfile.TemporaryDirectory(prefix="sessionstore-bench-", dir=on_same_disk) as folder,
        Store(folder) as scratch,
        contextlib.closing(choice.start(scratch)) as backend,
        output.progress("computing a history") as progress,
    ):
        found = _measure(backend, scratch, progress)
    if as_json:
        return output.as_json(found)
    tokens, size = found["history_tokens"], found["state_bytes"]
    output.pairs(
        {
            "model": f"{backend.name}, on {'llama.cpp' if choice.is_llama else 'the bundled engine'}",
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


def _measure(backend: "Backend", store: Store, progress: Progress) -> dict[str, float]:
    from sessionstore.conversation.events import Prefill
    from sessionstore.runtime import turn
    from sessionstore.runtime.requests import Request, Sampling

    def run(prompt: list[int], reply_tokens: int, *, save: bool = False) -> tuple["Result", float, float]:
        """With the seconds up to the first token, and those after it."""
        sampling = Sampling(max_tokens=reply_tokens, temperature=0, logit_bias={_REPLY_ID: 100})
        request = Request(sampling=sampling, prompt=prompt, save=save)
        result = turn.run(
            backend,
            request,
            lambda event: isinstance(event, Prefill) and progress(event.processed, event.total),
        ).result
        if save and result.warning:
            raise StoreError(result.warning)
        first = result.first_token_seconds or 0
        return result, first, time.perf_counter() - request.arrived - first

    ids = random.Random(0).choices(_PROMPT_IDS, k=_HISTORY + _NEW)
    room = backend.context - _NEW - _DECODED - 4
    if room < 1:
        raise InvalidInput(f"a context of {backend.context} tokens is too short to measure")
    trial = min(room, _TRIAL_TOKENS)
    affordable = int(
        _PREFILL_SECONDS * trial / run(ids[:trial], 1)[1]
    )  # A slow board gets a shorter history.
    backend.slots.clear()
    history = ids[: min(_HISTORY, room, max(trial, affordable))]
    _, prefill, decode = run(history, _DECODED + 1)
    history += [_REPLY_ID] * (_DECODED + 1) + ids[:1]
    save = run(history, 1, save=True)[2]
    size = store.stats().bytes
    backend.slots.clear()
    for segment in store.segments():
        for path in (segment.path, *(found.path for found in segment.checkpoints)):
            _drop_from_page_cache(store.path / path)
    resumed, first_token, _ = run(history + ids[-_NEW:], 1)
    return {
        "history_tokens": resumed.cached_tokens,
        "state_bytes": size,
        "prefill_seconds": prefill,
        "decode_tokens_per_second": _DECODED / decode,
        "save_seconds": save,
        "restore_seconds": resumed.reuse.seconds,
        "first_token_seconds": first_token,
        "sooner": (prefill + first_token - resumed.reuse.seconds) / first_token,
    }


def _drop_from_page_cache(path: Path) -> None:
    if hasattr(os, "posix_fadvise"):  # macOS has no such call, so its restore is warm.
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
