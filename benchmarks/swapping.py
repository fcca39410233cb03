"""Two models in room for one, beside llama-server's router and Ollama, and the first token after a power cut."""

import contextlib
import itertools
import json
import sys
import time
from unittest import mock

import httpx

from benchmarks.llama_peer import quantise
from benchmarks.measure import LARGER, SMALL, THREADS, Spread, drop_from_page_cache, proc_number, seconds
from sessionstore.engine.sources import hub
from sessionstore.engine.sources.folder import tokenizer_in
from tests.support import commands
from tests.support.gguf_file import convert
from tests.support.llama_server import llama_server
from tests.support.models import prose
from tests.support.real_ollama import real_ollama
from tests.support.server import Server

MODELS = {"small": SMALL, "larger": LARGER}
BACKENDS = ("engine", "llama.cpp")
HISTORY, CONTEXT, TURNS, SWAPS = 4000, 5120, 10, 100
ON_A_SLOW_DISK = """
from benchmarks.engine_speed import slow_disk
from sessionstore.cli import main
with slow_disk(has_page_cache=True):
    main()
"""


class Conversations:
    """One with each model, through OpenAI's API."""

    def __init__(self, url, opening):
        self._http, self._numbers = (
            httpx.Client(base_url=url, timeout=900, trust_env=False),
            itertools.count(),
        )
        self._messages = {name: [{"role": "system", "content": opening}] for name in MODELS}

    def wait(self, model):
        """The seconds to the first token of one more turn."""
        messages = self._messages[model]
        messages.append(
            {"role": "user", "content": f"Name one thing that part {next(self._numbers)} explains."}
        )
        body = {"model": model, "messages": messages, "max_tokens": 8, "temperature": 0, "stream": True}
        began, pieces = time.perf_counter(), []
        with self._http.stream("POST", "/v1/chat/completions", json=body) as answer:
            for line in answer.raise_for_status().iter_lines():
                if line.startswith("data: {") and (
                    text := json.loads(line[6:])["choices"][0]["delta"].get("content")
                ):
                    pieces.append((time.perf_counter() - began, text))
        messages.append({"role": "assistant", "content": "".join(text for _, text in pieces)})
        return pieces[0][0]

    def total_wait(self):
        """The first turn of each is not counted, since nobody can have it stored."""
        waits = [self.wait(name) for name in [*MODELS] * (1 + TURNS // 2)]
        return sum(waits[len(MODELS) :])


def load_seconds(server, model):
    server.call("POST", "/api/generate", {"model": model, "keep_alive": 0})
    return seconds(server.call, "POST", "/api/generate", {"model": model})


def after_a_swap(results, server, chats, backend):
    swapped, parts = [], []
    for _ in range(9):
        chats.wait("small")
        swapped.append(chats.wait("larger"))
        parts.append(chats.wait("larger") + load_seconds(server, "larger"))
    measure = f"{backend}: the first token after a swap, against a load and a warm turn"
    results.at_most(measure, Spread.of(swapped) / Spread.of(parts), 1.2)


def after_a_power_cut(results, server, chats, store, backend):
    warm, first = [], []
    for _ in range(3):
        server.stop()
        drop_from_page_cache(store)
        began = time.perf_counter()
        with mock.patch.object(commands, "COMMAND", [sys.executable, "-c", ON_A_SLOW_DISK]):
            server.start()
        time.sleep(max(0, began + 10 - time.perf_counter()))
        first.append(chats.wait("larger"))
        warm.append(chats.wait("larger"))
    measure = f"{backend}: the first token 10 seconds after a restart on a slow disk, against one from memory"
    results.at_most(measure, Spread.of(first) / Spread.of(warm), 1.5)


def memory_over_swaps(results, server):
    resident = []
    for name in itertools.islice(itertools.cycle(MODELS), SWAPS + 1):
        server.chat("Hi", model=name, max_tokens=1)
        resident.append(proc_number("status", "VmRSS", server.process.pid))
    results.at_most(
        f"resident memory after {SWAPS} swaps against after 6", resident[SWAPS] / resident[6], 1.1
    )


def models_and_opening(work):
    (folder := work / "models").mkdir()
    for name, model in MODELS.items():
        quantise(convert(model, work / f"{name}.gguf"), "Q8_0").rename(folder / f"{name}.gguf")
    tokenizer = tokenizer_in(hub.locate(SMALL))
    return folder, tokenizer.decode(tokenizer.encode(prose())[:HISTORY])


def serving(folder, store, backend):
    flags = ["--models-dir", folder, "--max-models", 1, "--context", CONTEXT, "--kv-type", "float16"]
    return Server("--store", store, "--backend", backend, "--threads", THREADS, *flags)


def costs(results, work):
    folder, opening = models_and_opening(work)
    with serving(folder, work / "swaps", "engine") as server:
        memory_over_swaps(results, server)
    for backend in BACKENDS:
        with serving(folder, work / backend, backend) as server:
            chats = Conversations(server.url, opening)
            chats.wait("larger")
            after_a_swap(results, server, chats, backend)
            after_a_power_cut(results, server, chats, work / backend, backend)


def run(results, work):
    (folder, opening), waits = models_and_opening(work), {}
    for backend in BACKENDS:
        with serving(folder, work / backend, backend) as server:
            waits[f"sessionstore on {backend}"] = Conversations(server.url, opening).total_wait()
    ours = dict(waits)
    modelfiles = {name: f"FROM {folder / name}.gguf\nPARAMETER num_thread {THREADS}" for name in MODELS}
    peers = {
        "llama-server's router": llama_server(
            None, work, "--models-dir", folder, "--models-max", 1, "-c", CONTEXT, "-t", THREADS, "-np", 1
        ),
        "Ollama": real_ollama(
            work / "home", modelfiles, OLLAMA_MAX_LOADED_MODELS=1, OLLAMA_CONTEXT_LENGTH=CONTEXT
        ),
    }
    for peer, starting in peers.items():
        with contextlib.ExitStack() as stack:
            started = stack.enter_context(starting)
            waits[peer] = Conversations(str(getattr(started, "base_url", started)), opening).total_wait()
        for name, wait in ours.items():
            results.at_least(
                f"{TURNS} turns on two models: the wait on {peer} against {name}", waits[peer] / wait, 10
            )
    results.table(
        "Two models in room for one",
        f"SmolLM2-135M and 360M at Q8_0, each with a conversation of {HISTORY:,} tokens, with float16 state and "
        f"the same threads. The wait is the sum of the times to the first token, over {TURNS} turns that alternate "
        "between them.",
        ["server", "the total wait"],
        [[name, f"{wait:.1f} s"] for name, wait in waits.items()],
    )
