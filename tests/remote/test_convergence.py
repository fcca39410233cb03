"""Three boards live through all that people and bad luck do to them. Then nothing is lost, and nothing is left."""

import itertools
import subprocess
import sys

import pytest

from sessionstore.remote import log
from tests.remote.conftest import only_folder, sync, texts
from tests.remote.household import Household
from tests.support.state import ids, load, said, save

thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    ("remote", "seed"),
    [
        ("folder", 1),
        *(pytest.param("folder", seed, marks=thorough) for seed in (*range(2, 10), 61)),
        *(pytest.param("s3", seed, marks=thorough) for seed in (10, 11)),
    ],
    indirect=["remote"],
)
def test_nothing_that_was_said_is_lost_and_nothing_that_was_deleted_is_left(
    remote, tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(log, "MOST_ENTRIES", 8)
    with Household(remote, tmp_path, monkeypatch, seed) as home:
        checked = home.live(75) + home.live(75)
    assert checked["kept"] and checked["erased"]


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
        assert len(remote.names("state")) == len(remote.names("transcripts")) == step + 1
        if status != -9:
            break
    assert status == 0 and step > 10
