"""Which file a model's name means, and what runs it. No llama-server is needed."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from sessionstore import InvalidInput
from sessionstore.runtime import ggufs
from tests.support import mixed_gguf
from tests.support.commands import refusal, report, run

FILES = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-BF16.gguf", "m.F16.GGUF", "mmproj-F16.gguf"]
FILES += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.fixture
def folder(tmp_path):
    for name in [*FILES, "blobs/sha256-1"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"GGUF")
    return tmp_path


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("/m-Q4_K.gguf", FILES[1]),
        ("/m-Q4_K ", FILES[1]),
        ("/blobs/sha256-1", "blobs/sha256-1"),
        (":q4_k", FILES[1]),
        (":F16", FILES[3]),
        ("/Q8_0", FILES[5]),
        (":Q8_0", FILES[5]),
        (f"/{FILES[6]}", FILES[5]),
    ],
)
def test_a_file_is_found_as_people_name_it(folder, typed, meant):
    assert ggufs.is_one(f"{folder}{typed}") and ggufs.locate(f"{folder}{typed}") == folder / meant


def test_what_is_ambiguous_or_missing_is_named(folder, tiny):
    (folder / FILES[6]).unlink()
    for typed, cause in [
        ("", "several models.*m-BF16"),
        (":Q2_K", "no model of Q2_K"),
        (":Q8_0", "00002-of-00002.gguf is missing"),
        ("/x.gguf", "no file"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            ggufs.locate(f"{folder}{typed}")
    (tiny / "m.gguf").write_bytes(b"GGUF")
    assert not any(map(ggufs.is_one, [str(tiny), str(tiny / "config.json"), "owner/model", ""]))


@pytest.mark.parametrize(
    "command", ["chat Hi -m", "serve --port 0 -m", "warm --system x -m", "bench -m", "inspect"]
)
def test_a_missing_llama_server_gets_one_line_before_any_download(command, tmp_path):
    assert "brew install llama.cpp" in refusal(
        *command.split(), "owner/model:Q8_0", "--backend", "llama.cpp", PATH=tmp_path, HF_HUB_OFFLINE=1
    )


def test_without_llama_server_every_command_runs_a_gguf_file_on_the_engine(tmp_path, cached_kernels):
    model, store = mixed_gguf.write(tmp_path / "m-Q4_K_M.gguf"), ["--store", tmp_path / "store"]
    facts = report("inspect", f"{tmp_path}:q4_k_m", PATH=tmp_path)
    assert (facts["file"], facts["family"], facts["bytes_per_token"]) == (str(model), "llama", 4096)
    assert 0.9 < facts["size_of_weights"] / model.stat().st_size < 1.1
    assert "pinned" in run("warm", *store, "-m", model, "--system", "Be brief.", PATH=tmp_path).stdout
    first = run(
        "chat", *store, "-m", tmp_path, "--system", "Be brief.", "--max-tokens", 3, "hello", PATH=tmp_path
    )
    assert "resumed" in first.stderr


def test_a_session_stays_on_the_engine_when_llama_server_is_installed(tmp_path, cached_kernels):
    model, chat = (
        mixed_gguf.write(tmp_path / "m.gguf"),
        ["chat", "--store", tmp_path / "store", "--max-tokens", 3],
    )
    (tmp_path / "llama-server").write_text("#!/bin/sh\necho I was started >&2; exit 1")
    (tmp_path / "llama-server").chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    assert "I was started" in run(*chat, "-m", model, "hello", PATH=path, status=1).stderr
    run(*chat, "-s", "s", "-m", model, "--backend", "Engine", "hello", PATH=path)
    for named in ["-m", model.rename(tmp_path / "renamed.gguf")], []:
        assert "resumed" in run(*chat, "-s", "s", *named, "again", PATH=path).stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-m owner/model --backend llama.cpp", "goes with a GGUF model"),
        ("-m m.gguf --backend engine --llama-args=-fa", "do not go with --backend engine"),
        ("-m m.gguf --backend engine --weights int4", "as it was quantised"),
        ("-m m.gguf --backend llama.cpp --draft off", "add --backend engine"),
    ],
)
def test_options_of_the_other_back_end_are_refused(words, cause):
    assert cause in refusal("chat", "Hi", *words.split(), status=2)


class Hub(http.server.BaseHTTPRequestHandler):
    """As much of Hugging Face's API as a download needs."""

    def do_GET(self):
        listed = [
            {"type": "file", "path": name, "size": 4, "oid": f"{number:040}"}
            for number, name in enumerate(FILES)
        ]
        about = {"id": "owner/m-GGUF", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in FILES]}
        facts = listed if "/tree/" in self.path else about
        body = b"GGUF" if "/resolve/" in self.path else json.dumps(facts).encode()
        self.send_response(200)
        for name, value in {
            "Content-Length": len(body),
            "X-Repo-Commit": "a" * 40,
            "ETag": f'"{abs(hash(self.path))}"',
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def test_a_quantisation_is_downloaded_alone_and_then_needs_no_network(tmp_path):
    def locate(name):
        program = "import sys; from sessionstore.runtime import ggufs; print(ggufs.locate(sys.argv[1]))"
        url = f"http://127.0.0.1:{hub.server_port}"
        environment = {"HF_HOME": tmp_path, "HF_ENDPOINT": url, "HF_HUB_DISABLE_TELEMETRY": "1"}
        return subprocess.check_output(
            [sys.executable, "-c", program, name], env=environment, text=True
        ).strip()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        split, usual = locate("owner/m-GGUF:q8_0"), locate("owner/m-GGUF")
        hub.shutdown()
    assert split.endswith(FILES[5]) and usual.endswith(FILES[0]) and len(list(tmp_path.rglob("*.gguf"))) == 3
    assert (locate("hf.co/owner/m-GGUF:Q8_0"), locate("owner/m-GGUF")) == (split, usual)
