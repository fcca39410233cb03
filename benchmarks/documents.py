"""A question about a document, the first time and in a new conversation after a restart."""

import base64
import time

from benchmarks.measure import LARGER, THREADS, Spread, drop_from_page_cache, label_of
from sessionstore.engine.sources import hub
from sessionstore.engine.sources.folder import tokenizer_in
from tests.support.gguf_file import convert
from tests.support.models import prose
from tests.support.server import Server, piece_of

TOKENS, ROUNDS = 4000, 3
QUESTIONS = ("What is this about?", "Name one statement that it explains.")


def wait(server, session, text, question):
    file = {"filename": "manual.txt", "file_data": base64.b64encode(text.encode()).decode()}
    content, began = [{"type": "text", "text": question}, {"type": "file", "file": file}], time.perf_counter()
    with server.stream(f"/v1/sessions/{session}/messages", content=content, max_tokens=1) as chunks:
        times = [time.perf_counter() - began for chunk in chunks if piece_of(chunk)]
    return times[0]


def run(results, work):
    tokenizer, rows = tokenizer_in(hub.locate(LARGER)), []
    text = tokenizer.decode(tokenizer.encode(prose())[:TOKENS])
    for backend, model in (("engine", LARGER), ("llama.cpp", convert(LARGER, work / "model.gguf"))):
        first, again = [], []
        with Server(
            "--store", work / backend, "--model", model, "--threads", THREADS, "--context", 5120
        ) as server:
            for number in range(ROUNDS):
                first.append(wait(server, f"first {number}", f"{number} {text}", QUESTIONS[0]))
                server.stop()
                drop_from_page_cache(work / backend)
                server.start()
                again.append(wait(server, f"again {number}", f"{number} {text}", QUESTIONS[1]))
        first, again = Spread.of(first), Spread.of(again)
        results.at_least(
            f"{backend}: a question about a document after a restart, against the first time",
            first / again,
            30,
        )
        rows.append([backend, first, again, f"{first / again:.0f}×"])
    results.table(
        "A document that is read once",
        f"{label_of(LARGER)} at 16 bits, with a document of {TOKENS:,} tokens. The time is that to the "
        "first token of a stream. The second question opens a new conversation, as soon as the server listens after a "
        "kill, and with the store's files dropped from the page cache.",
        ["back end", "the first time", "after a restart", "gain"],
        rows,
    )
