"""Both back ends on one server, and embeddings."""

import numpy as np
import ollama
import psutil
import pytest

from tests.support import tiny_gguf
from tests.support.llama_server import llama_server
from tests.support.server import Server, cached, wait_until

LONG = "a long opening " * 20


@pytest.fixture
def embedder(made):
    return made(tiny_gguf.llama, pooling_type=1, context_length=256)


def llama_servers(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    return [
        child
        for child in children
        if child.name() == "llama-server" and child.status() != psutil.STATUS_ZOMBIE
    ]


def test_both_back_ends_swap_warm_and_a_llama_server_that_dies_harms_no_other(model, made, tiny, store):
    offered = ["-m", f"a={model}", "-m", f"b={made(tiny_gguf.qwen35)}", "-m", f"c={tiny}"]
    with Server(
        "--store", store.path, *offered, "--max-models", 2, "--context", 1024, "--draft", "off"
    ) as server:
        for name in "abc":
            assert cached(server.say(name, LONG, model=name)) == 0
        assert [each["backend"] for each in server.call("GET", "/health")["models"]] == ["llama.cpp"] * 2 + [
            "engine"
        ]
        (only,) = llama_servers(server)
        only.kill()
        wait_until(lambda: not llama_servers(server))
        for name in "cbac":
            assert cached(server.say(name, "on")) >= 60
        assert len(llama_servers(server)) == 1


def test_embeddings_are_llama_servers_own_in_three_dialects_and_store_nothing(
    model, embedder, store, tmp_path
):
    texts = ["The river Po.", "A loaf of bread."]
    with llama_server(embedder, tmp_path, "--embeddings", "-c", 256) as bare:
        expected = [
            each["embedding"] for each in bare.post("/v1/embeddings", json={"input": texts}).json()["data"]
        ]
    with Server("--store", store.path, "-m", f"chat={model}", "-m", f"embed={embedder}") as server:
        client = ollama.Client(server.url, trust_env=False)
        found = server.client().embeddings.create(model="embed", input=texts)
        np.testing.assert_allclose([each.embedding for each in found.data], expected, atol=1e-3)
        np.testing.assert_allclose(client.embed("embed", texts).embeddings, expected, atol=1e-3)
        unscaled = np.array(client.embeddings("embed", texts[0]).embedding)
        np.testing.assert_allclose(unscaled / np.linalg.norm(unscaled), expected[0], atol=1e-3)
        (short,) = server.call("POST", "/v1/embeddings", {"input": texts[0], "dimensions": 8})["data"]
        np.testing.assert_allclose(short["embedding"], unscaled[:8] / np.linalg.norm(unscaled[:8]), atol=1e-3)

        assert client.embed("embed", LONG * 9).prompt_eval_count == 255
        assert (
            "limit of 255"
            in server.call("POST", "/v1/embeddings", {"input": LONG * 9}, status=400)["error"]["message"]
        )
        server.call("POST", "/v1/embeddings", {"input": [10**6]}, status=400)
        assert "only embeddings" in server.chat("Hi", model="embed", status=400)["error"]["message"]
        assert client.show("embed").capabilities == ["embedding"] and store.stats().bytes == 0


def test_a_llama_server_that_hangs_holds_up_no_report_and_an_empty_reply_opens_none(model, tiny, store):
    with Server("--store", store.path, "-m", f"a={model}", "-m", f"b={tiny}", "--context", 1024) as server:
        asked = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": ""}]
        sizes = {server.chat(asked[:count], model="a")["usage"]["prompt_tokens"] for count in (1, 2)}
        assert len(sizes) == 1
        (only,) = llama_servers(server)
        only.suspend()
        try:
            assert [each["status"] for each in server.call("GET", "/health")["models"]] == ["down", "ok"]
        finally:
            only.resume()
