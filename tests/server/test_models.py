"""Several models on one server: their names, their turns, their memory, and the state that outlives a swap."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sessionstore.store.keyring import Keyring
from tests.support import mixed_gguf, tiny_gguf
from tests.support.commands import refusal
from tests.support.models import tiny_copy
from tests.support.server import Server, cached, piece_of, text_of, wait_until

LONG = "a long opening " * 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory, cached_kernels):
    """Three models that never end a reply: one plain, one hybrid, and one in a GGUF file."""
    folder = tmp_path_factory.mktemp("models")
    for name, family in (("plain", "qwen3"), ("hybrid", "qwen3.5")):
        tiny_copy(family, folder / name, max_position_embeddings=2**16, rope_scaling=None, ends=False)
    mixed_gguf.write(folder / "file.gguf", {"tokenizer.ggml.suppress_tokens": [0, 2]})
    return folder


@pytest.fixture
def serve(folder, store):
    flags = ["--store", store.path, "--threads", 1, "--backend", "engine", "--models-dir", folder]
    return lambda *more: Server(*flags, *more)


def states(server):
    return {each["model"]: each["state"] for each in server.call("GET", "/health")["models"]}


def loaded(server):
    return sorted(name for name, state in states(server).items() if state == "loaded")


def loads(server):
    lines = server.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("sessionstore_model_loads_total"))


def test_a_name_picks_a_model_and_never_a_path(serve, folder):
    with serve("-m", f"first={folder / 'plain'}") as server:
        assert [each["id"] for each in server.call("GET", "/v1/models")["data"]] == [
            "first",
            "hybrid",
            "plain",
            "file",
        ]
        assert not loaded(server)
        assert [server.chat("Hi", model=name)["model"] for name in (None, " FILE:latest")] == [
            "first",
            "file",
        ]
        for name in (str(folder / "plain"), "owner/model", 7):
            assert (
                "first, hybrid, plain, file" in server.chat("Hi", model=name, status=404)["error"]["message"]
            )
        assert server.anthropic().messages.count_tokens(
            model="hybrid", messages=[{"role": "user", "content": "Hi"}]
        )
        assert loaded(server) == ["file", "first", "hybrid"]


def test_the_least_recently_used_model_goes_and_its_conversations_stay_warm(serve):
    with serve("--max-models", 2) as server:
        first = {name: server.chat(LONG, model=name) for name in ("plain", "hybrid", "file")}
        assert loaded(server) == ["file", "hybrid"]
        server.chat("Hi", model="hybrid")
        for name in ("plain", "file", "hybrid"):
            again = server.chat(LONG, model=name)
            assert text_of(again) == text_of(first[name]) and cached(again) >= len(LONG)
            assert name != "plain" or loaded(server) == ["hybrid", "plain"]


def test_one_budget_of_memory_holds_the_weights_and_the_conversations(serve):
    with serve("--memory", "7MiB", "--context", 1024) as server:
        for name in ("plain", "hybrid", "plain", "file"):
            server.chat(LONG, model=name)
            sizes = server.call("GET", "/api/ps")["models"]
            limits = [
                each["memory"]["limit"]
                for each in server.call("GET", "/health")["models"]
                if "memory" in each
            ]
            assert sum(each["size"] for each in sizes) <= 7 * 2**20 >= sum(limits)
    with serve("--memory", "5.3MiB", "--context", 1024) as server:
        assert [server.chat("Hi", model=name) and loaded(server) for name in ("plain", "file")] == [
            ["plain"],
            ["file"],
        ]


def test_a_session_keeps_its_model_and_finds_its_state_again_after_a_move(serve, store):
    with serve("--max-models", 1) as server:
        server.say("s", LONG, model="file")
        server.restart()
        assert server.say("s", "on")["model"] == server.call("GET", "/v1/sessions/s")["offered_as"] == "file"
        assert cached(server.say("s", "moved", model="plain")) == 0
        assert (stayed := server.say("s", "on"))["model"] == "plain" and cached(stayed) > len(LONG)
        assert cached(server.say("s", "back", model="file")) > len(LONG)
        store.save(store.session("s").geometry, [5], None, session="other", metadata={"model": "/gone.gguf"})
        assert "not offered here" in server.say("other", "Hi", status=404)["error"]["message"]


def test_a_reply_is_not_cut_for_a_swap_and_the_waiting_stream_shows_signs_of_life(serve):
    asked = {"messages": [{"role": "user", "content": "Hi"}], "model": "hybrid", "max_tokens": 3}
    with serve("--max-models", 1, "--context", 60_000) as server:
        with server.stream("/v1/sessions/s/messages", content="Hi", model="plain") as running:
            next(filter(piece_of, running))
            with server.stream("/v1/chat/completions", **asked) as waiting:
                assert ": keep-alive" in waiting and loaded(server) == ["plain"]
                assert server.chat("Served meanwhile", model="plain")
                server.call("POST", "/v1/sessions/s/stop", status=204)
                assert list(waiting)[-1] == "data: [DONE]" and loaded(server) == ["hybrid"]
        assert server.call("GET", "/v1/sessions/s")["cached_tokens"] > 0


def test_two_clients_neither_starve_nor_swap_at_every_request(serve):
    with serve("--max-models", 1) as server, ThreadPoolExecutor(2) as pool:
        served = {"plain": 0, "hybrid": 0}

        def keep_asking(name):
            while min(served.values()) < 10:
                server.chat("Hi", model=name)
                served[name] += 1

        list(pool.map(keep_asking, served))
        assert loads(server) <= 4


def test_a_model_that_fails_to_load_harms_no_other(folder, store, tmp_path):
    broken = mixed_gguf.write(tmp_path / "broken.gguf", architecture="mamba")
    flags = [
        "--store",
        store.path,
        "--backend",
        "engine",
        "--max-models",
        1,
        "-m",
        folder / "plain",
        "-m",
        broken,
    ]
    with Server(*flags) as server:
        for _ in range(3):
            assert server.chat("Hi")["model"] == "plain"
            assert "mamba" in server.chat("Hi", model="broken.gguf", status=503)["error"]["message"]
        assert states(server) == {"plain": "loaded", "broken.gguf": "failed"} and loads(server) == 2


def test_an_idle_model_is_unloaded_and_its_files_and_threads_are_let_go(folder, store):
    with Server(
        "--store",
        store.path,
        "--backend",
        "engine",
        "--threads",
        2,
        "-m",
        folder / "file.gguf",
        "--idle-unload",
        "1s",
    ) as server:
        process = psutil.Process(server.process.pid)
        server.chat(LONG)
        wait_until(
            lambda: (
                not any(
                    "file.gguf" in each.path or "/weights/" in each.path for each in process.memory_maps()
                )
            )
        )
        assert not loaded(server) and cached(server.chat(LONG)) > len(LONG)


def test_after_a_restart_the_latest_conversations_are_in_memory_unasked_and_count_as_no_use(serve, store):
    with serve() as server:
        first = [server.chat(f"{number} {LONG}", model="plain") for number in range(3)]
        server.say("s", LONG, model="plain")
        server.stop()
        before = store.stats().hits, [each.tokens for each in store.latest()]
        server.start()
        server.wait_until(lambda health: health["models"][1].get("memory", {}).get("conversations") == 4)
        assert (store.stats().hits, [each.tokens for each in store.latest()]) == before
        for file in (store.path / "payloads").rglob("*.safetensors"):
            file.write_bytes(b"")
        again = server.chat(f"1 {LONG}", model="plain", save=False)
        assert (text_of(again), again["cache"]["source"]) == (text_of(first[1]), "disk") and cached(
            again
        ) > len(LONG)


def test_one_users_keep_alive_neither_takes_a_model_from_others_nor_holds_it_for_ever(serve, store):
    ada, bob = (Keyring(store).add(user) for user in ("ada", "bob"))
    with serve("--idle-unload", "10m") as server:

        def wish(key, keep_alive):
            server.call("POST", "/api/generate", {"model": "plain", "keep_alive": keep_alive}, key=key)
            return [each["expires_at"][:4] for each in server.call("GET", "/api/ps", key=key)["models"]]

        assert int(*wish(ada, "-1s")) <= time.gmtime().tm_year + 1
        assert wish(bob, 0) and not wish(ada, 0)


def test_options_by_model_come_from_a_file_however_it_was_saved(serve, folder, tmp_path):
    shutil.copytree(folder / "plain", tmp_path / "beside")
    tables = '[Plain]\nContext = 700\nkv-type = " Int8"\nsystem = "Be brief."\n["more.b"]\nmodel = "beside"\n'
    (tmp_path / "models.toml").write_bytes(tables.replace("\n", "\r\n").encode("utf-8-sig"))
    with serve("--model-options", tmp_path / "models.toml", "--weights", "int8") as server:
        contexts = {each["id"]: each["max_model_len"] for each in server.call("GET", "/v1/models")["data"]}
        assert contexts == {"more.b": 8192, "hybrid": 8192, "plain": 700, "file": 1024}
        told, untold = (
            server.chat("Hi", model=name)["usage"]["prompt_tokens"] for name in ("plain", "more.b")
        )
        assert told > untold + len("Be brief.") and server.chat("Hi", model="file")
        server.say("s", "Hi", model="plain")
        assert server.call("GET", "/v1/sessions/s")["messages"][0]["content"] == "Be brief."


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ("[plian]\ncontext = 9", "names no offered model"),
        ("[plain]\ncontxet = 9", "'contxet' is none of"),
        ('[plain]\ncontext = "9"', "context must be a number"),
        ("[plain]\n[PLAIN]", "the same name"),
        ("[llama3.2]", "quote a name"),
        ("[plain", "cannot read"),
    ],
)
def test_a_slip_in_the_options_is_told_at_the_start(folder, tmp_path, tables, cause):
    (tmp_path / "models.toml").write_text(tables)
    assert cause in refusal("serve", "--models-dir", folder, "--model-options", tmp_path / "models.toml")


def test_ollamas_folder_is_offered_under_its_names_with_its_settings_and_only_read(folder, store, tmp_path):
    def manifest(name, **layers):
        listed = []
        for kind, data in layers.items():
            digest = f"{abs(hash(data)):064x}"
            (tmp_path / "ollama/blobs" / f"sha256-{digest}").write_bytes(data)
            listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        (file := tmp_path / "ollama/manifests" / name).parent.mkdir(parents=True)
        file.write_text(json.dumps({"layers": listed}))

    (tmp_path / "ollama/blobs").mkdir(parents=True)
    weights, settings = (folder / "file.gguf").read_bytes(), b'{"temperature": 0.25, "num_ctx": 512}'
    manifest("registry.ollama.ai/library/tiny/latest", model=weights, template=b"{{ .Prompt }}")
    manifest(
        "registry.ollama.ai/ada/pirate/1b", model=weights, params=settings, system=b"Talk like a pirate."
    )
    manifest("registry.ollama.ai/library/remote/cloud")
    manifest("hf.co/owner/cut/Q8_0", model=weights[:999])
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "ollama").rglob("*")}
    with Server("--store", store.path, "--backend", "engine", "--models-dir", tmp_path / "ollama") as server:
        pirate, tiny = server.call("GET", "/v1/models")["data"]
        assert (pirate["id"], pirate["max_model_len"], tiny["id"]) == ("ada/pirate:1b", 512, "tiny:latest")
        assert (
            pirate["sampling_defaults"] == {"temperature": 0.25}
            and "".join(server.log).count("is not offered") == 2
        )
        assert [server.say(name, "Hi", model=name)["model"] for name in ("tiny",)] == ["tiny:latest"]
        assert server.say("tiny", "Hi")["model"] == "tiny:latest"
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "ollama").rglob("*")}


def test_a_queued_message_goes_on_with_the_model_of_the_one_before(serve):
    with serve() as server, ThreadPoolExecutor() as pool:
        first = pool.submit(server.say, "s", "One", model="file", max_tokens=400)
        server.wait_until(lambda health: health["queue"] or first.done())
        assert server.say("s", "Two")["model"] == first.result()["model"] == "file"
        assert server.call("POST", "/api/generate", {"name": "plain"}) and "plain" in loaded(server)


def test_counting_tokens_does_not_keep_a_model_whose_room_is_wanted(serve):
    body = {"model": "plain", "messages": [{"role": "user", "content": LONG * 30}]}
    with serve("--max-models", 1) as server, ThreadPoolExecutor(6) as pool:
        server.chat("Hi", model="plain")
        is_served = threading.Event()

        def count():
            while not is_served.is_set():
                server.call("POST", "/v1/messages/count_tokens", body)

        counting = [pool.submit(count) for _ in range(4)]
        try:
            assert pool.submit(server.chat, "Hi", model="file").result(60)["model"] == "file"
        finally:
            is_served.set()
        assert not any(each.exception() for each in counting)


def test_what_is_no_model_is_not_offered_and_one_that_is_gone_unloads_no_other(store, folder, tmp_path):
    (models := tmp_path / "models").mkdir()
    for name in ("one", "gone", os.fsdecode(b"caf\xe9")):
        shutil.copy(folder / "file.gguf", models / f"{name}.gguf")
    tiny_gguf.llama(models / "reranker.gguf", pooling_type=4)
    tiny_gguf.lora(models / "adapter.gguf")
    with Server(
        "--store", store.path, "--backend", "engine", "--models-dir", models, "--max-models", 1
    ) as server:
        server.chat("Hi", model="one")
        (models / "gone.gguf").unlink()
        assert "is gone" in server.chat("Hi", model="gone", status=503)["error"]["message"]
        assert states(server) == {"gone": "failed", "one": "loaded"}
