"""The bundled engine's first token, with and without the store, and its decoding of several conversations."""

import contextlib
import functools
import os
import threading
import time
from unittest import mock

import numpy as np

from benchmarks.measure import (
    CAPABLE,
    HISTORY,
    LARGER,
    MIB,
    NEW,
    SMALL,
    Spread,
    compared,
    drop_from_page_cache,
    in_process,
    in_turn,
    label_of,
    random_ids,
    seconds,
)
from sessionstore import Store
from sessionstore.engine import Engine
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.slots import KvCache
from sessionstore.store.files import disk
from tests.support.models import prose

LENGTHS = (256, 1024, HISTORY, 4096, 8100)
STEPS, DISK_BYTES_A_SECOND = 8, 125e6
PEAK = """
from sessionstore import Store
from sessionstore.engine import Engine
Engine.load(sys.argv[1], store=Store(sys.argv[2])).generate(range(100, 2180), max_tokens=16)
"""


def slow_disk(*, has_page_cache=False):
    """All reads of the store wait in one queue, as they do for one card. With a page cache, each byte waits once."""
    queue, read, free_at, cached_to = threading.Lock(), disk.read, 0, {}

    def held_back(descriptor, buffers, offset):
        nonlocal free_at
        with queue:
            size, file = sum(map(len, buffers)), os.fstat(descriptor).st_ino
            if has_page_cache:  # Files are read from front to back.
                before = cached_to.get(file, 0)
                cached_to[file] = max(before, offset + size)
                size = cached_to[file] - before
            done_at = free_at = max(free_at, time.perf_counter()) + size / DISK_BYTES_A_SECOND
        end = read(descriptor, buffers, offset)
        time.sleep(max(0, done_at - time.perf_counter()))
        return end

    return mock.patch.object(disk, "read", held_back)


def first_token(engine, prompt, stored, *, is_slow=False):
    """As after a restart: nothing in memory, and exactly `stored` tokens in the store."""
    engine.backend.slots.clear()
    engine.store.discard(engine.geometry, prompt, start=stored)
    if is_slow:
        drop_from_page_cache(engine.store.path)
    with slow_disk() if is_slow else contextlib.nullcontext():
        result = engine.generate(prompt, max_tokens=1)
    assert result.cached_tokens == stored
    return result.first_token_seconds


def by_history(name, kv_type, store, ids):
    """For each length, the first token without a store, from the page cache and from the slow disk."""
    engine, bare = (Engine.load(name, store=each, kv_type=kv_type) for each in (store, None))
    bare.generate(ids[-8:], max_tokens=1)  # This reads the weights in.
    found, computing = {}, 0
    for length in LENGTHS:
        computing += bare.generate(ids[: length + NEW], max_tokens=1).first_token_seconds
        found[length] = [Spread.of([computing])]
    store.save(engine.geometry, ids[: LENGTHS[-1]], bare.backend.slots.in_use[0].state)
    for length in reversed(LENGTHS):  # Each discards what lies beyond it.
        restore = functools.partial(first_token, engine, ids[: length + NEW], length)
        found[length].append(Spread.of([restore() for _ in range(7)]))
        found[length].append(Spread.of([restore(is_slow=True) for _ in range(3 if length == 8100 else 1)]))
    return engine.geometry.bytes_per_token, found


def decoding_together(results, name, kv_type, store, ids):
    engine = Engine.load(name, store=store, kv_type=kv_type)
    engine.generate(ids[:256], max_tokens=0)
    states = [KvCache(engine.geometry, HISTORY + STEPS).state for _ in range(4)]
    for state in states:
        for plane, rows in engine.backend.slots.in_use[0].state.items():
            state[plane][:] = rows[[at % 256 for at in range(HISTORY + STEPS)]]

    def step(count):
        passes = [[Chunk(ids[:1], HISTORY + at, state) for state in states[:count]] for at in range(STEPS)]
        return seconds(lambda: [engine.model.forward(chunks) for chunks in passes]) / STEPS

    found = compared(5, step, (1, 4))
    measure = f"{label_of(name)}: four conversations decoded together against one, {kv_type} state"
    results.at_least(measure, 4 * (found[1] / found[4]), 2)
    return [label_of(name), kv_type, *found.values()]


def deep_restore(results, work):
    depth, rows = 32_768, []
    with Store(work / "store") as store:
        engine = Engine.load(CAPABLE, store=store, weights="int4", kv_type="float16", context=depth + 256)
        ids, state = random_ids(depth + NEW), KvCache(engine.geometry, depth + NEW).state
        noise = np.random.default_rng(0).normal(size=65_537).astype(np.float16)
        (plain := work / "plain").mkdir()
        with open(plain / "state", "wb") as file:
            for plane in state.values():
                plane[:] = np.resize(noise, plane.shape)
                file.write(plane[:depth])
        store.save(engine.geometry, ids[:depth], state)
        new = [Chunk(ids[depth:], depth, state)]
        engine.model.forward(new)  # This reads the weights in.

        def cold(folder, measure):
            drop_from_page_cache(folder)
            return measure()

        warm = {
            "ours": lambda: first_token(engine, ids, depth),
            "read": lambda: seconds(np.fromfile, plain / "state", np.uint8),
            "computing": lambda: seconds(engine.model.forward, new),
        }
        dropped = warm | {
            "ours": lambda: cold(store.path, warm["ours"]),
            "read": lambda: cold(plain, warm["read"]),
        }
        for source, contenders in (("the disk", dropped), ("the page cache", warm)):
            found = in_turn(3, contenders)
            ratio = found["ours"].median / (found["read"].median + found["computing"].median)
            results.at_most(
                f"first token at 32K from {source}, against a plain read and computing", ratio, 1.15
            )
            rows.append([source, *found.values(), f"{ratio:.2f}×"])
    results.table(
        "The first token at 32K",
        f"SmolLM3-3B with int4 weights, {depth:,} tokens of random float16 state "
        f"({depth * engine.geometry.bytes_per_token / 1e9:.1f} GB) and {NEW} new ones. The plain read is of one file, "
        "into new memory as ours is.",
        ["from", "the first token", "a plain read", "computing the new tokens", "against their sum"],
        rows,
    )


def run(results, work):
    rows, batches, sizes, slowest = [], [], {}, {}
    with Store(work / "store") as store:
        for name, kv_type in ((SMALL, "float32"), (LARGER, "float32"), (LARGER, "int8")):
            engine, label = Engine.load(name, store=store), label_of(name)
            ids = engine.tokenizer.encode(prose())
            sizes[kv_type], found = by_history(name, kv_type, store, ids)
            slowest[kv_type] = found[8100][2]
            rows += [
                [label, kv_type, f"{length:,}", f"{length * sizes[kv_type] / 1e6:,.0f} MB", *times]
                for length, times in found.items()
            ]
            if kv_type == "int8":
                continue
            for length, bound in ((HISTORY, 25), (8100, 100)):
                measure = f"{label}: first token with {length:,} stored against a full prefill"
                results.at_least(measure, found[length][0] / found[length][1], bound)
            batches += [decoding_together(results, name, kind, store, ids) for kind in ("float16", "float32")]
            needed = engine.model.resident_bytes + 2096 * engine.geometry.bytes_per_token
            beyond = in_process(PEAK, name, work / "peak")[1] - needed / MIB
            results.at_most(f"{label}: peak memory beyond 16-bit weights and state", beyond, 400, " MiB")
    results.at_most("int8 state against float32: bytes", sizes["int8"] / sizes["float32"], 0.3)
    results.at_least(
        "int8 state against float32: first token at 8K from a slow disk",
        slowest["float32"] / slowest["int8"],
        3,
    )
    results.table(
        "The first token after a restart",
        "A turn has 24 new tokens. The model is loaded, and its memory holds nothing of the conversation. The time "
        "without a store is of one prefill, taken as it passes each length. For the slow disk the state is dropped "
        "from the page cache, and its reads wait in one queue that passes 125 MB a second.",
        ["model", "state", "stored tokens", "size", "no store", "from the page cache", "from the slow disk"],
        rows,
    )
    results.table(
        "Decoding together",
        "One step at 2,056 tokens.",
        ["model", "state", "one conversation", "four"],
        batches,
    )
