"""The calls of Ollama's client, against a real Ollama and against a server on that Ollama's folder.

These tests need `ollama` and llama-server on the PATH.
"""

import httpx
import ollama
import pytest

from tests.support import tiny_gguf
from tests.support.gguf_file import convert
from tests.support.models import REAL
from tests.support.real_ollama import real_ollama
from tests.support.server import Server

ASKED = [{"role": "user", "content": "What is the capital of Italy? Answer in one word."}]
FEW = {"temperature": 0, "num_predict": 12, "repeat_penalty": 1}
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
CALLS = {
    "list": lambda client: sorted(client.list().models, key=lambda each: each.model),
    "chat": lambda client: client.chat("smol", ASKED, options=FEW),
    "ps": lambda client: client.ps().models[0],
    "stream": lambda client: [
        (found := list(client.chat("smol", ASKED, options=FEW, stream=True)))[0],
        found[-1],
    ],
    "format": lambda client: client.chat("smol", ASKED, format=SCHEMA, options={"temperature": 0}),
    "logprobs": lambda client: client.chat("smol", ASKED, options=FEW, logprobs=True, top_logprobs=2),
    "generate": lambda client: client.generate("smol", ASKED[0]["content"], options=FEW),
    "raw": lambda client: client.generate("smol", "Rome is", raw=True, options=FEW),
    "show": lambda client: client.show("smol").model_copy(update={"modelinfo": None}),
    "load": lambda client: client.generate("smol"),
    "unload": lambda client: client.chat("smol", [], keep_alive=0),
    "embed": lambda client: client.embed("embed", ["Rome", "Paris"]),
    "embeddings": lambda client: client.embeddings("embed", "Rome"),
}


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    work = tmp_path_factory.mktemp("ollama")
    embedder = tiny_gguf.llama(work / "embed.gguf", pooling_type=1)
    modelfiles = {
        "smol": f'FROM {convert(REAL, work / "smol.gguf")}\nSYSTEM "Be brief."\nPARAMETER top_k 5',
        "embed": f"FROM {embedder}",
    }
    with (
        real_ollama(work / "home", modelfiles) as theirs,
        Server("--store", work / "store", "--models-dir", work / "home/models") as ours,
    ):
        yield ours.url, theirs


def shape(value):
    if hasattr(value, "model_dump"):
        return shape(value.model_dump(exclude_none=True))
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items()}
    return [shape(value[0]), shape(value[-1])] if isinstance(value, list) and value else type(value).__name__


@pytest.mark.parametrize("call", CALLS)
def test_an_answer_has_the_shape_of_ollamas(urls, call):
    ours, theirs = (CALLS[call](ollama.Client(url, trust_env=False)) for url in urls)
    assert shape(ours) == shape(theirs)
    if call in ("chat", "generate", "raw"):
        assert (ours.prompt_eval_count, ours.done_reason) == (theirs.prompt_eval_count, theirs.done_reason)
    if call == "list":
        assert [(each.model, each.details) for each in ours] == [
            (each.model, each.details) for each in theirs
        ]


@pytest.mark.parametrize("route", ["chat", "generate", "show", "embed"])
def test_an_unknown_model_gets_the_same_status(urls, route):
    body = {"model": "other", "messages": ASKED, "prompt": "Hi", "input": "Hi"}
    ours, theirs = (httpx.post(f"{url}/api/{route}", json=body, trust_env=False) for url in urls)
    assert (ours.status_code, shape(ours.json())) == (theirs.status_code, shape(theirs.json()))
