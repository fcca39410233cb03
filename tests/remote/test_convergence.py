"""Three boards talk, delete, lose the remote and die, at random. Then they must agree, with nothing lost."""

import contextlib
import itertools
import random
import subprocess
import sys

import pytest

from sessionstore import RemoteError
from sessionstore.remote import bucket, log
from tests.remote.conftest import only_folder, sync, texts
from tests.support.state import GEOMETRY, HYBRID, ids, load, said, save


class Killed(BaseException):
    pass


@contextlib.contextmanager
def cut_off(monkeypatch, step, how):
    """Each request is two steps: before it takes effect, and after. From that step on, none gets through."""
    start, steps = bucket.Bucket._start, itertools.count()

    def counted(*arguments):
        if next(steps) >= step:
            raise how
        call = start(*arguments)
        call.exception()
        if next(steps) >= step:
            raise how
        return call

    with monkeypatch.context() as patch, contextlib.suppress(Killed, RemoteError):
        patch.setattr(bucket.Bucket, "_start", counted)
        yield


def tokens_of(messages):
    return [token for text in messages for token in ids(23, 100 * int(text))]


class Household:
    """Each message is a number that is used once, so a conversation is known by its first."""

    def __init__(self, board, monkeypatch, seed):
        self.board, self.monkeypatch, self.random = board, monkeypatch, random.Random(seed)
        self.stores, self.numbers = [board(name) for name in "abc"], map(str, itertools.count(1))
        self.geometry = HYBRID if seed % 2 else GEOMETRY
        self.acknowledged, self.deleted, self.perhaps_deleted = [], [], set()

    def step(self):
        index = self.random.randrange(3)
        store = self.stores[index]
        user, name = self.random.choice([*texts(store), ("ada", "x"), ("ada", "y"), ("bob", "x")])
        action = self.random.choice([*[self.turn] * 5, *[self.sync] * 6, self.delete, self.rename, self.tidy])
        how = self.random.choice([None, None, RemoteError("down"), Killed()])
        with cut_off(self.monkeypatch, self.random.randrange(30) if how else 10**9, how):
            action(store, user, name, texts(store).get((user, name), []))
        if isinstance(how, Killed):
            store.close()
            self.stores[index] = self.board("abc"[index])

    def turn(self, store, user, name, messages):
        messages = [*messages, next(self.numbers)]
        load(store, tokens_of(messages), self.geometry, user=user)
        save(store, tokens_of(messages), name, self.geometry, user=user, messages=said(*messages))
        self.acknowledged.append(messages)

    def sync(self, store, *_):
        store.remote.sync()

    def delete(self, store, user, name, messages):
        if messages:
            store.delete(name, user=user)
            others = [each for each in texts(store).values() if each[0] == messages[0]]
            # A delete spares only the branches that its board holds as other sessions.
            own = [text for text in messages if not any(text in other for other in others)]
            self.deleted += own[-1:] if others else own
            self.perhaps_deleted.add(messages[0])

    def rename(self, store, user, name, messages):
        if messages:
            store.rename(name, f"name {next(self.numbers)}", user=user)

    def tidy(self, store, *_):
        self.random.choice([store.prune, store.remote.prune])(max_bytes=self.random.choice([0, 20_000]))


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(2, 6))]
)
def test_boards_converge(board, remote, monkeypatch, seed):
    monkeypatch.setattr(log, "MOST_ENTRIES", 8)
    home = Household(board, monkeypatch, seed)
    for _ in range(120):
        home.step()
    for _ in range(2):
        sync(*home.stores)
    agreed, new = texts(home.stores[0]), board("new")
    for store in (*home.stores, new):
        assert texts(store) == agreed
        status = store.remote.status()
        assert status.sessions_to_send == status.deletes_to_send == status.bytes_to_send == 0
        assert store.verify().ok
    for messages in home.acknowledged:
        if messages[0] not in home.perhaps_deleted:
            assert any(kept[: len(messages)] == messages for kept in agreed.values()), messages
    assert not set(home.deleted) & {text for kept in agreed.values() for text in kept}
    for (user, _), messages in agreed.items():
        load(new, tokens_of(messages), home.geometry, user=user)
    assert agreed and len(remote.names("transcripts")) == len(agreed)


DIE_IN_A_SYNC = """
import itertools, os, sys
from sessionstore import Store
from sessionstore.remote import bucket, log
start, steps, log.MOST_ENTRIES = bucket.Bucket._start, itertools.count(), 3
def counted(*arguments):
    (call := start(*arguments)).exception()
    if next(steps) == int(sys.argv[2]):
        os.kill(os.getpid(), 9)
    return call
bucket.Bucket._start = counted
with Store(sys.argv[1]) as store:
    store.remote.sync()
"""


@only_folder
@pytest.mark.thorough
def test_a_process_that_is_killed_after_any_request_leaves_the_rest_to_the_next(board, remote):
    a, b = board("a"), board("b")
    for step in itertools.count():
        save(a, ids(30, 10_000 + 100 * step), "doomed")
        a.remote.sync()
        a.delete("doomed")
        save(a, ids(20 * step + 20), "s", messages=said(*"x" * (step + 1)))
        status = subprocess.run([sys.executable, "-c", DIE_IN_A_SYNC, a.path, str(step)]).returncode
        sync(b, a)
        assert texts(b) == {("default", "s"): ["x"] * (step + 1)}
        assert load(b, ids(20 * step + 20)).length == 20 * step + 20
        assert len(remote.names("state")) == step + 1 and len(remote.names("transcripts")) == 1
        if status != -9:
            break
    assert status == 0 and step > 10
