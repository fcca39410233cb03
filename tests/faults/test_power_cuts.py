"""Cut the power at every I/O step, and then show that each sync is needed for the test to pass."""

import ast
import contextlib
import functools
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest

import sessionstore
from sessionstore import CatalogueDamaged, Store
from sessionstore.store.catalogue import database
from sessionstore.store.files import disk, reserve
from sessionstore.store.keyring import Keyring
from tests.faults.seam import Observer, observed
from tests.faults.volatile_disk import VolatileDisk, write_image
from tests.support.state import GEOMETRY, HYBRID, file_at, flip, holders, ids, load, payloads, said, save

SECRET_IDS, SECRET_TEXT = ids(6, 777_000), "a secret"
NEXT_MIGRATION = "CREATE TABLE added (x INTEGER) STRICT; INSERT INTO added SELECT id FROM sessions;"


def facts(store):
    sessions = [store.session(summary.name) for summary in store.sessions()]
    return {session.name: (session.tokens, session.messages, session.cached_tokens) for session in sessions}


class Scenario:
    """`prepare` builds a durable start. `steps` yields the store after each call that was acknowledged."""

    needs_repair = False
    geometry = GEOMETRY

    def prepare(self, path):
        with Store(path) as store:
            save(store, ids(10), "a", messages=said("one"))
            save(store, ids(20), "a", messages=said("one", "two"))
            save(store, ids(15) + SECRET_IDS, "b", messages=said(SECRET_TEXT))
            return facts(store)

    def check(self, root, step):
        """Of the image as it is, after `step` acknowledged calls."""

    def setting(self, scratch):
        return contextlib.nullcontext()


class FirstSaves(Scenario):
    def prepare(self, path):
        return {}

    def steps(self, path):
        with Store(path) as store:
            store.save(GEOMETRY, ids(3), None, session="words only", messages=said("hi"))
            yield store
            save(store, ids(260, 50), "a", messages=said("one"))
            yield store
            save(store, ids(270, 50), "a", messages=said("one", "two"))
            yield store


class Delete(Scenario):
    def steps(self, path):
        with Store(path) as store:
            store.fork("b", "fork", length=17)  # so that b's file has to be trimmed
            yield store
            store.delete("b")
            yield store

    def check(self, root, step):
        assert step < 2 or holders(root, SECRET_IDS) == holders(root, SECRET_TEXT) == []


class Evict(Scenario):
    def steps(self, path):
        with Store(path) as store:
            store.limits(max_bytes=store.stats().bytes + 500)
            yield store
            save(store, ids(12, 900), "c")
            assert store.stats().evictions
            yield store
            store.prune(keep=0)
            yield store


class Compact(Scenario):
    def steps(self, path):
        with Store(path) as store:
            assert store.compact(older_than=0).merged_segments == 2
            yield store


class Checkpoints(Scenario):
    geometry = HYBRID

    def prepare(self, path):
        with Store(path) as store:
            save(store, ids(16), "a", HYBRID, at=range(16), messages=said("one"))
            return facts(store)

    def steps(self, path):
        with Store(path) as store:
            save(store, ids(30), "a", HYBRID, at=[24], messages=said("one", "two"))  # This thins out two.
            yield store
            save(store, ids(24) + SECRET_IDS, "b", HYBRID, messages=said(SECRET_TEXT))
            yield store
            store.delete("b")
            yield store

    def check(self, root, step):
        assert step < 3 or holders(root, SECRET_IDS) == []


class CompactAndEvictCheckpoints(Scenario):
    geometry = HYBRID

    def prepare(self, path):
        with Store(path) as store:
            for length in (10, 20):
                save(store, ids(length), "a", HYBRID)
            return facts(store)

    def steps(self, path):
        with Store(path) as store:
            assert store.compact(older_than=0).merged_segments == 2
            yield store
            store.prune(keep=0)
            yield store


class Repair(Scenario):
    needs_repair = True

    def prepare(self, path):
        super().prepare(path)
        with Store(path) as store:
            flip(file_at(store, "b", 2))
            payloads(path)[0].with_name("stray").write_text("x")
            load(store, ids(15) + SECRET_IDS)
            return facts(store)

    def steps(self, path):
        with Store(path) as store:
            assert store.verify(repair=True).repaired
            yield store


class Rebuild(Scenario):
    """The catalogue has its last commits in the WAL, as after a kill."""

    needs_repair = True

    def prepare(self, path):
        live = path.with_name("live")
        super().prepare(live)
        with Store(live) as store:  # so that a rebuilt catalogue has its rows on other pages
            for name in ("gone", "long"):
                store.save(GEOMETRY, [], None, session=name, messages=said(name * 2000))
            store.delete("gone")
        with Store(live) as store:
            save(store, ids(30), "a", messages=said("one", "two", "three"))
            shutil.copytree(live, path, ignore=shutil.ignore_patterns("*-shm"))
            known = facts(store)
        shutil.rmtree(live)
        return known

    def steps(self, path):
        Store.rebuild(path)
        with Store(path) as store:
            yield store


class RebuildWithoutState(Rebuild):
    def prepare(self, path):
        with Store(path) as store:
            store.save(GEOMETRY, ids(3), None, session="words only", messages=said("hi"))
            return facts(store)


class AdoptUnsynced(Scenario):
    """Repair finds a payload that was never synced, as a killed writer leaves it."""

    needs_repair = True

    def prepare(self, path):
        with Store(path.with_name("other")) as other, Store(path) as store:
            save(other, ids(9))
            store.save(GEOMETRY, ids(9), None, session="a")
            (path / "payloads" / "00").mkdir(parents=True)
            (path / "writers").mkdir()
            return facts(store)

    def steps(self, path):
        with disk.closing(disk.create(path / "payloads" / "00" / "found.safetensors")) as file:
            disk.write(file, [memoryview(payloads(path.with_name("other"))[0].read_bytes())], 0)
        with Store(path) as store:
            store.verify(repair=True)
            assert store.session("a").cached_tokens == 9
            yield store


class Backup(Scenario):
    def steps(self, path):
        with Store(path) as store:
            store.backup(path.with_name("backup.db"))
            yield store

    def check(self, root, step):
        if step or (root / "board" / "backup.db").exists():
            assert Store.rebuild(root / "restored", backup=root / "board" / "backup.db").sessions == 2


class Migrate(Scenario):
    @contextlib.contextmanager
    def setting(self, scratch):
        (script := scratch / "next.sql").write_text(NEXT_MIGRATION)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(database, "migrations", lambda known=database.migrations(): (*known, script))  # noqa: B008
            yield

    def steps(self, path):
        with Store(path) as store:
            yield store

    def check(self, root, step):
        copy = shutil.copytree(root / "board" / "store", root / "copy")
        with contextlib.closing(sqlite3.connect(copy / "catalogue.db")) as db:
            is_new = db.execute("PRAGMA user_version").fetchone()[0] == len(database.migrations())
            assert is_new == bool(db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'added'").fetchall())
            assert is_new or not step


class Keys(Scenario):
    def steps(self, path):
        with Store(path) as store:
            store.quota("ada", 10**6)  # or SQLite's first commit would sync the folder anyway
            keyring = Keyring(store)
            for change in (lambda: keyring.add("ada"), lambda: keyring.remove("ada"), keyring.open_up):
                change()
                yield store

    def check(self, root, step):
        assert step in (0, 2) or (root / "board" / "store" / "keys-required").exists() == (step == 1)


SCENARIOS = [
    FirstSaves,
    Delete,
    Evict,
    Compact,
    Checkpoints,
    CompactAndEvictCheckpoints,
    Repair,
    Rebuild,
    RebuildWithoutState,
    AdoptUnsynced,
    Backup,
    Migrate,
    Keys,
]
IN_EVERY_RUN = (Delete,)


class Recording:
    def __init__(self, scenario, scratch):
        self.scenario, self.scratch, self._passed = scenario, scratch, set()
        (root := scratch / "recorded").mkdir()
        self.facts = [scenario.prepare(root / "board" / "store")]
        self.acknowledged = []
        with scenario.setting(scratch), observed(VolatileDisk(root)) as self.disk:
            for store in scenario.steps(root / "board" / "store"):
                self.acknowledged.append(len(self.disk.log))
                self.facts.append(facts(store))

    @functools.cached_property
    def images_checked(self):
        return self.check_every_cut()

    def check_every_cut(self, without=None):
        with self.scenario.setting(self.scratch), observed(Observer()):
            for cut in range(len(self.disk.log), self.disk.start - 1, -1):
                step = sum(position <= cut for position in self.acknowledged)
                for image in self.disk.images(cut, without=without):
                    if (key := hash((step, image))) not in self._passed:
                        self._check(image, step)
                        self._passed.add(key)
        return len(self._passed)

    def _check(self, image, step):
        root = self.scratch / "image"
        shutil.rmtree(root, ignore_errors=True)
        write_image(image, root)
        self.scenario.check(root, step)
        path, may_need_repair = root / "board" / "store", self.scenario.needs_repair and not step
        try:
            store = Store(path)
        except CatalogueDamaged:
            assert may_need_repair
            Store.rebuild(path)
            store = Store(path)
        with store:
            assert store.verify(repair=may_need_repair).ok
            found, before, after = (
                facts(store),
                self.facts[step],
                self.facts[min(step + 1, len(self.facts) - 1)],
            )
            for name in {*found, *before, *after}:
                either = [known.get(name, (None, None, 0)) for known in (before, after)]
                tokens, messages, _ = found.get(name, (None, None, 0))
                assert (tokens, messages) in [known[:2] for known in either], name
                hit = load(store, tokens or [], self.scenario.geometry)
                assert hit.length >= min(known[2] for known in either), name


@pytest.fixture(scope="module")
def recording():
    memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
    with tempfile.TemporaryDirectory(dir=memory) as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr(reserve, "FILE_BYTES", 16)
        yield functools.cache(lambda kind: Recording(kind(), Path(tempfile.mkdtemp(dir=scratch))))


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=() if kind in IN_EVERY_RUN else pytest.mark.thorough) for kind in SCENARIOS],
    ids=lambda kind: kind.__name__,
)
def test_nothing_acknowledged_is_lost_wherever_the_power_is_cut(recording, kind):
    assert recording(kind).images_checked > 3


def sync_sites():
    """Every line of the store that asks for a sync, and SQLite's own. The remote's are tested with its folders."""
    package = Path(sessionstore.__file__).parent
    for file in sorted(set(package.rglob("*.py")) - set(package.glob("remote/*.py"))):
        for function in ast.walk(ast.parse(file.read_text())):
            if isinstance(function, ast.FunctionDef) and function.name not in ("sync", "sync_folder"):
                for node in ast.walk(function):
                    if isinstance(node, ast.Call) and ast.unparse(node.func).removeprefix("disk.") in (
                        "sync",
                        "sync_folder",
                    ):
                        yield f"{file.stem}:{node.lineno}"
    yield from ("sqlite:wal", "sqlite:db", "sqlite:folder")


@pytest.mark.parametrize("site", sorted(set(sync_sites())))
@pytest.mark.thorough
def test_the_cuts_do_harm_when_this_sync_is_taken_out(recording, site):
    using = [recording(kind) for kind in SCENARIOS if site in recording(kind).disk.sync_sites()]
    assert using and all(recorded.images_checked for recorded in using)
    with pytest.raises((AssertionError, sessionstore.StoreError)):
        for recorded in using:
            recorded.check_every_cut(without=site)
