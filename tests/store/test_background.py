"""Saves that the caller does not wait for."""

import contextlib
import subprocess
import sys
import threading

import pytest

from sessionstore import SessionConflict, SessionNotFound, Store, StoreError
from sessionstore.store import background
from sessionstore.store.files import disk
from tests.support.state import GEOMETRY, contents, holders, ids, load, said, save, state_of


@pytest.fixture
def stalled(monkeypatch):
    """No sync of a save in the background ends before this event is set."""
    released, sync = threading.Event(), disk.sync

    def slow(descriptor):
        assert not threading.current_thread().name.startswith("sessionstore-save") or released.wait(30)
        sync(descriptor)

    monkeypatch.setattr(disk, "sync", slow)
    yield released
    released.set()


def later(store, tokens, **options):
    return store.save_in_background(GEOMETRY, tokens, state_of(tokens), **options)


def soon(event):
    threading.Timer(0.05, event.set).start()


def test_all_but_the_offered_rows_may_change_at_once(store, stalled):
    tokens, messages, metadata = ids(40), said("first"), {"mood": ["calm"]}
    save(
        store, ids(3), user="bob"
    )  # The first save of a process holds up any other while it syncs its marker.
    state = {name: [rows[:20], rows[20:]] for name, rows in state_of(tokens).items()}
    saving = store.save_in_background(
        GEOMETRY, tokens, state, stop=30, session="a", messages=messages, metadata=metadata
    )
    state["k.0"][1][10:] = 0
    for changed in (tokens, messages[0], metadata["mood"], state["v.0"], state):
        changed.clear()
    assert not saving.done() and load(store, ids(40)).length == 0 == len(store.sessions())
    assert store.begin_turn("another").session is None and save(store, ids(5), user="bob").length == 5
    stalled.set()
    assert saving.result().length == 30
    with Store(store.path) as other:
        assert load(other, ids(40)).length == 30
        assert (contents(other, "a"), other.session("a").metadata) == (["first"], {"mood": ["calm"]})


def test_a_later_save_or_turn_comes_after(store, stalled):
    for length in (10, 20):
        later(store, ids(length), session="a")
    soon(stalled)
    assert store.begin_turn("a").session.length == 20
    stalled.clear()
    later(store, ids(30), session="a")
    soon(stalled)
    save(store, ids(40), "a")
    store.close()
    with Store(store.path) as other:
        assert other.session("a").length == 40


@pytest.mark.parametrize(
    "erase", [lambda store: store.delete("a"), lambda store: store.delete_user("default")]
)
def test_a_later_delete_is_not_undone(store, stalled, erase):
    save(store, ids(10), "a")
    saving = later(store, ids(50, 70_000), session="a", messages=said("a secret"))
    soon(stalled)
    erase(store)
    assert saving.done() and holders(store.path, "a secret") == holders(store.path, ids(20, 70_000)) == []
    with pytest.raises(SessionNotFound):
        store.session("a")


def test_a_failure_is_in_the_future_and_in_the_log_and_stops_no_other(store, caplog):
    refused, kept = later(store, ids(5), session="a", if_revision=3), later(store, ids(9))
    assert kept.result().length == 9 and isinstance(refused.exception(), SessionConflict)
    assert "in the background has failed" in caplog.text
    store.close()
    with pytest.raises(StoreError, match="closed"):
        later(store, ids(5))


def test_a_caller_far_ahead_of_the_disk_waits_and_a_callback_may_use_the_store(store, stalled, monkeypatch):
    monkeypatch.setattr(background, "MAX_WAITING", 2)
    first, _ = later(store, ids(1)), later(store, ids(2))
    first.add_done_callback(lambda _: (save(store, ids(7), "from a callback"), later(store, ids(8))))
    soon(stalled)
    last = later(store, ids(3))
    assert stalled.is_set() and last.result() and store.session("from a callback").length == 7


def test_a_program_that_ends_without_closing_loses_nothing(tmp_path):
    program = """import sys
from sessionstore import Geometry, Store
geometry, store = Geometry.gqa("m", layers=2, kv_heads=8, head_dim=64), Store(sys.argv[1])
for first in range(3):
    store.save_in_background(geometry, range(first, first + 1000), geometry.allocate(1000))"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    with contextlib.closing(Store(tmp_path)) as store:
        assert store.stats().tokens == 3000 and store.verify().ok


@pytest.mark.parametrize("call", ["prune", "delete", "close"])
def test_a_call_comes_after_the_saves_before_it_also_in_a_callback(store, stalled, call):
    calls = {
        "prune": lambda: store.prune(max_bytes=0),
        "delete": lambda: store.delete("a"),
        "close": store.close,
    }
    first, *_ = (later(store, ids(length), session="a") for length in range(1, 6))
    has_ended = threading.Event()
    first.add_done_callback(lambda _: (calls[call](), has_ended.set()))
    stalled.set()
    assert has_ended.wait(30)
    with Store(store.path) as other:
        found = [(each.length, each.cached_tokens) for each in other.sessions()]
    assert found == {"prune": [(5, 0)], "delete": [], "close": [(5, 5)]}[call]
