"""What quantised weights and state take of memory and cost in accuracy, beside llama.cpp's."""

import llama_cpp
import numpy as np

from benchmarks.llama_peer import load_llama, quantise
from benchmarks.measure import LARGEST, THREADS, in_process
from sessionstore import Store
from sessionstore.engine import Engine
from sessionstore.engine.models.batch import Chunk
from tests.support.gguf_file import convert
from tests.support.models import prose

RIVALS = {"int8": "Q8_0", "int4": "Q4_0"}
CONTEXT, SCORED = 2304, 1024

OUR_IMPORTS = "from sessionstore import Store\nfrom sessionstore.engine import Engine\n"
OUR_TURN = """
engine = Engine.load(sys.argv[1], store=Store(sys.argv[2]), weights=sys.argv[3], kv_type="float16")
engine.generate(range(100, 100 + int(sys.argv[4])), max_tokens=16)
"""
THEIR_IMPORTS = "import llama_cpp\n"
THEIR_TURN = f"""
llama = llama_cpp.Llama(sys.argv[1], n_ctx=int(sys.argv[2]) + 224, n_threads={THREADS}, n_threads_batch={THREADS},
                        flash_attn=True, use_mmap=False, verbose=False)
llama.eval(range(100, 100 + int(sys.argv[2])))
[llama.eval([100]) for _ in range(16)]
"""


def peaks(model, weights, gguf, work, tokens=2080):
    """Ours and llama.cpp's, in MiB."""
    ours = in_process(OUR_IMPORTS + OUR_TURN, model, work / f"peak-{gguf.stem}", weights, tokens)[1]
    theirs = in_process(THEIR_IMPORTS + THEIR_TURN, gguf, tokens)[1]
    return ours - in_process(OUR_IMPORTS)[1], theirs - in_process(THEIR_IMPORTS)[1]


def peak_memory(results, weights, gguf, work):
    ours, theirs = peaks(LARGEST, weights, gguf, work)
    results.at_most(f"{weights} against {gguf.stem}: peak memory", ours / theirs, 1.1)
    return [f"{weights} against {gguf.stem}", f"{ours:,.0f} MiB", f"{theirs:,.0f} MiB"]


def log_softmax(logits):
    logits = logits - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True, dtype=np.float64)).astype(np.float32)


def our_predictions(model, ids):
    state = model.geometry.allocate(len(ids))
    each = [Chunk([token], at, state) for at, token in enumerate(ids)]
    return log_softmax(np.concatenate([model.forward(each[at : at + 128]) for at in range(0, len(ids), 128)]))


def their_predictions(gguf, ids, **settings):
    llama = load_llama(gguf, CONTEXT, logits_all=True, **settings)
    llama.eval(ids)
    found = log_softmax(llama.scores[: len(ids)])
    llama.close()
    return found


def divergence(original, found):
    return float((np.exp(original) * (original - found)).sum(dtype=np.float64) / len(original))


def accuracy(results, store, ggufs, ids):
    original = our_predictions(Engine.load(LARGEST, store=store).model, ids)
    ours = {
        name: divergence(original, our_predictions(Engine.load(LARGEST, store=store, **settings).model, ids))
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


def run(results, work):
    ggufs = {"F16": convert(LARGEST, work / "F16.gguf")}
    ggufs |= {kind: quantise(ggufs["F16"], kind) for kind in (*RIVALS.values(), "Q4_K_M")}
    with Store(work / "store") as store:
        accuracy(results, store, ggufs, Engine.load(LARGEST, store=store).tokenizer.encode(prose())[:SCORED])
    # The weights are packed by now, so quantising does not count towards a peak.
    results.table(
        "Memory with quantised weights",
        "The peak of a turn of 2,080 tokens, less that of a process that only imports the engine. llama.cpp reads "
        "its file without a mapping, which would count beside its repacked weights.",
        ["weights", "sessionstore", "llama.cpp"],
        [peak_memory(results, weights, ggufs[rival], work) for weights, rival in RIVALS.items()],
    )
