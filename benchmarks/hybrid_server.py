"""The same hybrid model on llama.cpp, behind our server."""

import os

from benchmarks.hybrid import LONG, PAST, gguf_in, measured, next_turn
from benchmarks.measure import Spread, seconds
from benchmarks.serving import first_piece_seconds
from sessionstore import Store
from tests.support.llama_server import llama_server
from tests.support.server import Server

CONTEXT = LONG + 256


def run(results, work):
    os.environ["SESSIONSTORE_CACHE"] = str(work / "cache")
    model, flags, own_seconds = gguf_in(work), f"-np 1 -fa on -t {os.cpu_count()}", []
    with (
        Store(work / "store") as store,
        llama_server(model, work, *flags.split(), "-c", CONTEXT) as bare,
        Server("--store", store.path, "-m", model, "--context", CONTEXT, "--llama-args", flags) as server,
    ):

        def without_store():
            bare.post("/slots/0?action=erase").raise_for_status()
            return seconds(
                lambda: bare.post("/completion", json={"prompt": PAST, "n_predict": 1}).raise_for_status()
            )

        def first_token(prompt, cached):
            server.restart()
            taken, chunks = first_piece_seconds(server, "/v1/completions", prompt=prompt, max_tokens=1)
            timings = chunks[-2]["timings"]
            assert timings["cache_n"] == cached
            if cached:
                own_seconds.append(timings["prompt_ms"] / 1000)
            return taken

        def with_store():
            store.prune(max_bytes=0)
            return first_token(PAST, 0)

        row = measured(
            results, "llama.cpp", without_store, with_store, lambda: first_token(next_turn(), LONG), 3
        )
    results.table(
        "A hybrid model on llama.cpp: the first token at 8K",
        "The model and the prompts are the same as above, and each cold run ran three times. Without a store it is a "
        "bare llama-server with its own batch sizes. The last column is the part of the time after a restart that "
        "llama-server reports for computing the 24 new tokens.",
        ["back end", "cold, no store", "cold, taking checkpoints", "after a restart", "of which computing"],
        [[*row, Spread.of(own_seconds)]],
    )
