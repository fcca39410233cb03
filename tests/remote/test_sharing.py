"""What travels between boards, and what does not."""

import subprocess
import sys

import pytest

from sessionstore import InvalidInput, RemoteError
from sessionstore.remote import log
from tests.remote.conftest import only_folder, sync, texts
from tests.support.state import GEOMETRY, HYBRID, RECURRENT, holders, ids, load, said, save, state_of


@pytest.mark.parametrize("geometry", [GEOMETRY, HYBRID, RECURRENT], ids=lambda each: each.model)
def test_a_conversation_goes_on_at_another_board_and_comes_back(board, geometry):
    a, b = board("a"), board("b")
    save(a, ids(300), "s", geometry, at=[100], messages=said("one"), metadata={"model": "m"})
    assert a.remote.status().sessions_to_send == 1 and a.remote.status().bytes_to_send
    sync(a, b)
    there, here = b.session("s"), a.session("s")
    assert (there.tokens, there.messages, there.metadata) == (here.tokens, here.messages, here.metadata)
    assert b.match(geometry, ids(300)) == 0, "state comes down only when it is asked for"
    assert load(b, ids(310), geometry).length == 300
    save(b, ids(340), "s", geometry, messages=said("one", "two"))
    sync(b, a)
    assert texts(a) == {("default", "s"): ["one", "two"]}
    assert load(a, ids(340), geometry).length == 340
    assert load(board("c"), ids(150) + ids(9, 900), geometry).length == (
        100 if geometry.checkpointed else 150
    )
    assert a.verify().ok and b.verify().ok


def test_nothing_goes_up_twice(board, remote):
    a, b = board("a"), board("b")
    for turn in range(1, 9):
        here = (a, b)[turn % 2]
        assert load(here, ids(40 * turn)).length == 40 * (turn - 1)
        save(here, ids(40 * turn), "s")
        sync(here, a, b)
    a.compact(older_than=0)
    a.remote.sync()
    assert sum(remote.sizes("state").values()) == 320 * (GEOMETRY.bytes_per_token + 4) + 8 * 28
    assert len(remote.names("transcripts")) == 8


@pytest.mark.parametrize("fork", [1, 15, 16, 17, 70, 99])
def test_each_branch_is_found_wherever_it_leaves_the_other(board, fork):
    a, branch = board("a"), ids(fork) + ids(50, 500)
    save(a, ids(100), "s")
    save(a, branch, "t")
    a.remote.sync()
    b, c = board("b"), board("c")
    assert [load(b, each).length for each in (branch, ids(100))] == [len(branch), 100]
    assert [load(c, each).length for each in (ids(100), branch)] == [100, len(branch)]


def test_edits_follow(board):
    a, b = board("a"), board("b")
    save(a, ids(50), "s", messages=said("one"))
    save(a, ids(90), "s", messages=said("one", "two"))
    sync(a, b)
    b.fork("s", "copy")
    b.rename("s", "renamed")
    sync(b, a)
    a.truncate("renamed", 50)
    a.hand_over("copy", "ada")
    sync(a, b)
    assert texts(a) == texts(b) == {("default", "renamed"): ["one"], ("ada", "copy"): ["one", "two"]}
    assert load(b, ids(90), user="ada").length == 90


def test_two_boards_that_went_on_apart_keep_both_versions(board):
    a, b = board("a"), board("b")
    save(a, ids(50), "s", messages=said("one"))
    sync(a, b)
    save(a, ids(60), "s", messages=said("one", "at a"))
    save(b, ids(50) + ids(9, 700), "s", messages=said("one", "at b"))
    sync(a, b)
    assert texts(a) == texts(b) == texts(board("c"))
    (_, name), (_, fork) = sorted(texts(a))
    assert name == "s" and fork.startswith("s (fork ")
    assert sorted(texts(a).values()) == [["one", "at a"], ["one", "at b"]]
    kept = texts(a)["default", "s"]
    a.delete(fork)
    sync(a, b)
    assert texts(a) == texts(b) == {("default", "s"): kept}


def test_a_delete_reaches_the_remote_and_a_board_that_was_away(board, remote):
    a, away = board("a"), board("away")
    save(a, ids(200, 5000), "s", messages=said("a secret"))
    sync(a, away)
    load(away, ids(200, 5000))
    a.delete("s")
    a.remote.sync()
    assert remote.names("state") == remote.names("transcripts") == []
    sync(away, a)
    assert texts(a) == texts(away) == texts(board("new")) == {}
    assert holders(away.path, "a secret") == holders(away.path, ids(20, 5100)) == []
    assert remote.names("state") == remote.names("transcripts") == []
    save(a, ids(9), "s", messages=said("another"))
    sync(a, away)
    assert texts(away) == {("default", "s"): ["another"]}


def test_a_delete_leaves_the_rows_that_a_fork_needs_and_no_more(board, remote):
    a = board("a")
    save(a, ids(200), "s")
    a.fork("s", "half", length=100)
    a.remote.sync()
    a.delete("s")
    a.remote.sync()
    assert load(board("b"), ids(200)).length == 100


def test_users_see_only_their_own_state_and_what_is_shared(board, remote):
    a = board("a")
    save(a, ids(64), shared=True)
    save(a, ids(200), "s", user="ada")
    save(a, ids(64) + ids(99, 900), user="ada")
    a.remote.sync()
    b = board("b")
    assert [load(b, ids(200), user=user).length for user in ("bob", "ada", "bob")] == [64, 200, 64]
    assert load(b, ids(64) + ids(99, 900), user="ada").length == 163
    a.delete_user("ada")
    sync(a, b)
    assert load(b, ids(200), user="ada").length == load(b, ids(64) + ids(99, 900), user="ada").length == 64
    assert texts(b) == {} and len(remote.names("state")) == 1


def test_the_remote_sees_no_text_no_ids_and_no_rows(board, remote):
    a = board("a")
    for user in ("ada-lovelace", "bob"):
        save(a, ids(100), "my diary", user=user, messages=said("a secret"))
    a.remote.sync()
    held = remote.contents()
    everything = b"".join([*held.values(), *map(str.encode, held)])
    rows = state_of(ids(100))["k.0"][:2].tobytes()
    for plain in (b"ada-lovelace", b"my diary", b"a secret", b"\x28\xb5\x2f\xfd", b"\7\0\0\0\10\0\0\0", rows):
        assert plain not in everything
    assert len({data[50:90] for data in remote.contents("state").values()}) == 2


def test_the_remote_is_a_colder_tier_that_a_prune_bounds(board, remote):
    a = board("a")
    for number in range(3):
        save(a, ids(100, 1000 * number), f"s{number}", messages=said("hello"))
        a.remote.sync()
    a.prune(max_bytes=0)
    a.remote.sync()
    assert a.match(GEOMETRY, ids(100)) == 0 and load(a, ids(100)).length == 100
    removed = a.remote.prune(max_bytes=a.remote.status().state_bytes // 3)
    assert removed.tokens == 200 and len(remote.names("state")) == 1
    b = board("b")
    assert [load(b, ids(100, 1000 * number)).length for number in range(3)] == [0, 0, 100]
    a.remote.prune(older_than=0)
    assert remote.names("state") == [] and len(texts(board("c"))) == 3


def test_the_log_is_compacted_and_a_board_that_missed_that_converges(board, remote, monkeypatch):
    monkeypatch.setattr(log, "MOST_ENTRIES", 6)
    a, away = board("a"), board("away")
    for name in ("doomed", "kept"):
        save(a, ids(20, 900), name, messages=said(name))
    sync(a, away)
    a.delete("doomed")
    for turn in range(1, 25):
        save(a, ids(20 * turn), "s", messages=said(*"x" * turn))
        a.remote.sync()
    assert len(remote.names("log")) <= 7 and len(remote.names("snapshots")) <= 2
    save(away, ids(30, 900), "kept", messages=said("kept", "meanwhile"))
    sync(away, a)
    expected = {("default", "s"): ["x"] * 24, ("default", "kept"): ["kept", "meanwhile"]}
    assert texts(a) == texts(away) == texts(board("new")) == expected
    assert load(away, ids(480)).length == 480


def test_what_a_store_held_before_goes_up_and_connecting_again_doubles_nothing(
    store, board, remote, tmp_path
):
    save(store, ids(99), "s", messages=said("one"))
    assert store.remote.connect(remote.url, tmp_path / "key"), "it made the key"
    assert (tmp_path / "key").stat().st_mode & 0o077 == 0
    store.remote.sync()
    store.remote.disconnect()
    assert store.remote.status() is None
    with pytest.raises(InvalidInput, match="no remote"):
        store.remote.sync()
    save(store, ids(120), "s", messages=said("one", "two"))
    assert not store.remote.connect(remote.url, tmp_path / "key")
    store.remote.sync()
    assert texts(board("b")) == {("default", "s"): ["one", "two"]}
    assert len(remote.names("state")) == 2


def test_a_wrong_key_is_refused_and_a_copy_may_be_untidy(store, board, remote, tmp_path):
    board("a")
    before, key = remote.contents(), tmp_path / "other"
    with pytest.raises(RemoteError, match="has a key already"):
        store.remote.connect(remote.url, key)
    key.write_text("ab" * 32)
    with pytest.raises(RemoteError, match="does not open"):
        store.remote.connect(remote.url, key)
    key.write_text("hello")
    with pytest.raises(InvalidInput, match="not a key file"):
        store.remote.connect(remote.url, key)
    assert store.remote.status() is None and remote.contents() == before
    key.write_bytes(f"\ufeff {(tmp_path / 'key').read_text().strip().upper()}\r\n".encode())
    store.remote.connect(remote.url, key)
    assert holders(store.path, (tmp_path / "key").read_text().strip()) == []


@pytest.mark.parametrize(
    "url", ["", "/folder", "http://127.0.0.1/b", "s3://", "s3://id:secret@b/p", "s3://b/../p"]
)
def test_other_urls_are_refused(store, url, tmp_path):
    with pytest.raises(InvalidInput, match="s3://BUCKET"):
        store.remote.connect(url, tmp_path / "key")


@only_folder
def test_a_rebuilt_catalogue_keeps_its_remote(board):
    a, b = board("a"), board("b")
    save(a, ids(50), "s", messages=said("one"))
    sync(a, b)
    a.close()
    type(a).rebuild(a.path)
    a = board("a")
    save(a, ids(60), "s", messages=said("one", "two"))
    sync(a, b)
    assert texts(a) == texts(b) == {("default", "s"): ["one", "two"]}


def test_a_store_without_a_remote_loads_none_of_its_code(tmp_path):
    program = """import sys, sessionstore
with sessionstore.Store(sys.argv[1]) as store:
    store.remote.start()
    geometry = sessionstore.Geometry.gqa("m", layers=1, kv_heads=1, head_dim=4)
    store.save(geometry, [1], geometry.allocate(1), session="s")
    store.load(geometry, [1, 2])
assert not {"obstore", "cryptography", "sessionstore.remote.sync"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
