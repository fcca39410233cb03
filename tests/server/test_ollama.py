"""Ollama's dialect, through its own client. tests/ollama compares its answers with a real Ollama's."""

import json

import ollama
import pytest

from sessionstore.conversation.messages import ToolCall
from sessionstore.server.dialects import ollama as dialect
from tests.support import mixed_gguf
from tests.support.server import Server, bearer

HELLO = [{"role": "user", "content": "hello " * 30}]
FEW = {"num_predict": 5, "temperature": 0}


@pytest.fixture
def client(shared_server):
    return ollama.Client(shared_server.url, trust_env=False)


def test_a_chat_streams_by_default_and_is_warm_for_the_other_dialects(shared_server, client):
    body = {"model": "any", "messages": HELLO, "options": FEW | {"mirostat": 1, "num_ctx": 9, "top_k": 4.0}}
    streamed = shared_server.http.post("/api/chat", content=json.dumps(body))
    *pieces, last = map(json.loads, streamed.text.splitlines())
    assert streamed.headers["content-type"] == "application/x-ndjson" and not any(
        each["done"] for each in pieces
    )
    assert (last["done"], last["done_reason"], last["eval_count"], last["model"]) == (
        True,
        "length",
        5,
        "any",
    )
    whole, other = client.chat("any", HELLO, options=FEW), shared_server.chat(HELLO, max_tokens=5)
    assert "".join(each["message"]["content"] for each in pieces) == whole.message.content
    assert whole.message.content == other["choices"][0]["message"]["content"]
    assert other["cache"]["cached_tokens"] == last["prompt_eval_count"] - 1 and "cache" in last


def test_generate_goes_on_from_its_context_and_takes_a_raw_prompt(shared_server, client):
    first = client.generate("any", "hello", system="Be brief.", options=FEW)
    second = client.generate("any", "and on", context=first.context, options=FEW)
    said = [("system", "Be brief."), ("user", "hello"), ("assistant", first.response), ("user", "and on")]
    same = client.chat("any", [{"role": role, "content": text} for role, text in said], options=FEW)
    assert (second.response, second.prompt_eval_count) == (same.message.content, same.prompt_eval_count)
    assert client.generate("any", "hello", raw=True, options=FEW).prompt_eval_count == 1


def test_a_format_holds_and_log_probabilities_come(client):
    answer = client.chat(
        "any", HELLO, format={"enum": ["yes", "no"]}, think=False, logprobs=True, top_logprobs=2
    )
    assert json.loads(answer.message.content) in ("yes", "no")
    assert "".join(each.token for each in answer.logprobs) == answer.message.content
    assert {len(each.top_logprobs) for each in answer.logprobs} == {2}


def test_results_without_ids_or_names_answer_the_calls_in_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("door", "door", "light")]
    results = [{"role": "tool", "content": "", "tool_name": "light"}, *[{"role": "tool", "content": ""}] * 2]
    asked = dialect.Chat(messages=[{"role": "assistant", "tool_calls": calls}, *results])
    reply, *answers = dialect._messages(asked.messages)
    ids = [call.id for call in reply.find(ToolCall)]
    assert len(set(ids)) == 3 and [answer.call_id for answer in answers] == [ids[2], *ids[:2]]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("5m", 300), ("1h30m", 5400), (7, 7), ("7", 7), ("0", 0), ("-1s", 1e999), (-1, 1e999), ("", None)],
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert dialect.Named(keep_alive=given).keep_seconds == seconds


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("chat", {"messages": HELLO, "keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", {"messages": HELLO, "format": "xml"}, 400, "format"),
        ("chat", {"messages": [{"role": "wizard"}]}, 400, "wizard"),
        ("chat", {"messages": HELLO, "options": {"temperature": "hot"}}, 400, "options.temperature"),
        ("chat", {"messages": [HELLO[0] | {"images": ["AAAA"]}]}, 400, "no images"),
        ("generate", {"prompt": "a", "context": [1, 70_000]}, 400, "context"),
        ("generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "template"),
        ("generate", {"prompt": "a", "suffix": "b"}, 400, "filling in the middle"),
        ("embed", {"input": "a"}, 400, "does not support embeddings"),
        ("pull", {"model": "llama3.2"}, 404, "nothing is downloaded"),
        ("create", {"model": "new"}, 403, "nothing was changed"),
    ],
)
def test_a_refusal_has_ollamas_shape_and_names_its_cause(shared_server, route, body, status, cause):
    assert cause in shared_server.call("POST", f"/api/{route}", body, status=status)["error"]


def test_keys_truncation_loading_and_filling_in_the_middle(store, keys, tmp_path, cached_kernels):
    words = [*mixed_gguf.WORDS[:-3], "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    own = {"tokens": words, "token_type": [*mixed_gguf.KEYS["tokenizer.ggml.token_type"][:-3], 3, 3, 3]}
    model = mixed_gguf.write(
        tmp_path / "coder.gguf", {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    )
    with Server("--store", store.path, "--backend", "engine", "-m", f"coder={model}") as server:
        client = ollama.Client(server.url, trust_env=False, headers=bearer(keys["ada"]))
        assert "key" in server.call("GET", "/api/tags", status=401)["error"]
        assert [each.model for each in client.list().models] == ["coder:latest"] and client.pull(
            "coder"
        ).status == "success"
        shown = client.show("coder:latest")
        assert ".Suffix" in shown.template and "insert" in shown.capabilities
        assert client.generate("coder", keep_alive=0).done_reason == "unload" and not client.ps().models
        assert client.chat("coder", []).done_reason == "load" and client.ps().models[0].context_length == 1024

        turns = [{"role": role, "content": "w" * 200} for role in ["user", "assistant"] * 5 + ["user"]]
        assert client.chat("coder", turns, options=FEW).prompt_eval_count < 1024
        server.call("POST", "/api/chat", {"messages": turns, "truncate": False}, key=keys["ada"], status=400)

        filled = client.generate("coder", "def f(", suffix="):", options=FEW)
        raw = client.generate(
            "coder", "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>", raw=True, options=FEW
        )
        other = server.client(keys["ada"]).completions.create(
            model="", prompt="def f(", suffix="):", max_tokens=5, temperature=0
        )
        assert filled.response == raw.response == other.choices[0].text and filled.prompt_eval_count == 11


def test_a_context_stays_short_enough_to_be_sent_back(shared_server):
    said = [
        ["system", "Be brief."],
        *[["user", "я" * 500], ["assistant", "Да"]] * 500,
        ["user", "?"],
        ["assistant", "!"],
    ]
    context = dialect._as_context(said)
    kept = dialect._from_context(context)
    assert 150_000 < len(context) <= 250_000 and kept[:2] == said[:2] and kept[-3:] == said[-3:]
    for bad in ('[["user", "\\ud800"]]', '[["wizard", "Hi"]]'):
        shared_server.call("POST", "/api/generate", {"prompt": "Hi", "context": [*bad.encode()]}, status=400)
