"""Three boards, and the random steps of their people and their luck. Each message is a number that is used once."""

import collections
import contextlib
import itertools
import os
import random
import shutil
import threading
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import zstandard

from sessionstore import CatalogueDamaged, RemoteError, SessionConflict, Store
from sessionstore.remote import bucket, cipher
from tests.remote.oracle import Oracle, Shown
from tests.support.state import GEOMETRY, HYBRID, ids, load, said, save, snapshot

USERS = ("ada", "bob")
STEPS = {
    "turn": 30,
    "sync": 36,
    "look": 5,
    "edit": 6,
    "rename": 3,
    "fork": 3,
    "hand_over": 3,
    "delete": 6,
    "erase": 1,
}
STEPS |= {"prune": 2, "prune_remote": 3, "back_up": 3, "wait_days": 1, "damage_log": 2, "damage_catalogue": 3}
STEPS |= {"restore": 1, "replace_card": 1, "die": 1}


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


def text_of(message):
    return f"<message {message}> " + "and so on " * (message % 7) ** 3


def tokens_of(messages):
    return [token for message in messages for token in ids(23, 1000 * message)]


def shown(store):
    found = (store.session(each.name, user=each.user) for each in store.sessions(order="user"))
    return [
        Shown(
            each.user,
            each.name,
            each.metadata.get("topic"),
            tuple(int(m["content"][9:].partition(">")[0]) for m in each.messages),
        )
        for each in found
    ]


class Household(contextlib.ExitStack):
    def __init__(self, remote, root, monkeypatch, seed):
        super().__init__()
        self.remote, self.root, self.monkeypatch, self.random = remote, root, monkeypatch, random.Random(seed)
        self.geometry = HYBRID if seed % 2 else GEOMETRY
        self.oracle, self.numbers, self.stores, self.story = Oracle(), itertools.count(1), {}, []
        self.backups, self.plain = [], {}
        seal = cipher.Key.seal

        def noted(key, name, plain, *rest):
            self.plain[name] = zstandard.decompress(plain) if plain[:4] == b"\x28\xb5\x2f\xfd" else plain
            return seal(key, name, plain, *rest)

        monkeypatch.setattr(cipher.Key, "seal", noted)
        # Names and versions are random, and decide ties. Other threads name only their staged files.
        chance, urandom, main = random.Random(seed), os.urandom, threading.current_thread()
        monkeypatch.setattr(
            os,
            "urandom",
            lambda size: (chance.randbytes if threading.current_thread() is main else urandom)(size),
        )
        for board in "abc":
            self.stores[board] = self.enter_context(Store(root / board))
            self.turn(board, None)
            self.back_up(board, None)
            self.open(board)

    def open(self, board):
        if board in self.stores:
            self.stores[board].close()
        self.stores[board] = store = self.enter_context(Store(self.root / board))
        if not store.remote.status():
            store.remote.connect(self.remote.url, self.root / "key")
            with contextlib.suppress(RemoteError):
                self.sync(board, None)

    def live(self, steps):
        for _ in range(steps):
            self.step()
        return self.check()

    def step(self):
        board, (action,) = self.random.choice("abc"), self.random.choices(list(STEPS), list(STEPS.values()))
        sessions = shown(self.stores[board])
        self.oracle.saw(board, sessions)
        session = self.random.choice([*sessions, None])
        how = self.random.choice([None, None, None, RemoteError("down"), Killed()])
        self.story.append((board, action, session, how))
        if action not in ("sync", "look", "turn", "prune_remote"):
            return getattr(self, action)(board, session)
        with cut_off(self.monkeypatch, self.random.randrange(40) if how else 10**9, how):
            getattr(self, action)(board, session)
        if isinstance(how, Killed):
            self.open(board)

    # People

    def _save(self, board, session, messages, new):
        store, tokens = self.stores[board], tokens_of(messages)
        load(store, tokens, self.geometry, user=session.user)
        options = {"messages": said(*map(text_of, messages)), "metadata": {"topic": session.topic}}
        save(store, tokens, session.name, self.geometry, user=session.user, **options)
        self.oracle.acknowledged(board, session.topic, session.user, new)

    def turn(self, board, session):
        new = next(self.numbers)
        if session is None:
            user, name = self.random.choice(USERS), self.random.choice(["x", "y", f"chat {new}"])
            known = (each for each in shown(self.stores[board]) if each[:2] == (user, name))
            session = next(known, Shown(user, name, new, ()))
        self._save(board, session, [*session.messages, new], [new])

    def edit(self, board, session):
        if session and session.messages:
            kept, new = self.random.randrange(len(session.messages)), next(self.numbers)
            self._save(board, session, [*session.messages[:kept], new], [new])
            self.oracle.replaced(session.topic, session.messages[kept:])

    def look(self, board, session):
        if session:
            load(self.stores[board], tokens_of(session.messages), self.geometry, user=session.user)

    def rename(self, board, session):
        if session:
            self.stores[board].rename(session.name, f"name {next(self.numbers)}", user=session.user)
            self.oracle.renamed(board, session)

    def fork(self, board, session):
        if session:
            topic = next(self.numbers)
            self.stores[board].fork(session.name, f"copy {topic}", user=session.user)
            self._save(
                board, session._replace(name=f"copy {topic}", topic=topic), session.messages, session.messages
            )

    def hand_over(self, board, session):
        with contextlib.suppress(SessionConflict):
            if session:
                other = USERS[session.user == USERS[0]]
                self.stores[board].hand_over(session.name, other, user=session.user)
                self.oracle.handed_over(board, session, other)

    def delete(self, board, session):
        if session:
            self.stores[board].delete(session.name, user=session.user)
            self.oracle.deleted(board, session, shown(self.stores[board]))

    def erase(self, board, _):
        user = self.random.choice(USERS)
        self.stores[board].delete_user(user)
        self.oracle.erased(board, user)

    def sync(self, board, _):
        try:
            self.stores[board].remote.sync()
        except RemoteError as error:
            if "cannot be read" in str(error):  # It has sent all the same.
                self.oracle.sent(board)
            raise
        self.oracle.synced(board)

    def prune(self, board, _):
        self.stores[board].prune(max_bytes=self.random.choice([0, 20_000]))

    def prune_remote(self, board, _):
        most = self.random.choice([0, 20_000, None])
        self.stores[board].remote.prune(max_bytes=most, unreadable=self.random.random() < 0.5)

    def back_up(self, board, _):
        self.backups.append(self.root / f"backup {next(self.numbers)}")
        self.stores[board].backup(self.backups[-1])

    def restore(self, board, _):
        self.stores[board].close()
        Store.rebuild(self.root / board, backup=self.random.choice(self.backups))
        self.open(board)
        self.oracle.recovered(board, shown(self.stores[board]), is_damaged=False)

    # Luck

    def wait_days(self, *_):
        if self.remote.url.startswith("file:"):
            for path in Path(urlsplit(self.remote.url).path).rglob("*"):
                os.utime(path, (0, path.stat().st_mtime - 2 * 86400))

    def damage_log(self, *_):
        name = self.random.choice(self.remote.names("log") + self.remote.names("snapshots") * 4 or [None])
        if name and self.random.random() < 0.5:
            del self.remote[name]
        elif name:
            self.remote[name] = self.remote[name][:-1]
        self.oracle.log_damaged(self.stores)

    def damage_catalogue(self, board, session):
        """Mostly it is a page with something that was said."""
        self.stores[board].close()
        path = self.root / board / "catalogue.db"
        image = bytearray(path.read_bytes())
        aims = [text_of(message)[:12] for message in session.messages] + ['{"topic"'] if session else []
        at = image.find(self.random.choice(aims).encode()) if aims else -1
        page = 4096 * (at // 4096 if at >= 0 else self.random.randrange(len(image) // 4096))
        image[page : page + 4096] = bytes(4096)
        path.write_bytes(image)
        try:
            with Store(path.parent) as store:
                store.verify(repair=True)
        except CatalogueDamaged:
            Store.rebuild(path.parent)
        self.open(board)
        self.oracle.destroyed(board)
        self.oracle.recovered(board, shown(self.stores[board]), is_damaged=True)

    def die(self, board, _):
        """For good. A new board takes its place."""
        self.stores[board].close()
        shutil.rmtree(self.root / board)
        self.oracle.destroyed(board)
        self.open(board)

    def replace_card(self, board, session):
        self.stores[board].close()
        shutil.rmtree(self.root / board)
        self.oracle.destroyed(board)
        self.restore(board, session)

    # The end

    def check(self):
        """Let all sync, and give the number of messages that had to be kept, and to be erased."""
        self.open("new")
        for round_ in range(4):
            for board in self.stores:
                with contextlib.suppress(*[RemoteError] * (round_ < 2)):
                    self.sync(board, None)
            if round_ == 1:
                self.stores["a"].remote.prune(unreadable=True)
        agreed = shown(self.stores["a"])
        assert self.oracle.lost(agreed) == []
        assert self.oracle.undeleted(agreed) == []
        for store in self.stores.values():
            assert shown(store) == agreed
            status = store.remote.status()
            assert status.sessions_to_send == status.deletes_to_send == status.bytes_to_send == 0
            assert store.verify().ok
        for session in agreed:
            self.look("new", session)
        files = {name: self.plain[name] for name in self.remote.names()}
        for store in self.stores.values():
            files |= snapshot(store.path)
        secrets = self.oracle.secrets(agreed)
        for message in secrets:
            needles = (
                text_of(message).partition(" and")[0].encode(),
                np.array(ids(8, 1000 * message), "<i4").tobytes(),
            )
            assert [
                name for name, data in files.items() if any(needle in data for needle in needles)
            ] == [], message
        self.stores.pop("new").close()
        shutil.rmtree(self.root / "new")
        return collections.Counter(kept=self.oracle.obligations, erased=len(secrets))
