"""Quantised weights and state, beside llama.cpp's."""

import ctypes
import os
import threading
import time
from unittest import mock

import llama_cpp
import numpy as np

from benchmarks.engine_speed import STEPS, decode_seconds, first_token
from benchmarks.keepers import load_slot, save_slot
from benchmarks.measure import HISTORY, NEW, in_process, in_turn, seconds
from sessionstore import UNLIMITED, Store
from sessionstore.engine import Engine
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.slots import KvCache
from sessionstore.store.files import disk
from tests.support.gguf_file import convert
from tests.support.models import prose

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RIVALS = {"int8": "Q8_0", "int4": "Q4_0"}
CONTEXT, SCORED, LONG = 2304, 1024, 8100
DISK_BYTES_A_SECOND = 125e6
THREADS = os.cpu_count()

OUR_IMPORTS = "from sessionstore import Store\nfrom sessionstore.engine import Engine\n"
OUR_TURN = """
engine = Engine.load(sys.argv[1], store=Store(sys.argv[2]), weights=sys.argv[3], kv_type="float16")
engine.generate(range(100, 2180), max_tokens=16)
"""
THEIR_IMPORTS = "import llama_cpp\n"
THEIR_TURN = f"""
llama = llama_cpp.Llama(sys.argv[1], n_ctx={CONTEXT}, n_threads={THREADS}, n_threads_batch={THREADS},
                        flash_attn=True, use_mmap=False, verbose=False)
llama.eval(range(100, 2180))
[llama.eval([100]) for _ in range(16)]
"""


def quantise(source, kind):
    settings, target = llama_cpp.llama_model_quantize_default_params(), source.with_stem(kind)
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings))
    return target


def load_llama(path, **settings):
    settings = {"flash_attn": True, "n_threads": THREADS, "n_threads_batch": THREADS} | settings
    return llama_cpp.Llama(str(path), n_ctx=CONTEXT, verbose=False, **settings)


def prefill(engine, ids, state):
    for at in range(0, len(ids), 256):
        engine.model.forward([Chunk(ids[at : at + 256], at, state, at + 256 >= len(ids))])


def speed(results, engine, gguf, ids, work):
    """llama.cpp runs with flash attention and without, and the quicker of the two counts in each row."""
    llamas = [load_llama(gguf, flash_attn=flash) for flash in (True, False)]
    state, slots = KvCache(engine.geometry, CONTEXT).state, {llama: work / str(id(llama)) for llama in llamas}

    def contest(rounds, ours, theirs):
        found = in_turn(
            rounds, {engine: ours} | {llama: lambda llama=llama: theirs(llama) for llama in llamas}
        )
        return found.pop(engine), min(found.values(), key=lambda spread: spread.median)

    def prefills(rounds, length):
        return contest(
            rounds,
            lambda: seconds(prefill, engine, ids[:length], state),
            lambda llama: seconds(lambda: (llama.reset(), llama.eval(ids[:length]))),
        )

    def their_decode(llama):
        llama.n_tokens = HISTORY
        return seconds(lambda: [llama.eval(ids[:1]) for _ in range(STEPS)]) / STEPS

    found = {"prefill of 512 tokens": (1.3, *prefills(3, 512)), "prefill of 2,048": (1.3, *prefills(1, 2048))}
    for llama in llamas:
        llama.eval(ids[2048:HISTORY])
        save_slot(llama, slots[llama])
    engine.store.save(engine.geometry, ids[:2048], state)
    engine.generate(ids[: HISTORY + NEW], max_tokens=0)
    found["first token after a restore"] = (
        1.5,
        *contest(
            5,
            lambda: first_token(engine, ids[: HISTORY + NEW], HISTORY),
            lambda llama: seconds(lambda: (load_slot(llama, slots[llama]), llama.eval(ids[HISTORY:][:NEW]))),
        ),
    )
    found["a decode step at 2K"] = (
        1.25,
        *contest(5, lambda: decode_seconds(engine, [state], ids[0]), their_decode),
    )
    for llama in llamas:
        llama.close()
    pair = f"{engine.model.weights} against {gguf.stem}"
    for what, (bound, ours, theirs) in found.items():
        results.at_least(f"{pair}: {what}, speed", theirs / ours, bound)
    return [[pair, what, ours, theirs] for what, (_, ours, theirs) in found.items()]


def peak_memory(results, weights, gguf, work):
    ours = in_process(OUR_IMPORTS + OUR_TURN, MODEL, work / f"peak-{weights}", weights)[1]
    ours -= in_process(OUR_IMPORTS)[1]
    theirs = in_process(THEIR_IMPORTS + THEIR_TURN, gguf)[1] - in_process(THEIR_IMPORTS)[1]
    results.at_most(f"{weights} against {gguf.stem}: peak memory", ours / theirs, 1.1)
    return [f"{weights} against {gguf.stem}", f"{ours:,.0f} MiB", f"{theirs:,.0f} MiB"]


def log_softmax(logits):
    logits = logits - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True, dtype=np.float64)).astype(np.float32)


def our_predictions(store, ids, **settings):
    model = Engine.load(MODEL, store=store, **settings).model
    state = model.geometry.allocate(len(ids))
    each = [Chunk([token], at, state) for at, token in enumerate(ids)]
    return log_softmax(np.concatenate([model.forward(each[at : at + 128]) for at in range(0, len(ids), 128)]))


def their_predictions(gguf, ids, **settings):
    llama = load_llama(gguf, logits_all=True, **settings)
    llama.eval(ids)
    found = log_softmax(llama.scores[: len(ids)])
    llama.close()
    return found


def divergence(original, found):
    return float((np.exp(original) * (original - found)).sum(dtype=np.float64) / len(original))


def accuracy(results, store, ggufs, ids):
    original = our_predictions(store, ids)
    ours = {
        name: divergence(original, our_predictions(store, ids, **settings))
        for name, settings in {
            "int8": {"weights": "int8", "kv_type": "float16"},
            "int4": {"weights": "int4", "kv_type": "float16"},
            "int8 state": {"kv_type": "int8"},
        }.items()
    }
    original, cache = their_predictions(ggufs["F16"], ids), llama_cpp.GGML_TYPE_Q8_0
    theirs = {kind: divergence(original, their_predictions(ggufs[kind], ids)) for kind in [*ggufs][1:]}
    theirs["q8_0 cache"] = divergence(
        original, their_predictions(ggufs["F16"], ids, type_k=cache, type_v=cache)
    )
    pairs = [*RIVALS.items(), ("int8 state", "q8_0 cache")]
    for our, their in pairs:
        results.at_most(f"{our} against {their}: KL divergence", ours[our] / theirs[their], 1)
    results.table(
        "What quantising costs in accuracy",
        f"SmolLM2-1.7B. The mean KL divergence, in nats, over {SCORED:,} tokens of Python's manual, of each engine "
        "from its own 16-bit model. Neither side is calibrated on any text.",
        ["sessionstore", "divergence", "llama.cpp", "divergence"],
        [
            [our, f"{ours[our]:.5f}", their, f"{theirs[their]:.5f}"]
            for our, their in [*pairs, ("int4", "Q4_K_M")]
        ],
    )


def slow_disk():
    """All reads of the store wait in one queue, as they do for one card."""
    queue, read, free_at = threading.Lock(), disk.read, 0

    def held_back(descriptor, buffers, offset):
        nonlocal free_at
        with queue:
            done_at = free_at = (
                max(free_at, time.perf_counter()) + sum(map(len, buffers)) / DISK_BYTES_A_SECOND
            )
        end = read(descriptor, buffers, offset)
        time.sleep(max(0, done_at - time.perf_counter()))
        return end

    return mock.patch.object(disk, "read", held_back)


def small_state(results, store, ids):
    engines = {
        kind: Engine.load(MODEL, store=store, weights="int4", kv_type=kind) for kind in ("float32", "int8")
    }
    prompt, sizes = ids[: LONG + NEW], {}
    for kind, engine in engines.items():
        before = store.stats().bytes
        engine.generate(prompt, max_tokens=0)
        sizes[kind] = store.stats().bytes - before
    with slow_disk():
        found = in_turn(
            2, {kind: lambda kind=kind: first_token(engines[kind], prompt, LONG) for kind in engines}
        )
    results.at_most("int8 state against float32: bytes", sizes["int8"] / sizes["float32"], 0.3)
    results.at_least(
        "int8 state against float32: first token at 8K from a slow disk", found["float32"] / found["int8"], 3
    )
    results.table(
        "8-bit state on a slow disk",
        f"SmolLM2-1.7B with int4 weights, {LONG:,} stored tokens and {NEW} new ones. The disk is simulated: each read "
        "waits in one queue that passes 125 MB a second.",
        ["state", "stored", "first token"],
        [[kind, f"{sizes[kind] / 1e6:,.0f} MB", found[kind]] for kind in engines],
    )


def run(results, work):
    ggufs = {"F16": convert(MODEL, work / "F16.gguf")}
    ggufs |= {kind: quantise(ggufs["F16"], kind) for kind in (*RIVALS.values(), "Q4_K_M")}
    times, memory = [], []
    with Store(work / "store", max_bytes=UNLIMITED) as store:
        for weights, rival in RIVALS.items():
            engine = Engine.load(MODEL, store=store, weights=weights, kv_type="float16")
            ids = engine.tokenizer.encode(prose())
            times += speed(results, engine, ggufs[rival], ids, work)
            memory.append(peak_memory(results, weights, ggufs[rival], work))
        del engine
        results.table(
            "Quantised weights beside llama.cpp",
            "SmolLM2-1.7B with float16 state and the same threads. llama.cpp ran with flash attention and without, and "
            "each row has the quicker. The restore is of 2,056 tokens, with 24 new ones. The long prefill ran once.",
            ["weights", "work", "sessionstore", "llama.cpp"],
            times,
        )
        results.table(
            "Memory with quantised weights",
            "The peak of a turn of 2,080 tokens, less that of a process that only imports the engine. llama.cpp reads "
            "its file without a mapping, which would count beside its repacked weights.",
            ["weights", "sessionstore", "llama.cpp"],
            memory,
        )
        accuracy(results, store, ggufs, ids[:SCORED])
        small_state(results, store, ids)
