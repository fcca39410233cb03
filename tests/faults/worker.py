"""One process of the concurrency test. It prints each save of its own session once that is acknowledged."""

import logging
import os
import random
import sys
import threading
import traceback

from sessionstore import Geometry, SessionConflict, SessionNotFound, Store
from tests.support.state import load, said, save

GEOMETRY = Geometry.gqa(model="racing", layers=2, kv_heads=4, head_dim=96)  # wide enough for threaded I/O
HYBRID = Geometry("racing", GEOMETRY.planes, checkpointed=True)


def prompt(chance):
    return [
        token
        for _ in range(chance.randint(1, 4))
        for token in [chance.randrange(2)] * chance.choice([3, 40, 130])
    ]


def work(store, name, stop):
    chance, turn = random.Random(name), 0
    while not stop.is_set():
        user, common, action = chance.choice(["ada", "bob"]), chance.choice("xyz"), chance.random()
        geometry = chance.choice([GEOMETRY, HYBRID])
        try:
            if action < 0.2:
                turn += 1
                save(store, prompt(chance), name, geometry, user="ada", messages=said(str(turn)))
                os.write(1, f"{name} {turn}\n".encode())
            elif action < 0.4:
                save(
                    store,
                    prompt(chance),
                    chance.choice([common, None]),
                    geometry,
                    user=user,
                    shared=action < 0.21,
                )
            elif action < 0.85:
                assert load(store, prompt(chance), geometry, user=user).reason != "damaged"
            elif action < 0.9:
                store.delete(common, user=user)
            elif action < 0.93:
                store.fork(common, chance.choice("xyz"), length=2, user=user)
            elif action < 0.96:
                store.prune(keep=4)
            elif action < 0.98:
                store.compact(older_than=chance.choice([0, 1000]))
            else:
                assert (problems := store.verify().problems) == (), problems
        except (SessionNotFound, SessionConflict):
            pass


def fail(failure):
    traceback.print_exception(failure.exc_value)
    os._exit(1)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    threading.excepthook, stopping = fail, threading.Event()
    print("ready", flush=True)
    sys.stdin.readline()
    with Store(sys.argv[1], max_bytes=8 * 2**20) as opened:
        threads = [
            threading.Thread(target=work, args=(opened, f"{sys.argv[2]}.{n}", stopping)) for n in range(2)
        ]
        for thread in threads:
            thread.start()
        sys.stdin.readline()
        stopping.set()
        for thread in threads:
            thread.join()
