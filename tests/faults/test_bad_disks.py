"""A store on a disk that is full or read-only, or whose files are taken away while it is open."""

import contextlib
import shutil

import pytest

from sessionstore import Geometry, Store, StoreError, StoreFull
from sessionstore.formats import export_session
from sessionstore.store.files import disk
from tests.faults.seam import observed
from tests.faults.test_io_errors import SmallDisk
from tests.faults.test_versions import FIXTURES
from tests.support.accounts import bound_by_permissions
from tests.support.state import ids, load, said, save, snapshot

NARROW = Geometry.gqa(model="narrow", layers=1, kv_heads=1, head_dim=2)
WIDE = Geometry.gqa(model="wide", layers=1, kv_heads=1, head_dim=256)


@contextlib.contextmanager
def small_disk(root, monkeypatch, size=6 * 2**20):
    small = SmallDisk(root, size)
    monkeypatch.setattr(disk, "space", lambda _: (small.free(), small.size))
    with observed(small):
        yield lambda: (root / f"filler {small.free()}").write_bytes(bytes(small.free()))


def test_on_a_disk_smaller_than_the_limit_a_save_evicts(tmp_path, monkeypatch):
    with small_disk(tmp_path, monkeypatch), Store(tmp_path) as store:
        for number in range(40):
            assert save(store, ids(1000, 1000 * number), str(number)).length == 1000
        kept = [session.cached_tokens for session in store.sessions()]
        assert kept == sorted(kept, reverse=True) and kept[4] == 1000 and store.stats().evictions["disk_full"]
        with pytest.raises(StoreFull, match="nearly full"):
            save(store, ids(50_000, 10**6), "too large")
        assert [session.cached_tokens for session in store.sessions()] == kept


def test_looking_at_a_full_disk_leaves_the_reserve_for_removing(tmp_path, monkeypatch):
    with small_disk(tmp_path, monkeypatch) as fill:
        with Store(tmp_path) as store:
            for number in range(8):
                save(store, ids(1000, 1000 * number), str(number))
        for remove in (lambda store: store.prune(keep=6), lambda store: store.delete("7")):
            fill()
            with Store(tmp_path, create=False) as store:
                assert len(store.sessions()) == 8 and load(store, ids(1000, 7000)).length == 1000
            fill()
            with Store(tmp_path, create=False) as store:
                assert remove(store).bytes_freed > 100_000


@pytest.mark.thorough
@pytest.mark.parametrize(
    "erase", [lambda store: store.delete("long", user="ada"), lambda store: store.delete_user("ada")]
)
def test_an_erasure_that_outgrows_the_reserve_evicts_the_oldest_state(tmp_path, monkeypatch, erase):
    with Store(tmp_path) as store:
        for number in range(12):
            save(store, ids(256, 256 * number), str(number), WIDE)
        texts = (" ".join(f"{number}x{word}" for word in range(1000)) for number in range(120))
        save(store, ids(10, 10**6), "long", user="ada", messages=said(*texts))
    with small_disk(tmp_path, monkeypatch, 2**25) as fill:
        fill()
        with Store(tmp_path) as store:
            erase(store)
            kept = [session.cached_tokens for session in store.sessions()]
            assert len(kept) == 12 and kept[0] == 256 and kept[-1] == 0 and store.verify().ok


@pytest.mark.thorough
def test_pruning_many_long_sessions_fits_the_reserve(tmp_path, monkeypatch):
    with Store(tmp_path) as store:
        for number in range(20):
            save(store, ids(20_000, 20_000 * number), str(number), NARROW)
    with small_disk(tmp_path, monkeypatch, 2**25) as fill:
        fill()
        with Store(tmp_path) as store:
            assert store.prune(keep=1).tokens == 19 * 20_000


@pytest.mark.parametrize("kind", ["closed", "killed", "killed, without the index of its log", "released"])
def test_a_read_only_store_can_be_read_exported_backed_up_and_verified(store, kind, tmp_path_factory):
    save(store, ids(40), "trip", user="ada", messages=said("héllo", "b"))
    if kind == "closed":
        store.close()
    folder = tmp_path_factory.mktemp("read-only")
    root = shutil.copytree(FIXTURES / "format-1" if kind == "released" else store.path, folder / "store")
    if "without" in kind:
        (root / "catalogue.db-shm").unlink()
    for path in (root, *root.rglob("*")):
        path.chmod(0o555)
    before = snapshot(root)
    with bound_by_permissions(), Store(root) as opened:
        assert opened.session("trip", user="ada").messages == said("héllo", "b")
        assert load(opened, ids(40), user="ada").length == 40 and opened.verify().ok
        assert export_session(opened, "trip", folder / "trip", user="ada").cached_tokens == 40
        assert opened.backup(folder / "backup") == len(opened.sessions())
        with pytest.raises(StoreError, match="permissions"):
            opened.delete("trip", user="ada")
    assert snapshot(root) == before


def test_a_removed_log_costs_no_turn(store, tmp_path):
    save(store, ids(10), "one")
    (store.path / "catalogue.db-wal").unlink()
    save(store, ids(20), "two")
    with Store(shutil.copytree(store.path, tmp_path / "as after a kill")) as copy:
        assert [session.name for session in copy.sessions()] == ["two", "one"]
