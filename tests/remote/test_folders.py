"""A folder as the remote: power cuts, killed writers, and mounts that go away or hang."""

import contextlib
import errno
import os
import subprocess
import sys
import threading

import pytest

from sessionstore import RemoteError
from sessionstore.remote import bucket, vault
from sessionstore.remote.bucket import Bucket, each, outcome
from sessionstore.remote.cipher import Key
from sessionstore.store.files import disk
from tests.faults.seam import observed
from tests.faults.volatile_disk import VolatileDisk
from tests.support.accounts import NOBODY


@pytest.fixture
def root(tmp_path):
    (tmp_path / "remote").mkdir()
    return tmp_path / "remote"


@pytest.fixture
def opened(root):
    with contextlib.closing(Bucket(root.as_uri())) as folder:
        yield folder


def files(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


def test_objects_come_back(opened, root, monkeypatch):
    data, sizes = os.urandom(300_000), []
    outcome(opened.put("state/a", data))
    outcome(opened.put("state/a", b"second", only_if_absent=True))
    assert outcome(opened.get("state/a", sizes.append)) == data and sum(sizes) == len(data)
    assert opened.listing("state") == opened.listing("") == [("state/a", (root / "state/a").stat().st_mtime)]
    assert opened.listing("log") == [] and outcome(opened.get("log/a")) is None
    monkeypatch.setattr(bucket, "MAX_OBJECT_BYTES", 10)
    assert outcome(opened.get("state/a")) == b""


def test_a_power_cut_keeps_what_has_returned_and_tears_nothing(opened, root):
    old, new = b"old" * 1000, b"new" * 2000
    with observed(VolatileDisk(root)) as volatile:
        ends = [(volatile.start, None)]
        for data in (old, new, None):
            outcome(opened.put("state/a", data) if data else opened.delete("state/a"))
            ends.append((len(volatile.log), data))
        outcome(opened.delete("state/a"))
    assert len(volatile.log) == ends[-1][0], "nothing is synced when nothing was there"

    def holds(without=None):
        for cut in range(volatile.start, len(volatile.log) + 1):
            returned = [data for end, data in ends if end <= cut][-1]
            under_way = next(data for end, data in ends if end >= cut)
            for image in volatile.images(cut, without=without):
                yield {str(path): data for path, data in image}.get("state/a") in (returned, under_way)

    assert all(holds()) and not any(all(holds(site)) for site in volatile.sync_sites())


def test_a_new_key_survives_a_power_cut(root):
    with observed(VolatileDisk(root)) as volatile:
        Key.make(root / "key")

    def images(without=None):
        return set(volatile.images(len(volatile.log), without=without))

    assert [[data for _, data in image] for image in images()] == [[(root / "key").read_bytes()]]
    assert [len(images(site)) > 1 for site in volatile.sync_sites()] == [True, True]


def test_it_needs_no_links_and_no_owners(opened, root, monkeypatch):
    """As on exFAT, or for root on NFS."""

    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    if os.geteuid() == 0:
        os.chown(root, NOBODY, NOBODY)
    for call in ("link", "symlink", "chown", "chmod"):
        monkeypatch.setattr(os, call, refuse)
    outcome(opened.put("state/a", b"a", only_if_absent=True))
    assert files(root) == ["state/a"]


def test_the_umask_decides_who_else_may_use_it(opened, root):
    before = os.umask(0o002)
    try:
        outcome(opened.put("state/a", b"a"))
    finally:
        os.umask(before)
    assert [(root / name).stat().st_mode & 0o777 for name in ("state", "state/a")] == [0o775, 0o664]


@pytest.mark.parametrize("leaves_folder", [False, True])
def test_an_unmounted_root_fails_and_is_not_filled(opened, root, leaves_folder):
    outcome(opened.put("state/a", b"a"))
    assert outcome(opened.get("state/a")) == b"a"
    away = root.rename(root.with_name("away"))
    if leaves_folder:
        root.mkdir()
    for call in (opened.get, opened.delete, lambda name: opened.put(name, b"b")):
        with pytest.raises(RemoteError):
            outcome(call("state/a"))
    with pytest.raises(RemoteError):
        opened.listing("state")
    assert os.listdir(root) == [] if leaves_folder else not root.exists()
    away.rename(root)
    assert outcome(opened.get("state/a")) == b"a"


STUCK_IN_A_PUT = """
import sys, threading
from sessionstore.store.files import disk
from sessionstore.remote.bucket import Bucket
stuck = threading.Event()
disk.sync = lambda _: (stuck.set(), threading.Event().wait())
opened = Bucket(sys.argv[1])
opened.put("sessionstore", b"a")
stuck.wait()
opened.close()
"""


def test_a_put_that_hangs_holds_up_no_exit_and_its_file_is_swept(opened, root):
    done = subprocess.run(
        [sys.executable, "-c", STUCK_IN_A_PUT, root.as_uri()], capture_output=True, timeout=300
    )
    assert (done.returncode, done.stderr) == (0, b"")
    (staged,) = root.iterdir()
    assert opened.listing("") == []
    opened.sweep(staged.stat().st_mtime + 1)
    assert files(root) == []


def test_a_put_that_was_given_up_holds_up_no_other_and_never_appears(opened, root, monkeypatch):
    stuck, mounted, threads = threading.Event(), threading.Event(), []

    def hang(_):
        threads.append(threading.current_thread())
        stuck.set()
        mounted.wait()

    with monkeypatch.context() as patch:
        patch.setattr(disk, "sync", hang)
        call = opened.put("late", b"a")
        stuck.wait()
    each(lambda name: opened.put(name, b"b"), [f"log/{number}" for number in range(40)])
    opened.close()
    with pytest.raises(RemoteError, match="closed"):
        outcome(call)
    mounted.set()
    threads[0].join()
    assert os.listdir(root) == ["log"] and len(files(root)) == 40


def test_a_sweep_takes_only_our_old_staged_files(opened, root):
    folders = (vault.LOG, vault.SNAPSHOTS, vault.TRANSCRIPTS, vault.STATE)
    going = [f"{vault.MARKER}#1", *(f"{folder}/a#1" for folder in folders)]
    staying = ["music/track#1", vault.MARKER, "state/a", "state/new#1", "track#1"]
    for name in going + staying:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
        os.utime(root / name, (0, 3000 if "new" in name else 1000))
    opened.sweep(2000)
    assert files(root) == staying
