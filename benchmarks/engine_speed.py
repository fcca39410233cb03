"""The bundled engine beside llama.cpp: same checkpoint, threads and prompt."""

import llama_cpp

from benchmarks.keepers import load_slot, save_slot
from benchmarks.measure import HISTORY, LARGER, MIB, NEW, SMALL, Spread, in_process, in_turn, seconds
from sessionstore import Store
from sessionstore.engine import Engine
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.slots import KvCache
from tests.support.gguf_file import convert
from tests.support.models import prompt_ids, prose

LENGTHS = (256, 1024, HISTORY, 4096, 8100)
STEPS = 16
PEAK = """
from sessionstore import Store
from sessionstore.engine import Engine
Engine.load(sys.argv[1], store=Store(sys.argv[2])).generate(range(100, 2180), max_tokens=16)
"""


def first_token(engine, prompt, stored):
    """As after a restart: nothing in memory, and exactly `stored` tokens in the store."""
    engine.backend.slots.clear()
    engine.store.discard(engine.geometry, prompt, start=stored)
    result = engine.generate(prompt, max_tokens=1)
    assert result.cached_tokens == stored
    return result.first_token_seconds


def by_history(results, engine, ids, label):
    cold_engine, rows, figures = Engine.load(engine.model.name), [], []

    def cold(prompt):
        cold_engine.backend.slots.clear()
        return cold_engine.generate(prompt, max_tokens=1).first_token_seconds

    for length in LENGTHS:
        prompt = ids[: length + NEW]
        without = Spread.of([cold(prompt) for _ in range(1 if length > HISTORY else 3)])
        engine.store.save(engine.geometry, prompt, cold_engine.backend.slots.in_use[0].state)
        restored = Spread.of([first_token(engine, prompt, length) for _ in range(7)])
        rows.append([label, f"{length:,}", without, restored, f"{without / restored:.0f}×"])
        figures.append(
            {
                "tokens": length,
                "computed": without,
                "restored": restored,
                "bytes": length * engine.geometry.bytes_per_token,
            }
        )
        if bound := {HISTORY: 25, 8100: 100}.get(length):
            results.at_least(
                f"{label}: first token with {length:,} stored against a full prefill",
                without / restored,
                bound,
            )
    results.figures.setdefault("first token", {})[label] = figures
    return rows


def decode_seconds(engine, states, token):
    """Of one step, for all the conversations together."""
    return (
        seconds(
            lambda: [
                engine.model.forward([Chunk([token], HISTORY + step, state) for state in states])
                for step in range(STEPS)
            ]
        )
        / STEPS
    )


def batching(results, engine, ids, label):
    states = [KvCache(engine.geometry, HISTORY + STEPS).state for _ in range(4)]
    for state in states:
        assert engine.store.load(engine.geometry, ids[:HISTORY], into=state).length == HISTORY
    found = in_turn(
        7, {count: lambda count=count: decode_seconds(engine, states[:count], ids[0]) for count in (1, 4)}
    )
    results.at_least(
        f"{label}: four conversations decoded together against one, {engine.model.kv_type} state",
        4 * (found[1] / found[4]),
        2,
    )
    return [label, engine.model.kv_type, *found.values()]


def beside_llama(results, engine, ids, label, work):
    threads, slot = engine.model.threads, work / "slot"
    llama = llama_cpp.Llama(
        str(convert(engine.model.name, work / "model.gguf")),
        n_ctx=4096,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=True,
        verbose=False,
    )
    question = prompt_ids(engine, [{"role": "user", "content": "Name three rivers in Italy."}])
    ours = engine.generate(question, max_tokens=16).tokens
    assert [token for _, token in zip(ours, llama.generate(question, temp=0), strict=False)] == ours, (
        "the greedy replies differ"
    )
    state = KvCache(engine.geometry, HISTORY + STEPS).state

    def our_prefill():
        return seconds(
            lambda: [
                engine.model.forward([Chunk(ids[at : at + 256], at, state, at == 1792)])
                for at in range(0, 2048, 256)
            ]
        )

    def their_prefill():
        llama.reset()
        return seconds(llama.eval, ids[:2048])

    def their_decode():
        llama.n_tokens = HISTORY
        return seconds(lambda: [llama.eval(ids[:1]) for _ in range(STEPS)]) / STEPS

    prefill = in_turn(3, {"ours": our_prefill, "theirs": their_prefill})
    llama.eval(ids[2048:HISTORY])
    save_slot(llama, slot)
    engine.generate(ids[: HISTORY + NEW], max_tokens=0)
    resume = in_turn(
        7,
        {
            "ours": lambda: first_token(engine, ids[: HISTORY + NEW], HISTORY),
            "theirs": lambda: seconds(
                lambda: (load_slot(llama, slot), llama.eval(ids[HISTORY : HISTORY + NEW]))
            ),
        },
    )
    decode = in_turn(7, {"ours": lambda: decode_seconds(engine, [state], ids[0]), "theirs": their_decode})
    llama.close()
    rows = []
    for what, found, bound in [
        ("prefill of 2,048 tokens", prefill, 1.0),
        ("a decode step at 2K", decode, 1.0),
        ("first token after a restore", resume, 1.25),
    ]:
        results.at_least(
            f"{label}: {what}, speed against llama.cpp's", found["theirs"] / found["ours"], bound
        )
        rows.append([label, what, *found.values()])
    return rows


def run(results, work):
    history, llama, batches = [], [], []
    for name in (SMALL, LARGER):
        label = name.split("/")[1].removesuffix("-Instruct")
        with Store(work / label) as store:
            engine, halved = (Engine.load(name, store=store, kv_type=kind) for kind in ("float32", "float16"))
            ids = engine.tokenizer.encode(prose())
            history += by_history(results, engine, ids, label)
            llama += beside_llama(results, halved, ids, label, work)
            batches += [batching(results, each, ids, label) for each in (halved, engine)]
            needed = engine.model.resident_bytes + 2096 * engine.geometry.bytes_per_token
            results.at_most(
                f"{label}: peak memory beyond 16-bit weights and state",
                in_process(PEAK, name, work / "peak")[1] - needed / MIB,
                400,
                " MiB",
            )
    results.table(
        "First token against history length",
        "24 new tokens and float32 state, in a loaded engine whose memory holds nothing of the conversation. "
        "The page cache is warm. Prefills above 2,056 tokens ran once.",
        ["model", "stored tokens", "no store", "restored", "sooner"],
        history,
    )
    results.table(
        "The engine beside llama.cpp",
        "Both have 16-bit weights, float16 state and the same threads, and give the same greedy reply. "
        "llama.cpp has flash attention on, and restores 2,056 tokens from a slot file before its 24 new ones.",
        ["model", "work", "sessionstore", "llama.cpp"],
        llama,
    )
    results.table(
        "Decoding together",
        "One step at 2,056 tokens.",
        ["model", "state", "one conversation", "four"],
        batches,
    )
