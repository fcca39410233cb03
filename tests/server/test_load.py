import contextlib
import random
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from sessionstore.engine import Engine
from sessionstore.server import dispatcher
from tests.support.server import Server, cached, first_progress, piece_of, text_of
from tests.support.state import contents

pytestmark = pytest.mark.thorough

COMPLETIONS = "/v1/completions"
LONG = random.Random(0).choices(range(3, 250), k=30_000)


def memory_for(folder, tokens):
    return tokens * Engine.load(folder).geometry.bytes_per_token


def test_interleaved_users_and_a_sigkill_get_the_replies_of_a_server_with_no_store(endless, store, keys):
    histories = {(user, topic): [] for user in keys for topic in range(2)}
    options = ("--store", store.path, "--model", endless)
    with (
        Server(*options, "--memory", memory_for(endless, 2000)) as server,
        Server(*options, "--no-save", "--threads", 1) as plain,
        ThreadPoolExecutor(6) as pool,
    ):
        for round_ in range(4):
            if round_ == 2:
                server.restart()
            for (user, topic), history in histories.items():
                history.append({"role": "user", "content": f"{topic} {user} {round_} " * 12})

            def ask(target, who, round_=round_):
                return target.chat(
                    histories[who], key=keys[who[0]], max_tokens=30, temperature=1, seed=round_
                )

            for who, answer in zip(histories, list(pool.map(ask, [server] * 6, histories)), strict=True):
                assert text_of(answer) == text_of(ask(plain, who))
                assert cached(answer) >= 100 * round_ and (round_ != 2 or answer["cache"]["source"] == "disk")
                histories[who].append({"role": "assistant", "content": text_of(answer)})


def test_replies_that_outgrow_the_memory_take_turns_and_stay_the_same(endless, store):
    prompts, budget = [LONG[at : at + 100] for at in range(4)], memory_for(endless, 800)
    expected = [Engine.load(endless).generate(prompt, max_tokens=600).text for prompt in prompts]
    for saving in ([], ["--no-save"]):
        with (
            Server("--store", store.path, "-m", endless, "--memory", budget, *saving) as server,
            ThreadPoolExecutor(4) as pool,
        ):
            bodies = [{"prompt": prompt, "max_tokens": 600, "temperature": 0} for prompt in prompts]
            answers = [pool.submit(server.call, "POST", COMPLETIONS, body) for body in bodies]
            while not all(answer.done() for answer in answers):
                assert server.call("GET", "/health")["memory"]["bytes"] <= budget
            assert [answer.result()["choices"][0]["text"] for answer in answers] == expected


def test_a_context_that_the_memory_shortens_is_announced(store, endless):
    options = ("--store", store.path, "-m", endless, "--context", 4000)
    with Server(*options, "--memory", memory_for(endless, 1000)) as server:
        context = server.call("GET", "/health")["context"]
        assert f"the context is {context:,} tokens, not 4,000: --memory" in "".join(server.log)


def test_a_long_paste_stops_nobody_and_a_client_that_leaves_keeps_its_prefill(server, keys):
    with server.stream(COMPLETIONS, prompt=LONG, key=keys["ada"]) as chunks:
        first_progress(chunks)
        server.chat("Hi", key=keys["bob"])
        assert server.call("GET", "/health")["queue"] == 1
    server.wait_until_idle()
    with server.stream(COMPLETIONS, prompt=LONG, key=keys["ada"]) as chunks:
        opening = next(chunk for chunk in chunks if "prompt_progress" in chunk)
        assert 0 < opening["prompt_progress"]["cache"] < len(LONG) - 1


def test_waiting_streams_are_kept_alive_and_the_queue_has_an_end(server, keys):
    with contextlib.ExitStack() as streams:
        for _ in range(dispatcher.MAX_TURNS_OF_A_USER):
            last = streams.enter_context(
                server.stream("/v1/sessions/s/messages", content="Go", key=keys["ada"])
            )
        assert [piece_of(next(last)), next(last)] == ["", ": keep-alive"]
        assert server.chat("Hi", key=keys["ada"], status=429)["error"]["code"] == "queue_full"
        server.chat("Hi", key=keys["bob"])
    server.wait_until_idle()


def test_sigterm_saves_what_is_running(server, store):
    with server.stream("/v1/sessions/s/messages", content="Go", temperature=1) as chunks:
        said = next(filter(None, map(piece_of, chunks)))
        server.process.send_signal(signal.SIGTERM)
        *rest, last = chunks
    assert last["error"]["code"] == "shutting_down" and server.process.wait() == 0
    session = store.session("s")
    assert session.messages[-1]["content"] == said + "".join(map(piece_of, rest))
    assert session.cached_tokens == session.length - 1


def test_a_reply_stands_without_its_state_but_a_lost_transcript_is_told(server, store):
    def limit_files_to(size):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    server.say("s", "One")
    limit_files_to(1000)
    assert server.chat("x" * 100)["cache"]["warning"]
    assert server.say("s", "Two", status=500)["error"]["code"] == "store_error"
    limit_files_to(resource.RLIM_INFINITY)
    server.say("s", "Three")
    assert contents(store, "s")[::2] == ["One", "Three"]


def test_one_users_many_pastes_leave_a_seat_for_another(server, keys):
    with contextlib.ExitStack() as streams:
        for first in range(10):
            streams.enter_context(
                server.stream(COMPLETIONS, prompt=LONG[first:], max_tokens=1, key=keys["ada"])
            )
        server.chat("Hi", key=keys["bob"])
        assert server.call("GET", "/health")["queue"] == 10
