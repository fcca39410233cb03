"""A remote that lies, forgets, refuses or hangs."""

import contextlib
import shutil

import pytest

from sessionstore import RemoteError
from sessionstore.remote import bucket, fetch_state
from sessionstore.remote import remote as sharing
from tests.remote.conftest import only_folder, only_s3, sync, texts
from tests.support.remotes import free_ports
from tests.support.state import GEOMETRY, HYBRID, ids, load, said, save

HARMS = {
    "flipped": lambda own, other: own[:30] + bytes([own[30] ^ 1]) + own[31:],
    "cut": lambda own, other: own[:-1],
    "emptied": lambda own, other: b"",
    "swapped": lambda own, other: other,
}


@pytest.fixture(params=HARMS)
def harm(request, remote):
    def damage(names):
        held = remote.contents()
        for name in names:
            remote[name] = HARMS[request.param](held[name], next(held[each] for each in held if each != name))

    return damage


@pytest.mark.parametrize("geometry", [GEOMETRY, HYBRID], ids=lambda each: each.model)
def test_damaged_state_is_a_miss_until_it_is_computed_again(board, remote, harm, geometry):
    a = board("a")
    save(a, ids(100), "s", geometry)
    a.remote.sync()
    sound = remote.names("state")
    save(a, ids(200), "s", geometry)
    a.remote.sync()
    harm(set(remote.names("state")) - set(sound))
    for name in ("b", "c") if geometry.checkpointed else ("b",):  # A fetch ends at the first damaged object.
        other = board(name)
        assert load(other, ids(200), geometry).length == 100
        save(other, ids(200), "s", geometry)
        other.remote.sync()
    assert load(board("d"), ids(200), geometry).length == 200


@pytest.mark.parametrize("kind", ["transcripts", "log"])
def test_a_damaged_turn_is_reported_and_sent_again(board, remote, harm, kind):
    a, b = board("a"), board("b")
    save(a, ids(100), "s", messages=said("one"))
    a.remote.sync()
    harm(remote.names(kind))
    with pytest.raises(RemoteError, match="cannot be read"):
        b.remote.sync()
    assert "cannot be read" in b.remote.status().last_error
    sync(a, b)
    assert texts(b) == {("default", "s"): ["one"]} and not b.remote.status().last_error
    assert load(b, ids(100)).length == 100


def test_what_nobody_has_any_more_can_be_given_up(board, remote):
    a, b = board("a"), board("b")
    save(a, ids(9), "s")
    a.remote.sync()
    remote[remote.names("transcripts")[0]] = b"rubbish"
    with pytest.raises(RemoteError, match="cannot be read"):
        b.remote.sync()
    b.remote.prune(unreadable=True)
    assert not b.remote.sync().last_error


def test_a_remote_that_was_rolled_back_loses_no_turn_and_no_delete(board, remote):
    a = board("a")
    save(a, ids(50), "s", messages=said("one"))
    save(a, ids(50, 900), "doomed", messages=said("secret"))
    a.remote.sync()
    older = remote.contents()
    save(a, ids(90), "s", messages=said("one", "two"))
    a.delete("doomed")
    a.remote.sync()
    for name in remote.names():
        del remote[name]
    for name, data in older.items():
        remote[name] = data
    b = board("b")
    sync(a, b)
    assert texts(a) == texts(b) == texts(board("c")) == {("default", "s"): ["one", "two"]}


@only_folder
def test_a_folder_that_is_not_mounted_costs_no_turn(board, remote, tmp_path):
    a, b = board("a"), board("b")
    save(a, ids(50), "s", messages=said("one"))
    sync(a, b)
    shutil.move(tmp_path / "remote", tmp_path / "elsewhere")
    (tmp_path / "remote").mkdir()
    save(a, ids(90), "s", messages=said("one", "two"))
    with pytest.raises(RemoteError, match="there is no remote at"):
        a.remote.sync()
    assert a.remote.status().sessions_to_send == 1 and remote.names() == []
    assert load(b, ids(50)).length == 0
    (tmp_path / "remote").rmdir()
    shutil.move(tmp_path / "elsewhere", tmp_path / "remote")
    sync(a, b)
    assert texts(b) == {("default", "s"): ["one", "two"]}
    assert load(board("c"), ids(90)).length == 90


@only_folder
def test_a_remote_that_takes_no_state_still_gets_the_transcripts(board, tmp_path):
    a = board("a")
    (tmp_path / "remote" / "state").touch()
    save(a, ids(50), "s", messages=said("one"))
    with pytest.raises(RemoteError, match="cannot write to"):
        a.remote.sync()
    assert texts(board("b")) == texts(a) and a.remote.status().bytes_to_send
    (tmp_path / "remote" / "state").unlink()
    assert not a.remote.sync().bytes_to_send


@only_s3
@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "wrong", "SignatureDoesNotMatch"),
        ("AWS_ENDPOINT", None, "refused"),
        ("AWS_ACCESS_KEY_ID", "", "needs credentials"),
    ],
)
def test_a_refusal_names_its_cause_and_loses_nothing(board, monkeypatch, variable, value, cause):
    board("a").close()
    with monkeypatch.context() as patch, board("a") as a:
        patch.setenv(variable, f"http://127.0.0.1:{free_ports(1)[0]}" if value is None else value)
        save(a, ids(50), "s", messages=said("one"))
        with pytest.raises(RemoteError, match=cause):
            a.remote.sync()
        assert cause in a.remote.status().last_error
    board("a").remote.sync()
    assert texts(board("b")) == {("default", "s"): ["one"]}


@only_s3
def test_a_remote_that_hangs_holds_up_no_load_no_turn_and_no_close(relay, board, monkeypatch):
    """Its requests would wait for an hour, so the test ends only if nothing waits for them."""
    a = board("a")
    save(a, ids(500), "s")
    a.remote.sync()
    b = board("b")
    b.remote.start()
    monkeypatch.setattr(bucket, "_STALL_SECONDS", 3600)
    monkeypatch.setattr(fetch_state, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(sharing, "FAREWELL_SECONDS", 0.2)
    relay.is_open.clear()
    turn = b.begin_turn("s")
    assert load(b, ids(500)).length == 0
    save(b, ids(520), "s", messages=said("one"), turn=turn)
    b.close()
    relay.is_open.set()
    sync(board("b"), a)
    assert texts(a) == {("default", "s"): ["one"]}


@only_s3
def test_state_is_computed_when_that_is_quicker(relay, board, monkeypatch):
    a = board("a")
    save(a, ids(8000), "s")
    a.remote.sync()
    b = board("b")
    relay.bytes_a_second = 8000 * GEOMETRY.bytes_per_token / 2
    with monkeypatch.context() as patch:
        patch.setattr(fetch_state, "PATIENCE_SECONDS", 0.2)
        first = b.remote.fetch(GEOMETRY, ids(8000), tokens_a_second=1e6)
    assert first < 8000 and b.remote.fetch(GEOMETRY, ids(8000), tokens_a_second=20) == 8000 - first


@only_s3
def test_a_listing_of_several_pages_is_read_whole(board, remote):
    with contextlib.closing(bucket.Bucket(remote.url)) as opened:
        bucket.each(lambda name: opened.put(name, b"x"), [f"many/{number}" for number in range(1010)])
        assert len(opened.listing("many")) == 1010
        bucket.outcome(opened.put("many/0", b"second", only_if_absent=True))
    assert remote["many/0"] == b"x"
