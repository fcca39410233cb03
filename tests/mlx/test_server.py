"""`sessionstore mlx-server`, stopped and started again."""

import contextlib
import dataclasses
import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from sessionstore.adapters.mlx import restore
from sessionstore.engine.sources import hub
from tests.mlx.models import tiny
from tests.support.models import REAL
from tests.support.server import wait_until

OPENING = [{"role": "system", "content": "Be brief. " * 9}, {"role": "user", "content": "Where is Turin?"}]


@contextlib.contextmanager
def serving(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)

    def is_up():
        with contextlib.suppress(httpx.TransportError):
            return http.get("/health").is_success

    def chat(messages, **more):
        body = {"messages": messages, "max_tokens": 4, "temperature": 0} | more
        answer = http.post("/v1/chat/completions", json=body).raise_for_status().json()
        usage = answer["usage"]
        return answer["choices"][0]["message"]["content"], usage["prompt_tokens_details"]["cached_tokens"]

    command = [sys.executable, "-m", "sessionstore", "mlx-server", "--port", str(port), *arguments]
    with subprocess.Popen(command) as process:
        try:
            wait_until(is_up)
            yield chat
        finally:
            process.terminate()
    assert process.returncode == 0


def written(kind, tmp_path):
    model = tiny(kind)
    mx.save_safetensors(str(tmp_path / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (tmp_path / "config.json").write_text(json.dumps(dataclasses.asdict(model.args)))
    for file in hub.locate(REAL).glob("tokenizer*.json"):
        shutil.copy(file, tmp_path)
    return model


@pytest.mark.parametrize("kind", ["llama", "lfm2", "gemma3_text"])
def test_a_conversation_is_warm_after_a_restart(store, tmp_path, kind):
    written(kind, tmp_path)
    with serving("--model", tmp_path, "--store", store.path) as chat:
        reply, cached = chat(OPENING)
        assert cached == 0
    with serving("--store", store.path, "--model", tmp_path) as chat:
        # With a seed, the server takes its other path, which has no batches.
        again, cached = chat(OPENING, seed=1)
        assert again == reply and cached > 40
        assert chat([OPENING[0], {"role": "user", "content": "Hi"}])[1] > 25
    assert store.verify().ok and {usage.model for usage in store.usage()} == {f"{kind} on mlx-lm"}


def test_the_padding_of_prompts_that_come_together_enters_no_recurrent_state(store, tmp_path):
    written("mamba", tmp_path)
    asked = [[{"role": "user", "content": f"{count} " + "word " * count}] for count in (1, 9, 18, 27)]
    with serving("--model", tmp_path, "--store", store.path) as chat, ThreadPoolExecutor(4) as pool:
        list(pool.map(chat, asked))
    model, found = mlx_lm.load(tmp_path)[0], store.latest()
    assert len(found) >= len(asked)
    for tokens in ([*each.tokens, 77] for each in found):
        held = restore(model, tokens, cache := make_prompt_cache(model), store=store)
        resumed, cold = model(mx.array([tokens[held:]]), cache=cache), model(mx.array([tokens]))
        assert held and mx.allclose(resumed[0, -1], cold[0, -1], atol=1e-3)
