from urllib.parse import quote

from sessionstore import Store
from sessionstore.chat import thinking
from sessionstore.keyring import Keyring
from tests.support.commands import refusal, report, run
from tests.support.server import Server, cached, piece_of, text_of
from tests.support.state import holders, ids, said, save

DATA_ROUTES = [
    ("GET", "/v1/models"),
    ("POST", "/v1/chat/completions"),
    ("POST", "/v1/completions"),
    ("GET", "/v1/sessions"),
    ("GET", "/v1/sessions/s"),
    ("PATCH", "/v1/sessions/s"),
    ("DELETE", "/v1/sessions/s"),
    ("POST", "/v1/sessions/s/messages"),
    ("POST", "/v1/sessions/s/fork"),
    ("POST", "/v1/sessions/s/stop"),
    ("GET", "/v1/storage"),
    ("DELETE", "/v1/storage/anonymous"),
]


def test_without_keys_only_this_machine_and_its_own_page_may_ask(server, endless, store):
    server.chat("Hi", headers={"Origin": server.url})
    server.chat("Hi", headers={"Host": f"localhost:{server.port}"})
    for headers in (
        {"Host": "board.example"},
        {"Origin": "http://page.example"},
        {"Origin": "null"},
        {"X-Forwarded-For": "192.0.2.1"},
    ):
        server.chat("Hi", headers=headers, status=403)
    assert "only to loopback" in refusal(
        "serve", "--store", store.path, "-m", endless, "--host", "0.0.0.0", "--port", 0
    )
    assert "cannot listen" in refusal("serve", "--store", store.path, "-m", endless, "--port", server.port)


def test_keys_take_effect_at_once_and_stay_required(server, store):
    at = ("--store", store.path)
    added = run("users", "add", "ada", *at)
    key = added.stdout.removesuffix("\n")
    assert key.isprintable() and str(store.path) in added.stderr and str(store.path) in server.log[0]
    assert not holders(store.path, key)
    for method, path in DATA_ROUTES:
        assert server.call(method, path, {}, status=401)["error"]["code"] == "invalid_api_key"
    server.say("s", "Hi", key=key, user="bob")
    assert [session.user for session in store.sessions()] == ["ada"]
    run("users", "quota", "ada", "1 MB", *at)
    assert (
        server.call("GET", "/v1/storage", key=key)["quota"] == report("users", "ls", *at)[0]["quota"] == 10**6
    )
    new = run("users", "rotate", "ada", *at).stdout.strip()
    server.chat("Hi", key=key, status=401), server.chat("Hi", key=new)
    assert "still has a key" in refusal("users", "open", *at)
    run("users", "rm", "ada", "--erase", "--yes", *at)
    server.chat("Hi", key=new, status=401), server.chat("Hi", status=401)
    assert not store.sessions()
    run("users", "open", *at)
    server.chat("Hi")


def test_a_rebuilt_catalogue_keeps_the_server_closed(tmp_path):
    with Store(tmp_path) as store:
        key = Keyring(store).add("ada")
    Store.rebuild(tmp_path)
    with Store(tmp_path) as store:
        assert Keyring(store).holder_of(key).user == "ada"
    (tmp_path / "catalogue.db").write_bytes(b"lost" * 2000)
    Store.rebuild(tmp_path)
    with Store(tmp_path) as store:
        assert Keyring(store).required() and Keyring(store).holder_of(key) is None


def test_nobody_reaches_anothers_sessions_or_state(server, keys, store):
    server.say("diary", "a secret " * 20, key=keys["ada"])
    before = store.session("diary", user="ada")
    for method, action in [("GET", ""), ("PATCH", ""), ("DELETE", ""), ("POST", "/fork")]:
        server.call(method, f"/v1/sessions/diary{action}", {"name": "mine"}, key=keys["bob"], status=404)
    assert server.call("GET", "/v1/sessions", key=keys["bob"])["data"] == []
    same, other = (
        server.say("diary", "a secret " * 20, key=keys["bob"]),
        server.say("diary", "unlike it", key=keys["cy"]),
    )
    assert cached(same) == 0 and same["cache"]["detail"] == other["cache"]["detail"]
    assert store.session("diary", user="ada").revision == before.revision
    assert "ada" not in server.http.get("/metrics").text + server.http.get("/health").text


def test_a_gateways_end_users_are_apart(server, keys, store):
    gateway = run("users", "add", "web", "--gateway", "--store", store.path).stdout.strip()
    server.chat("Hi", key=keys["ada"])
    assert server.call("GET", "/v1/models", key=gateway)["data"]
    assert "X-OpenWebUI-User-Id" in server.chat("Hi", key=gateway, status=400)["error"]["message"]
    answers = [
        server.chat("Hi", key=gateway, headers={"X-OpenWebUI-User-Id": name})
        for name in ("ada", "bob", "ada")
    ]
    assert [cached(answer) > 0 for answer in answers] == [False, False, True]
    assert cached(server.chat("Hi", key=keys["bob"], headers={"X-Sessionstore-User": "ada"})) == 0
    assert {part.user for part in store.stats().usage} == {"ada", "bob", "web/ada", "web/bob"}
    assert "web/NAME" in refusal("users", "quota", "web", "1G", "--store", store.path)
    assert "end user of gateway" in refusal("users", "add", "web/ada", "--store", store.path)


def test_a_warmed_system_prompt_serves_everyone_and_nothing_more_does(server, keys, store, endless, tmp_path):
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbf" + b"Be kind.\r\n" * 30)
    run("warm", "--store", store.path, "-m", endless, "--file", tmp_path / "prompt.txt", "-s", "house")
    store.prune(max_bytes=0)
    house = store.session("house")
    messages = [{"role": "system", "content": "Be kind.\n" * 30}, {"role": "user", "content": "Hi"}]
    assert [cached(server.chat(messages, key=key)) for key in keys.values()] == [house.length] * 3
    assert house.pinned and house.length > 270


def test_named_sessions_are_those_of_the_commands(server, store, endless):
    name = "a/b?c=%2F <é>"
    path = f"/v1/sessions/{quote(name, safe='')}"
    first = server.say(quote(name, safe=""), "One", system="Be brief")
    run("chat", "--store", store.path, "-s", name, "--max-tokens", 3, "Two")
    whole = server.call("GET", path)
    assert [message["content"] for message in whole["messages"]][:4] == [
        "Be brief",
        "One",
        text_of(first),
        "Two",
    ]
    assert len(server.call("POST", f"{path}/fork", {"name": "..", "keep": 3}, status=201)["messages"]) == 3
    assert server.call("PATCH", "/v1/sessions/-?name=..", {"name": "branch", "pinned": True})["pinned"]
    server.call("PATCH", path, {"name": "branch"}, status=409)
    server.say("branch", "Stale", revision=0, status=409)
    regenerated = server.say("branch", "One", keep=1)
    assert (
        text_of(regenerated) == text_of(first) and cached(regenerated) == first["usage"]["prompt_tokens"] - 1
    )
    server.call("DELETE", path)
    assert [found["name"] for found in report("ls", "--store", store.path)] == ["branch"]
    with Server("--store", store.path, "--model", endless, "--no-save") as unsaved:
        assert unsaved.call("GET", "/v1/sessions", status=400)["error"]["code"] == "saving_off"


def test_rm_from_another_process_clears_the_servers_memory(server, store):
    server.say("gone", "a secret " * 20)
    server.say("stays", "something else " * 20)
    run("rm", "gone", "--store", store.path)
    server.wait_until(lambda health: health["memory"]["conversations"] == 1)
    assert cached(server.say("again", "a secret " * 20)) == len("_user\n")


def test_a_session_that_is_deleted_during_its_turn_stays_erased(server, store):
    server.say("s", "hush " * 30)
    secret = store.session("s").tokens[20:60]
    with server.stream("/v1/sessions/s/messages", content="x" * 20_000, max_tokens=1) as chunks:
        next(chunk for chunk in chunks if "prompt_progress" in chunk)
        store.delete("s")
        assert list(chunks)[-1]["error"]["code"] == "session_conflict"
    assert not store.sessions() and not holders(store.path, secret)


def test_a_deleted_session_stays_erased_when_its_client_leaves_during_the_prefill(server, store):
    server.say("s", "hush " * 30)
    secret = store.session("s").tokens[20:60]
    with server.stream("/v1/sessions/s/messages", content="x" * 100_000) as chunks:
        next(chunk for chunk in chunks if "prompt_progress" in chunk)
        store.delete("s")
    server.wait_until_idle()
    assert not holders(store.path, secret)


def test_removing_a_user_ends_their_running_reply_and_keeps_none_of_it(server, keys, store):
    with server.stream("/v1/sessions/s/messages", content="Go", key=keys["ada"]) as chunks:
        next(filter(piece_of, chunks))
        run("users", "rm", "ada", "--erase", "--yes", "--store", store.path)
        assert list(chunks)[-1]["error"]["code"] == "invalid_api_key"
    assert store.stats().sessions == store.stats().segments == 0


def test_keep_counts_the_stored_messages_when_a_system_prompt_is_added(server, store):
    first = server.say("s", "One")
    server.say("s", "Two", system="Be brief", keep=2)
    assert [message["content"] for message in store.session("s").messages[:4]] == [
        "Be brief",
        "One",
        text_of(first),
        "Two",
    ]


def test_a_fork_keeps_just_the_messages_asked_for_when_they_have_no_ends(server, store):
    save(store, ids(30), "s", messages=said("one", "two", "three"))
    fork = server.call("POST", "/v1/sessions/s/fork", {"name": "f", "keep": 2}, status=201)
    assert fork["messages"] == said("one", "two")
    server.call("POST", "/v1/sessions/s/fork", {"name": "f", "keep": 1}, status=409)


def test_requests_that_would_lose_something_are_refused(server, store):
    server.say("s", "One")
    server.call("DELETE", "/v1/sessions/other?name=s", status=400)
    server.say("s", "Two", max_tokens=0, status=400)
    assert len(store.session("s").messages) == 2
    wrong = server.http.get("/v1/chat/completions")
    assert (wrong.json()["error"]["code"], wrong.headers["allow"]) == ("method_not_allowed", "POST")


def test_the_first_key_ends_no_reply_and_a_new_key_erases_no_state(server, store):
    with server.stream("/v1/completions", prompt="Go", max_tokens=1500, key="unused") as chunks:
        next(filter(piece_of, chunks))
        key = Keyring(store).add("ada")
        assert list(chunks)[-1] == "data: [DONE]"
    before = server.chat("An earlier conversation", key=key, stream_options={"include_usage": None})
    with server.stream("/v1/chat/completions", messages=said("Go"), key=key) as chunks:
        next(filter(piece_of, chunks))
        key = Keyring(store).rotate("ada")
        assert list(chunks)[-1]["error"]["code"] == "invalid_api_key"
    server.restart()
    assert cached(server.chat("An earlier conversation", key=key)) == before["usage"]["prompt_tokens"] - 1


def test_a_stopped_prefill_reports_what_it_computed(server):
    with server.stream("/v1/sessions/s/messages", content="x" * 100_000) as chunks:
        next(chunk for chunk in chunks if "prompt_progress" in chunk)
        server.call("POST", "/v1/sessions/s/stop", status=204)
        (report,) = [chunk["cache"] for chunk in chunks if "cache" in chunk]
    assert 0 < report["computed_tokens"] < 100_000


def test_a_stored_reply_that_only_mentions_the_closing_marker_reads_back_whole():
    reply = "Models end a thought with </think> and go on."
    assert thinking.split({"content": reply} | thinking.mark(reply, begun=False)) == ("", reply)
