import http.server
import os
import pty
import re
import shutil
import signal
import subprocess
import threading

import pytest

from sessionstore import Store
from tests.support.commands import COMMAND, refusal, report, run, start
from tests.support.models import REAL, TINY, tiny_copy
from tests.support.state import contents

pytestmark = pytest.mark.usefixtures("cached_kernels")

GREEDY = ("--temperature", 0, "--max-tokens", 12)
COUNTING = """
import sys
from sessionstore import cli
from sessionstore.engine.model import Model
forward = Model.forward
def counting(self, chunks):
    print("fed", sum(len(chunk.tokens) for chunk in chunks), file=sys.stderr)
    return forward(self, chunks)
Model.forward = counting
cli.main()
"""


def test_a_real_chat_survives_sigkill(tmp_path):
    first, second = "My name is Ada and I live in Turin.", "Where do I live?"
    never_stopped = tmp_path / "never stopped"
    chat = ("chat", "--model", REAL, "-s", "trip", "--system", "Be brief.", *GREEDY)
    run(*chat, "--store", never_stopped, stdin=f"{first}\n{second}\n")
    store = ("--store", tmp_path / "killed")
    with start(*chat, *store) as chat:
        print(first, file=chat.stdin, flush=True)
        next(line for line in chat.stderr if line.startswith("computed"))
        chat.kill()
    assert chat.returncode == -signal.SIGKILL
    (before,) = report("ls", *store)

    arguments = [COMMAND[0], "-c", COUNTING, "chat", *store, "-s", "trip", "--draft=off", *GREEDY, second]
    resumed = subprocess.run(list(map(str, arguments)), input="", capture_output=True, text=True, check=True)
    after, expected = report("show", "trip", *store), report("show", "trip", "--store", never_stopped)
    assert (after["tokens"], after["messages"]) == (expected["tokens"], expected["messages"])
    assert resumed.stdout == expected["messages"][-1]["content"] + "\n" and "Turin" in resumed.stdout
    fed = sum(map(int, re.findall(r"fed (\d+)", resumed.stderr)))
    assert fed == after["cached_tokens"] - before["cached_tokens"]
    assert f"resumed {before['cached_tokens']} tokens from disk in" in resumed.stderr


def test_a_downloaded_model_needs_no_network(tmp_path):
    run("inspect", REAL)
    from sessionstore.engine.sources import hub

    hub.locate(REAL)
    done = run("chat", "--store", tmp_path, "-m", REAL, *GREEDY, "Hi", PYTHONPROFILEIMPORTTIME=1)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    needless = {"huggingface_hub", "httpx", "http", "numba", "ml_dtypes"}
    assert "tokenizers" in imported and not imported & needless


def test_without_a_name_it_says_how_to_resume_and_the_state_type_is_remembered(tiny, tmp_path):
    store = ("--store", tmp_path / "my store")
    told = run("chat", *store, "-m", tiny, "--kv-type", "FLOAT16", "--threads", 1, *GREEDY, "Hi").stderr
    name = re.search(r"resume with: sessionstore chat --session (\S+) --store '.*my store'", told)[1]
    assert "from disk" in run("chat", *store, "-s", name, *GREEDY, "More").stderr
    assert report("show", name, *store)["geometry"]["planes"][0]["dtype"] == "float16"


@pytest.mark.parametrize("typed", [b"\xef\xbb\xbfOne\r\n\r\n  Two  ", b"One\nTwo\n"])
def test_each_piped_line_is_a_turn(tiny, store, typed):
    run("chat", "--store", store.path, "-m", tiny, "-s", "s", *GREEDY, stdin=typed)
    assert contents(store, "s")[::2] == ["One", "Two"]


def test_ctrl_c_stops_the_reply_and_keeps_the_work(store):
    options = ("--store", store.path, "-m", REAL, "-s", "s", "--temperature", 0)
    with start("chat", *options, "Write a very long story.", stdin=subprocess.DEVNULL) as chat:
        shown = chat.stdout.read(10)
        chat.send_signal(signal.SIGINT)
        shown += chat.stdout.read()
        assert chat.wait() == 130 and "; stopped" in chat.stderr.read()
    session = store.session("s")
    assert session.messages[-1]["content"] + "\n" == shown and session.cached_tokens == session.length - 1


@pytest.fixture
def cramped(tiny, store):
    return "chat", "--store", store.path, "-m", tiny, "-s", "old", "--context", 130, *GREEDY


def test_on_a_terminal_a_full_context_goes_on_in_one_step(cramped, store):
    ours, theirs = pty.openpty()
    with start(*cramped, stdin=theirs) as chat:
        os.write(ours, f"{'a' * 40}\n{'b' * 40}\ny\n/exit\n".encode())
        told = chat.communicate()[1]
    os.close(ours), os.close(theirs)
    assert chat.returncode == 0 and "do not fit the context of 130" in told
    new = re.search(r"going on as (\S+)", told)[1]
    assert [store.session(name).messages[0]["content"] for name in ("old", new)] == ["a" * 40, "b" * 40]


def test_in_a_pipe_a_full_context_names_the_flag(cramped, store):
    run(*cramped, "a" * 40)
    assert "--continue-as NAME" in refusal(*cramped, "b" * 40)
    run(*cramped, "--continue-as", "new", "b" * 40)
    assert {session.name for session in store.sessions()} == {"old", "new"}


def test_a_limit_below_one_context_comes_with_the_command_that_raises_it(tiny, tmp_path):
    Store(tmp_path / "small", max_bytes=50_000).close()
    chat = ("chat", "--store", tmp_path / "small", "-m", tiny, *GREEDY, "Hi")
    run(*re.search("raise them with: sessionstore (.*)", run(*chat).stderr)[1].split())
    assert "raise them" not in run(*chat).stderr


def test_no_save_leaves_no_file(tiny, tmp_path):
    run("chat", "--store", tmp_path / "store", "--no-save", "-m", tiny, *GREEDY, "Hi")
    assert not (tmp_path / "store").exists()


def test_bad_input_gets_one_line_and_stores_nothing(tiny, store, tmp_path):
    chat = ("chat", "--store", store.path, "-m")
    assert "no folder" in refusal(*chat, "./nowhere", "Hi")
    assert "cannot be downloaded" in refusal(*chat, "nobody/nothing", "Hi", HF_HUB_OFFLINE=1)
    assert "no config.json" in refusal(*chat, tmp_path, "Hi")
    assert "empty" in refusal(*chat, tiny, "  ")
    assert "not UTF-8" in refusal(*chat, tiny, stdin=b"\xe9t\xe9\n")
    assert "threads" in refusal(*chat, tiny, "--threads", 0, "Hi")
    assert "is a file" in refusal("chat", "--store", tiny / "config.json", "-m", tiny, "Hi")
    assert "--temperature" in refusal(*chat, tiny, "--temperature", "warm", "Hi", status=2)
    run(*chat, tiny, stdin="")
    assert store.stats().sessions == store.stats().segments == 0


def test_continue_as_can_be_given_again(cramped, store):
    for letter in "abc":
        run(*cramped, "--continue-as", "new", letter * 40)
    assert [session.name for session in store.sessions()] == ["new-2", "new", "old"]


def test_a_gated_model_gets_the_advice_that_helps(tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        said = refusal(
            "inspect", "a/gated", HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HOME=tmp_path
        )
        hub.shutdown()
    assert "accept its terms" in said and "hf auth login" in said


def test_inspect_sizes_the_state_of_a_quantised_checkpoint(tmp_path):
    folder = tiny_copy("deepseek-v3", tmp_path / "fp8", quantization_config={"quant_method": "fp8"})
    found, expected = report("inspect", folder), report("inspect", TINY / "deepseek-v3")
    assert all(found[fact] == expected[fact] for fact in ("geometry", "bytes_per_token", "session_size"))


def test_a_session_remembers_how_it_was_quantised(tiny, tmp_path):
    store = ("--store", tmp_path / "store")
    run("chat", *store, "-m", tiny, "-s", "trip", "--weights", "INT4", "--kv-type", "int8", *GREEDY, "Hi")
    assert "resumed" in run("chat", *store, "-s", "trip", *GREEDY, "More").stderr
    remembered = report("show", "trip", *store)["metadata"]
    assert (remembered["weights"], remembered["kv_type"]) == ("int4", "int8")
    run("export", "trip", tmp_path / "trip.safetensors", *store)
    run("import", tmp_path / "trip.safetensors", "--store", tmp_path / "other")
    assert "resumed" in run("chat", "--store", tmp_path / "other", "-s", "trip", *GREEDY, "Again").stderr
    assert "another geometry" in run("chat", *store, "-s", "trip", "--weights", "int8", *GREEDY, "On").stderr


def test_inspect_says_what_fits(tiny):
    plain, small = report("inspect", tiny), report("inspect", tiny, "--weights", "int4", "--kv-type", "int8")
    assert small["size_of_weights"] < plain["size_of_weights"]
    assert small["tokens_that_fit_in_memory"] > plain["tokens_that_fit_in_memory"]


def test_why_spells_its_words_although_the_last_folder_of_the_model_is_gone(store, tiny, tmp_path):
    copy, rules = shutil.copytree(tiny, tmp_path / "copy"), " Keep to these many rules." * 9
    for model, time in ((tiny, "10:15"), (copy, "11:47")):
        run("chat", "--store", store.path, "--model", model, "--max-tokens", 1, f"It is {time}.{rules}")
    shutil.rmtree(copy)
    assert "It is 11:47" in run("why", "--store", store.path).stdout
