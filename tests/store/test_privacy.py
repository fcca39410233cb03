import contextlib

import pytest

from sessionstore import UNLIMITED, Geometry, SessionConflict, Store, StoreFull
from sessionstore.store import erasure, removal
from sessionstore.store.files.writer import Staging
from tests.support.state import GEOMETRY, file_at, flip, holders, ids, load, payloads, said, save

SECRET_IDS = ids(12, 777_000)


def test_a_second_user_with_the_same_prompt_learns_nothing(store):
    other = Geometry.gqa(model="other", layers=1, kv_heads=1, head_dim=2)
    before = [store.load(geometry, ids(50), user="bob") for geometry in (GEOMETRY, other)]
    save(store, ids(40), user="ada")
    assert [store.load(geometry, ids(50), user="bob") for geometry in (GEOMETRY, other)] == before
    assert save(store, ids(40), user="bob").new_tokens == 40


def test_a_shared_prefix_is_stored_once_for_everyone(store):
    save(store, ids(300), shared=True)
    for user in ("ada", "bob"):
        assert save(store, ids(280) + ids(20, 1000), user=user).new_tokens == 20
    assert load(store, ids(280) + ids(20, 1000), user="cy").length == 280
    assert store.stats().tokens == 340


def test_publishing_a_prefix_publishes_nobodys_private_rows(store):
    save(store, ids(100), user="ada")
    assert save(store, ids(40), user="ada", shared=True).new_tokens == 40
    assert (load(store, ids(100), user="bob").length, load(store, ids(100), user="ada").length) == (40, 100)


def test_a_user_cannot_replace_a_damaged_shared_segment(store):
    save(store, ids(50), "system", shared=True)
    flip(file_at(store, "system", 0))
    assert load(store, ids(60), user="ada").reason == "damaged"
    assert save(store, ids(60), user="ada").length == load(store, ids(60), user="ada").length == 60
    assert load(store, ids(60), user="bob").length == 0


def test_delete_leaves_no_text_or_ids_but_spares_forks_and_shared_rows(store):
    other = Geometry.gqa(model="other", layers=1, kv_heads=1, head_dim=2)
    edited_away, anonymous = ids(12, 888_000), ids(12, 999_000)
    save(store, ids(10), shared=True)
    save(store, ids(30) + edited_away, "private-name", messages=said("first draft secret"))
    store.fork("private-name", "fork", length=30)
    save(store, ids(30) + SECRET_IDS, "private-name", other)
    save(
        store,
        ids(30) + SECRET_IDS,
        "private-name",
        messages=said("final secret " * 900),
        metadata={"k": "meta secret"},
    )
    save(store, ids(30) + SECRET_IDS + anonymous)
    secrets = [
        "private-name",
        "draft secret",
        "final secret",
        "meta secret",
        SECRET_IDS,
        edited_away,
        anonymous,
    ]
    assert all(holders(store.path, secret) for secret in secrets)

    with Store(store.path) as bystander:
        bystander.sessions()
        assert store.delete("private-name").detail == ""
        assert [secret for secret in secrets if holders(store.path, secret)] == []
    assert load(store, ids(30)).length == 30 and load(store, ids(30), user="bob").length == 10
    assert store.verify().ok


def test_an_erasure_that_a_reader_blocks_is_reported_and_finished_later(store, monkeypatch):
    monkeypatch.setattr(removal, "_WAIT_FOR_READERS_SECONDS", 0.05)
    save(store, SECRET_IDS, "s", messages=said("the secret"))
    with store.folder.catalogue.read() as db:
        db.execute("SELECT * FROM sessions").fetchall()
        assert "another reader" in store.delete("s").detail
    save(store, ids(3))
    assert holders(store.path, "the secret") == holders(store.path, SECRET_IDS) == []


def test_a_users_anonymous_state_or_everything_can_be_erased(store):
    save(store, ids(20), "named", user="ada")
    save(store, ids(10) + SECRET_IDS, user="ada")
    save(store, ids(5), "his", user="bob")
    assert {part.user: part.anonymous_tokens for part in store.stats().usage} == {"ada": 12, "bob": 0}
    assert store.delete_user("ada", anonymous_only=True).tokens == 12
    assert holders(store.path, SECRET_IDS) == [] and load(store, ids(20), user="ada").length == 20
    store.delete_user("ada")
    assert [session.name for session in store.sessions()] == ["his"] and len(payloads(store.path)) == 1


@pytest.mark.parametrize(("shared", "stays"), [(1, True), (28, True), (29, False), (60, False)])
def test_a_delete_takes_an_anonymous_prompt_only_if_it_holds_the_sessions_words(store, shared, stays):
    messages = [
        {"role": "system", "content": "", "end": 15},
        {"role": "user", "content": "", "start": 20, "end": 60},
    ]
    other = ids(shared) + SECRET_IDS
    for order in (1, -1):
        for step in (lambda: save(store, ids(60), "s", messages=messages), lambda: save(store, other))[
            ::order
        ]:
            step()
        store.delete("s")
        assert load(store, other).length == store.stats().tokens == (len(other) if stays else 0)
        assert holders(store.path, ids(8, 28)) == [] and store.verify().ok
        store.delete_user("default")


def test_a_session_without_positions_spares_a_prompt_that_shares_its_first_token(store):
    save(store, ids(60), "s"), save(store, [0, *SECRET_IDS])
    store.delete("s")
    assert load(store, [0, *SECRET_IDS]).length == store.stats().tokens == 13


@pytest.mark.parametrize(
    ("name", "delete", "is_refused"),
    [
        ("s", lambda store: store.delete("s", user="web/ada"), True),
        ("s", lambda store: (store.delete("s", user="web/ada"), save(store, [1], "s", user="web/ada")), True),
        ("new", lambda store: store.delete_user("web/ada"), True),
        (None, lambda store: store.delete_user("web", end_users=True), True),
        (None, lambda store: store.delete_user("web/ada", anonymous_only=True), True),
        ("s", lambda store: store.delete_user("web/ada", anonymous_only=True), False),
        (None, lambda store: store.delete("s", user="web/ada"), False),
        ("s", lambda store: store.delete_user("web"), False),
    ],
)
def test_a_delete_wins_over_the_saves_of_a_turn_that_began_before(store, name, delete, is_refused):
    save(store, ids(10), "s", user="web/ada")
    turn = store.begin_turn(name, user="web/ada")
    save(store, ids(10) + SECRET_IDS, user="web/ada", turn=turn)
    delete(store)
    for session in (None, name):
        with pytest.raises(SessionConflict) if is_refused else contextlib.nullcontext():
            save(store, ids(10) + SECRET_IDS + [1], session, user="web/ada", turn=turn)
    assert (store.match(GEOMETRY, ids(10) + SECRET_IDS + [1], user="web/ada") < 23) == is_refused
    assert save(store, ids(5), name, user="web/ada", turn=store.begin_turn(name, user="web/ada")).length == 5


def test_a_delete_between_a_saves_write_and_its_commit_leaves_no_file(store, monkeypatch):
    save(store, ids(10), "s")
    turn, write = store.begin_turn("s"), Staging.write
    monkeypatch.setattr(Staging, "write", lambda *arguments: (write(*arguments), store.delete("s"))[0])
    with pytest.raises(SessionConflict, match="deleted"):
        save(store, ids(10) + SECRET_IDS, turn=turn)
    assert not store.sessions() and not payloads(store.path) and holders(store.path, SECRET_IDS) == []


def test_a_session_is_handed_over_whole_and_its_giver_keeps_nothing(store):
    save(store, ids(10), shared=True)
    save(store, ids(600), "s", messages=said("hi"), metadata={"k": 1})
    store.pin("s")
    before = store.session("s")
    save(store, ids(3), "s", user="bob")
    with pytest.raises(SessionConflict):
        store.hand_over("s", "bob")
    store.limits(max_user_transcript_bytes=100)
    with pytest.raises(StoreFull):
        store.hand_over("s", "ada")
    assert store.match(GEOMETRY, ids(600), user="ada") == 10
    store.limits(max_user_transcript_bytes=UNLIMITED)
    store.hand_over("s", "ada")
    after = store.session("s", user="ada")
    for field in ("tokens", "messages", "metadata", "pinned", "created_at"):
        assert getattr(after, field) == getattr(before, field)
    assert (load(store, ids(600), user="ada").length, load(store, ids(600)).length) == (600, 10)
    assert not store.sessions(user="default") and store.verify().ok and store.stats().tokens == 600


def test_the_state_of_a_prompt_that_quotes_a_session_goes_with_either(store):
    for erase in (lambda: store.delete("s"), lambda: store.delete_user("default", anonymous_only=True)):
        save(store, ids(40), "s"), save(store, ids(30, 500))
        save(store, [7, *SECRET_IDS], turn=store.begin_turn(quotes="s"))
        save(store, [7, *SECRET_IDS, 8])
        erase()
        assert holders(store.path, SECRET_IDS) == []
    save(store, ids(30, 500))
    turn = store.begin_turn(quotes="s")
    store.delete("s")
    with pytest.raises(SessionConflict, match="deleted"):
        save(store, [7, *SECRET_IDS], turn=turn)
    assert load(store, ids(30, 500)).length == 30


def test_a_delete_after_a_rebuild_finds_former_branches_and_the_old_catalogue(store):
    save(store, SECRET_IDS, "s", messages=said("a secret"))
    save(store, ids(30), "s", messages=said("another secret"))
    save(store, ids(30, 500), "kept"), save(store, ids(30, 900), user="bob")
    store.close()
    Store.rebuild(store.path)
    assert "catalogue.damaged-1.db" in holders(store.path, "another secret")
    with Store(store.path) as rebuilt:
        rebuilt.delete("s")
        assert holders(store.path, SECRET_IDS) == holders(store.path, "secret") == []
        assert load(rebuilt, ids(30, 500)).length == load(rebuilt, ids(30, 900), user="bob").length == 30


def test_a_user_with_many_sessions_is_erased_in_short_transactions(store, monkeypatch):
    monkeypatch.setattr(erasure, "_SESSIONS_PER_PAGE", 6)
    monkeypatch.setattr(erasure, "_SESSIONS_PER_TRANSACTION", 4)
    for number in range(15):
        save(store, ids(10, 100 * number), f"s{number}", messages=said("a secret"))
    left = []
    monkeypatch.setattr(
        store.folder.catalogue, "let_others_write", lambda: left.append(len(store.sessions()))
    )
    assert store.delete_user("default").tokens == 150
    assert left[:3] == [11, 7, 3] and holders(store.path, "secret") == payloads(store.path) == []


@pytest.mark.parametrize("name", ["catalogue.draft", "catalogue.rebuilt"])
def test_a_delete_takes_the_copy_that_a_killed_repair_left(store, tmp_path, name):
    save(store, ids(20), "diary", messages=said("a secret"))
    store.backup(tmp_path / "copy")
    (tmp_path / "copy").rename(store.path / name)
    store.delete("diary")
    assert holders(store.path, "secret") == []
