"""The same hybrid model on llama.cpp, behind our server."""

import os

from benchmarks.adapters import uncached_seconds
from benchmarks.hybrid import LONG, PAST, gguf_in, measured, next_turn
from benchmarks.llama_peer import server_flags
from benchmarks.measure import Spread
from benchmarks.serving import first_piece_seconds
from sessionstore import Store
from tests.support.llama_server import llama_server
from tests.support.server import Server

CONTEXT = LONG + 256


def run(results, work):
    os.environ["SESSIONSTORE_CACHE"] = str(work / "cache")
    model, own_seconds = gguf_in(work), []
    cold_flags, flags, settings = server_flags(model, work, LONG)
    with (
        Store(work / "store") as store,
        llama_server(model, work, *cold_flags.split(), "-c", CONTEXT) as bare,
        Server("--store", store.path, "-m", model, "--context", CONTEXT, "--llama-args", flags) as server,
    ):

        def first_token(prompt, cached):
            server.restart()
            taken, chunks = first_piece_seconds(server, "/v1/completions", prompt=prompt, max_tokens=1)
            timings = chunks[-2]["timings"]
            assert timings["cache_n"] == cached
            if cached:
                own_seconds.append(timings["prompt_ms"] / 1000)
            return taken

        row = measured(
            results,
            "llama.cpp",
            lambda: uncached_seconds(bare, PAST),
            lambda: first_token(PAST, 0),
            lambda: first_token(next_turn(), LONG),
            cold_rounds=1,
        )
    results.table(
        "A hybrid model on llama.cpp: the first token at 8K",
        "The model and the prompts are the same, and each cold run ran once. Without a store it is a bare llama-server "
        f"with its own batch sizes. {settings} The last column is what llama-server reports for the 24 new tokens.",
        ["back end", "cold, no store", "cold, taking checkpoints", "after a restart", "of which computing"],
        [[*row, Spread.of(own_seconds)]],
    )
