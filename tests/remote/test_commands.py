"""The commands, the chat and the server, as real processes."""

import time

import pytest

from sessionstore import Store
from tests.remote.conftest import only_folder
from tests.support.commands import refusal, report, run
from tests.support.server import Server, cached, text_of


@pytest.fixture
def two(remote, tmp_path):
    places = [("--store", tmp_path / name) for name in "ab"]
    notes = [
        run("remote", "connect", remote.url, "--key-file", tmp_path / "key", *at).stderr for at in places
    ]
    assert "if the key is lost" in notes[0] and "key" not in notes[1]
    return places


def wait_until(condition):
    """The deadline only keeps a failing test from hanging."""
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("it never happened")


@only_folder
def test_a_chat_goes_on_at_another_board(two, tiny, tmp_path):
    (a, b), options = two, ("--model", tiny, "--max-tokens", 4)
    run("chat", "-s", "s", *a, *options, stdin="Hello, this is the first board.\n")
    assert report("remote", "status", *a)["sessions_to_send"] == 0
    assert "from remote" in run("chat", "-s", "s", *b, *options, stdin="And this is the second.\n").stderr

    (tmp_path / "remote").rename(tmp_path / "away")
    assert "1 session to send" in run("chat", "-s", "s", *b, *options, stdin="Is it down?\n").stderr
    assert str(tmp_path / "remote") in refusal("remote", "sync", *b)
    assert "1 session to send" in run("remote", "status", *b).stdout
    (tmp_path / "away").rename(tmp_path / "remote")
    assert "waiting  nothing" in run("remote", "sync", *b).stdout
    assert report("remote", "prune", "--max-bytes", 0, *a)["bytes_freed"] > 0
    assert "disconnected" in run("remote", "disconnect", *a).stdout
    assert "no remote" in run("remote", "status", *a).stdout
    with Store(a[1]) as store:
        assert len(store.session("s").messages) == 6


@pytest.mark.thorough
def test_two_servers_in_turn_keep_a_conversation_warm(two, tiny):
    with Server(*two[0], "--model", tiny) as a, Server(*two[1], "--model", tiny) as b:
        b.say("s", "Hello")
        wait_until(lambda: a.http.get("/v1/sessions/s").status_code == 200)
        messages, before = [], 0
        for turn, server in enumerate([a, b, a, b]):
            messages.append({"role": "user", "content": f"This is turn {turn} of a conversation. " * 3})
            answer = server.chat(messages)
            assert cached(answer) >= before and (answer["cache"]["source"] == "remote" or not turn)
            before = answer["usage"]["prompt_tokens"]
            messages.append({"role": "assistant", "content": text_of(answer)})
            wait_until(lambda at=server: 'waiting{what="bytes_to_send"} 0.0' in at.http.get("/metrics").text)

        b.call("DELETE", "/v1/sessions/s")
        wait_until(lambda: a.http.get("/v1/sessions/s").status_code == 404)
