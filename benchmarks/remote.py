"""Sharing through SeaweedFS on loopback."""

import contextlib
import itertools
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from benchmarks import scale
from benchmarks.measure import (
    GEOMETRIES,
    LARGER,
    NEW,
    Spread,
    compared,
    in_turn,
    random_ids,
    random_state,
    seconds,
)
from sessionstore import Store
from sessionstore.engine import Engine
from tests.support.models import prose
from tests.support.remotes import BUCKET, Objects, Relay, seaweed

GEOMETRY, TURN, TURNS, LONG = GEOMETRIES["SmolLM2-135M"], 40, 100, 8100
LINKS = {"loopback": (None, 30), "100 Mbit/s": (12.5e6, 3)}
"""Each one's bytes a second, and how much sooner its first token is to come."""
_serials = itertools.count()


def connected(store, prefix):
    store.remote.connect(f"s3://{BUCKET}/{prefix}", store.path.parent / f"{prefix}.key")
    store.remote.sync()
    return store


@contextlib.contextmanager
def new_board(work, prefix):
    with connected(Store(work / f"board-{next(_serials)}"), prefix) as store:
        os.sync()
        yield store
    shutil.rmtree(store.path)


@contextlib.contextmanager
def relayed(bytes_a_second=None):
    with (
        contextlib.closing(Relay(os.environ["AWS_ENDPOINT"], bytes_a_second)) as relay,
        mock.patch.dict(os.environ, AWS_ENDPOINT=relay.url),
    ):
        yield relay


def turns(results, work):
    ids, state = random_ids(TURN * TURNS), random_state(GEOMETRY, TURN * TURNS)
    messages = [{"role": "user", "content": prose()[160 * turn :][:160]} for turn in range(TURNS)]

    def save(store, turn):
        began = store.begin_turn("s")
        said = {"session": "s", "messages": messages[:turn], "turn": began}
        taken = seconds(store.save, GEOMETRY, ids[: TURN * turn], state, **said)
        while (status := store.remote.status()) and (status.bytes_to_send or status.objects_to_remove):
            time.sleep(0.01)
        time.sleep(0.05)
        return taken

    with relayed() as relay, Store(work / "alone") as alone, new_board(work, "turns") as shared:
        shared.remote.start()
        numbers = {store: itertools.count(1) for store in (alone, shared)}
        found = compared(TURNS, lambda store: save(store, next(numbers[store])), numbers)
        held = shared.stats().bytes
    results.at_most("a turn's save with a remote against one without", found[shared] / found[alone], 1.05)
    results.at_most("bytes sent over 100 turns against the final state", relay.bytes_sent / held, 1.15)
    results.table(
        "A remote: a chat of 100 turns",
        f"Turns of {TURN} tokens with SmolLM2-135M's float32 geometry. Each is sent in the background before the next "
        "begins. The bytes are counted on the wire, with transcripts, logs and HTTP headers.",
        ["a save without a remote", "with one", "final state", "bytes sent"],
        [[*found.values(), f"{held / 1e6:,.0f} MB", f"{relay.bytes_sent / 1e6:,.0f} MB"]],
    )


def second_board(results, work):
    with new_board(work, "long") as first:
        engine = Engine.load(LARGER, store=first, kv_type="int8")
        prompt = engine.tokenizer.encode(prose())[: LONG + NEW]
        cold = Engine(engine.model, None, None).generate
        computed = Spread.of([cold(prompt, max_tokens=1).first_token_seconds])
        engine.generate(prompt[:LONG], max_tokens=0)
        size = first.remote.sync().state_bytes

    def first_token():
        with new_board(work, "long") as store:
            result = Engine(engine.model, store, None).generate(prompt, max_tokens=1)
        assert (result.cached_tokens, result.reuse.source) == (LONG, "remote")
        return result.first_token_seconds

    def fetch():
        with new_board(work, "long") as store:
            taken = seconds(store.remote.fetch, engine.geometry, prompt)
            assert store.match(engine.geometry, prompt) == LONG
        return taken

    def plain_get():
        objects = Objects(f"s3://{BUCKET}/long")
        names = objects.names("state")
        with ThreadPoolExecutor(8) as pool:
            return seconds(lambda: list(pool.map(objects.download, names)))

    rows = []
    for link, (speed, bound) in LINKS.items():
        with relayed(speed) if speed else contextlib.nullcontext():
            found = in_turn(1 if speed else 5, {each: each for each in (first_token, fetch, plain_get)})
        rows.append([link, computed, *found.values()])
        results.at_least(
            f"a second board, {link}: first token at 8K against cold", computed / found[first_token], bound
        )
        results.at_most(
            f"a second board, {link}: fetching against a plain GET", found[fetch] / found[plain_get], 1.3
        )
    results.table(
        "A remote: the first token on a second board",
        f"SmolLM2-360M with int8 state, {LONG:,} tokens on the remote ({size / 1e6:,.0f} MB) and {NEW} new ones. The "
        "slow link is a relay that passes 12.5 MB a second; it and the cold prefill ran once. A fetch also decrypts, "
        "writes and syncs. The plain GET reads eight objects at a time into memory. SeaweedFS shares the two cores.",
        ["link", "first token, cold", "through the remote", "the fetch alone", "plain GET"],
        rows,
    )


def idle(results, work):
    with contextlib.ExitStack() as stack:
        few, many = (
            stack.enter_context(connected(Store(scale.filled(work / str(count), count)), f"idle-{count}"))
            for count in (100, 10_000)
        )
        found = compared(21, lambda store: seconds(store.remote.sync), (few, many))
    results.at_most("a sync with nothing to do, at 10,000 sessions against 100", found[many] / found[few], 2)
    results.table(
        "A remote: a sync with nothing to do", "", ["100 sessions", "10,000 sessions"], [list(found.values())]
    )


def run(results, work):
    (work / "seaweed").mkdir()
    with seaweed(work / "seaweed") as variables:
        os.environ |= variables
        for part in (turns, second_board, idle):
            part(results, work)
