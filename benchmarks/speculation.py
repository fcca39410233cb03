"""Decoding with drafts, against decoding without them and against llama-server's."""

import argparse
import inspect
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.edits import CHAT, EARLIER_ROUTINES, EDITS, NEW_ROUTINES
from benchmarks.llama_peer import quantise
from benchmarks.measure import CAPABLE, LARGEST, SMALL, THREADS, label_of
from sessionstore import Store
from sessionstore.engine import Chat, Engine
from sessionstore.engine.backend import EngineBackend
from tests.support.gguf_file import convert
from tests.support.llama_server import llama_server

CONTEXT, EDIT_TOKENS, CHAT_TOKENS = 2048, 256, 128
NGRAMS = [
    "ngram-mod",
    "ngram-simple",
    "ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
    "ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 15",
    "ngram-map-k4v --spec-ngram-map-k4v-size-n 3 --spec-ngram-map-k4v-size-m 7",
    "ngram-cache",
]
NAMES = map(str, itertools.count())


class Decoded(NamedTuple):
    tokens: list
    seconds: float
    """From the first token to the end of the turn, with its save."""
    drafted: int = 0
    accepted: int = 0


def speed(replies):
    return sum(len(each.tokens) - 1 for each in replies) / sum(each.seconds for each in replies)


def reply(engine, text, most, user):
    chat, began = Chat(engine, next(NAMES), user=user, thinking=False), time.perf_counter()
    result = chat.say(text, max_tokens=most, temperature=0)
    taken = time.perf_counter() - began - result.first_token_seconds
    return Decoded(result.tokens, taken, result.drafted_tokens, result.accepted_tokens)


def user_with_a_past(engine):
    """A new user, whose other conversations fill all that a reply reads for its drafts."""
    user, ids = next(NAMES), engine.tokenizer.encode(inspect.getsource(argparse))[: 2**14]
    for _ in range(8):
        engine.store.save(engine.geometry, ids, None, session=next(NAMES), user=user)
    return user


def alone(engine, text, most):
    return [reply(engine, text, most, user_with_a_past(engine))]


def together(engine, texts, most):
    """Each reply is given a share of the time, so that the speed is that of all."""
    users = [user_with_a_past(engine) for _ in texts]
    with ThreadPoolExecutor(len(texts)) as threads:
        replies = list(threads.map(lambda text, user: reply(engine, text, most, user), texts, users))
    return [each._replace(seconds=max(other.seconds for other in replies) / len(texts)) for each in replies]


def race(requests, most, ask, plain, drafting):
    """They alternate, and take turns to go first. Their tokens must be the same."""
    found = {plain: [], drafting: []}
    for number, request in enumerate(requests):
        for each in list(found)[:: -1 if number % 2 else 1]:
            found[each] += ask(each, request, most)
    assert [each.tokens for each in found[plain]] == [each.tokens for each in found[drafting]]
    return found[plain], found[drafting]


class Table:
    def __init__(self, results, model):
        self.results, self.label, self.rows = results, label_of(model), []

    def add(self, work, against, theirs, ours, bound=None):
        ratio = speed(ours) / speed(theirs)
        accepted = f"{sum(each.accepted for each in ours)} of {sum(each.drafted for each in ours)}"
        self.rows.append(
            [
                self.label,
                work,
                against,
                f"{speed(theirs):.1f}",
                f"{speed(ours):.1f}",
                f"{ratio:.2f}×",
                accepted,
            ]
        )
        print(self.rows[-1], flush=True)
        if bound:
            self.results.at_least(f"{self.label}: {work} against {against}", ratio, bound)
        return ratio

    def add_mean(self, against, ratios, bound):
        mean = statistics.geometric_mean(ratios)
        self.results.at_least(f"{self.label}: edits against {against}, geometric mean", mean, bound)

    def close(self):
        self.results.table(
            "Speculation",
            "Greedy replies, in tokens a second from the first token to the end of the save, with int4 weights and "
            "float16 state. The requests are in `benchmarks/edits.py`. Each is a new user's, who has 131,072 stored "
            "tokens of unrelated code. Each of three routines gets two new inputs, after two earlier ones and a "
            "restart. llama-server has Q4_0 and, for each kind of edit, the quickest of "
            f"{len(NGRAMS)} n-gram settings, with flash attention on or off.",
            ["model", "work", "against", "theirs", "with drafts", "ratio", "drafts accepted"],
            self.rows,
        )


def against_off(table, model, store):
    """Returns the engine without drafts, and the drafted edits."""
    plain, drafting = (Engine(model, store, CONTEXT, draft) for draft in ("off", "lookup"))
    alone(drafting, CHAT[0], 8)  # This reads the weights in.
    edits = {kind: race(texts, EDIT_TOKENS, alone, plain, drafting) for kind, texts in EDITS.items()}
    table.add_mean("off", [table.add(kind, "off", *found) for kind, found in edits.items()], 2)
    table.add("chat", "off", *race(CHAT, CHAT_TOKENS, alone, plain, drafting), 0.98)
    servers = [Engine(model, store, CONTEXT) for _ in range(2)]
    for engine, draft in zip(servers, ("off", "lookup"), strict=True):
        engine.backend = EngineBackend(model, store, CONTEXT, serves=True, draft=draft)
    table.add("four chats at once", "off", *race([CHAT] * 4, CHAT_TOKENS, together, *servers), 0.98)
    return plain, {kind: found[1] for kind, found in edits.items()}


def llama_edits(gguf, work, setting, flash):
    found = {}
    with llama_server(
        gguf, work, "-np", 1, "-t", THREADS, "-fa", flash, "--spec-type", *setting.split()
    ) as llama:
        for kind, texts in EDITS.items():
            body = {"max_tokens": EDIT_TOKENS, "temperature": 0}
            asked = [body | {"messages": [{"role": "user", "content": text}]} for text in texts]
            timings = [llama.post("/v1/chat/completions", json=each).json()["timings"] for each in asked]
            found[kind] = [
                Decoded([0] * each["predicted_n"], each["predicted_ms"] / 1000) for each in timings
            ]
    print(setting, flash, {kind: speed(each) for kind, each in found.items()}, flush=True)
    return found


def against_llama(table, work, ours):
    gguf = quantise(convert(LARGEST, work / "F16.gguf"), "Q4_0")
    tried = {(setting, "off"): llama_edits(gguf, work, setting, "off") for setting in NGRAMS}
    best = max(NGRAMS, key=lambda each: statistics.geometric_mean(map(speed, tried[each, "off"].values())))
    tried[best, "on"] = llama_edits(gguf, work, best, "on")
    ratios = [
        table.add(kind, "llama-server", max((each[kind] for each in tried.values()), key=speed), ours[kind])
        for kind in EDITS
    ]
    table.add_mean("llama-server's n-gram speculation", ratios, 1.5)


def routine(table, model, store):
    for text in EARLIER_ROUTINES:
        reply(Engine(model, store, CONTEXT), text, EDIT_TOKENS, "agent")

    def ask(user, text, most):
        return [reply(Engine(model, store, CONTEXT), text, most, user or next(NAMES))]

    table.add(
        "an agent's routine", "the prompt alone", *race(NEW_ROUTINES, EDIT_TOKENS, ask, "", "agent"), 1.3
    )


def run(results, work):
    table = Table(results, LARGEST)
    with Store(work / "store") as store:
        helped = Engine.load(
            LARGEST, store=store, context=CONTEXT, weights="int4", kv_type="float16", draft=SMALL
        )
        plain, edits = against_off(table, helped.model, store)
        table.add(
            f"chat, with {label_of(SMALL)}", "off", *race(CHAT, CHAT_TOKENS, alone, plain, helped), 1.25
        )
        routine(table, helped.model, store)
    against_llama(table, work, edits)
    table.close()


def capable(results, work):
    table = Table(results, CAPABLE)
    with Store(work / "store") as store:
        against_off(table, Engine.load(CAPABLE, store=store, weights="int4", kv_type="float16").model, store)
    table.close()
