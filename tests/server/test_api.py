import contextlib
import json
import resource
import shutil
import socket

import openai
import pytest

from sessionstore.cli.output import safe
from sessionstore.conversation.messages import Message
from sessionstore.conversation.thinking import ThinkingSplitter
from sessionstore.server.routes.responses import MAX_STORED_RESPONSES
from tests.support.commands import refusal, run
from tests.support.models import REAL, tiny_copy
from tests.support.server import Server, cached, text_of
from tests.support.state import ids, payloads, save

HI = [{"role": "user", "content": "Name a river in Italy."}]


def test_the_official_client_with_a_real_model(store, cached_kernels):
    with Server("--store", store.path, "--model", REAL) as server:
        client = server.client()
        assert [model.id for model in client.models.list()] == [REAL]

        def ask(messages=HI, **options):
            return client.chat.completions.create(
                model=REAL, messages=messages, **{"temperature": 0} | options
            )

        whole = ask(max_completion_tokens=8, user="ignored", store=False, metadata={"a": "b"})
        text = whole.choices[0].message.content
        assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 8)
        *chunks, usage = ask(max_tokens=8, stream=True, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        assert chunks[0].choices[0].delta.role == "assistant"
        assert chunks[-1].choices[0].finish_reason == "length"
        assert usage.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
        word = text.split()[2]
        stopped = ask(stop=[word]).choices[0]
        assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(word)], "stop")
        assert ask([{"role": "user", "content": "Hi"}], max_tokens=60).choices[0].finish_reason == "stop"
        sampled = [
            ask(temperature=1.5, top_p=0.99, seed=seed, max_tokens=8).choices[0].message.content
            for seed in (1, 1, 2)
        ]
        assert sampled[0] == sampled[1] != sampled[2]

        plain = ask([{"role": "system", "content": "Be\nbrief."}, *HI], max_tokens=1)
        parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
        spelt = ask([{"role": "developer", "content": parts}, *HI], max_tokens=1)
        assert spelt.usage.prompt_tokens_details.cached_tokens == plain.usage.prompt_tokens - 1

        def complete(**options):
            return client.completions.create(
                model=REAL, prompt="cat cat cat cat", temperature=0, max_tokens=8, **options
            )

        assert "".join(chunk.choices[0].text for chunk in complete(stream=True)) == complete().choices[0].text
        penalised, usual = (complete(**more).choices[0].text for more in ({"frequency_penalty": 2}, {}))
        assert penalised.count("cat") < usual.count("cat")
        with pytest.raises(openai.BadRequestError) as refused:
            ask(functions=[{"name": "f"}])
        assert (refused.value.param, refused.value.code) == ("functions", "unsupported_parameter")


def test_bad_requests_are_refused_by_name_before_any_work(server, store):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    for fields, cause in [
        ({"n": 2}, "n is not supported"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 1000, "max_tokens": None}, "times max_tokens"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"logit_bias": {"5000": 1}}, "outside the vocabulary"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"stop": ["x"] * 100}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages.0.role"),
        ({"messages": HI * 10_001}, "at most 10000"),
        ({"messages": image}, "no images"),
        ({"messages": "x" * 2**17, "stream": True}, "do not fit the context"),
        ({"messages": "x" * 2**23 + "x"}, "far longer than the context"),
    ]:
        error = server.chat(**{"messages": HI} | fields, status=400)["error"]
        assert cause in error["message"] and error["type"] == "invalid_request_error"
    for body, status, cause in [
        (b"{", 400, "not JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "a", "top_p": NaN}', 400, "JSON"),
        (b'{"prompt": [999]}', 400, "outside the vocabulary"),
        (b'{"prompt": ""}', 400, "empty"),
        (b'{"prompt": ["a", "b"]}', 400, "several"),
        (b'{"a":' + b"[" * 100 + b"]" * 100 + b"}", 400, "nested deeper"),
        (b"[" * 100_000, 400, "nested deeper"),
        (b" " * (2**24 + 1), 413, "larger than the limit"),
        (iter([b" " * 2**20] * 17), 413, "larger than the limit"),
    ]:
        response = server.http.post("/v1/completions", content=body, headers={"Connection": "keep-alive"})
        assert response.status_code == status and cause in response.json()["error"]["message"]
    assert server.call("GET", "/v1/audio", status=404)["error"]["code"] == "no_such_route"
    assert not payloads(store.path)
    harmless = {"prompt": "a", "n": 1, "tools": [], "seed": None, "logit_bias": {}, "anything": {"else": 1}}
    marked = b"\xef\xbb\xbf" + json.dumps(harmless).encode()
    assert server.http.post("/v1/completions", content=marked).status_code == 200


def test_answers_and_metrics_count_the_drafts_that_come_from_a_clients_earlier_request(server):
    asked = {"temperature": 1, "seed": 1, "max_tokens": 60}
    first = server.chat("Hello", **asked)
    server.restart()
    again = server.chat("Hello", **asked)
    drafted, accepted = (again["cache"][f"{kind}_tokens"] for kind in ("drafted", "accepted"))
    assert text_of(again) == text_of(first) and drafted >= accepted > 30 > first["cache"]["accepted_tokens"]
    metrics = server.http.get("/metrics").text
    assert f"drafted_tokens_total {drafted}.0" in metrics and f"accepted_tokens_total {accepted}.0" in metrics


def test_the_cache_field_says_where_a_prefix_came_from_and_why_it_ends(server, store):
    history = [{"role": "user", "content": "a" * 100}, {"role": "assistant", "content": "b" * 100}]
    first = server.chat([*history, {"role": "user", "content": "one"}])
    edited = server.chat([*history, {"role": "user", "content": "two"}])
    server.restart()
    regenerated = server.chat([*history, {"role": "user", "content": "one"}])
    told = [(answer["cache"]["source"], answer["cache"]["reason"]) for answer in (first, edited, regenerated)]
    assert told == [("none", "not_stored"), ("memory", "diverged"), ("disk", "complete")]
    total = first["usage"]["prompt_tokens"]
    assert (cached(edited), cached(regenerated)) == (total - len("one_\n_assistant\n"), total - 1)
    assert text_of(regenerated) == text_of(first)

    before = payloads(store.path)
    server.chat("private " * 200, save=False)
    assert payloads(store.path) == before
    metrics = server.http.get("/metrics").text
    assert f"sessionstore_cached_tokens_total {total + 5}" in metrics and "private" not in metrics
    for name in (
        'lookups_total{source="disk"} 2',
        "first_token_seconds_count",
        "queue 0",
        "store_bytes",
        "evictions_total",
    ):
        assert f"sessionstore_{name}" in metrics


def test_thinking_comes_as_reasoning_content(tmp_path, store, cached_kernels):
    folder = tiny_copy("qwen3", tmp_path / "thinker")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    template = settings["chat_template"].replace("{% endif %}", "{% else %}<think>{% endif %}")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    with Server("--store", store.path, "--model", folder) as server:
        on, off = (
            server.chat("Hi", max_tokens=20, **fields)["choices"][0]["message"]
            for fields in ({}, {"reasoning_effort": "none"})
        )
        thinker = {"model": "any", "messages": HI, "max_tokens": 20, "thinking": {"type": "adaptive"}}
        with server.anthropic().messages.stream(**thinker, extra_body={"temperature": 0}) as stream:
            (thought,) = stream.get_final_message().content
        responses = server.client().responses
        (item,) = responses.create(model="any", input=HI, max_output_tokens=20, temperature=0).output
        assert thought.signature and thought.thinking == item.content[0].text != ""
        server.say("s", "Hi", max_tokens=20)
        _, stored = server.call("GET", "/v1/sessions/s")["messages"]
        assert stored["reasoning_content"] == on["reasoning_content"]
    assert on["reasoning_content"] and not on["content"]
    assert off["content"] and "reasoning_content" not in off


@pytest.mark.parametrize("size", [1, 2, 3, 100])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\na </b\n</think>\n\nc <think>", {"reasoning_content": "a </b\n", "content": "c <think>"}),
        (" <thin k", {"content": " <thin k"}),
        ("<think>cut </thi", {"reasoning_content": "cut </thi"}),
    ],
)
def test_thoughts_are_split_the_same_however_the_text_is_cut(text, expected, size):
    splitter = ThinkingSplitter(begun=False)
    deltas = [delta for at in range(0, len(text), size) for delta in splitter.push(text[at : at + size])]
    found = Message.from_deltas(deltas + splitter.push("", final=True)).plain()
    assert found == {"role": "assistant", "content": ""} | expected


def test_the_models_sampling_defaults_apply_and_the_model_can_be_read_by_name(endless, store, tmp_path):
    endless = shutil.copytree(endless, tmp_path / "endless")
    (endless / "generation_config.json").write_text('{"do_sample": true, "temperature": 5.0, "top_k": 1}')
    with Server("--store", store.path, "--model", endless) as server:
        texts = [
            text_of(server.chat("Hi", temperature=None, top_k=k, seed=n)) for k in (None, 0) for n in (1, 2)
        ]
        assert server.client().models.retrieve("endless").sampling_defaults == {"temperature": 5, "top_k": 1}
        server.call("GET", "/v1/models/some/other", status=404)
    assert texts[0] == texts[1] and texts[2] != texts[3]
    assert run("chat", "--no-save", "-m", endless, "--max-tokens", 6, "Hi").stdout == safe(texts[0]) + "\n"


def test_a_body_of_too_many_values_is_refused_unparsed_but_commas_in_text_are_no_values(shared_server):
    for field in ("prompt", "stop"):
        error = shared_server.call(
            "POST", "/v1/completions", {"prompt": "a", field: [1.5] * 10**6}, status=400
        )
        assert "values" in error["error"]["message"]
    error = shared_server.call("POST", "/v1/completions", {"prompt": [1, "x"]}, status=400)
    assert "position 1" in error["error"]["message"]
    shared_server.chat("Hi", metadata={"note": ',[{"\\' * 200_000})


@pytest.mark.thorough
def test_silent_and_stalled_clients_lock_nobody_out(endless, store):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    with (
        Server("--store", store.path, "-m", endless, preexec_fn=few_files) as server,
        contextlib.ExitStack() as stack,
    ):
        clients = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(300)
        ]
        for client in clients[-10:]:
            client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        server.say("s", "Hi")
        assert clients[-1].recv(12) == b"HTTP/1.1 408" and clients[-11].recv(1) == b""
    assert len(server.log) < 10


def test_only_the_named_origins_may_call_from_a_browser(endless, store):
    named, other = "https://chat.example.org", "https://other.example.org"
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    with Server(
        "--store", store.path, "-m", endless, "--cors-origin", "HTTPS://chat.example.org:443/"
    ) as server:
        allowed = server.http.options("/v1/messages", headers={"Origin": named} | asking).headers
        assert allowed["access-control-allow-origin"] == named
        assert allowed["access-control-allow-headers"] == "x-api-key"
        answered = server.http.get("/v1/models", headers={"Origin": named})
        assert answered.headers["access-control-allow-origin"] == named
        refused = server.http.get("/v1/models", headers={"Origin": other})
        assert refused.status_code == 403 and "access-control-allow-origin" not in refused.headers
    assert "no origin" in refusal("serve", "--cors-origin", "*")


def test_only_a_users_latest_responses_are_kept(server, store):
    def create(**fields):
        return server.call("POST", "/v1/responses", {"input": "Hi", "max_output_tokens": 1} | fields)["id"]

    oldest, continued = create(), create()
    for number in range(MAX_STORED_RESPONSES - 2):
        store.fork(oldest, f"{oldest}{number}")
    newest = create(previous_response_id=continued)
    kept = {session.name for session in store.sessions()}
    assert {continued, newest} < kept and oldest not in kept and len(kept) <= MAX_STORED_RESPONSES


@pytest.mark.parametrize("use", ["follow-up", "unstored follow-up", "reading", "another board's follow-up"])
def test_a_response_that_is_in_use_does_not_expire(server, store, use):
    def create(**fields):
        return server.call("POST", "/v1/responses", {"input": "Hi", "max_output_tokens": 1} | fields)["id"]

    used, unused = create(instructions="Be brief"), create(input="Other")
    for number in range(MAX_STORED_RESPONSES - 4):
        store.fork(unused, f"{unused}{number}")
    if use == "reading":
        server.call("GET", f"/v1/responses/{used}")
    elif use == "another board's follow-up":
        save(store, [], f"{used}x", metadata={"response": {"previous_response_id": used}})
    else:
        create(previous_response_id=used, store=use == "follow-up")
    for _ in range(3):
        create(input="Another")
    kept = {session.name for session in store.sessions()}
    assert used in kept and f"{unused}0" not in kept


def test_the_parts_of_the_storage_add_up(server, store):
    save(store, ids(40), shared=True)
    save(store, ids(100), "trunk")
    save(store, ids(150), "branch")
    save(store, ids(100) + ids(30, 900), "branch")
    save(store, ids(20, 500))
    save(store, ids(90) + ids(5, 800), "twig")
    save(store, ids(20, 600), "resp_api_1")
    save(store, ids(99, 700), "hers", user="ada")
    found = server.call("GET", "/v1/storage")
    assert sum(part["bytes"] for part in found["parts"]) == found["bytes"]
    kinds = {part.get("name", part["kind"]) for part in found["parts"]}
    assert kinds == {"branch", "twig", "common", "former_branches", "anonymous", "responses"}


def test_requests_that_would_lose_something_are_refused(server, store):
    server.say("s", "One")
    server.call("DELETE", "/v1/sessions/other?name=s", status=400)
    server.say("s", "Two", max_tokens=0, status=400)
    assert len(store.session("s").messages) == 2
    wrong = server.http.get("/v1/chat/completions")
    assert (wrong.json()["error"]["code"], wrong.headers["allow"]) == ("method_not_allowed", "POST")


@pytest.mark.parametrize(
    "fields", [{"tool_calls": []}, {"role": "assistant"}, {"role": "tool"}, {"messages": []}]
)
def test_what_a_session_cannot_take_is_refused_by_name(shared_server, fields):
    assert next(iter(fields)) in shared_server.say("new", "Hi", status=400, **fields)["error"]["message"]
    shared_server.call("GET", "/v1/sessions/new", status=404)


def test_the_list_comes_in_pages_and_whole(server, store):
    for number in range(7):
        save(store, ids(3), str(number))
    pages, query = [], "limit=3"
    for _ in range(3):
        pages.append(server.call("GET", f"/v1/sessions?{query}"))
        query = f"limit=3&after={pages[-1]['next']}"
    assert ["".join(found["name"] for found in page["data"]) for page in pages] == ["654", "321", "0"]
    assert [page["has_more"] for page in pages] == [True, True, False]
    assert server.call("GET", "/v1/sessions")["data"] == [found for page in pages for found in page["data"]]
    for bad in ("limit=0", "limit=many", "limit=1001", "after=x"):
        server.call("GET", f"/v1/sessions?{bad}", status=400)
