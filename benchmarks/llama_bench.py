"""The bundled engine without drafts, beside the `llama-bench` programs of other CPU engines.

$LLAMA_BENCH lists their commands as NAME=COMMAND, with semicolons between them. A command has the flags that suit its
program, such as `fork=/opt/fork/llama-bench -rtr 1`.
"""

import functools
import json
import os
import shlex
import subprocess

from benchmarks.beside_llama import Ours
from benchmarks.engine_speed import STEPS
from benchmarks.llama_peer import quantise
from benchmarks.measure import LARGEST, THREADS, Spread, seconds
from sessionstore import Store
from sessionstore.engine import Engine
from tests.support.gguf_file import convert
from tests.support.models import prose

RIVALS = {"int4": ["Q4_0", "Q4_K_M", "IQ4_XS"], "int8": ["Q8_0"]}
BOUNDS = {"int4": {"prefill": 1.4, "decoding": 1.3}, "int8": {"prefill": 1.1, "decoding": 1.1}}
WORKS = {"prefill": (512, 2048), "decoding": (512, 8000)}
DECODED = 4 * STEPS


def programs():
    return dict(each.strip().split("=", 1) for each in os.environ.get("LLAMA_BENCH", "").split(";") if each)


def theirs(command, setting, work, tokens):
    """Tokens a second."""
    gguf, flash = setting
    if work == "prefill":
        test = ["-p", tokens, "-n", 0]
    elif "-gp" in subprocess.run([*command, "--help"], capture_output=True, text=True, check=False).stdout:
        test = ["-p", 0, "-n", 0, "-gp", f"{tokens},{DECODED}"]
    else:
        test = ["-p", 0, "-n", DECODED, "-d", tokens]
    flags = ["-m", gguf, "-fa", flash, "-t", THREADS, "-r", 1, "-o", "json", *test]
    output = subprocess.run([*command, *map(str, flags)], capture_output=True, text=True, check=True).stdout
    return json.loads(output[output.index("[\n") :])[0]["avg_ts"]


def ours(model, ids, work, tokens):
    model.reset()
    model.eval(ids[:1])  # llama-bench warms up too.
    if work == "prefill":
        model.reset()
        return tokens / seconds(model.eval, ids[:tokens])
    model.skip_to(tokens)
    return DECODED / seconds(lambda: [model.eval([token]) for token in ids[:DECODED]])


def race(results, name, command, weights, ggufs, measure_ours):
    rows = []
    for work, (short, long) in WORKS.items():
        tried = {
            (gguf, flash): theirs(command, (gguf, flash), work, short) for gguf in ggufs for flash in (0, 1)
        }
        print(name, work, tried, flush=True)
        best = max(tried, key=tried.get)
        # Flash attention gains with depth, so it gets the long run unless it lost by much.
        settings = {short: best, long: (best[0], 1) if tried[best[0], 1] > 0.95 * tried[best] else best}
        for tokens, setting in settings.items():
            own, other = [measure_ours(work, tokens)], []
            for _ in range(2 if tokens == short else 1):
                other.append(theirs(command, setting, work, tokens))
                own.append(measure_ours(work, tokens))
            own, other = Spread.of(own).median, Spread.of(other).median
            what = f"{work} {'of' if work == 'prefill' else 'at'} {tokens:,}"
            results.at_least(f"{weights} against {name}: {what}, speed", own / other, BOUNDS[weights][work])
            peer = f"{name}, {setting[0].stem}{'' if setting[1] else ' †'}"
            rows.append([weights, what, peer, f"{own:.1f}", f"{other:.1f}", f"{own / other:.2f}×"])
    return rows


def run(results, work):
    wide, rows = convert(LARGEST, work / "F16.gguf"), []
    with Store(work / "store") as store:
        for weights, kinds in RIVALS.items():
            ggufs = [quantise(wide, kind) for kind in kinds]
            engine = Engine.load(LARGEST, store=store, weights=weights, kv_type="float16")
            model, ids = Ours(engine, 8000 + DECODED), engine.tokenizer.encode(prose())
            for name, command in programs().items():
                rows += race(
                    results, name, shlex.split(command), weights, ggufs, functools.partial(ours, model, ids)
                )
    results.table(
        "The engine beside other CPU engines",
        "SmolLM2-1.7B without drafts, in tokens a second, with float16 state and the same threads. Each peer is a "
        "native build, timed by its own `llama-bench`, and we run before and after each of its runs. At 512 tokens it "
        "first tries Q4_0, Q4_K_M and IQ4_XS, or Q8_0, with flash attention on and off, and keeps its best. † marks "
        "off. We decode after rows that repeat the first ones.",
        ["weights", "work", "peer", "sessionstore", "the peer", "ratio"],
        rows,
    )
