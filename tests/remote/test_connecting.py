"""Founding a remote: at once with another board, and when it fails."""

import contextlib
import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sessionstore import InvalidInput, RemoteError, Store, cli
from sessionstore.remote import bucket
from tests.faults.seam import Observer, observed
from tests.support.s3_mock import URL, error, s3_mock
from tests.support.state import ids, save

MARKER = "sessionstore"


@pytest.fixture
def server(monkeypatch):
    with s3_mock(monkeypatch) as running:
        yield running


def found_at_once(url, tmp_path, count):
    """Exactly one board may be left with a key and a remote."""

    def connect(number):
        with Store(tmp_path / f"board{number}") as store:
            together.wait()
            try:
                store.remote.connect(url, tmp_path / f"key{number}")
            except RemoteError as refusal:
                assert "has a key already" in str(refusal)
            return store.remote.status() is not None

    together = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        connected = list(pool.map(connect, range(count)))
    assert sum(connected) == 1
    assert [path.name for path in tmp_path.glob("key*")] == [f"key{connected.index(True)}"]
    with Store(tmp_path / f"board{connected.index(True)}") as winner:
        winner.remote.sync()


@pytest.mark.parametrize("if_none_match", ["honoured", "refused", "ignored"])
def test_of_two_boards_that_found_a_bucket_in_step_one_is_refused(server, tmp_path, if_none_match):
    in_step, claimed, written = threading.Barrier(2), [], []

    def meddle(method, name, carry_out):
        answer = carry_out()
        if method == "PUT" and name == MARKER:
            written.append(name)
        elif method == "PUT" and "claim" in name and len(claimed) < 2:
            claimed.append(name)
            in_step.wait()
        return answer

    server.if_none_match, server.meddle = if_none_match, meddle
    found_at_once(URL, tmp_path, 2)
    assert server.names() == written == [MARKER]


def test_of_boards_that_found_a_folder_at_once_one_wins(tmp_path):
    found_at_once((tmp_path / "remote").as_uri(), tmp_path, 4)
    assert os.listdir(tmp_path / "remote") == [MARKER]


def test_the_claim_of_a_board_that_died_lapses(server, store, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "_FIRST_PAUSE_SECONDS", 0)
    server.objects[f"home/{MARKER}-claim-dead"] = b"", time.time() + 3600
    with pytest.raises(RemoteError, match="another board is setting it up"):
        store.remote.connect(URL, tmp_path / "key")
    assert server.names() == [f"{MARKER}-claim-dead"] and not (tmp_path / "key").exists()
    server.objects[f"home/{MARKER}-claim-dead"] = b"", time.time() - 3600
    assert store.remote.connect(URL, tmp_path / "key")
    assert server.names() == [MARKER]


@pytest.mark.parametrize(
    ("verb", "ending"), [("GET", ""), ("PUT", ""), ("DELETE", ""), ("PUT", MARKER), ("LIST", "")]
)
def test_a_refusal_leaves_nothing(server, store, tmp_path, verb, ending):
    def meddle(method, name, carry_out):
        is_refused = (method if name else "LIST") == verb and name.endswith(ending)
        return error(403, "AccessDenied") if is_refused else carry_out()

    server.meddle = meddle
    with pytest.raises(RemoteError, match=r"AccessDenied: The mock says no$"):
        store.remote.connect(URL, tmp_path / "key")
    assert server.names() == [] and not (tmp_path / "key").exists() and store.remote.status() is None


@pytest.mark.parametrize("name_lost", [MARKER, f"{MARKER}-trial"])
def test_a_put_whose_answer_is_lost(server, store, tmp_path, name_lost):
    def meddle(method, name, carry_out):
        answer = carry_out()
        return None if (method, name) == ("PUT", name_lost) else answer

    server.meddle = meddle
    with contextlib.suppress(RemoteError):
        store.remote.connect(URL, tmp_path / "key")
    is_founded = name_lost == MARKER
    assert server.names() == [MARKER] * is_founded
    assert (tmp_path / "key").exists() == (store.remote.status() is not None) == is_founded


def test_the_key_stays_for_a_marker_that_arrives_late(server, store, tmp_path, monkeypatch):
    late, given_up = [], threading.Event()

    def meddle(method, name, carry_out):
        if (method, name) != ("PUT", MARKER):
            return carry_out()
        late.append(carry_out)
        given_up.wait()

    server.meddle = meddle
    with (
        monkeypatch.context() as patch,
        pytest.raises(RemoteError, match=r"does not answer; the new key .* is kept"),
    ):
        patch.setattr(bucket, "_STALL_SECONDS", 2)
        store.remote.connect(URL, tmp_path / "key")
    given_up.set()
    assert server.names() == [] and store.remote.status() is None
    late[0]()
    assert not store.remote.connect(URL, tmp_path / "key")


def test_a_bad_key_file_leaves_no_folder(store, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "key").write_text("hello")
    for place in ("empty", "empty/new/remote"):
        with pytest.raises(InvalidInput, match="not a key file"):
            store.remote.connect((tmp_path / place).as_uri(), tmp_path / "key")
        with pytest.raises(RemoteError, match="cannot write the key file"):
            store.remote.connect((tmp_path / place).as_uri(), tmp_path / "missing/key")
        assert os.listdir(tmp_path / "empty") == []
    assert (tmp_path / "key").read_text() == "hello"


class FillsUp(Observer):
    def __init__(self, outside, calls):
        self.outside, self.calls = outside, calls

    def before(self, call):
        if call.path.is_relative_to(self.outside) and call.kind != "unlink":
            self.calls -= 1
            if self.calls < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_disk_that_fills_up_at_any_call_leaves_all_or_nothing(tmp_path):
    for calls in range(100):
        (outside := tmp_path / f"outside{calls}").mkdir()
        with observed(FillsUp(outside, calls)) as filling, Store(tmp_path / "store") as store:
            with contextlib.suppress(RemoteError):
                store.remote.connect((outside / "new/remote").as_uri(), outside / "key")
            left = sorted(path.name for path in outside.rglob("*"))
            assert left == (["key", "new", "remote", MARKER] if store.remote.status() else [])
            store.remote.disconnect()
        if filling.calls >= 0:
            break
    assert left and calls > 15


@pytest.mark.parametrize("meanwhile", ["nothing", "opened", "saved"])
def test_the_command_removes_its_new_store_unless_that_is_used(server, tmp_path, meanwhile):
    (path := tmp_path / "store").mkdir()
    (path / "notes").touch()
    others = []

    def meddle(*_):
        if meanwhile != "nothing":
            others.append(Store(path))
        if meanwhile == "saved":
            save(others[0], ids(5), "s")
            others[0].close()
        return error(403, "AccessDenied")

    server.meddle = meddle
    assert cli.run(["remote", "connect", URL, "--key-file", str(tmp_path / "key"), "--store", str(path)]) == 1
    assert Store.exists(path) if others else os.listdir(path) == ["notes"]
    for other in others:
        other.close()
