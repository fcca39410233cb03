"""A hybrid model on the bundled engine and in transformers, with random weights in Qwen3.5-0.8B's shape."""

import itertools
import os
import random

import numpy as np
import torch
import transformers

from benchmarks.adapters import FirstToken
from benchmarks.beside_llama import race
from benchmarks.measure import NEW, Spread, in_turn, random_ids
from sessionstore import Store
from sessionstore.adapters.transformers import generate
from sessionstore.engine import Engine
from tests.support import tiny_gguf

CONFIG = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
GGUF_SHAPE = {"layers": 24, "hidden": 1024, "mlp": 3584, "heads": (8, 2), "head": 256, "linear": (16, 128)}
LONG, TURNS = 8192, 100
PAST = random_ids(LONG)
SEEDS = itertools.count(1)


def gguf_in(folder):
    return tiny_gguf.qwen35(
        folder / "F16.gguf", **GGUF_SHAPE, vocabulary=CONFIG["vocab_size"], spread=0.02, dtype=np.float16
    )


def next_turn():
    return PAST + random_ids(NEW, next(SEEDS))


def measured(results, name, without_store, with_store, restarted, cold_rounds=2):
    """Each gives the seconds to its first token. `with_store` starts from an empty store, and leaves `PAST` in it."""
    cold = in_turn(cold_rounds, {"without": without_store, "with": with_store})
    warm = Spread.of([restarted() for _ in range(5)])
    results.at_least(
        f"hybrid, {name}: first token at 8K after a restart against cold", cold["without"] / warm, 60
    )
    results.at_most(
        f"hybrid, {name}: a cold prefill that takes its checkpoints against one with no store",
        cold["with"] / cold["without"],
        1.1,
    )
    return [name, *cold.values(), warm]


def on_engine(results, folder, store):
    def first_token(engine, prompt, cached):
        result = engine.generate(prompt, max_tokens=1)
        assert result.cached_tokens == cached
        return result.first_token_seconds

    def with_store():
        store.prune(max_bytes=0)
        return first_token(Engine.load(folder, store=store), PAST, 0)

    Engine.load(folder, store=store)  # This packs the weights for all that follow.
    return measured(
        results,
        "the bundled engine",
        lambda: first_token(Engine.load(folder), PAST, 0),
        with_store,
        lambda: first_token(Engine.load(folder, store=store), next_turn(), LONG),
    )


def on_transformers(results, folder, store):
    def first_token(prompt, store):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        ids, options = torch.tensor([prompt]), {"max_new_tokens": 1, "streamer": (watch := FirstToken())}
        generate(model, ids, store=store, **options) if store else model.generate(ids, **options)
        return watch.times[2] - watch.times[0]

    def with_store():
        store.prune(max_bytes=0)
        return first_token(PAST, store)

    return measured(
        results,
        "transformers",
        lambda: first_token(PAST, None),
        with_store,
        lambda: first_token(next_turn(), store),
    )


def long_chat(results, folder, store):
    engine, choose, ids, turns = Engine.load(folder, store=store), random.Random(0), [], []
    for number in range(TURNS):
        prompt = ids + random_ids(choose.randint(10, 70), number)
        reply = engine.generate(prompt, session="chat", max_tokens=choose.randint(4, 12)).tokens
        turns.append(len(prompt + reply) - len(ids))
        ids = prompt + reply
    stats = store.stats()
    again = {at: at - store.match(engine.geometry, ids[:at]) for at in range(1, len(ids))}
    worst = max(again, key=lambda at: again[at] / max(len(ids) - at, max(turns)))
    edited = engine.generate([*ids[:worst], ids[worst] + 1], max_tokens=0)
    assert edited.computed_tokens == again[worst] + 1
    rows = (stats.bytes - stats.checkpoint_bytes) / (stats.tokens * engine.geometry.bytes_per_token)
    results.at_most("hybrid: checkpoints after 100 turns", stats.checkpoints, 16, "")
    results.at_most("hybrid: all other bytes after 100 turns against the rows", rows, 1.01)
    results.at_most(
        "hybrid: tokens computed again after the worst edit, against its distance from the end or one turn",
        again[worst] / max(len(ids) - worst, max(turns)),
        1,
    )
    results.table(
        "A hybrid model: a chat of 100 turns",
        f"On the bundled engine, with float32 state. The chat has {len(ids):,} tokens, in turns of {min(turns)} to "
        f"{max(turns)}. Its rows take {(stats.bytes - stats.checkpoint_bytes) / 1e6:,.0f} MB and its "
        f"{stats.checkpoints} checkpoints {stats.checkpoint_bytes / 1e6:,.0f} MB, and "
        f"{stats.bytes_written / 1e6:,.0f} MB were written in all. "
        "Every position was looked up as an edit, and the worst one was run.",
        ["an edit at most this far from the end", "most unchanged tokens computed again"],
        [
            [f"{distance:,}", f"{max(count for at, count in again.items() if len(ids) - at <= distance):,}"]
            for distance in (100, 300, 1000, 3000, len(ids))
        ],
    )


def checkpoint_in(work):
    os.environ["SESSIONSTORE_CACHE"] = str(work / "cache")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **CONFIG)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        work / "model"
    )
    return work / "model"


def beside_llama(results, work):
    engine = Engine.load(checkpoint_in(work), kv_type="float16")
    race(results, "Qwen3.5-0.8B's shape, 16 bits", engine, [gguf_in(work)], PAST, (1.0, 1.0))


def run(results, work):
    folder = checkpoint_in(work)
    with Store(work / "store") as store:
        rows = [on_engine(results, folder, store), on_transformers(results, folder, store)]
    results.table(
        "A hybrid model: the first token at 8K",
        "The weights are random, in Qwen3.5-0.8B's shape. Each cold run has 8,192 tokens and ran twice. "
        "After a restart, 24 new ones follow them, in a newly loaded model, "
        "and the page cache is warm. "
        "transformers runs in float32, and "
        "our times include digesting its weights.",
        ["back end", "cold, no store", "cold, taking checkpoints", "after a restart"],
        rows,
    )
    with Store(work / "chat") as store:
        long_chat(results, folder, store)
