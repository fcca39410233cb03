"""Named sessions. These tests run on llama.cpp too, so those that reach no back end belong in `test_api.py`."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from sessionstore import Store
from sessionstore.store.tokens import common_length
from tests.support.commands import refusal, report, run
from tests.support.remotes import second_board
from tests.support.server import Server, cached, first_progress, piece_of, text_of
from tests.support.state import contents, holders, ids, said, save, spoil

pytestmark = pytest.mark.thorough

DIGITS = "3141592653" * 10_000  # A token each, with either tokenizer.
SLOW_LOADS = """
import time, sessionstore
load = sessionstore.Store.load
sessionstore.Store.load = lambda *given, **named: time.sleep(0.5) or load(*given, **named)
"""


def test_nobody_reaches_anothers_sessions_or_state(server, keys, store):
    server.say("diary", "a secret " * 20, key=keys["ada"])
    before = store.session("diary", user="ada")
    for method, action in [("GET", ""), ("PATCH", ""), ("DELETE", ""), ("POST", "/fork"), ("POST", "/load")]:
        server.call(method, f"/v1/sessions/diary{action}", {"name": "mine"}, key=keys["bob"], status=404)
    server.call("GET", f"/v1/sessions/-?id={before.id}", key=keys["bob"], status=404)
    assert server.call("GET", f"/v1/sessions/-?id={before.id}", key=keys["ada"])["name"] == "diary"
    assert server.call("GET", "/v1/sessions", key=keys["bob"])["data"] == []
    found = [server.call("GET", "/v1/sessions?q=SECRET", key=keys[user])["data"] for user in ("ada", "bob")]
    assert [[each["spans"][0] for each in data] for data in found] == [[[2, 8]], []]
    same, other = (
        server.say("diary", "a secret " * 20, key=keys["bob"]),
        server.say("diary", "unlike it", key=keys["cy"]),
    )
    assert cached(same) == 0 and same["cache"]["detail"] == other["cache"]["detail"]
    assert store.session("diary", user="ada").revision == before.revision
    assert "ada" not in server.http.get("/metrics").text + server.http.get("/health").text


def test_named_sessions_are_those_of_the_commands(server, store, endless):
    name = "a/b?c=%2F <é>"
    path = f"/v1/sessions/{quote(name, safe='')}"
    first = server.say(quote(name, safe=""), "One", system="Be brief")
    run("chat", "--store", store.path, "-s", name, "--max-tokens", 3, "Two")
    whole = server.call("GET", path)
    texts = [message["content"] for message in whole["messages"]]
    assert texts[:4] == ["Be brief", "One", text_of(first), "Two"]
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
        unsaved.call("POST", "/v1/sessions/s/stop", status=204)


def test_a_session_that_is_opened_is_in_memory_before_its_turn(server, store):
    server.say("s", DIGITS[:300])
    store.fork("s", "same")
    server.restart()
    written = store.stats().tokens_written
    server.call("POST", "/v1/sessions/s/load", status=204)
    assert store.stats().tokens_written == written
    warm = server.say("s", "More")
    assert warm["cache"]["source"] == "memory" and cached(warm) > 300
    server.restart()
    assert text_of(server.say("same", "More")) == text_of(warm)


def test_a_session_that_is_opened_while_it_is_read_ahead_is_loaded_all_the_same(server, tmp_path):
    server.say("s", DIGITS[:300])
    (tmp_path / "sitecustomize.py").write_text(SLOW_LOADS)
    with Server(*server.arguments, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as slow:
        slow.wait_until(lambda health: health["memory"]["conversations"])
        slow.call("POST", "/v1/sessions/s/load", status=204)
        assert slow.say("s", "More")["cache"]["source"] == "memory"


def test_rm_from_another_process_clears_the_servers_memory(server, store):
    server.say("stays", "something else " * 20)
    server.say("gone", "a secret " * 20)
    held = server.call("GET", "/health")["memory"]["conversations"]
    opening = common_length(store.session("gone").tokens, store.session("stays").tokens)
    run("rm", "gone", "--store", store.path)
    server.wait_until(lambda health: health["memory"]["conversations"] == held - 1)
    assert cached(server.say("again", "a secret " * 20)) == opening


def test_a_session_that_is_deleted_during_its_turn_stays_erased(server, store):
    server.say("s", "hush " * 60)
    secret = store.session("s").tokens[20:60]
    with server.stream("/v1/sessions/s/messages", content=DIGITS[:12_000], max_tokens=1) as chunks:
        first_progress(chunks)
        store.delete("s")
        assert list(chunks)[-1]["error"]["code"] == "session_conflict"
    assert not store.sessions() and not holders(store.path, secret)


def test_a_deleted_session_stays_erased_when_its_client_leaves_during_the_prefill(server, store):
    server.say("s", "hush " * 60)
    secret = store.session("s").tokens[20:60]
    with server.stream("/v1/sessions/s/messages", content=DIGITS) as chunks:
        first_progress(chunks)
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
    assert contents(store, "s")[:4] == ["Be brief", "One", text_of(first), "Two"]


def test_a_fork_keeps_just_the_messages_asked_for_when_they_have_no_ends(server, store):
    save(store, ids(30), "s", messages=said("one", "two", "three"))
    fork = server.call("POST", "/v1/sessions/s/fork", {"name": "f", "keep": 2}, status=201)
    assert fork["messages"] == said("one", "two")
    server.call("POST", "/v1/sessions/s/fork", {"name": "f", "keep": 1}, status=409)


def test_a_stopped_prefill_reports_what_it_computed(shared_server):
    with shared_server.stream("/v1/sessions/s/messages", content=DIGITS) as chunks:
        first_progress(chunks)
        shared_server.call("POST", "/v1/sessions/s/stop", status=204)
        (report,) = [chunk["cache"] for chunk in chunks if "cache" in chunk]
    assert 0 < report["computed_tokens"] < 100_000


def test_requests_on_one_session_never_interleave(server, store):
    with ThreadPoolExecutor(5) as pool:
        answers = dict(
            zip("abcde", pool.map(lambda text: server.say("s", text, max_tokens=20), "abcde"), strict=True)
        )
    texts = contents(store, "s")
    assert dict(zip(texts[::2], texts[1::2], strict=True)) == {
        text: text_of(answer) for text, answer in answers.items()
    }


def test_messages_know_their_ends_so_a_fork_holds_nothing_of_the_next(server, store, tokenizer):
    server.say("s", "user", system="Bé brief")
    server.say("s", "My code is 9081726354, voilà")
    session = store.session("s")
    for message in session.messages[:-1]:
        assert tokenizer.decode(session.tokens[: message["end"]]).endswith(message["content"] + "<|im_end|>")
    assert tokenizer.decode(session.tokens).endswith(session.messages[-1]["content"])
    assert tokenizer.decode(session.tokens[session.messages[1]["start"] :]).startswith("user<|im_end|>")
    secret = session.tokens[session.messages[2]["end"] + 6 : session.messages[3]["end"]]
    assert holders(store.path, secret)
    server.call("POST", "/v1/sessions/s/fork", {"name": "f", "keep": 3}, status=201)
    server.call("DELETE", "/v1/sessions/s")
    fork = store.session("f")
    assert fork.cached_tokens == fork.length == session.messages[2]["end"] and not holders(store.path, secret)


def test_a_delete_spares_a_prompt_that_only_opens_the_same_way(server, store):
    other = server.chat("Quite another matter, " * 5)
    quoting = server.chat("My diary says " * 5 + "what?")
    server.say("s", "My diary says " * 5)
    secret = store.session("s").tokens[-30:-20]
    server.call("DELETE", "/v1/sessions/s")
    assert not holders(store.path, secret) and quoting["usage"]["prompt_tokens"]
    assert cached(server.chat("Quite another matter, " * 5)) == other["usage"]["prompt_tokens"] - 1


def test_a_long_prefill_does_not_count_as_another_session(server, store):
    store.limits(max_sessions=2)
    server.say("other", "Hello"), server.say("s", "Hi")
    server.say("s", DIGITS[:3000])
    assert [session.cached_tokens >= session.length - 2 for session in store.sessions()] == [True, True]


def test_stored_rows_that_are_not_finite_are_discarded_and_the_next_reply_is_warm(server, store):
    cold = server.say("s", DIGITS[:300])
    session = store.session("s")
    spoil(store, session.geometry, session.tokens, 100)
    server.restart()
    spoilt = server.say("s", DIGITS[:300], keep=0)
    assert (text_of(spoilt), cached(spoilt), spoilt["cache"]["reason"]) == (text_of(cold), 100, "damaged")
    server.restart()
    warm = server.say("s", DIGITS[:300], keep=0)
    assert (text_of(warm), cached(warm)) == (text_of(cold), cold["usage"]["prompt_tokens"] - 1)


def test_each_retry_of_a_dropped_prompt_starts_further(server):
    starts = []
    for _ in range(5):
        with server.stream("/v1/completions", prompt=DIGITS) as chunks:
            starts.append(first_progress(chunks)["cache"])
    assert starts == sorted(set(starts))


def test_no_turn_is_acknowledged_into_a_store_that_was_replaced(server, store, tmp_path):
    server.say("s", "One")
    shutil.copytree(store.path, tmp_path / "copy")
    shutil.rmtree(store.path)
    (tmp_path / "copy").rename(store.path)
    assert "replaced" in server.say("s", "Two", status=500)["error"]["message"]
    assert "replaced" in server.call("GET", "/health", status=503)["detail"]
    server.restart()
    server.say("s", "Three")
    with Store(store.path) as moved:
        assert contents(moved, "s")[::2] == ["One", "Three"]


def test_a_full_conversation_is_carried_over_again_and_again(endless, store):
    texts = [f"{number}: {DIGITS[:40]}" for number in range(12)]
    with Server("--store", store.path, "-m", endless, "--context", 256) as server:
        names = [server.say("old", text, system="Be brief", continue_as="new")["session"] for text in texts]
        assert "do not fit" in server.say("old", DIGITS[:100], status=400)["error"]["message"]
        assert (
            "taken over" in server.say("old", "Hi", continue_as="new", keep=0, status=400)["error"]["message"]
        )
        server.say("unrelated", "Hi")
        error = server.say("old", DIGITS[:100], continue_as="unrelated", status=400)["error"]
        assert "exists" in error["message"]
        assert list(dict.fromkeys(names))[:3] == ["old", "new", "new-2"]
        for name, text in zip(names, texts, strict=True):
            assert contents(store, name)[0] == "Be brief" and text in contents(store, name)
        store.delete("new")
        assert server.say("old", "Hi", continue_as="new")["session"] not in ("old", "new")


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_delete_finds_the_state_of_a_first_turn_that_was_cut_off(server, store, goes_on):
    with server.stream("/v1/sessions/s/messages", content=DIGITS) as chunks:
        first_progress(chunks)
    server.wait_until_idle()
    assert store.stats().tokens and not store.sessions()
    if goes_on:
        server.say("s", "Never mind")
    server.call("DELETE", "/v1/sessions/s")
    assert store.stats().tokens == 0


def test_chat_goes_back_to_the_sessions_own_model_and_takes_a_piped_document(endless, store):
    chat = ("chat", "--store", store.path, "-s", "s", "--max-tokens", 3)
    run(*chat, "-m", endless, "--context", 2048, "Sum it up.", stdin="A long\r\ndocument.\n")
    before = store.session("s")
    told = run(*chat, "--context", 2048, stdin="/help\nMore\n").stderr
    after = store.session("s")
    assert contents(store, "s")[::2] == ["A long\ndocument.\n\nSum it up.", "More"]
    assert after.geometry == before.geometry and "from disk" in told and "/exit" in told
    store.save(after.geometry, after.tokens, None, session="s", metadata={})
    assert f"last run with {after.model}" in refusal(*chat, "Which model?")


def test_a_user_whose_transcripts_are_full_is_told_before_the_reply(server, store):
    store.limits(max_user_transcript_bytes=100)
    server.say("s", "One")
    assert server.say("s", "Two", stream=True, status=507)["error"]["code"] == "store_full"
    assert (
        len(store.session("s").messages) == 2 and server.call("GET", "/v1/storage")["transcript_bytes"] > 100
    )
    server.call("DELETE", "/v1/sessions/s")
    server.say("s", "Three")


@pytest.mark.parametrize("meanwhile", ["turn", "delete"])
def test_a_reply_outlives_what_another_board_does_meanwhile(server, store, meanwhile):
    server.say("s", "One")
    with second_board(store) as other:
        before = other.session("s")
        with server.stream("/v1/sessions/s/messages", content="Mine") as chunks:
            next(filter(piece_of, chunks))
            if meanwhile == "turn":
                longer = before.messages + said("Theirs")
                other.save(before.geometry, before.tokens, None, session="s", messages=longer)
            else:
                other.delete("s")
            other.remote.sync(), store.remote.sync()
            server.call("POST", "/v1/sessions/s/stop", status=204)
            (name,) = [chunk["session"] for chunk in chunks if "session" in chunk]
        store.remote.sync(), other.remote.sync()
        assert {each.name: other.session(each.name).messages[2]["content"] for each in other.sessions()} == (
            {"s": "Theirs", name: "Mine"} if meanwhile == "turn" else {"s": "Mine"}
        )
        assert other.session(name).messages[3]["finish_reason"] == "cancelled"
    server.call("DELETE", "/v1/sessions/s?revision=0", status=409)


def test_a_follow_up_that_is_not_stored_is_erased_with_its_response(server, store):
    asked = {"input": "My diary says " * 9, "max_output_tokens": 2}
    first = server.call("POST", "/v1/responses", asked | {"instructions": "Be brief"})["id"]
    secret = store.session(first).tokens[-30:-15]
    server.call(
        "POST", "/v1/responses", asked | {"input": "More", "previous_response_id": first, "store": False}
    )
    assert len(set(holders(store.path, secret)) - {"catalogue.db", "catalogue.db-wal"}) == 2
    server.call("DELETE", f"/v1/responses/{first}")
    assert holders(store.path, secret) == []


def test_an_unsent_document_is_read_gives_way_and_belongs_to_its_session(server, store):
    document = {"type": "document", "name": "digits", "text": "3141592653" * 900}
    with server.stream("/v1/sessions/s/messages", content=[document], unsent=True) as reading:
        first_progress(reading)
        server.chat("Someone is waiting", save=False)
        assert list(reading)[-2]["choices"][0]["finish_reason"] == "cancelled"
    assert cached(server.say("s", [document], unsent=True)) > 0 and not store.sessions()
    assert [part["kind"] for part in server.call("GET", "/v1/storage")["parts"]] == ["unanswered"]
    answer = server.say("named otherwise", [{"type": "text", "text": "What is it?"}, document])
    assert answer["cache"]["healthy"] and answer["cache"]["computed_tokens"] < 40

    before = store.session("named otherwise")
    server.say("named otherwise", [document | {"text": "More digits " * 20}], unsent=True)
    assert (
        store.session("named otherwise").revision == before.revision
        and store.stats().tokens > before.length + 40
    )
    server.call("DELETE", "/v1/sessions/named otherwise")
    assert store.stats().tokens == 0


def test_a_stopped_reply_counts_its_tokens_and_a_stale_fork_is_refused(server, store):
    with server.stream("/v1/sessions/s/messages", content="Hi") as reply:
        next(filter(piece_of, reply))
        server.call("POST", "/v1/sessions/s/stop", status=204)
    assert store.session("s").messages[-1]["completion_tokens"] > 0
    stale = {"name": "copy", "revision": store.session("s").revision - 1}
    for more in ({}, {"keep": 1}, {"room_for": "Hi"}):
        server.call("POST", "/v1/sessions/s/fork", stale | more, status=409)
