import time

import pytest

from sessionstore import UNLIMITED, Store
from tests.support.state import GEOMETRY, HYBRID, ids, load, said, save


@pytest.mark.parametrize("geometry", [GEOMETRY, HYBRID], ids=["rows", "hybrid"])
def test_a_spent_budget_keeps_transcripts_and_no_state_until_the_next_day(store, monkeypatch, geometry):
    assert store.limits().max_daily_write_bytes is None
    budget = 2 * save(store, ids(100), "a", geometry).bytes_written
    store.limits(max_daily_write_bytes=budget)
    assert not store.stats().write_budget_spent
    cut = save(store, ids(900), "a", geometry, at=[150], messages=said("long"))
    assert 150 <= cut.length < 900 and "write budget" in cut.detail

    with Store(store.path) as restarted:
        assert save(restarted, ids(3, 5000), "b", geometry, messages=said("kept")).bytes_written == 0
        stats = restarted.stats()
    assert stats.write_budget_spent and stats.bytes_written_today == stats.bytes <= budget
    assert (
        store.session("b").messages == said("kept") and load(store, ids(900), geometry).length == cut.length
    )

    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert (store.stats().write_budget_spent, store.stats().bytes_written_today) == (False, 0)
    assert save(store, ids(3, 5000), "b", geometry).length == 3


@pytest.mark.parametrize("raised", [10**6, UNLIMITED])
def test_raising_the_budget_lets_state_in_again_and_a_delete_is_never_held_back(store, raised):
    save(store, ids(50), "a")
    store.fork("a", "b", length=20)
    store.limits(max_daily_write_bytes=1)
    assert save(store, ids(5, 900)).length == 0
    assert store.delete("a").tokens == 30 and load(store, ids(50)).length == 20
    store.limits(max_daily_write_bytes=raised)
    assert save(store, ids(5, 900)).length == 5
