import pytest

from sessionstore import SessionConflict, SessionNotFound
from tests.support.state import GEOMETRY, ids, load, payloads, said, save

MESSAGES = [
    {"role": "user", "content": "Hé \x00 ☃", "end": 10},
    {"role": "assistant", "content": "b", "end": 30, "extra": [1, {"x": None}]},
    {"role": "user", "content": "c", "end": 50},
]


def test_a_session_holds_ids_messages_and_metadata(store):
    store.save(
        GEOMETRY, ids(50), GEOMETRY.allocate(49), stop=49, session="s", messages=MESSAGES, metadata={"a": 1}
    )
    session = store.session("s")
    assert (session.tokens, session.messages, session.metadata) == (ids(50), MESSAGES, {"a": 1})
    assert (session.cached_tokens, session.geometry, session.user) == (49, GEOMETRY, "default")


def test_none_leaves_messages_and_metadata_and_other_tokens_move_the_session(store):
    save(store, ids(50), "s", messages=MESSAGES, metadata={"a": 1})
    save(store, ids(20) + ids(40, 500), "s")
    session = store.session("s")
    assert (session.tokens, session.messages, session.metadata) == (
        ids(20) + ids(40, 500),
        MESSAGES,
        {"a": 1},
    )
    save(store, ids(5), "s", messages=said("new"), metadata={})
    assert (store.session("s").messages, store.session("s").metadata) == (said("new"), {})


def test_truncate_and_fork_cut_ids_and_messages_together_and_write_no_state(store):
    save(store, ids(50), "s", messages=MESSAGES, metadata={"a": 1})
    files = payloads(store.path)
    fork = store.fork("s", "f", length=35)
    assert (fork.tokens, fork.messages, fork.cached_tokens, fork.metadata) == (
        ids(35),
        MESSAGES[:2],
        35,
        {"a": 1},
    )
    cut = store.truncate("s", 29)
    assert (cut.tokens, cut.messages) == (ids(29), MESSAGES[:1])
    assert payloads(store.path) == files and store.verify().ok


def test_messages_without_an_end_end_where_the_turn_that_brought_them_did(store):
    save(store, ids(10), "s", messages=said("one"))
    save(store, ids(20), "s", messages=said("one", "two"))
    store.fork("s", "f")
    assert store.truncate("f", 15).messages == said("one")


def test_a_stale_revision_is_a_conflict_even_after_the_name_is_used_again(store):
    first = save(store, ids(5), "s", if_revision=0).revision
    second = save(store, ids(6), "s", if_revision=first).revision
    for stale in (0, first):
        with pytest.raises(SessionConflict):
            save(store, ids(7), "s", if_revision=stale)
    old_id = store.session("s").id
    store.delete("s")
    with pytest.raises(SessionConflict, match="deleted"):
        save(store, ids(7), "s", if_revision=second)
    assert payloads(store.path) == []
    assert save(store, ids(1), "s").revision > second and store.session("s").id != old_id


def test_rename_and_fork_take_no_existing_name(store):
    save(store, ids(5), "a")
    save(store, ids(6), "b")
    for change in (store.rename, store.fork):
        with pytest.raises(SessionConflict, match="already"):
            change("a", "b")
    store.rename("a", "c")
    assert {session.name: session.length for session in store.sessions()} == {"b": 6, "c": 5}


def test_names_are_unique_per_user(store):
    save(store, ids(5), "s", user="ada")
    save(store, ids(7, 100), "s", user="bob")
    assert [(s.user, s.length) for s in store.sessions()] == [("bob", 7), ("ada", 5)]
    assert [s.length for s in store.sessions(user="ada")] == [5]
    with pytest.raises(SessionNotFound, match="'default' has no session 's'"):
        store.session("s")


@pytest.mark.parametrize(
    "name", ["../../x", "'; DROP TABLE sessions;--", "%_", " a ", "日本語 🎉", "-rf", "0", "x" * 256]
)
def test_any_printable_text_is_a_name(store, name):
    save(store, ids(5), name, user=name)
    assert (store.session(name, user=name).name, load(store, ids(5), user=name).length) == (name, 5)
    assert store.verify().ok and store.delete(name, user=name).tokens == 5


@pytest.mark.parametrize("exists", [False, True])
def test_a_turn_whose_session_was_moved_meanwhile_becomes_a_branch(store, exists):
    if exists:
        save(store, ids(5), "s", messages=said("one"))
    turn = store.begin_turn("s")
    save(store, ids(9), "s", messages=said("one", "theirs"))
    with pytest.raises(SessionConflict):
        save(store, ids(7), "s", turn=turn, if_revision=turn.session.revision if exists else 0)
    first = save(store, ids(7), "s", messages=said("one", "ou"), turn=turn)
    second = save(store, ids(8), "s", messages=said("one", "ours"), turn=turn)
    assert first.session == second.session and first.session.startswith("s (fork ")
    assert [store.session(name).messages for name in ("s", first.session)] == [
        said("one", "theirs"),
        said("one", "ours"),
    ]


def test_a_turn_follows_a_rename_and_stays_with_its_user_after_a_handover(store):
    save(store, ids(5), "s", messages=said("one"))
    turn = store.begin_turn("s")
    store.rename("s", "t")
    assert save(store, ids(7), "s", messages=said("one", "two"), turn=turn).session == "t"
    turn = store.begin_turn("t")
    store.hand_over("t", "ada")
    assert save(store, ids(9), "t", messages=said("one", "two", "three"), turn=turn).session == "t"
    assert [(each.user, each.message_count) for each in store.sessions(order="user")] == [
        ("ada", 2),
        ("default", 3),
    ]


def test_a_delete_can_insist_on_a_revision(store):
    stale = save(store, ids(5), "s").revision
    current = save(store, ids(6), "s").revision
    with pytest.raises(SessionConflict):
        store.delete("s", if_revision=stale)
    assert store.delete("s", if_revision=current).tokens == 6
