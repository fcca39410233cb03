"""The server under the costliest requests that its limits allow, with a cap on its memory."""

import contextlib
import json
import resource
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.measure import MIB, proc_number
from tests.support import tiny_gguf
from tests.support.models import tiny_copy
from tests.support.server import Server

CONTEXT, MEMORY_MIB, ALLOWANCE_MIB, AT_ONCE = 2**17, 96, 300, 16
BODY = 16 * MIB - 200


def bodies():
    """For each kind: the route, the body and the status that it must get, or the two that the back ends give."""

    def chat(content, **others):
        return "/v1/chat/completions", {"messages": [{"role": "user", "content": content}], **others}

    yield "a million fractions as ids", "/v1/completions", {"prompt": [1.5] * 10**6}, 400
    yield "a million stop strings", *chat("Hi", stop=["a"] * 10**6), 400
    yield "16 MiB of empty lists", *chat("Hi", unused=[[]] * (BODY // 3)), 400
    yield "as many objects as allowed", *chat("Hi", unused=[{"a": []}] * 87_000), 200
    yield "ids, one of them a long text", "/v1/completions", {"prompt": [1] * 10**5 + ["x" * 10**7]}, 400
    yield "16 MiB of text with one emoji", *chat("x" * BODY + "🙂"), 400
    yield "the same in a field that is not used", *chat("Hi", unused="x" * BODY + "🙂"), (200, 400)
    yield "1.5 MiB of short words", *chat("a b " * (3 * MIB // 8 - 10)), 400
    yield "a prompt a little too long", *chat("1 2 " * 45_000), 400
    yield "control tokens as text", *chat("<|im_end|>" * 150_000), 400
    yield (
        "10,000 messages",
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "1" * 15}] * 10_000},
        400,
    )
    yield "long prompts that fit", *chat("a b " * 1500), 200


@contextlib.contextmanager
def watched(server):
    """Gives a list that ends up with the slowest answer of /health, and the rise of the peak in MiB."""
    done, slowest, found = threading.Event(), [0.0], []

    def ask():
        while not done.wait(0.05):
            began = time.perf_counter()
            server.call("GET", "/health")
            slowest.append(time.perf_counter() - began)

    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            yield found
        finally:
            done.set()
        asking.result()
    found += [max(slowest), proc_number("status", "VmHWM", server.process.pid) / 1024 - server.idle_mib]


def flood(server, path, body):
    data = json.dumps(body | {"max_tokens": 2}, ensure_ascii=False, separators=(",", ":")).encode()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return Counter(pool.map(lambda _: server.http.post(path, content=data).status_code, range(AT_ONCE)))


def stall(server):
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {BODY}\r\n\r\n".encode()
    with contextlib.ExitStack() as clients:
        for _ in range(100):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=0.02))
            with contextlib.suppress(TimeoutError):  # The server has stopped reading.
                client.sendall(head + bytes(BODY - 1))
        server.chat("Hi")


def small_stacks():
    """The cap counts each thread's whole stack, of which next to nothing is ever touched."""
    resource.setrlimit(resource.RLIMIT_STACK, (MIB, resource.getrlimit(resource.RLIMIT_STACK)[1]))


def measure(work, *model):
    """Rows of a kind of input, the slowest /health in seconds, and the MiB by which memory rose."""
    rows = []
    with Server("--store", work / "store", *model, preexec_fn=small_stacks) as server:
        pid = server.process.pid
        server.chat("Hi")
        server.idle_mib = proc_number("status", "VmRSS", pid) / 1024
        cap = proc_number("status", "VmData", pid) * 1024 + (MEMORY_MIB + ALLOWANCE_MIB) * MIB
        resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))
        for kind, path, body, status in bodies():
            with watched(server) as found:
                answers = flood(server, path, body)
            assert len(answers) == 1 and set(answers) <= set(np.atleast_1d(status)), (
                kind,
                answers,
                server.log,
            )
            rows.append([kind, *found])
        with watched(server) as found:
            stall(server)
        rows.append(["100 stalled uploads of 16 MiB", *found])
    return rows


def on_the_engine(work):
    """Its tokenizer makes a token of each byte, which is the costliest kind."""
    model = tiny_copy("qwen3", work / "model", max_position_embeddings=CONTEXT, rope_scaling=None)
    return measure(work, "--model", model, "--memory", MEMORY_MIB * MIB)


def on_llama_cpp(work):
    return measure(
        work, "--model", tiny_gguf.llama(work / "m.gguf", context_length=CONTEXT), "--context", CONTEXT
    )


def run(results, work):
    rows = {"the engine": on_the_engine(work), "llama.cpp": on_llama_cpp(work)}
    for backend, found in rows.items():
        peak = max(mib for *_, mib in found)
        results.at_most(
            f"the server's memory past its idle size under any input, on {backend}", peak, 300, " MiB"
        )
    results.table(
        "The server under the costliest input",
        f"{AT_ONCE} requests at once of each kind, one kind after another, to one server with a tiny model and a "
        f"context of {CONTEXT:,}. Its data segment is capped at its idle size, `--memory` ({MEMORY_MIB} MiB) and "
        f"{ALLOWANCE_MIB} MiB. Each cell has the slowest answer of `/health`, and the peak of resident memory over "
        "the idle server's, conversations included. llama-server's own process is not counted.",
        ["input", *rows],
        [
            [same[0][0], *(f"{seconds:.2f} s, {mib:.0f} MiB" for _, seconds, mib in same)]
            for same in zip(*rows.values(), strict=True)
        ],
    )
