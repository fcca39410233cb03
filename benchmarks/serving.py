"""The server with 16 users and memory for four."""

import itertools
import time

from benchmarks.measure import HISTORY, SMALL, Spread, in_turn, proc_number
from sessionstore import UNLIMITED, Store
from sessionstore.engine import Engine
from sessionstore.engine.memory import capacity_for
from sessionstore.store import tokens
from sessionstore.store.keyring import Keyring
from tests.support.models import prompt_ids, prose
from tests.support.server import Server, piece_of

USERS = [f"user {number}" for number in range(16)]
QUESTIONS = [
    "Tell me a short story.",
    "Why is the sky blue?",
    "Write a Python function that sorts.",
    "Give me a recipe for soup.",
]


def first_piece_seconds(server, path, **fields):
    began = time.perf_counter()
    with server.stream(path, **fields) as chunks:
        next(filter(piece_of, chunks))
        taken = time.perf_counter() - began
        return taken, list(chunks)


def retokenising(results, engine):
    """A reply's sampled ids against the ids of its text, which is what a client sends back."""
    rows = []
    for temperature in (0.6, 1.0):
        lost = []
        for seed in range(40):
            asked = [{"role": "user", "content": QUESTIONS[seed % 4]}]
            prompt = prompt_ids(engine, asked)
            reply = engine.generate(prompt, max_tokens=100, temperature=temperature, seed=seed)
            resent = prompt_ids(engine, [*asked, {"role": "assistant", "content": reply.text}, *asked])
            held = prompt + reply.tokens[:-1]
            lost.append(len(held) - tokens.common_length(held, resent))
        differing = [count for count in lost if count]
        rows.append(
            [str(temperature), f"{len(differing)} of 40", f"{sum(differing) / max(1, len(differing)):.0f}"]
        )
    results.table(
        "Replies that tokenise differently",
        "SmolLM2-135M, replies of up to 100 tokens. The next turn computes the rest of such a reply again, once.",
        ["temperature", "replies", "tokens computed again in each, on average"],
        rows,
    )


def run(results, work):
    with Store(work / "store", max_bytes=UNLIMITED) as store:
        engine, keys = Engine.load(SMALL, store=store), {user: Keyring(store).add(user) for user in USERS}
        text, numbers = (
            engine.tokenizer.decode(engine.tokenizer.encode(prose())[: HISTORY - 40]),
            itertools.count(1000),
        )
        histories = {
            user: [{"role": "user", "content": f"{user}: {text}"}, {"role": "assistant", "content": "I see."}]
            for user in USERS
        }

        def asking(user):
            question = f"{next(numbers)}. Please tell me at length what this text says about names."
            return [*histories[user], {"role": "user", "content": question}]

        def direct(user):
            began = time.perf_counter()
            prompt = prompt_ids(engine, asking(user))
            return (
                time.perf_counter()
                - began
                + engine.generate(prompt, max_tokens=1, user=user).first_token_seconds
            )

        def served(server, user):
            taken, chunks = first_piece_seconds(
                server, "/v1/chat/completions", messages=asking(user), key=keys[user], max_tokens=2
            )
            assert chunks[-2]["cache"]["source"] != "memory"
            return taken

        for user in USERS:
            direct(user)
        options = (
            "--store",
            store.path,
            "-m",
            SMALL,
            "--memory",
            4 * capacity_for(HISTORY + 40) * engine.geometry.bytes_per_token,
        )
        with Server(*options) as server, Server(*options, "--no-save") as unsaved:
            ours, theirs, others = (itertools.cycle(USERS) for _ in range(3))
            first = in_turn(
                48,
                {
                    "the server": lambda: served(server, next(ours)),
                    "the engine, called directly": lambda: direct(next(theirs)),
                },
            )
            first["the server with `--no-save`"] = Spread.of(
                [served(unsaved, next(others)) for _ in range(8)]
            )

            server.restart()
            resident = {}
            for turn in range(1, 501):
                user = next(ours)
                server.chat(asking(user), key=keys[user], max_tokens=2)
                resident[turn] = proc_number("status", "VmRSS", server.process.pid) / 1024
        retokenising(results, Engine.load(SMALL))
    ours, alone, without = first.values()
    results.at_least("server: first token against `--no-save`", without / ours, 20)
    results.at_most("server: first token against calling the engine directly", ours / alone, 1.2)
    results.at_most("server: memory after 500 turns against after 50", resident[500] / resident[50], 1.1)
    results.table(
        "The server",
        "SmolLM2-135M with float32 state. 16 users with 2K histories take turns, and memory holds "
        "four, so every history "
        f"comes from disk. Resident memory was {resident[50]:.0f} MiB after 50 turns and "
        f"{resident[500]:.0f} MiB after 500.",
        ["measure", "time"],
        [[f"first token: {name}", found] for name, found in first.items()],
    )
