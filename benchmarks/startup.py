"""What a person waits for: the whole `chat` command."""

import os
import signal
import subprocess
import sys
import time

from benchmarks.measure import HISTORY, LARGER, SMALL, in_process, in_turn, label_of
from sessionstore import Store
from sessionstore.engine import Chat, Engine
from tests.support.models import prose


def chat_on(engine, text):
    """Gives a function that times a `chat` on this history, from its start to the first byte of its reply."""
    Chat(engine, session := f"resumed {time.time_ns()}").say(text, max_tokens=1)

    def once():
        engine.store.fork(session, name := f"fork {time.time_ns()}")
        words = [
            "chat",
            "--store",
            engine.store.path,
            "-s",
            name,
            f"{time.time_ns() % 10**5}: and what else does it say?",
        ]
        began = time.perf_counter()
        with subprocess.Popen(
            [os.path.dirname(sys.executable) + "/sessionstore", *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        ) as chat:
            chat.stdout.read(1)
            taken = time.perf_counter() - began
            chat.send_signal(signal.SIGINT)
            assert b" tokens from disk" in chat.communicate()[1]
        return taken

    return once


def whole_command(engine, text):
    return in_turn(
        7,
        {
            "chat": chat_on(engine, text),
            "floor": lambda: in_process("import numpy, typer, llvmlite.binding, tokenizers, jinja2, apsw")[0],
        },
    ).values()


def run(results, work):
    rows = []
    for name in (SMALL, LARGER):
        label = label_of(name)
        with Store(work / label) as store:
            engine = Engine.load(name, store=store)
            text = engine.tokenizer.decode(engine.tokenizer.encode(prose())[: HISTORY - 24])
            rows.append([label, *whole_command(engine, text)])
    results.table(
        "The whole command",
        "`sessionstore chat` on a stored conversation of 2K tokens, from the start of the process to its first token.",
        ["model", "first token", "only importing its libraries"],
        rows,
    )
