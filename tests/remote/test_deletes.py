"""A delete erases what its board had seen, everywhere, and no more."""

import pytest

from sessionstore import SessionConflict, Store
from tests.remote.conftest import sync, texts
from tests.support.state import GEOMETRY, holders, ids, load, said, save

pytestmark = pytest.mark.parametrize("remote", ["folder"], indirect=True)


@pytest.mark.parametrize("order", [1, -1])
def test_turns_that_a_delete_had_not_seen_keep_their_session(board, remote, caplog, order):
    a, b = board("a"), board("b")
    save(a, ids(20), "scratch", messages=said("one"))
    sync(a, b)
    a.rename("scratch", "novel")
    save(a, ids(90), "novel", messages=said("one", *"x" * 30))
    b.delete("scratch")
    sync(*(a, b)[::order], *(a, b)[::order])
    assert texts(a) == texts(b) == texts(board("c")) == {("default", "novel"): ["one", *"x" * 30]}
    assert [each.session("novel").outlived_delete for each in (a, b)] == [False, True]
    assert "'novel' of user 'default' is back" in caplog.text
    b.delete("novel")
    sync(b, a)
    assert texts(a) == {} and remote.names("transcripts") == remote.names("state") == []


def test_a_fork_that_only_kept_its_name_outlives_no_delete(board):
    a, b = board("a"), board("b")
    save(a, [], "s", messages=said("one"))
    sync(a, b)
    for store in (a, b):
        save(store, [], "s", messages=said("one", store.path.name))
    sync(a, b)
    (_, fork) = max(texts(a))
    a.delete("s"), b.delete(fork)
    sync(a, b, a, b)
    assert texts(a) == texts(b) == {}


def test_erasing_a_user_spares_what_was_handed_to_another(board):
    a, b = board("a"), board("b")
    save(a, ids(20), "s", user="ada", messages=said("one"))
    sync(a, b)
    a.hand_over("s", "bob", user="ada")
    save(a, ids(40), "s", user="bob", messages=said("one", "two"))
    b.delete_user("ada")
    sync(b, a)
    assert texts(a) == texts(b) == {("bob", "s"): ["one", "two"]}


@pytest.mark.parametrize("is_sent", [False, True])
@pytest.mark.parametrize(("user", "erased", "end_users"), [("ada", "ada", False), ("web/ada", "web", True)])
def test_erasing_a_user_reaches_what_its_board_never_had(board, remote, is_sent, user, erased, end_users):
    a, b = board("a"), board("b")
    save(b, ids(40, 5000), "diary", user=user, messages=said("a secret"))
    save(b, ids(40, 7000), user=user)
    save(b, [], "s", user="webb", messages=said("kept"))
    if is_sent:
        b.remote.sync()
    a.delete_user(erased, end_users=end_users)
    save(a, [], "new", user=user, messages=said("a fresh start"))
    turn = b.begin_turn("another", user=user)
    sync(a, b)
    with pytest.raises(SessionConflict, match="erased"):
        save(b, ids(9), "another", user=user, turn=turn)
    assert texts(a) == texts(b) == {(user, "new"): ["a fresh start"], ("webb", "s"): ["kept"]}
    assert holders(a.path, "secret") == holders(b.path, "secret") == holders(b.path, ids(9, 7000)) == []
    assert remote.names("state") == [] and len(remote.names("transcripts")) == 2


def test_an_erasure_binds_only_the_boards_that_shared_a_remote_when_it_was_made(
    store, board, remote, tmp_path, caplog
):
    a = board("a")
    save(a, [], "theirs", user="bob", messages=said("one"))
    a.delete_user("ada")
    a.remote.sync()
    store.delete_user("bob")
    save(store, [], "ours", user="ada", messages=said("two"))
    store.remote.connect(remote.url, tmp_path / "key")
    sync(store, a)
    assert texts(a) == texts(store) == {("bob", "theirs"): ["one"], ("ada", "ours"): ["two"]}
    assert "before this store joined" in caplog.text


def test_state_that_a_board_only_fetched_goes_with_its_session(board, remote):
    a, b = board("a"), board("b")
    save(a, ids(50, 5000), "s", messages=said("first"))
    sync(a, b)
    load(b, ids(50, 5000))
    assert not any(part.anonymous_tokens for part in b.usage())
    save(a, ids(50, 7000), "s", messages=said("replaced"))
    sync(a, b)
    late = board("late")
    assert load(late, ids(50, 5000)).length == 50
    a.delete("s")
    sync(a, b, late)
    assert holders(b.path, ids(9, 5010)) == holders(late.path, ids(9, 5010)) == remote.names("state") == []


def test_a_fork_keeps_its_state_on_the_remote_when_no_board_has_it(board):
    a = board("a")
    for turn in (1, 2, 3):
        save(a, ids(50 * turn), "s")
    a.fork("s", "copy", length=100)
    a.remote.sync()
    a.prune(max_bytes=0)
    a.delete("s")
    a.remote.sync()
    assert load(board("b"), ids(150)).length == 100


@pytest.mark.parametrize("keep", ["pin", "touch", None])
def test_a_session_that_another_board_pins_or_uses_does_not_expire(board, keep):
    a, b = board("a"), board("b")
    save(a, ids(20), "s", messages=said("one"))
    sync(a, b)
    if keep:
        getattr(b, keep)("s")
    a.expire("s")
    sync(a, b)
    assert texts(a) == texts(b) == ({("default", "s"): ["one"]} if keep else {})
    if keep:
        a.delete("s")
        sync(a, b)
    assert texts(b) == {} and b.match(GEOMETRY, ids(20)) == 0


@pytest.mark.parametrize("is_repaired", [False, True])
def test_an_erasure_does_not_cross_to_another_remote_at_the_same_url(board, tmp_path, is_repaired):
    a = board("a")
    a.delete_user("ada")
    save(a, [], "ours", user="bob", messages=said("one"))
    a.remote.sync()
    a.remote.disconnect()
    a.close()
    if is_repaired:
        Store.rebuild(a.path)
    for name in ("remote", "key"):
        (tmp_path / name).rename(tmp_path / f"first {name}")
    b = board("b")
    b.delete_user("bob")
    save(b, [], "theirs", user="ada", messages=said("two"))
    b.remote.sync()
    sync(a := board("a"), b)
    assert texts(a) == texts(b) == {("bob", "ours"): ["one"], ("ada", "theirs"): ["two"]}


@pytest.mark.parametrize("is_connected", [False, True])
@pytest.mark.parametrize("what", ["session", "user", "anonymous"])
def test_a_delete_reaches_the_remotes_anonymous_state_across_a_disconnect(board, what, is_connected):
    a = board("a")
    save(a, ids(60), user="ada"), save(a, ids(60), user="bob")
    a.remote.sync()
    if what == "session":
        save(a, ids(70), "s", user="ada", messages=said("one"))
        a.remote.sync()
    if not is_connected:
        a.remote.disconnect()
    if what == "session":
        a.delete("s", user="ada")
    else:
        a.delete_user("ada", anonymous_only=what == "anonymous")
    a.remote.disconnect()
    board("a")
    assert [load(board("b"), ids(60), user=user).length for user in ("ada", "bob")] == [0, 60]
