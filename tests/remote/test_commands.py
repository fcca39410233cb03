"""The commands, the chat and the server, as real processes."""

import pytest

from sessionstore import Store
from tests.remote.conftest import only_folder, sync, texts
from tests.support.commands import refusal, report, run, start
from tests.support.server import Server, cached, text_of, wait_until
from tests.support.state import ids, said, save

pytestmark = pytest.mark.thorough


@pytest.fixture
def two(remote, tmp_path):
    places = [("--store", tmp_path / name) for name in "ab"]
    notes = [
        run("remote", "connect", remote.url, "--key-file", tmp_path / "key", *at).stderr for at in places
    ]
    assert "if the key is lost" in notes[0] and "key" not in notes[1]
    return places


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


@only_folder
def test_rm_asks_for_news_and_erases_no_turn_that_it_brings(two, remote):
    with Store(two[0][1]) as a, Store(two[1][1]) as b:
        save(a, ids(9), "scratch", messages=said("one"))
        sync(a, b)
        save(a, ids(19), "scratch", messages=said("one", "two"))
        a.remote.sync()
        assert "nothing was erased" in refusal("rm", "scratch", *two[1])
        assert texts(b) == {("default", "scratch"): ["one", "two"]}
        save(a, ids(29), "scratch", messages=said("one", "two", "three"))
        run("rm", "scratch", *two[1])
        assert remote.names("transcripts") == []
        a.remote.sync()
        assert "is back" in run("remote", "sync", *two[1]).stderr
        assert "its delete had not seen" in run("ls", *two[1]).stdout
        run("rm", "scratch", *two[1])
        a.remote.sync()
        assert texts(a) == {}


def test_a_chat_takes_in_a_turn_that_came_while_it_waited(store, tiny):
    options = ("chat", "-s", "s", "--store", store.path, "--model", tiny, "--max-tokens", 2)
    with start(*options) as waiting:
        print("One", file=waiting.stdin, flush=True)
        wait_until(store.sessions)
        before = store.session("s")
        store.save(before.geometry, before.tokens, None, session="s", messages=before.messages + said("Two"))
        assert "changed elsewhere" in waiting.communicate("Three\n")[1] and waiting.returncode == 0
    assert [each["content"] for each in store.session("s").messages if each["role"] == "user"] == [
        "One",
        "Two",
        "Three",
    ]


@only_folder
def test_rm_erases_no_session_that_only_its_news_has_brought(board):
    a, b = board("a"), board("b")
    save(a, [], "scratch", messages=said("one"))
    sync(a, b)
    b.delete("scratch")
    save(a, [], "scratch", messages=said("one", "two"))
    a.remote.sync()
    assert "nothing was erased" in refusal("rm", "scratch", "--store", b.path)
    assert texts(b) == {("default", "scratch"): ["one", "two"]}


@only_folder
def test_a_response_goes_on_at_the_other_server_at_once(two, tiny):
    with Server(*two[0], "--model", tiny) as a, Server(*two[1], "--model", tiny) as b:
        for source, other in ((a, b), (b, a)):
            source.say(name := str(source.port), "Hello")
            wait_until(lambda at=other, name=name: at.http.get(f"/v1/sessions/{name}").status_code == 200)
        body = {"input": "Go on.", "max_output_tokens": 16}
        for server in (a, b, a, b):
            body["previous_response_id"] = server.call("POST", "/v1/responses", body)["id"]
            wait_until(
                lambda at=server: 'waiting{what="sessions_to_send"} 0.0' in at.http.get("/metrics").text
            )
