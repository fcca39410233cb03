from sessionstore import Geometry, Store
from sessionstore.operations import upkeep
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
    monkeypatch.setattr(upkeep, "_WAIT_FOR_READERS_SECONDS", 0.05)
    save(store, SECRET_IDS, "s", messages=said("the secret"))
    with store._folder.catalogue.read() as db:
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
