import random

import numpy as np
import pytest

from sessionstore import Geometry, InvalidInput, Store
from sessionstore.formats import export_session, import_session, inspect_file
from sessionstore.store.files import reading
from tests.support.state import (
    GEOMETRY,
    HYBRID,
    RECURRENT,
    checkpoint_of,
    checkpoints_of,
    file_at,
    flip,
    holders,
    ids,
    load,
    payload_bytes,
    positions,
    save,
    state_of,
)

both = pytest.mark.parametrize("geometry", [HYBRID, RECURRENT], ids=["hybrid", "recurrent"])


@both
def test_a_hit_ends_at_the_deepest_checkpoint_before_the_match(store, geometry):
    assert save(store, ids(600), "a", geometry, at=[100, 412]).length == 600
    for tokens, length, matched, reason in [
        (ids(700), 600, 600, "not_stored"),
        (ids(412), 412, 412, "complete"),
        ([*ids(500), 9], 412, 500, "no_checkpoint"),
        (ids(99), 0, 99, "no_checkpoint"),
    ]:
        hit = load(store, tokens, geometry)
        assert (hit.length, hit.matched, hit.reason, store.match(geometry, tokens)) == (
            length,
            matched,
            reason,
            length,
        )
    assert "500 tokens match" in (detail := load(store, ids(500), geometry).detail) and "412" in detail
    assert load(store, ids(600), geometry, start=600).length == 600
    assert load(store, ids(600), geometry, user="bob").matched == 0


def test_a_hit_fits_the_callers_arrays_and_other_geometries_are_as_they_were(store):
    save(store, ids(600), None, HYBRID, at=[100])
    assert load(store, ids(600), HYBRID, into=HYBRID.allocate(300)).length == 100
    save(store, ids(50))
    assert (load(store, ids(30)).matched, load(store, ids(30)).checkpoint) == (30, None)
    assert "checkpointed" not in GEOMETRY.to_json()
    assert Geometry("test", GEOMETRY.planes, checkpointed=True).fingerprint != GEOMETRY.fingerprint


def test_a_checkpoint_is_written_once_and_can_be_added_to_rows_that_are_stored(store):
    save(store, ids(50), "a", HYBRID)
    assert save(store, ids(50), "a", HYBRID).bytes_written == 0
    added = store.save(HYBRID, ids(50), None, checkpoints={20: checkpoint_of(ids(20))})
    assert added.new_tokens == 0 and load(store, ids(30), HYBRID).length == 20
    lacking = store.save(HYBRID, ids(60), None, checkpoints={60: checkpoint_of(ids(60))})
    assert lacking.length == 50 and "offer them" in lacking.detail


@pytest.mark.parametrize(
    ("checkpoints", "cause"),
    [
        ({0: {"a": np.zeros(1)}}, "position"),
        ({6: {"a": np.zeros(1)}}, "position"),
        ({5: {}}, "1 to 8,192"),
        ({5: {"a": [1.0]}}, "NumPy array"),
        ({5: {"a": np.zeros(1, complex)}}, "complex"),
        ({5: {"__checksum__": np.zeros(1)}}, "reserved"),
        ([5], "must map"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_nothing_is_stored(store, checkpoints, cause):
    with pytest.raises(InvalidInput, match=cause):
        store.save(HYBRID, ids(5), state_of(ids(5)), checkpoints=checkpoints)
    with pytest.raises(InvalidInput, match="checkpointed=True"):
        store.save(GEOMETRY, ids(5), state_of(ids(5)), checkpoints={5: checkpoint_of(ids(5))})
    assert store.stats().bytes == 0


@pytest.mark.parametrize("harm", ["flip", "header", "cut", "remove", "swap"])
def test_a_damaged_checkpoint_gives_the_one_before_it_until_a_save_mends_it(store, harm):
    save(store, ids(60), "a", HYBRID, at=[20, 40])
    _, before, last = (store.path / found.path for found in checkpoints_of(store, "a"))
    {
        "flip": lambda: flip(last),
        "header": lambda: flip(last, 200),
        "cut": lambda: last.write_bytes(last.read_bytes()[:-1]),
        "remove": last.unlink,
        "swap": lambda: last.write_bytes(before.read_bytes()),
    }[harm]()
    assert not store.verify().ok
    for _ in range(2):
        hit = load(store, ids(60), HYBRID)
        assert (hit.length, hit.matched, hit.reason) == (40, 60, "damaged")
    assert save(store, ids(60), "a", HYBRID).new_tokens == 0
    assert load(store, ids(60), HYBRID).length == 60 and store.verify().ok


def test_damaged_rows_give_the_checkpoint_before_them(store):
    save(store, ids(600), "a", HYBRID, at=[100, 300])
    flip(file_at(store, "a", 1))
    assert load(store, ids(600), HYBRID).length == 100
    assert store.verify(repair=True).repaired and positions(store) == [100] and store.verify().ok


@both
def test_compaction_and_a_rebuild_from_the_files_alone_keep_them(tmp_path, geometry):
    with Store(tmp_path) as store:
        for length in (10, 20, 300):
            save(store, ids(length), "a", geometry, user="ada")
        store.compact(older_than=0)
        assert positions(store) == [10, 20, 300] and store.stats().bytes == payload_bytes(tmp_path)
    (tmp_path / "catalogue.db").unlink()
    Store.rebuild(tmp_path)
    with Store(tmp_path) as store:
        assert [load(store, ids(end + 1), geometry, user="ada").length for end in (10, 20, 300)] == [
            10,
            20,
            300,
        ]
        assert store.verify().problems == ()


def test_a_shared_checkpoint_serves_everyone_and_a_private_one_only_its_user(store):
    save(store, ids(40), "early", HYBRID, user="ada")
    save(store, ids(30), None, HYBRID, shared=True)
    save(store, ids(25), None, HYBRID, user="bob")
    assert [load(store, ids(35), HYBRID, user=user).length for user in ("ada", "bob", "cy")] == [30, 30, 30]
    assert [load(store, ids(27), HYBRID, user=user).length for user in ("bob", "cy")] == [25, 0]


def test_forks_truncation_handover_and_deletes_take_checkpoints_along(store):
    secret = ids(9, 777_000)
    save(store, ids(30) + secret, "a", HYBRID, at=[10, 30])
    assert store.fork("a", "b", length=25).cached_tokens == 10
    assert store.fork("a", "c", length=32).cached_tokens == 30
    store.delete("a")
    assert holders(store.path, secret) == [] and positions(store) == [10, 30]
    store.hand_over("c", "bob")
    assert load(store, ids(31), HYBRID, user="bob").length == 30 and load(store, ids(31), HYBRID).length == 10
    assert store.truncate("c", 29, user="bob").cached_tokens == 10 and store.verify().ok


def test_rows_past_the_last_checkpoint_are_evicted_first(store):
    save(store, ids(100, 5000), "old", HYBRID)
    store.save(HYBRID, ids(250), state_of(ids(250)), session="new", checkpoints={50: checkpoint_of(ids(50))})
    store.prune(max_bytes=store.stats().bytes - 1)
    assert [store.session(name).cached_tokens for name in ("old", "new")] == [100, 50]
    assert store.stats().tokens == 150


def test_checkpoints_count_towards_limits_and_a_pin_keeps_them(store):
    save(store, ids(40), "pinned", RECURRENT, at=[20])
    store.pin("pinned")
    limit = 3 * store.stats().bytes
    store.limits(max_bytes=limit)
    for length in range(10, 200, 10):
        assert save(store, ids(length, 900), "growing", RECURRENT).length == length
        assert payload_bytes(store.path) <= limit
        store.compact()
    assert positions(store, "pinned") == [20, 40]


@pytest.mark.parametrize("rewrites_replies", [False, True])
def test_a_long_chat_keeps_sixteen_and_an_edit_recomputes_no_more_than_its_distance(store, rewrites_replies):
    chance, length, longest_turn = random.Random(1), 0, 0
    for _ in range(100):
        asked, replied = chance.randint(5, 30), chance.randint(5, 50)
        longest_turn = max(longest_turn, asked + replied)
        reply = ids(replied, 10**6 if rewrites_replies else length + asked)
        save(
            store,
            ids(length + asked) + reply,
            None if rewrites_replies else "a",
            RECURRENT,
            at=[length + asked],
        )
        length += asked + replied
        assert store.stats().checkpoints <= 16
    for edited in range(0, length, 7):
        assert edited - store.match(RECURRENT, ids(edited)) <= max(length - edited, longest_turn), edited


def test_thinning_spares_the_checkpoints_where_paths_branch_and_where_a_shared_prefix_ends(store):
    save(store, ids(3), None, RECURRENT, shared=True)
    save(store, ids(5) + ids(5, 900), "other", RECURRENT, at=[5])
    save(store, ids(4000), "a", RECURRENT, at=range(4, 4000, 10))
    kept = positions(store, "a")
    assert len(kept) == 16 and kept[:2] == [3, 5] and kept[-2:] == [3994, 4000]


@both
def test_an_export_holds_the_checkpoints(store, tmp_path, geometry):
    save(store, ids(600), "a", geometry, at=[1, 300])
    path = export_session(store, "a", tmp_path / "a.safetensors").path
    assert inspect_file(path).fields["checkpoints"] == "1, 300, 600"
    with Store(tmp_path / "other") as other:
        assert import_session(other, path).cached_tokens == 600
        assert [load(other, ids(end), geometry).length for end in (299, 599, 600)] == [1, 300, 600]
        flip(tmp_path / "a.safetensors")
        with pytest.raises(InvalidInput, match="checksum"):
            import_session(other, path, session="b")
    with pytest.raises(InvalidInput, match="checkpoints"):
        export_session(store, "a", tmp_path / "a.kv")


@pytest.mark.parametrize("pin_first", [False, True])
def test_a_pin_holds_a_shared_checkpoint_beside_the_users_own_rows(store, pin_first):
    ids = [1] * 300
    save(store, [*ids, 2], None, HYBRID, [100], user="ada")
    save(store, ids, None, HYBRID, shared=True)
    save(store, ids[:100] if pin_first else ids, "trip", HYBRID, user="ada")
    store.pin("trip", user="ada")
    if pin_first:
        save(store, ids, "trip", HYBRID, user="ada")
    store.limits(max_bytes=1)
    assert store.match(HYBRID, ids, user="ada") == 300
    store.delete("trip", user="ada")
    assert store.stats().bytes == 0


def test_a_save_that_fills_another_path_keeps_its_own_last_checkpoint(store):
    save(store, ids(400), None, RECURRENT, at=range(250, 400, 10))
    branch = ids(200) + ids(6, 900)
    assert save(store, branch, None, RECURRENT, at=[200]).length == len(branch)


def test_two_compactions_at_once_take_no_checkpoint_for_damaged(store, monkeypatch, caplog):
    zeros = {"sum": np.zeros(20_000, np.float32)}
    store.save(HYBRID, ids(20), HYBRID.allocate(20), checkpoints={20: zeros})
    read = reading.read_checkpoint

    def after_the_other(*arguments):
        monkeypatch.setattr(reading, "read_checkpoint", read)
        store.compact(older_than=0)
        return read(*arguments)

    monkeypatch.setattr(reading, "read_checkpoint", after_the_other)
    store.compact(older_than=0)
    assert store.load(HYBRID, ids(20)).length == 20 and not caplog.records
