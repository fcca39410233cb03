"""Fail call 1, 2, 3… of each operation in turn."""

import errno
import gc
import itertools
import os
import shutil

import psutil
import pytest

from sessionstore import Store, StoreError, StoreFull
from sessionstore.store.files import disk
from tests.faults.seam import Observer, observed
from tests.support.state import GEOMETRY, HYBRID, holders, ids, load, payload_bytes, said, save

OPERATIONS = {
    "save": lambda store, geometry: save(
        store, ids(20) + ids(260, 500), "new", geometry, messages=said("new")
    ),
    "load": lambda store, geometry: load(store, ids(20), geometry),
    "delete": lambda store, _: store.delete("doomed"),
    "prune": lambda store, _: store.prune(keep=1),
    "compact": lambda store, _: store.compact(older_than=0),
    "backup": lambda store, _: store.backup(store.path.with_name("backup.db"), overwrite=True),
}


class FailingOnce(Observer):
    def __init__(self, fault):
        self.fault, self.countdown, self.failed, self.synced_again = fault, None, None, False

    def before(self, call):
        if (
            self.failed
            and self.failed[:2] == call[:2] == ("sync", call.path)
            and call.path.suffix == ".safetensors"
        ):
            self.synced_again = True
        applies = (
            call.kind in ("read", "write")
            if self.fault == "short"
            else self.fault == "EIO" or call.kind != "read"
        )
        if self.countdown is None or not applies:
            return False
        self.countdown -= 1
        if self.countdown != 0:
            return False
        self.failed = call
        if self.fault == "short":
            return True
        raise OSError(getattr(errno, self.fault), os.strerror(getattr(errno, self.fault)))


@pytest.mark.parametrize(
    "fault", ["ENOSPC", *(pytest.param(fault, marks=pytest.mark.thorough) for fault in ("EIO", "short"))]
)
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    "geometry", [GEOMETRY, pytest.param(HYBRID, marks=pytest.mark.thorough)], ids=["rows", "hybrid"]
)
def test_a_failed_call_is_explained_loses_nothing_and_leaks_nothing(tmp_path, geometry, operation, fault):
    with Store(tmp_path / "start") as store:
        save(store, ids(15) + ids(9, 777_000), "doomed", geometry, messages=said("a secret"))
        save(store, ids(18), "kept", geometry)
        save(store, ids(20), "kept", geometry, messages=said("kept"))
    gc.collect()  # Earlier tests may have left models that hold files.
    descriptors = psutil.Process().num_fds()
    for number in itertools.count(1):
        root = shutil.copytree(tmp_path / "start", tmp_path / "trial")
        with observed(FailingOnce(fault)) as failing, Store(root) as store:
            failing.countdown = number
            try:
                OPERATIONS[operation](store, geometry)
                assert not (
                    operation == "save"
                    and failing.failed
                    and failing.failed.kind == "sync"
                    and fault != "short"
                )
            except StoreError as error:
                assert fault != "short" and isinstance(error, StoreFull) == (fault == "ENOSPC")
                assert ("full" if fault == "ENOSPC" else "Input/output error") in str(error)
            failing.countdown = None
            assert not failing.synced_again and store.session("kept").messages == said("kept")
            # A trim that cannot be written drops rows rather than keep deleted ids.
            assert load(store, ids(20), geometry).length == 20 or operation == "delete"

            if operation != "delete" or len(store.sessions()) == 2:
                OPERATIONS[operation](store, geometry)
            assert (
                save(store, ids(21), "kept", geometry).length == load(store, ids(21), geometry).length == 21
            )
            assert store.verify().ok and store.stats().bytes == payload_bytes(root), failing.failed
            assert operation != "delete" or holders(root, "a secret") == holders(root, ids(9, 777_000)) == []
        assert psutil.Process().num_fds() == descriptors and not list(tmp_path.glob(".*"))
        shutil.rmtree(root)
        if not failing.failed:
            break
    assert number > 1


class SmallDisk(Observer):
    def __init__(self, root, size):
        self.root, self.size = root, size

    def free(self):
        files = (f"{folder}/{name}" for folder, _, names in os.walk(self.root) for name in names)
        return self.size - sum(map(os.path.getsize, files))

    def before(self, call):
        growth = call.kind == "write" and call.argument[0] + len(call.argument[1]) - call.path.stat().st_size
        if growth > 0 and growth > self.free():
            raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    "relief", [lambda store: store.prune(keep=1), lambda store: store.delete("s0")], ids=["prune", "rm"]
)
def test_prune_and_rm_work_after_the_store_and_then_another_program_filled_the_disk(
    tmp_path, monkeypatch, relief
):
    small = SmallDisk(tmp_path, 4 * 2**20)
    monkeypatch.setattr(disk, "space", lambda _: (small.free(), small.size))
    with observed(small):
        with Store(tmp_path) as store, pytest.raises(StoreFull, match="nearly full"):
            for number in range(100):
                save(store, ids(1000, 1000 * number), f"s{number}")
                store.pin(f"s{number}")
        with Store(tmp_path) as store:
            for session in store.sessions():
                store.unpin(session.name)
        (tmp_path / "another program's").write_bytes(bytes(small.free()))
        with Store(tmp_path) as store:
            assert relief(store).bytes_freed > 100_000 and store.verify().ok
