"""The store in front of llama-server and of transformers."""

import itertools
import os
import time

import psutil
import torch
import transformers

from benchmarks.llama_peer import server_flags
from benchmarks.measure import HISTORY, NEW, SMALL, Spread, bytes_written, in_turn, random_ids, seconds
from benchmarks.serving import first_piece_seconds
from sessionstore import Store
from sessionstore.adapters.transformers import generate
from sessionstore.engine.sources import hub
from tests.support.gguf_file import convert
from tests.support.llama_server import llama_server
from tests.support.server import Server

PAST = random_ids(HISTORY)
SEEDS = itertools.count(1)


def uncached_seconds(llama, prompt):
    body = {"prompt": prompt, "n_predict": 1, "cache_prompt": False}
    return seconds(lambda: llama.post("/completion", json=body).raise_for_status())


def llama_cpp(results, work):
    model = convert(SMALL, work / "model.gguf")
    cold_flags, flags, settings = server_flags(model, work, HISTORY)
    with llama_server(model, work, *cold_flags.split()) as llama:
        cold = Spread.of([uncached_seconds(llama, PAST + random_ids(NEW, 1)) for _ in range(3)])
    with (
        llama_server(model, work, *flags.split()) as llama,
        Server("--store", work / "llama", "-m", model, "--context", 4096, "--llama-args", flags) as server,
    ):

        def complete(ids):
            return llama.post("/completion", json={"prompt": ids, "n_predict": 1, "id_slot": 0}).json()[
                "timings"
            ]

        def slot(action):
            llama.post(f"/slots/0?action={action}", json={"filename": "by-hand"}).raise_for_status()

        def ours(ids):
            return server.call("POST", "/v1/completions", {"prompt": ids, "max_tokens": 1, "temperature": 0})[
                "timings"
            ]

        def by_hand(*, saving):
            slot("erase")
            began = time.perf_counter()
            slot("restore")
            assert complete(PAST + random_ids(NEW, next(SEEDS)))["cache_n"] == HISTORY
            if saving:
                slot("save")
            return time.perf_counter() - began

        def restarted(*, saving):
            server.restart()
            prompt = PAST + random_ids(NEW, next(SEEDS))
            if saving:
                return seconds(ours, prompt)
            taken, chunks = first_piece_seconds(server, "/v1/completions", prompt=prompt, max_tokens=1)
            assert chunks[-2]["timings"]["cache_n"] == HISTORY
            return taken

        complete(PAST), slot("save"), ours(PAST)
        found = in_turn(
            7,
            {
                (who, saving): lambda how=how, saving=saving: how(saving=saving)
                for saving in (False, True)
                for who, how in (("ours", restarted), ("hand", by_hand))
            },
        )

        processes = [psutil.Process(server.process.pid), *psutil.Process().children(recursive=True)]

        def written_over_50_turns(turn):
            before, ids = (
                sum(bytes_written(pid) for pid in {process.pid for process in processes}),
                random_ids(HISTORY, 99),
            )
            for number in range(1, 51):
                turn(ids[: HISTORY * number // 50])
                os.sync()  # turns are minutes apart, so each one's file reaches the disk
            return sum(bytes_written(pid) for pid in {process.pid for process in processes}) - before

        our_bytes, their_bytes = (
            written_over_50_turns(ours),
            written_over_50_turns(lambda ids: (complete(ids), slot("save"))),
        )
    results.at_least(
        "llama.cpp back end: first token after a restart against no cache", cold / found["ours", False], 15
    )
    results.at_most(
        "llama.cpp back end: first token against restoring a slot by hand",
        found["ours", False] / found["hand", False],
        1.3,
    )
    results.at_most(
        "llama.cpp back end: the turn with its save against doing both by hand",
        found["ours", True] / found["hand", True],
        1.3,
    )
    results.at_least(
        "llama.cpp back end: bytes written over 50 turns, fewer than a slot file a turn",
        their_bytes / our_bytes,
        20,
    )
    return settings, [
        ["llama-server, first token", cold, found["ours", False], found["hand", False]],
        ["llama-server, with the save", "", found["ours", True], found["hand", True]],
        [
            "llama-server, written over 50 turns",
            "",
            f"{our_bytes / 1e6:,.0f} MB",
            f"{their_bytes / 1e6:,.0f} MB",
        ],
    ]


class FirstToken:
    """A streamer. It gets the prompt, and then each token."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def hugging_face(results, work):
    def first_token(store):
        model = transformers.AutoModelForCausalLM.from_pretrained(hub.locate(SMALL), dtype=torch.float32)
        prompt, options = (
            torch.tensor([PAST + random_ids(NEW, next(SEEDS))]),
            {"max_new_tokens": 1, "do_sample": False, "streamer": (watch := FirstToken())},
        )
        generate(model, prompt, store=store, **options) if store else model.generate(prompt, **options)
        return watch.times[2] - watch.times[0]

    with Store(work / "transformers") as store:
        first_token(store)
        found = in_turn(3, {"cold": lambda: first_token(None), "ours": lambda: first_token(store)})
    results.at_least(
        "transformers: first token after a restart against no cache", found["cold"] / found["ours"], 15
    )
    return [["transformers, first token", *found.values(), ""]]


def run(results, work):
    settings, rows = llama_cpp(results, work)
    results.table(
        "The adapters",
        "SmolLM2-135M with 2,056 stored and 24 new tokens. Before each of our turns, the server and its llama-server "
        "are killed and started again. By hand, a running server restores its own slot file, unchecked, and saves it "
        f"unsynced. {settings} transformers runs in float32 on a newly loaded model, and our time includes digesting "
        "its weights.",
        ["engine", "no cache", "sessionstore", "by hand"],
        rows + hugging_face(results, work),
    )
