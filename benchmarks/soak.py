"""Sixteen users chat with three models in room for two, through random kills, eviction and flipped payload bytes.

Every reply is compared with a cold run's, and every finished turn is looked for in the store. The kills stop after
60% of the time, so that one process lives long enough to show a leak.
"""

import argparse
import contextlib
import json
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import psutil

from sessionstore import Store
from sessionstore.engine import Engine
from sessionstore.store.keyring import Keyring
from tests.support.models import REAL, prompt_ids
from tests.support.server import Server, text_of

USERS, TURNS_OF_A_CHAT = 16, 5
TOKENS_ON_DISK, TOKENS_IN_MEMORY = 2500, 5000
WORDS = ["river", "city", "bread", "winter", "music", "garden", "story", "of", "the", "why", "how", "tell"]
MODELS = ("original", "int8", "int4")
"""One checkpoint with each type of weights, so that no two have the same state."""
MOST_WAL_BYTES = 8 * 2**20


class Soak:
    def __init__(self, store, model, seed):
        self.store, self.seed, self.over = store, seed, threading.Event()
        self.checking = threading.Lock()
        self.keys = [Keyring(store).add(str(user)) for user in range(USERS)]
        row_bytes = Engine.load(model, store=store).geometry.bytes_per_token
        store.limits(max_bytes=TOKENS_ON_DISK * row_bytes)
        self.cold = {weights: Engine.load(model, threads=1, weights=weights) for weights in MODELS}
        self.counts, options = Counter(), store.path.with_name(f"{store.path.name}.toml")
        options.write_text("".join(f'[{each}]\nmodel = "{model}"\nweights = "{each}"\n' for each in MODELS))
        memory = TOKENS_IN_MEMORY * row_bytes + sum(each.model.resident_bytes for each in self.cold.values())
        flags = [
            "--model-options",
            options,
            "--max-models",
            2,
            "--memory",
            memory,
            "--context",
            TOKENS_IN_MEMORY // 3,
        ]
        self.server = Server("--store", store.path, *flags)

    def insist(self, request):
        while True:
            try:
                return request()
            except httpx.TransportError:
                time.sleep(0.1)

    def check_reply(self, prompt, sampling, answer):
        with self.checking:
            cold = self.cold[answer["model"]]
            cold.backend.slots.clear()
            assert cold.generate(prompt, **sampling).text == text_of(answer), (
                "a reply differs from a cold run's"
            )
            self.counts.update(
                ["replies", f"from {answer['cache']['source']}", f"reason {answer['cache']['reason']}"]
            )
            self.counts[f"by {answer['model']}"] += 1

    def stored(self, name, user, finished):
        session = self.store.session(name, user=str(user))
        assert [m["content"] for m in session.messages[: len(finished)]] == [
            m["content"] for m in finished
        ], "a finished turn was lost"
        return session

    def chat(self, user, name, choose):
        """Even users have named sessions; odd ones resend their history."""
        messages, key, is_named, model = [], self.keys[user], user % 2 == 0, choose.choice(MODELS)
        while len(messages) < 2 * TURNS_OF_A_CHAT and not self.over.is_set():
            self.over.wait(
                choose.choice([0, 0, 0, 3])
            )  # in bursts, so that some turns find their state in memory
            text = " ".join(choose.choices(WORDS, k=choose.randint(3, 20)))
            sampling = {
                "max_tokens": choose.randint(1, 12),
                "temperature": 0.8,
                "seed": choose.getrandbits(32),
            }
            model = choose.choice([model] * 9 + [choose.choice(MODELS)])
            asked = [*messages, {"role": "user", "content": text}]
            if is_named:
                if messages:
                    self.stored(name, user, messages)
                answer = self.insist(
                    partial(self.server.say, name, text, key=key, keep=len(messages), model=model, **sampling)
                )
            else:
                answer = self.insist(partial(self.server.chat, asked, key=key, model=model, **sampling))
            messages = [*asked, {"role": "assistant", "content": text_of(answer)}]
            ids = (
                self.stored(name, user, messages).tokens if is_named else prompt_ids(self.cold[model], asked)
            )
            self.check_reply(ids[: answer["usage"]["prompt_tokens"]], sampling, answer)
        return messages if is_named else []

    def person(self, user):
        choose, kept = random.Random(f"{self.seed} {user}"), {}
        try:
            while not self.over.is_set():
                name = f"chat {choose.getrandbits(64)}"
                if messages := self.chat(user, name, choose):
                    kept[name] = messages
                if len(kept) > 2:
                    self.stored(oldest := next(iter(kept)), user, kept.pop(oldest))
                    self.store.delete(oldest, user=str(user))
        finally:
            self.over.set()
        for name, messages in kept.items():
            self.stored(name, user, messages)

    def flip_a_byte(self, choose):
        paths = [found.path for segment in self.store.segments() for found in (segment, *segment.checkpoints)]
        with (
            contextlib.suppress(IndexError, FileNotFoundError),
            open(self.store.path / choose.choice(paths), "r+b") as file,
        ):
            file.seek(at := choose.randrange(file.seek(0, 2)))
            byte = file.read(1)[0]
            file.seek(at)
            file.write(bytes([byte ^ 1 << choose.randrange(8)]))
            self.counts["flipped bytes"] += 1

    def run(self, seconds, seconds_between_kills):
        choose, began, samples = random.Random(self.seed), time.monotonic(), []
        next_kill = seconds_between_kills
        with self.server, ThreadPoolExecutor(USERS) as pool:
            people = [pool.submit(self.person, user) for user in range(USERS)]
            while (now := time.monotonic() - began) < seconds and not self.over.wait(
                seconds_between_kills / 20
            ):
                self.flip_a_byte(choose)
                if next_kill < now < 0.6 * seconds:
                    self.server.restart()
                    self.counts["kills"] += 1
                    next_kill = time.monotonic() - began + choose.uniform(0.2, 1.8) * seconds_between_kills
                process, wal = psutil.Process(self.server.process.pid), self.store.path / "catalogue.db-wal"
                samples.append(
                    (now / seconds, process.memory_info().rss, process.num_fds(), wal.stat().st_size)
                )
            self.over.set()
            for person in people:
                person.result()
        return self.verdict(samples)

    def verdict(self, samples):
        def highest(column, start, stop):
            """Both depend on which models are loaded."""
            return max(sample[column] for sample in samples if start <= sample[0] < stop)

        memory, files = ([highest(column, 0.7, 0.85), highest(column, 0.85, 1)] for column in (1, 2))
        wal = max(sample[3] for sample in samples)
        assert memory[1] <= 1.1 * memory[0] and files[1] <= files[0] + USERS and wal <= MOST_WAL_BYTES, (
            memory,
            files,
            wal,
        )
        self.store.verify(repair=True)
        assert self.store.verify().ok
        flat = {
            "memory MiB": [round(size / 2**20) for size in memory],
            "open files": files,
            "largest WAL KiB": wal // 1024,
        }
        return (
            dict(sorted(self.counts.items()))
            | {"evictions": sum(self.store.stats().evictions.values())}
            | flat
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--model", default=REAL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", default="/var/tmp", help="a folder on the disk to use")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.dir) as folder, Store(Path(folder) / "store") as store:
        print(
            json.dumps(
                Soak(store, options.model, options.seed).run(
                    60 * options.minutes, min(30, 6 * options.minutes)
                ),
                indent=1,
            )
        )


if __name__ == "__main__":
    main()
