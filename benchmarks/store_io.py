"""Saving and loading, beside the peers."""

import os
import shutil

from benchmarks import keepers
from benchmarks.measure import (
    GEOMETRIES,
    HISTORY,
    MIB,
    Spread,
    drop_from_page_cache,
    random_ids,
    random_state,
    seconds,
)
from tests.support import tiny_gguf

LENGTHS = (256, HISTORY, 8192)
TURN = 40
STAND_INS = {
    "SmolLM2-135M": lambda path: tiny_gguf.llama(path, layers=30, heads=3, width=64),
    "Qwen3-VL-2B": lambda path: tiny_gguf.llama(path, layers=28, heads=8, width=128),
    "GLM-5.2": lambda path: tiny_gguf.mla(path, layers=78, latent=512, rope=64),
}
STEPS = ("save", "turn", "warm load", "cold load")
METHOD = (
    "Random float32 state. A turn adds 40 tokens; the peers write everything again, so their turn is their save. "
    "A cold load follows `posix_fadvise(DONTNEED)` on the files, which cannot empty a cache below a virtual disk. "
    "The plain file is one `write` and `fsync`, and one `read` into an existing buffer. "
    "llama.cpp holds a small random model with the same state geometry; LlamaDiskCache also pickles its logits."
)


def one_round(keeper):
    keeper.empty()
    found = {"save": seconds(keeper.save)}
    os.sync()
    keeper.load()
    found["warm load"] = seconds(keeper.load)
    drop_from_page_cache(keeper.folder)
    found["cold load"] = seconds(keeper.load)
    found["turn"] = found["save"]
    if isinstance(keeper, keepers.Ours):
        ids = keeper.ids + random_ids(TURN, 1)
        found["turn"] = seconds(
            keeper.store.save, keeper.geometry, ids, keeper.state, start=len(keeper.ids), session="s"
        )
    keeper.empty()
    return found


def compare(work, geometry, model, length):
    ids, state = random_ids(length), random_state(geometry, length)
    llama = keepers.filled_llama(model, ids, work / "filling")
    kinds = (
        keepers.Ours,
        keepers.Plain,
        keepers.Snapshot,
        keepers.SyncedSnapshot,
        keepers.SlotFile,
        keepers.DiskCache,
    )
    entrants = [
        kind(work / kind.__name__, geometry, ids, llama if kind in kinds[-2:] else state) for kind in kinds
    ]
    rounds = [
        [one_round(keeper) for keeper in entrants]
        for _ in range(3 if length * geometry.bytes_per_token > 1000 * MIB else 5)
    ]
    entrants[0].store.close()
    llama.close()
    for keeper in entrants:
        shutil.rmtree(keeper.folder)
    return {
        kind: {step: Spread.of([found[at][step] for found in rounds]) for step in STEPS}
        for at, kind in enumerate(kinds)
    }


def run(results, work):
    ratios = {}
    for name, geometry in GEOMETRIES.items():
        model, rows = STAND_INS[name](work / "model.gguf"), []
        for length in LENGTHS:
            found = compare(work, geometry, model, length)
            size = f"{length:,} ({length * geometry.bytes_per_token / 1e6:,.0f} MB)"
            for kind, times in found.items():
                safety = ", ".join(word for word in ("syncs", "checks") if getattr(kind, word)) or "neither"
                rows.append([size, kind.name, safety, *times.values()])
            ours, plain = found.pop(keepers.Ours), found[keepers.Plain]
            ratios[name, length] = {step: ours[step] / plain[step] for step in STEPS if step != "turn"}
            ratios[name, length]["turn"] = min(times["turn"] / ours["turn"] for times in found.values())
            print(name, length, ratios[name, length], flush=True)
        results.table(
            f"Save and load: {name}",
            METHOD if not results.tables else "",
            ["tokens", "kept by", "safety", *STEPS],
            rows,
        )
    results.table(
        "Save and load, as ratios",
        "Our median over the plain file's, where lower is better; and the quickest peer's turn over ours.",
        ["geometry", "tokens", "save", "warm load", "cold load", "turn, times faster"],
        [
            [name, f"{length:,}", *(f"{ratio:.2f}×" for ratio in found.values())]
            for (name, length), found in ratios.items()
        ],
    )
    for step, against, long_bound, short_bound in [
        ("save", "write and fsync", 1.15, 1.15),
        ("warm load", "read", 1.1, 1.5),
        ("cold load", "read", 1.15, 1.15),
    ]:
        for lengths, label, bound in [
            (LENGTHS[1:], "2,056 and 8,192", long_bound),
            (LENGTHS[:1], "256", short_bound),
        ]:
            worst = max(found[step] for (_, length), found in ratios.items() if length in lengths)
            results.at_most(
                f"{step} against a plain {against}, worst geometry at {label} tokens", worst, bound
            )
    results.at_least(
        "a synced 40-token turn at 8K against the quickest peer, worst geometry",
        min(ratios[name, 8192]["turn"] for name in GEOMETRIES),
        10,
    )
