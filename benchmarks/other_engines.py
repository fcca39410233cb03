"""The store inside other engines: a paged cache, saves in the background, and mlx-lm."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np

from benchmarks.measure import (
    GEOMETRIES,
    MIB,
    SMALL,
    Spread,
    bytes_written,
    compared,
    in_turn,
    random_ids,
    seconds,
)
from sessionstore import UNLIMITED, Geometry, Store
from sessionstore.engine.sources import hub

TOKENS, BLOCK, TURNS, NEW = 2048, 16, 50, 24
PAGED = {
    **{name: GEOMETRIES[name] for name in ("SmolLM2-135M", "Qwen3-VL-2B")},
    "SmolLM3-3B in bfloat16": Geometry.gqa("smol3", layers=36, kv_heads=4, head_dim=128, dtype="bfloat16"),
}
# A prefill takes minutes, so the cold run's cache is also what gets stored.
FIRST_TOKEN = """
import json, sys, time, mlx_lm
from mlx_lm.models.cache import make_prompt_cache
from sessionstore import Store
from sessionstore.adapters.mlx import save, stream_generate
model, tokenizer = mlx_lm.load(sys.argv[1])
is_cold, prompt, cache = not Store.exists(sys.argv[2]), json.loads(sys.argv[3]), make_prompt_cache(model)
began = time.perf_counter()
if is_cold:
    replies = mlx_lm.stream_generate(model, tokenizer, prompt, 2, prompt_cache=cache)
else:
    replies = stream_generate(model, tokenizer, prompt, 2, store=Store(sys.argv[2]))
first = next(replies)
print(time.perf_counter() - began)
if is_cold:
    save(model, [*prompt, first.token], cache, store=Store(sys.argv[2]))
replies.close()
"""


def paged_row(results, work, name, tokens):
    geometry, firsts = PAGED[name], itertools.count(1)
    whole, table = geometry.allocate(tokens), np.random.default_rng(0).permutation(tokens // BLOCK) * BLOCK
    for rows in whole.values():
        rows.view(np.uint8).fill(1)
    forms = {
        "array": whole,
        "blocks": {n: [rows[at : at + BLOCK] for at in table] for n, rows in whole.items()},
    }
    ids, rounds = random_ids(tokens), 3 if tokens > TOKENS else 9
    with Store(work / "paged", max_bytes=UNLIMITED) as store:

        def saving(form, call=store.save):
            store.prune(max_bytes=0)
            ids[0] = next(firsts)
            os.sync()
            taken = seconds(call, geometry, ids, forms[form], session="s")
            assert store.session("s").cached_tokens == tokens
            return taken

        saves = in_turn(
            rounds,
            {form: lambda form=form: saving(form) for form in forms}
            | {f"later {form}": lambda form=form: saving(form, store.save_in_background) for form in forms},
        )
        loads = compared(3 * rounds, lambda form: seconds(store.load, geometry, ids, into=forms[form]), forms)
        store.prune(max_bytes=0)
    label = f"{name}, {tokens:,} tokens"
    for step, times in (("saving", saves), ("loading", loads)):
        results.at_most(
            f"{label}: {step} blocks of {BLOCK} against one array", times["blocks"] / times["array"], 1.3
        )
    held_up = max(saves[f"later {form}"] / saves[form] for form in forms)
    results.at_most(
        f"{label}: the caller's wait for a save in the background against a plain one", held_up, 0.1
    )
    return [
        label,
        *(times[form] for times in (saves, loads) for form in forms),
        saves["later array"],
        saves["later blocks"],
    ]


def paged(results, work):
    cases = [*((name, TOKENS) for name in PAGED), ("SmolLM2-135M", 10 * TOKENS)]
    results.table(
        "A paged cache",
        f"Each plane is one NumPy array, or a list of blocks of {BLOCK} tokens that lie scattered in a pool. Loads are "
        "from the page cache. The last two columns have the time until `save_in_background` returns.",
        ["state", "save", "in blocks", "load", "in blocks", "in the background", "in blocks"],
        [paged_row(results, work, *case) for case in cases],
    )


def mlx_first_token(results, work, folder):
    def first_token(seed):
        arguments = [folder, work / "mlx", json.dumps(random_ids(TOKENS) + random_ids(NEW, seed))]
        return float(subprocess.check_output([sys.executable, "-c", FIRST_TOKEN, *arguments]))

    times = {"cold": Spread.of([first_token(1)]), "resumed": Spread.of(list(map(first_token, range(2, 5))))}
    results.at_least(
        "mlx-lm: the first token at 2K after a restart, against cold", times["cold"] / times["resumed"], 15
    )
    return ["the first token at 2K after a restart", times["cold"], times["resumed"]]


def mlx_writes(results, work, folder):
    import mlx_lm
    from mlx_lm.models.cache import make_prompt_cache, save_prompt_cache

    from sessionstore.adapters.mlx import stream_generate

    (model, tokenizer), said, ours, theirs = mlx_lm.load(folder), [], 0, 0
    with Store(work / "chat") as store:
        for turn in range(TURNS):
            cache, before = make_prompt_cache(model), bytes_written()
            said += random_ids(NEW, turn)
            replies = stream_generate(model, tokenizer, said, 8, store=store, session="s", prompt_cache=cache)
            said += [reply.token for reply in replies]
            ours += bytes_written() - before
            save_prompt_cache(str(work / "cache.safetensors"), cache)
            theirs += (work / "cache.safetensors").stat().st_size
    results.at_least(
        f"mlx-lm: bytes written over {TURNS} turns by save_prompt_cache, against ours", theirs / ours, 20
    )
    return [f"written over {TURNS} turns", f"{theirs / MIB:,.0f} MiB", f"{ours / MIB:,.0f} MiB"]


def mlx(results, work):
    folder = hub.locate(SMALL)
    results.table(
        "mlx-lm",
        f"SmolLM2-135M on MLX's CPU build, whose prefill is very slow, so a Mac would gain less. A turn has {NEW} new "
        "tokens. The first token is timed in a new process with the model loaded, and ours includes digesting its "
        "weights. Alone, mlx-lm computes the prompt again, or writes its cache with `save_prompt_cache` at each turn.",
        ["measure", "mlx-lm alone", "with the store"],
        [mlx_first_token(results, work, folder), mlx_writes(results, work, folder)],
    )
