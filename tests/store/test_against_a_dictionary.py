"""The store, held against plain dictionaries through any sequence of calls."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from sessionstore import UNLIMITED, Store
from tests.support.state import GEOMETRY, HYBRID, RECURRENT, load, payload_bytes, save

USERS = st.sampled_from(["ada", "bob"])
NAMES = st.sampled_from("abcd")
# Few ids, so that branches meet; some long runs, so that they cross segment edges.
TAILS = st.lists(st.integers(0, 2), max_size=6) | st.integers(250, 270).map(lambda count: [1] * count)


def common(first, second):
    return next(
        (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b),
        min(len(first), len(second)),
    )


class Machine(RuleBasedStateMachine):
    geometry = GEOMETRY

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.store = Store(self.root)
        self.sessions = {}  # (user, name): (tokens, messages)
        self.owed = {}  # (user, name): tokens that must have state
        self.offered = [(None, [])]  # (user or None if shared, tokens): all that may have state
        self.checkpoints = set()  # (user or None if shared, tokens before it)
        self.pins = set()
        self.max_bytes = None
        self.lossless = True  # nothing has been removed, so `offered` is exactly what is stored

    def teardown(self):
        try:
            assert self.store.verify().problems == ()
        finally:
            self.store.close()
            shutil.rmtree(self.root)

    def prompt(self, data):
        _, base = data.draw(st.sampled_from(self.offered))
        return base[: data.draw(st.just(len(base)) | st.integers(0, len(base)))] + data.draw(TAILS)

    def longest(self, user, tokens):
        return max(common(tokens, known) for owner, known in self.offered if owner in (user, None))

    def resumable(self, user, tokens):
        if not self.geometry.checkpointed:
            return self.longest(user, tokens)
        usable = (known for owner, known in self.checkpoints if owner in (user, None))
        return max((len(known) for known in usable if list(known) == tokens[: len(known)]), default=0)

    def evicted(self):
        self.lossless = False
        self.owed = {key: tokens for key, tokens in self.owed.items() if key in self.pins}

    def thinned(self):
        """Nothing is thinned out of a short path. A user's checkpoints among shared rows are not kept."""
        if len(self.checkpoints) > 16:
            self.lossless, self.owed = False, {}
        if any(owner is None for owner, _ in self.checkpoints):
            self.lossless = False

    def pick(self, data):
        return data.draw(st.sampled_from(sorted(self.sessions)))

    @rule(data=st.data(), user=USERS, name=st.none() | NAMES, shared=st.sampled_from([False] * 5 + [True]))
    def save(self, data, user, name, shared):
        tokens = self.prompt(data)
        messages = [{"role": "user", "content": str(end), "end": end} for end in range(0, len(tokens), 97)]
        at = data.draw(st.sets(st.integers(0, len(tokens)), max_size=7 if self.geometry.checkpointed else 0))
        options = {"user": user, "shared": shared, "messages": messages if name else None}
        saved = save(self.store, tokens, name, self.geometry, at, **options)
        self.checkpoints |= {(None if shared else user, tuple(tokens[:end])) for end in (*at, len(tokens))}
        if self.geometry.checkpointed:
            self.thinned()
        elif self.lossless:
            assert saved.new_tokens == len(tokens) - self.longest(None if shared else user, tokens)
        if self.max_bytes is None:
            assert saved.length == len(tokens)
        else:
            self.evicted()
        assert load(self.store, tokens, self.geometry, user=user).length >= saved.length
        self.offered.append((None if shared else user, tokens))
        if name:
            self.sessions[user, name], self.owed[user, name] = (tokens, messages), tokens[: saved.length]

    @rule(data=st.data(), user=USERS)
    def load(self, data, user):
        tokens = self.prompt(data)
        length = load(
            self.store, tokens, self.geometry, user=user, start=data.draw(st.integers(0, len(tokens)))
        ).length
        assert length == self.store.match(self.geometry, tokens, user=user)
        most = self.resumable(user, tokens)
        assert length == most if self.lossless else length <= most

    @precondition(lambda self: self.sessions)
    @rule(data=st.data(), new=st.none() | NAMES)
    def truncate_or_fork(self, data, new):
        user, name = self.pick(data)
        tokens, messages = self.sessions[user, name]
        length = data.draw(st.integers(0, len(tokens)))
        if new is None or (user, new) in self.sessions:
            self.store.truncate(new := name, length, user=user)
        else:
            self.store.fork(name, new, length=length, user=user)
        self.sessions[user, new] = (
            tokens[:length],
            [message for message in messages if message["end"] <= length],
        )
        owed = self.owed.get((user, name), [])
        self.owed[user, new] = [] if self.geometry.checkpointed and length < len(owed) else owed[:length]
        if self.max_bytes is not None:
            self.evicted()

    @precondition(lambda self: self.sessions)
    @rule(data=st.data())
    def delete(self, data):
        user, name = key = self.pick(data)
        self.store.delete(name, user=user)
        del self.sessions[key]
        self.owed.pop(key, None)
        self.pins.discard(key)
        self.lossless = False

    @precondition(lambda self: self.sessions and self.max_bytes is None)
    @rule(data=st.data())
    def pin(self, data):
        user, name = key = self.pick(data)
        self.store.pin(name, user=user)
        self.pins.add(key)

    @rule(bound=st.sampled_from([{"keep": 1}, {"keep": 3}, {"max_bytes": 5000}, {"max_bytes": 50_000}]))
    def prune(self, bound):
        self.store.prune(**bound)
        self.evicted()

    @rule(max_bytes=st.sampled_from([None, 8000, 60_000]))
    def limit(self, max_bytes):
        self.max_bytes = self.store.limits(max_bytes=max_bytes or UNLIMITED).max_bytes
        if max_bytes:
            self.evicted()

    @rule(older_than=st.sampled_from([0, 1000]))
    def compact(self, older_than):
        self.store.compact(older_than=older_than)

    @rule()
    def reopen(self):
        self.store.close()
        self.store = Store(self.root)

    @precondition(lambda self: self.max_bytes is None and not self.pins)
    @rule()
    def rebuild(self):
        self.store.close()
        Store.rebuild(self.root)
        self.store = Store(self.root)

    @invariant()
    def agrees(self):
        found = {(s.user, s.name): self.store.session(s.name, user=s.user) for s in self.store.sessions()}
        assert {key: (s.tokens, s.messages) for key, s in found.items()} == self.sessions
        for (user, _), tokens in self.owed.items():
            assert self.store.match(self.geometry, tokens, user=user) == len(tokens)
        stats = self.store.stats()
        assert stats.bytes == payload_bytes(self.root)
        assert self.max_bytes is None or stats.bytes <= max(self.max_bytes, stats.pinned_bytes)
        assert sum(part.anonymous_tokens for part in stats.usage) == self.anonymous_tokens()

    def anonymous_tokens(self):
        """The slow way, from the paths of all sessions."""
        with self.store.folder.reading() as db:
            sql = """WITH RECURSIVE named(id) AS (
                SELECT segment FROM entries WHERE session IS NOT NULL UNION SELECT segment FROM former_branches
                UNION SELECT parent FROM segments JOIN named USING (id)
            ) SELECT total(length) FROM segments WHERE id NOT IN named"""
            return db.execute(sql).get


class HybridMachine(Machine):
    geometry = HYBRID


class RecurrentMachine(Machine):
    geometry = RECURRENT


TestMachine, TestHybrid, TestRecurrent = Machine.TestCase, HybridMachine.TestCase, RecurrentMachine.TestCase
# Shrinking a failure takes longer than all the tests together.
TestMachine.settings = TestHybrid.settings = settings(
    max_examples=50, stateful_step_count=40, phases=[Phase.generate]
)
TestRecurrent.settings = settings(TestMachine.settings, max_examples=15)
pytest.mark.thorough(TestMachine)
pytest.mark.thorough(TestHybrid)
