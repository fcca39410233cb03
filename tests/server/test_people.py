import pytest

from sessionstore import Store
from sessionstore.conversation import thinking
from sessionstore.store.keyring import Keyring
from tests.support.commands import refusal, report, run
from tests.support.server import cached, piece_of
from tests.support.state import holders, said

pytestmark = pytest.mark.thorough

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


def test_a_stored_reply_that_only_mentions_the_closing_marker_reads_back_whole():
    reply = "Models end a thought with </think> and go on."
    assert thinking.split({"content": reply} | thinking.mark(reply, begun=False)) == ("", reply)


def test_the_first_users_chats_can_be_handed_to_a_key(server, store):
    at = ("--store", store.path)
    first = server.say("s", "Before there were keys")
    added = run("users", "add", "ada", *at)
    assert "users adopt" in added.stderr and "no key" in refusal("users", "adopt", "adda", *at)
    assert "1 session" in run("users", "adopt", "ada", *at).stdout
    again = server.say("s", "Before there were keys", keep=0, key=added.stdout.strip())
    assert cached(again) == first["usage"]["prompt_tokens"] - 1
    assert {part.user for part in store.usage()} == {"ada"}


def test_a_keyring_goes_on_after_its_store_has_rebuilt_the_catalogue(store):
    keyring = Keyring(store)
    key = keyring.add("ada")
    with store.folder.catalogue.borrow() as db:
        db.execute("PRAGMA foreign_keys = OFF; INSERT INTO messages VALUES (9, 0, 0, '{}')")
    assert store.verify(repair=True).problems[0].kind == "catalogue"
    assert keyring.holder_of(key).user == "ada"
