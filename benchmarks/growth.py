"""How the cost of a delete and of a sync grows with a conversation, and with the store. SeaweedFS is on loopback."""

import itertools
import os
import statistics
from unittest import mock

import numpy as np

from benchmarks import erasing, scale
from benchmarks.measure import compared, random_state, seconds
from benchmarks.remote import connected, new_board, relayed
from sessionstore import UNLIMITED, Geometry, Store
from tests.support.remotes import BUCKET, Objects, seaweed

# The state is tiny, since its bytes would hide every cost that grows.
GEOMETRY = Geometry.gqa("small", layers=2, kv_heads=2, head_dim=4)
HYBRID = Geometry("hybrid", GEOMETRY.planes, checkpointed=True)
LENGTHS, MORE_TURNS, ROUNDS = (200, 2000), 100, 3
TURN = 2 * erasing.MESSAGE_TOKENS
CHECKPOINT_BYTES = 200_000


class Chat:
    def __init__(self, store, turns, geometry=GEOMETRY):
        self.store, self.geometry, self.turns = store, geometry, 0
        self.ids, self.messages = erasing.chat(turns + MORE_TURNS)
        self.state = random_state(geometry, len(self.ids))

    def turn(self):
        self.turns += 1
        ids, messages = self.ids[: TURN * self.turns], self.messages[: 2 * self.turns]
        taken = (
            {len(ids): {"state": np.ones(CHECKPOINT_BYTES, np.uint8)}} if self.geometry.checkpointed else None
        )
        self.store.save(self.geometry, ids, self.state, session="s", messages=messages, checkpoints=taken)


def _first_sync(chat, prefix):
    """Each round fills a remote of its own."""
    chat.store.remote.disconnect()
    chat.store.remote.connect(f"s3://{BUCKET}/{prefix}", chat.store.path.parent / f"{prefix}.key")
    return seconds(chat.store.remote.sync)


def _fetch(chat, work, prefix):
    def bring():
        with new_board(work, prefix) as store:
            ids = store.session("s").tokens
            assert store.remote.fetch(GEOMETRY, ids) == len(ids) == TURN * chat.turns

    return seconds(bring)


def long_chat(results, work, relay):
    chats = {turns: Chat(Store(work / f"chat-{turns}"), turns) for turns in LENGTHS}
    for turns, chat in chats.items():
        with mock.patch("os.fsync"):  # Only the filling skips the syncs.
            while chat.turns < turns:
                chat.turn()
    prefixes, serials, sent = {}, itertools.count(), {turns: [] for turns in LENGTHS}

    def first_sync(turns):
        prefixes[turns] = f"chat-{next(serials)}"
        return _first_sync(chats[turns], prefixes[turns])

    def one_more(turns):
        chats[turns].turn()
        before, taken = relay.bytes_sent, seconds(chats[turns].store.remote.sync)
        sent[turns].append((taken, relay.bytes_sent - before))
        return taken

    measured = {
        "the first sync": (*compared(ROUNDS, first_sync, LENGTHS).values(), 12),
        "a new board's sync and fetch": (
            *compared(ROUNDS, lambda n: _fetch(chats[n], work, prefixes[n]), LENGTHS).values(),
            12,
        ),
        "the sync of one more turn": (*compared(MORE_TURNS, one_more, LENGTHS).values(), 2),
    }
    (short_time, short_bytes), (long_time, long_bytes) = (
        map(statistics.mean, zip(*sent[n], strict=True)) for n in LENGTHS
    )
    for chat in chats.values():
        chat.store.close()
    sizes = f"at {LENGTHS[1]:,} turns against {LENGTHS[0]}"
    for name, (short, long, bound) in measured.items():
        results.at_most(f"{name}, {sizes}", long / short, bound)
    results.at_most(f"the mean sync of one more turn, {sizes}", long_time / short_time, 2)
    results.at_most(f"the bytes that one more turn sends, {sizes}", long_bytes / short_bytes, 2)
    results.table(
        "A remote: a long conversation",
        f"Turns of {TURN} tokens and {erasing.QUESTION_WORDS + erasing.REPLY_WORDS} words, with "
        f"{GEOMETRY.bytes_per_token} bytes of state for a token. The means are of {MORE_TURNS} turns, and so include "
        "the log's snapshots. Bytes are counted on the wire.",
        ["", *(f"{turns:,} turns" for turns in LENGTHS)],
        [
            *([name, short, long] for name, (short, long, _) in measured.items()),
            ["its mean", *(f"{1000 * mean:,.0f}" for mean in (short_time, long_time))],
            ["its mean bytes", *(f"{mean:,.0f}" for mean in (short_bytes, long_bytes))],
        ],
    )


def after_a_delete(results, work):
    def delete_and_sync(store, names):
        store.delete(str(next(names)))
        return seconds(store.remote.sync)

    with (
        connected(Store(scale.filled(work / "some", 1000)), "some") as some,
        connected(Store(scale.filled(work / "many", 10_000)), "many") as many,
    ):
        doomed = {store: itertools.count(500) for store in (some, many)}
        found = compared(15, lambda store: delete_and_sync(store, doomed[store]), doomed)
    results.at_most("the sync after a delete, at 10,000 sessions against 1,000", found[many] / found[some], 2)
    results.table(
        "A remote: the sync after a delete",
        "All sessions are one user's, and each has state.",
        ["1,000 sessions", "10,000 sessions"],
        [list(found.values())],
    )


def hybrid(results, work):
    with new_board(work, "hybrid") as store:
        store.limits(max_bytes=UNLIMITED)
        chat = Chat(store, 200, HYBRID)
        while chat.turns < 200:
            chat.turn()
            store.remote.sync()
        here, there = store.stats().bytes, sum(Objects(f"s3://{BUCKET}/hybrid").sizes().values())
    results.at_most(
        "200 turns of a hybrid model: all that the remote holds against the state here", there / here, 2
    )
    results.table(
        "A remote: 200 turns of a hybrid model",
        f"Each turn ends in a checkpoint of {CHECKPOINT_BYTES // 1000} KB, and is sent before the next.",
        ["state here", "all on the remote"],
        [[f"{size / 1e6:,.1f} MB" for size in (here, there)]],
    )


def run(results, work):
    erasing.erase(results, work)
    (work / "seaweed").mkdir()
    with seaweed(work / "seaweed") as variables:
        os.environ |= variables
        with relayed() as relay:
            long_chat(results, work, relay)
        after_a_delete(results, work)
        hybrid(results, work)
