"""The bundled engine on GGUF files, beside other engines on the same files, and beside itself on safetensors."""

import shlex
import subprocess
import sys

from benchmarks import llama_bench, quantised, startup
from benchmarks.beside_llama import Ours
from benchmarks.llama_peer import FLASH, load_llama, quantise
from benchmarks.measure import CAPABLE, LARGEST, Spread, compared, in_turn, label_of, seconds
from sessionstore import Store
from sessionstore.engine import Engine
from sessionstore.engine.sources import hub
from tests.support import llama_tools
from tests.support.models import prose

KINDS = {"Q4_K_M": "int4", "IQ4_XS": "int4", "Q8_0": "int8"}
"""Each with the engine's own weights of about its size."""
TOKENS, ROUNDS, STEPS, SCORED = 512, 3, 4, 512


def converted(model, path):
    script = llama_tools.source() / "convert_hf_to_gguf.py"
    command = [sys.executable, script, hub.locate(model), "--outtype", "f16", "--outfile", path]
    subprocess.run(command, check=True, capture_output=True)
    return path


def against_llama_cpp(ours, gguf, ids):
    """Our speed and its best, by work. They share a process, so they can take turns at every few tokens."""
    everyone = {flash: load_llama(gguf, TOKENS + 256, flash) for flash in FLASH} | {"ours": ours}
    for each in everyone.values():
        each.eval(ids[:8])  # This reads the weights in.

    def prefill(who):
        everyone[who].reset()
        return seconds(everyone[who].eval, ids[:TOKENS]) / TOKENS

    def decode(who):
        return seconds(lambda: [everyone[who].eval([token]) for token in ids[:STEPS]]) / STEPS

    times = {"prefill": compared(1, prefill, everyone), "decoding": compared(15, decode, everyone)}
    for flash in FLASH:
        everyone[flash].close()
    return {
        work: (1 / found["ours"].median, 1 / min(found[flash].median for flash in FLASH))
        for work, found in times.items()
    }


def against_a_program(ours, gguf, ids, command):
    speeds = {}
    for work in ("prefill", "decoding"):
        own, other = [], {0: [], 1: []}
        for flash in (0, 1, *([None] * (ROUNDS - 1 if work == "decoding" else 0))):
            flash = max(other, key=lambda each: other[each][0]) if flash is None else flash
            own.append(llama_bench.ours(ours, ids, work, TOKENS))
            other[flash].append(llama_bench.theirs(command, (gguf, flash), work, TOKENS))
        best = max(other.values(), key=lambda found: (len(found), found[0]))
        speeds[work] = Spread.of(own).median, Spread.of(best).median
    return speeds


def speed_cells(results, label, engine, gguf, ids):
    ours = Ours(engine, TOKENS + 256)
    speeds = {"llama.cpp": against_llama_cpp(ours, gguf, ids)}
    for name, command in llama_bench.programs().items():
        speeds[name] = against_a_program(ours, gguf, ids, shlex.split(command))
    cells = {}
    for peer, found in speeds.items():
        for work, (own, other) in found.items():
            results.at_least(
                f"{label} against {peer}: {work}, speed", own / other, 1.3 if peer == "llama.cpp" else 1
            )
            cells[f"{work} against {peer}"] = f"{own / other:.2f}× ({own:.3g})"
    return cells


def run(results, work, model=LARGEST):
    wide, rows = converted(model, work / "F16.gguf"), []
    with Store(work / "store") as store:
        tokenizer = Engine.load(model, store=store, weights="int4").tokenizer
        ids = tokenizer.encode(prose())
        history = tokenizer.decode(ids[:TOKENS])
        original = quantised.their_predictions(wide, ids[:SCORED])
        for kind, weights in KINDS.items():
            gguf, label = quantise(wide, kind), f"{label_of(model)} {kind}"
            engine = Engine.load(gguf, store=store, kv_type="float16")
            cells = speed_cells(results, label, engine, gguf, ids)
            ours, theirs = (
                quantised.divergence(original[SCORED // 2 :], found[SCORED // 2 :])
                for found in (
                    quantised.our_predictions(engine.model, ids[:SCORED]),
                    quantised.their_predictions(gguf, ids[:SCORED]),
                )
            )
            peaks = quantised.peaks(gguf, "original", gguf, work, TOKENS)
            plain = Engine.load(model, store=store, weights=weights, kv_type="float16")
            starts = in_turn(9, {each: startup.chat_on(each, history) for each in (engine, plain)})
            for measure, ratio, bound, shown in (
                ("KL divergence", ours / theirs, 1.05, f"{ours:.4f}"),
                ("peak memory", peaks[0] / peaks[1], 1.15, f"{peaks[0]:,.0f} MiB"),
                ("start of a chat", starts[engine] / starts[plain], 1.3, f"{starts[engine].median:.2f} s"),
            ):
                results.at_most(f"{label}: {measure}", ratio, bound)
                cells[measure] = f"{ratio:.2f}× ({shown})"
            rows.append([label, *cells.values()])
    results.table(
        "GGUF files",
        "Each engine has the same file, float16 state and the same threads, and a cell has our ratio and then our "
        f"figure. Speeds are in tokens a second without drafts, for a prefill of {TOKENS} and decoding after it, "
        "against the peer's quicker setting of flash attention. The KL divergence is from llama.cpp's 16-bit model, "
        f"against llama.cpp's, over the second half of {SCORED} tokens of Python's manual. llama-perplexity scores "
        "that half too, since the first token alone can outweigh hundreds. Peak memory is that of a turn of "
        f"{TOKENS} tokens, less the interpreter's, against llama.cpp's. The start of `chat` is timed to its first "
        "token on a stored conversation as long, against the same model from safetensors with int4 or int8 weights.",
        ["model", *cells],
        rows,
    )


def capable(results, work):
    run(results, work, CAPABLE)
