import logging
import time

import pytest

from sessionstore import UNLIMITED, Geometry, Store, StoreFull, Transcripts
from tests.support.state import GEOMETRY, ids, load, payload_bytes, said, save

ENTRY = 16_000  # a little more than the file of a 100-token entry


def entry(number, length=100):
    return ids(length, 10_000 * (number + 1))


def cached(store):
    return {session.name: session.cached_tokens for session in store.sessions() if session.cached_tokens}


def test_a_new_store_has_4_gib_and_limits_are_kept_for_every_process(tmp_path):
    with Store(tmp_path) as first, Store(tmp_path, max_sessions=8) as second:
        assert (first.limits().max_bytes, first.limits().max_sessions, first.limits().max_tokens) == (
            2**32,
            8,
            None,
        )
        second.limits(max_bytes=UNLIMITED)
        assert (first.limits().max_bytes, first.limits().max_sessions) == (None, 8)


@pytest.mark.parametrize("clock", [None, 0.0, 4e9], ids=["steady", "1970", "years ahead"])
def test_the_least_recently_used_goes_and_a_load_counts_as_use(store, monkeypatch, caplog, clock):
    store.limits(max_bytes=3 * ENTRY)
    for number, name in enumerate("abc"):
        with monkeypatch.context() as patch:
            if clock is not None and name == ("b" if clock else "c"):
                patch.setattr(time, "time", lambda: clock)
            save(store, entry(number), name)
    load(store, entry(0))
    store.match(GEOMETRY, entry(1))  # no use
    with caplog.at_level(logging.INFO):
        save(store, entry(3), "d")
    assert set(cached(store)) == {"a", "c", "d"}
    assert "max_bytes" in caplog.text and store.stats().evictions == {"max_bytes": 1}


def test_the_real_folder_keeps_the_limit_across_models_and_restarts(tmp_path):
    for number in range(12):
        with Store(tmp_path, max_bytes=5 * ENTRY) as store:
            geometry = Geometry.gqa(model=f"model {number % 3}", layers=2, kv_heads=2, head_dim=4)
            assert save(store, entry(number), geometry=geometry).length == 100
            assert payload_bytes(tmp_path) == store.stats().bytes <= 5 * ENTRY


def test_a_session_larger_than_the_limit_keeps_the_prefix_that_fits(store):
    store.limits(max_bytes=50_000)
    saved = save(store, ids(2000), "long")
    assert 340 < saved.length < 380 and "sessionstore limits" in saved.detail
    assert load(store, ids(2000)).length == saved.length and payload_bytes(store.path) <= 50_000
    assert store.session("long").tokens == ids(2000)


def test_leaves_go_before_the_parent_that_they_share(store):
    save(store, ids(100))
    for number in range(3):
        save(store, ids(100) + entry(number), f"s{number}")
    store.prune(max_bytes=2 * ENTRY)
    assert cached(store) == {"s0": 100, "s1": 100, "s2": 200}


def test_eight_sessions_of_8192_tokens(tmp_path):
    with Store(tmp_path, max_sessions=8, max_tokens=8192) as store:
        for number in range(10):
            save(store, entry(number, 9000 if number == 9 else 50), str(number), messages=said("hi"))
        assert cached(store) == {str(number): 50 for number in range(2, 9)} | {"9": 8192}
        assert (store.session("0").tokens, store.session("0").messages) == (entry(0, 50), said("hi"))
        assert save(store, entry(0, 60), "0").new_tokens == 60 and "2" not in cached(store)


def test_anonymous_entries_count_as_sessions_and_extending_one_replaces_it(store):
    store.limits(max_sessions=2)
    save(store, entry(0))
    for length in (10, 20, 30):
        save(store, entry(1, length))
    assert store.match(GEOMETRY, entry(0)) == 100
    save(store, entry(2))
    assert [store.match(GEOMETRY, entry(number)) for number in range(3)] == [0, 30, 100]


def test_lowering_max_tokens_trims_files(store):
    save(store, ids(600), "s")
    store.limits(max_tokens=300)
    assert load(store, ids(600)).length == 300
    assert payload_bytes(store.path) < 300 * (GEOMETRY.bytes_per_token + 4) + 4000 and store.verify().ok


def test_a_user_over_quota_pushes_out_only_their_own_state(store):
    store.limits(max_bytes=6 * ENTRY, max_user_bytes=2 * ENTRY)
    store.quota("cy", 3 * ENTRY)
    save(store, entry(0), "ada's", user="ada")
    for number in range(1, 9):
        save(store, entry(number), f"bob{number}", user="bob")
        save(store, entry(number), f"cy{number}", user="cy")
    assert set(cached(store)) == {"ada's", "bob7", "bob8", "cy6", "cy7", "cy8"}


def test_pins_outlive_everything_and_say_when_they_fill_the_limit(store):
    store.limits(max_bytes=2 * ENTRY)
    for number in range(2):
        save(store, entry(number), f"p{number}")
        store.pin(f"p{number}")
    saved = save(store, entry(2), "late")
    assert saved.length < 100 and "pinned" in saved.detail
    assert "pinned sessions hold" in store.prune(max_bytes=0).detail
    assert cached(store) == {"p0": 100, "p1": 100}
    store.unpin("p0")
    assert save(store, entry(2), "late").length == 100 and set(cached(store)) == {"p1", "late"}


def test_prune_by_count_age_and_user_and_its_dry_run(store, monkeypatch):
    for number in range(6):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda now=time.time() - (6 - number) * 86400: now)  # noqa: B008
            save(
                store, entry(number), str(number), user="ada" if number % 2 else "bob", messages=said("kept")
            )
    for bounds, left in [
        ({"older_than": 5.5 * 86400}, "12345"),
        ({"keep": 4}, "2345"),
        ({"keep": 0, "user": "ada"}, "24"),
    ]:
        before = cached(store)
        rehearsed = store.prune(**bounds, dry_run=True)
        assert cached(store) == before
        assert store.prune(**bounds) == rehearsed and set(cached(store)) == set(left)
    assert [session.message_count for session in store.sessions()] == [1] * 6


def test_a_chain_deeper_than_any_recursion_is_walked_and_deleted(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sessionstore.store.files.layout.MAX_SEGMENT_TOKENS", 1)
        save(store, ids(1300), "deep", Geometry.gqa(model="deep", layers=1, kv_heads=1, head_dim=1))
    assert store.session("deep").cached_tokens == 1300 and store.verify().ok
    assert store.delete("deep").segments == 1300


def test_a_token_limit_cuts_a_branch_that_leaves_a_pinned_session_beyond_it(store):
    save(store, ids(100), "pinned")
    save(store, ids(80) + ids(400, 5000), "branch")
    store.pin("pinned")
    store.limits(max_tokens=50)
    assert store.stats().tokens == 100 and store.verify().ok


def test_truncating_a_session_that_regains_state_keeps_the_session_limit(store):
    save(store, ids(100), "old")
    save(store, ids(50) + ids(9, 5000), "new")
    store.limits(max_sessions=1)
    store.truncate("old", 60)
    assert store.stats().tokens == 50


def test_a_few_shared_tokens_do_not_spare_an_old_chats_file(store):
    store.limits(max_user_bytes=2 * ENTRY)
    save(store, ids(220), "old")
    for number in range(3):
        assert save(store, ids(24) + entry(number, 70), f"new{number}").length == 94
    assert cached(store) == {"old": 24, "new0": 24, "new1": 94, "new2": 94}
    assert payload_bytes(store.path) == store.stats().bytes <= 2 * ENTRY and store.verify().ok


@pytest.mark.parametrize("keep", [lambda store: store.pin("fork"), lambda store: load(store, ids(60))])
def test_a_segment_is_cut_back_to_what_a_pin_or_a_later_use_needs(store, keep):
    save(store, ids(250), "long")
    store.fork("long", "fork", length=60)
    save(store, entry(0), "other")
    keep(store)
    store.prune(max_bytes=ENTRY)
    assert cached(store) == {"long": 60, "fork": 60} and payload_bytes(store.path) <= ENTRY


@pytest.mark.parametrize(
    "limit", [{"max_bytes": 240_000}, {"max_sessions": 2}], ids=lambda limit: next(iter(limit))
)
@pytest.mark.parametrize("name", ["chat", None])
@pytest.mark.parametrize("first_turn", [220, 800])
def test_a_conversation_outlasts_one_off_prompts_and_a_new_one_still_gets_in(store, limit, name, first_turn):
    store.limits(**limit)
    one_offs = (ids(30, 10**6 + 100 * number) for number in range(100))
    for chat in range(3):
        for turn in range(5):
            tokens = entry(chat, first_turn + (870 - first_turn) * turn // 4)
            # Until its second turn, a conversation without a name cannot be told from a one-off prompt.
            if turn > (0 if name else 1):
                assert store.match(GEOMETRY, tokens) == first_turn + (870 - first_turn) * (turn - 1) // 4
            save(store, tokens, name and f"{name}{chat}")
            for _ in range(2):
                assert save(store, next(one_offs) + tokens).length == 30 + len(tokens)


@pytest.mark.parametrize("limit", [{"max_bytes": 20 * ENTRY}, {"max_sessions": 20}])
def test_one_models_one_off_prompts_push_out_none_of_anothers_conversations(store, limit):
    store.limits(**limit)
    for number in range(18):
        save(store, entry(number), f"chat {number}")
    for number in range(30):
        assert save(store, entry(100 + number), geometry=Geometry("titles", GEOMETRY.planes)).length == 100
    assert cached(store) == {f"chat {number}": 100 for number in range(18)}


def test_a_turns_own_early_saves_do_not_make_its_prompt_a_conversation(store):
    store.limits(max_bytes=5 * ENTRY)
    save(store, entry(0, 200), turn=store.begin_turn(continues=True))
    for number in range(1, 5):
        turn = store.begin_turn()
        save(store, entry(number, 100), turn=turn), save(store, entry(number, 200), turn=turn)
    assert store.match(GEOMETRY, entry(0, 200)) == 200


def test_a_users_pins_stay_within_their_share(store):
    store.limits(max_bytes=4 * ENTRY, max_user_pinned_bytes=2 * ENTRY)
    for number in range(3):
        save(store, entry(number), str(number), user="ada")
    store.pin("0", user="ada"), store.pin("1", user="ada")
    with pytest.raises(StoreFull, match="share"):
        store.pin("2", user="ada")
    assert save(store, entry(1, 300), "1", user="ada").length == 300
    assert save(store, entry(5, 200), "his", user="bob").length == 200
    assert cached(store) == {"0": 100, "1": 100, "his": 200} and not store.session("2", user="ada").pinned


def test_transcripts_are_counted_and_limited_and_a_delete_gives_their_space_back(store):
    def size():
        return sum(file.stat().st_size for file in store.path.glob("catalogue.db*"))

    empty = size()
    save(store, ids(5000), "long", messages=said("é" * 20_000), user="ada")
    one = 4 * 5000 + len('{"role":"user","content":""}') + 40_000 + len("{}")
    store.limits(max_user_transcript_bytes=50 * one)
    for number in range(49):
        store.fork("long", str(number), user="ada")
    assert store.stats().transcripts == (Transcripts("ada", 50, 50 * one),)
    for grow in (
        lambda: store.fork("long", "more", user="ada"),
        lambda: save(store, ids(5001), "long", user="ada"),
        lambda: save(store, ids(1), "new", user="ada"),
    ):
        with pytest.raises(StoreFull, match="transcripts"):
            grow()
    save(store, ids(1), "his", user="bob"), save(store, ids(5000), "long", user="ada")
    for number in range(49):
        store.delete(str(number), user="ada")
    assert size() - empty < 7 * one and store.verify().ok
