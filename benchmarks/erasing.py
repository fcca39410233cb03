"""What it costs to delete or rewrite a long session, and how long others wait for that."""

import contextlib
import functools
import multiprocessing
import random
import re
import sysconfig
import time
from pathlib import Path

from benchmarks.measure import Spread, random_ids, seconds
from benchmarks.scale import TINY
from sessionstore import Store

TURNS, ROUNDS = (2_000, 20_000), 3
QUESTION_WORDS, REPLY_WORDS, MESSAGE_TOKENS = 30, 120, 20
_PAUSE_SECONDS = 0.01


@functools.cache
def english():
    """The words of the standard library's comments and docstrings, each as often as it stands there."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(path for pattern in ("*.py", "*/*.py") for path in root.glob(pattern))
    sources = (path.read_text(errors="replace") for path in paths if path.parent.name != "test")
    sentence = re.compile(r"(?<= )(?:[A-Za-z]+[,.]? ){5,}[A-Za-z]+")
    return [word for source in sources for found in sentence.findall(source) for word in found.split()]


def chat(turns, system=None):
    """The ids and the messages. A system prompt moves every message down, and shifts every `end`."""
    choose = random.Random(turns).choices
    messages = [{"role": "system", "content": system}] if system else []
    for _ in range(turns):
        for role, count in (("user", QUESTION_WORDS), ("assistant", REPLY_WORDS)):
            messages.append({"role": role, "content": " ".join(choose(english(), k=count))})
    ended = [message | {"end": MESSAGE_TOKENS * number} for number, message in enumerate(messages, 1)]
    return random_ids(MESSAGE_TOKENS * len(messages), len(messages)), ended


def _save_until_told(folder, pipe):
    longest = 0
    with Store(folder) as store:
        pipe.send("ready")
        while not pipe.poll(_PAUSE_SECONDS):
            said = [{"role": "user", "content": f"It is {time.time()}"}]
            taken = seconds(store.save, TINY, [], None, session="s", user="neighbour", messages=said)
            longest = max(longest, taken)
    pipe.send(longest)


@contextlib.contextmanager
def neighbour(folder, waits):
    """Another process saves throughout the block. Its slowest save is added to `waits`."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_save_until_told, args=(folder, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield
    finally:
        ours.send("stop")
        waits.append(ours.recv())
        process.join()


def _rounds(store, turns):
    """The spreads of writing, of a new system prompt and of the delete, and the longest wait for the last two."""
    plain, prompted = chat(turns), chat(turns, "Answer briefly.")

    def save(ids, messages):
        return seconds(store.save, TINY, ids, None, session="long", messages=messages)

    times, waits = [], []
    for _ in range(ROUNDS):
        written = save(*plain)
        with neighbour(store.path, waits):
            times.append((written, save(*prompted), seconds(store.delete, "long")))
    return *map(Spread.of, zip(*times, strict=True)), max(waits)


def erase(results, work):
    rows = []
    for turns in TURNS:
        with Store(work / f"erase-{turns}") as store:
            written, prompted, deleted, wait = _rounds(store, turns)
        rows.append([f"{turns:,}", written, prompted, deleted, f"{1000 * wait:,.0f}"])
        results.at_most(f"deleting {turns:,} turns against writing them", deleted / written, 3)
        results.at_most(
            f"a new system prompt for {turns:,} turns against writing them", prompted / written, 3
        )
        results.at_most(f"the longest save of another process meanwhile, at {turns:,} turns", wait, 1, " s")
    results.table(
        "Deleting and rewriting a long session",
        f"A turn has {QUESTION_WORDS + REPLY_WORDS} words, drawn from the English of Python's standard library, and no "
        f"state. Another process saves every {1000 * _PAUSE_SECONDS:.0f} ms during the rewrite and the delete.",
        ["turns", "writing them in one save", "a new system prompt", "the delete", "the longest other save"],
        rows,
    )
