"""The server with four replies at once."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measure import HISTORY, SMALL, compared, seconds
from sessionstore import Store
from sessionstore.engine import Engine
from sessionstore.engine.memory import capacity_for
from sessionstore.store.keyring import Keyring
from tests.support.models import prose
from tests.support.server import Server

USERS, REPLY = [f"user {number}" for number in range(16)], 128


def token_seconds(store, kv_type):
    engine = Engine.load(SMALL, store=store, kv_type=kv_type)
    counting = engine.tokenizer.encode("\n1, 2, 3, 4, 5, 6, 7,")  # so that no reply ends early
    prompt = engine.tokenizer.encode(prose())[: HISTORY - len(counting)] + counting
    engine.generate(prompt, max_tokens=0)
    state = engine.backend.slots.in_use[0].state
    for user in USERS:
        store.save(engine.geometry, prompt, state, user=user)
    keys = itertools.cycle([Keyring(store).add(user) for user in USERS])
    memory = 4 * capacity_for(HISTORY) * engine.geometry.bytes_per_token
    flags = ["--kv-type", kv_type, "--memory", memory, "--draft", "off"]
    with (
        Server("--store", store.path, "-m", SMALL, *flags) as server,
        ThreadPoolExecutor(4) as pool,
    ):

        def ask(key):
            answer = server.call(
                "POST", "/v1/completions", {"prompt": prompt, "max_tokens": REPLY, "temperature": 0}, key=key
            )
            assert (answer["usage"]["completion_tokens"], answer["cache"]["source"]) == (REPLY, "disk")

        def at_once(count):
            return seconds(lambda: list(pool.map(ask, itertools.islice(keys, count)))) / (count * REPLY)

        return compared(5, at_once, (1, 4))


def run(results, work):
    rows = []
    for kv_type, bound in {"float32": 2, "float16": 2, "int8": 2.2}.items():
        with Store(work / kv_type) as store:
            found = token_seconds(store, kv_type)
        results.at_least(
            f"server: tokens a second, four at once against one, {kv_type} state", found[1] / found[4], bound
        )
        rows.append([kv_type, *found.values()])
    results.table(
        "The server with four replies at once",
        "SmolLM2-135M, 16 users with 2K histories, and memory for four. The time for a token, over replies of 128, "
        "with their restores and saves. The weights are read once for all four, but each has its own state to read. "
        "Drafts are off, since a reply that is repeated would be drafted whole from the store.",
        ["state", "one request", "four at once"],
        rows,
    )
