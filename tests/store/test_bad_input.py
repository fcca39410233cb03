import os
import sqlite3

import numpy as np
import pytest

from sessionstore import InvalidInput, SessionNotFound, Store, StoreError
from sessionstore.common import units
from sessionstore.store.files import disk
from tests.support.accounts import bound_by_permissions
from tests.support.state import GEOMETRY, ids, load, save, snapshot, state_of

GOOD = state_of(ids(3))


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": [0, -1, 2]}, "position 1"),
        ({"tokens": [0, 1, 2.5]}, "whole number"),
        ({"tokens": [0, 1, 2**31]}, "2,147,483,647"),
        ({"tokens": [0, 1, 2**70]}, "position 2"),
        ({"tokens": np.array([[0, 1, 2]])}, "flat"),
        ({"tokens": "abc"}, "sequence of ids"),
        ({"tokens": range(2**25)}, "limit"),
        ({"tokens": ids(4)}, "3 rows"),
        ({"state": {"k.0": GOOD["k.0"]}}, "lacks plane 'v.0'"),
        ({"state": GOOD | {"k.9": GOOD["k.0"]}}, "k.9"),
        ({"state": GOOD | {"k.0": np.zeros((3, 4, 2), np.float32)}}, "shape"),
        ({"state": GOOD | {"k.0": GOOD["k.0"].astype(np.float64)}}, "float32"),
        ({"state": GOOD | {"k.0": GOOD["k.0"].astype(">f4")}}, "dtype"),
        ({"state": GOOD | {"k.0": GOOD["k.0"].tolist()}}, "NumPy"),
        ({"session": ""}, "1 to 256"),
        ({"session": "x" * 257}, "1 to 256"),
        ({"session": "a\x1b[2J"}, "U\\+001B"),
        ({"user": ""}, "user"),
        ({"user": "\ud800"}, "printable"),
        ({"stop": 4}, "stop"),
        ({"start": -1}, "start"),
        ({"messages": ["hi"]}, "message 0"),
        ({"messages": [{"role": "user", "content": b"x"}]}, "JSON"),
        ({"messages": [{"role": "user", "content": "x", "end": 4}]}, "end of message 0"),
        ({"messages": [{"role": "user", "content": nested(5000)}]}, "nested"),
        ({"metadata": {"a": float("nan")}}, "JSON"),
        ({"metadata": {"a": "x" * 2**21}}, "limit"),
        ({"session": None, "metadata": {}}, "belong to a session"),
        ({"geometry": "test"}, "Geometry"),
    ],
)
def test_a_bad_save_names_its_cause_and_changes_nothing(store, change, cause):
    save(store, ids(2), "s")
    before = snapshot(store.path)
    with pytest.raises(InvalidInput, match=cause):
        store.save(**{"geometry": GEOMETRY, "tokens": ids(3), "state": GOOD, "session": "s"} | change)
    assert snapshot(store.path) == before


def test_a_read_only_target_is_refused(store):
    into = GEOMETRY.allocate(3)
    into["v.1"].flags.writeable = False
    with pytest.raises(InvalidInput, match="read-only"):
        store.load(GEOMETRY, ids(3), into=into)


def test_an_unknown_session_is_named(store):
    for call, *rest in [
        (store.session,),
        (store.delete,),
        (store.pin,),
        (store.truncate, 0),
        (store.fork, "x"),
    ]:
        with pytest.raises(SessionNotFound, match="'nope'"):
            call("nope", *rest)


def test_a_path_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(StoreError, match="is a file"):
        Store(tmp_path / "file")
    with pytest.raises(StoreError, match="Not a directory"):
        Store(tmp_path / "file" / "below")
    assert (tmp_path / "file").read_text() == "mine"


def test_an_unwritable_folder_is_refused(tmp_path):
    tmp_path.chmod(0o555)
    with bound_by_permissions(), pytest.raises(StoreError, match=r"Permission denied.*permissions"):
        Store(tmp_path / "store")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_someone_elses_database_is_refused_untouched(tmp_path, journal):
    db = sqlite3.connect(tmp_path / "catalogue.db")
    db.executescript(f"PRAGMA journal_mode = {journal}; CREATE TABLE books (title)")
    db.close()
    before = snapshot(tmp_path)
    for use in (Store, Store.rebuild):
        with pytest.raises(StoreError, match="another program's database"):
            use(tmp_path)
        assert snapshot(tmp_path) == before


def test_a_closed_or_inherited_store_says_so(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 1)
        with pytest.raises(StoreError, match="fork"):
            store.stats()
    store.close()
    with pytest.raises(StoreError, match="closed"):
        save(store, ids(3))


def test_sizes_ages_and_counts_are_read_as_people_type_them():
    sizes = {
        "2G": 2**31,
        "2 gb": 2 * 10**9,
        " 1.5GiB ": 3 * 2**29,
        "1,000": 1000,
        "512 bytes": 512,
        ".5m": 2**19,
    }
    ages = {"7d": 604800, "12 hours": 43200, "1H 30min": 5400, "0": 0, "1.5 Days": 129600}
    for parse, cases in (
        (units.parse_size, sizes),
        (units.parse_age, ages),
        (units.parse_count, {"8K": 8192, "8,192": 8192}),
    ):
        assert {text: parse(text) for text in cases} == cases
        for text in ("", "-1", "1,5G", "nan", "2 parsecs", "1e400", "9" * 5000):
            with pytest.raises(InvalidInput):
                parse(text)


@pytest.mark.parametrize("offset", [0, 1, 29])
def test_arrays_that_overlap_are_refused_and_no_file_is_blamed(store, offset):
    save(store, ids(30), shared=True)
    memory = np.zeros((60, 2, 4), np.float32)
    into = GEOMETRY.allocate(30) | {"k.0": memory[:30], "v.1": memory[offset:][:30]}
    with pytest.raises(InvalidInput, match="share memory"):
        store.load(GEOMETRY, ids(30), into=into)
    interleaved = np.zeros((30, 4, 2, 4), np.float32)
    into = {plane.name: interleaved[:, at] for at, plane in enumerate(GEOMETRY.planes)}
    assert load(store, ids(30), into=into).length == 30


def test_arrays_that_change_during_a_load_get_no_file_blamed(store, monkeypatch):
    save(store, ids(30), shared=True)
    into, read = GEOMETRY.allocate(30), disk.read
    with monkeypatch.context() as patch, pytest.raises(InvalidInput, match="were changed"):
        patch.setattr(disk, "read", lambda *arguments: (read(*arguments), into["k.0"].fill(0))[0])
        store.load(GEOMETRY, ids(30), into=into)
    assert load(store, ids(30)).length == 30


def test_a_stored_message_is_checked_again_against_fewer_ids(store):
    messages = [{"role": "user", "content": "a", "end": 90}]
    save(store, ids(100), "s", messages=messages)
    with pytest.raises(InvalidInput, match="end of message 0"):
        save(store, ids(10), "s", messages=messages)
    assert store.session("s").length == 100
