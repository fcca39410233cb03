"""A store on a disk that is full or read-only, or whose files are taken away while it is open."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest

from sessionstore import Store, StoreError, StoreFull, disk
from sessionstore.formats import export_session
from tests.faults.seam import observed
from tests.faults.test_io_errors import SmallDisk
from tests.faults.test_versions import FIXTURES
from tests.support.accounts import as_another_account
from tests.support.state import ids, load, said, save, snapshot


@contextlib.contextmanager
def small_disk(root, monkeypatch):
    small = SmallDisk(root, 6 * 2**20)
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


@pytest.mark.parametrize("kind", ["closed", "killed", "killed, without the index of its log", "released"])
def test_a_read_only_store_can_be_read_exported_backed_up_and_verified(store, kind):
    save(store, ids(40), "trip", user="ada", messages=said("héllo", "b"))
    if kind == "closed":
        store.close()
    with tempfile.TemporaryDirectory() as folder:
        root = shutil.copytree(
            FIXTURES / "format-1" if kind == "released" else store.path, Path(folder) / "store"
        )
        if "without" in kind:
            (root / "catalogue.db-shm").unlink()
        for path in (root, *root.rglob("*")):
            path.chmod(0o555)
        Path(folder).chmod(0o777)
        before = snapshot(root)

        def use():
            with Store(root) as opened:
                assert opened.session("trip", user="ada").messages == said("héllo", "b")
                assert load(opened, ids(40), user="ada").length == 40 and opened.verify().ok
                assert export_session(opened, "trip", Path(folder) / "trip", user="ada").cached_tokens == 40
                assert opened.backup(Path(folder) / "backup") == len(opened.sessions())
                with pytest.raises(StoreError, match="permissions"):
                    opened.delete("trip", user="ada")

        as_another_account(use)
        assert snapshot(root) == before


def test_a_removed_log_costs_no_turn(store, tmp_path):
    save(store, ids(10), "one")
    (store.path / "catalogue.db-wal").unlink()
    save(store, ids(20), "two")
    with Store(shutil.copytree(store.path, tmp_path / "as after a kill")) as copy:
        assert [session.name for session in copy.sessions()] == ["two", "one"]
