"""How costs grow with the store."""

import functools
import itertools
from unittest import mock

from benchmarks.measure import command, compared, in_process, in_turn, random_ids, random_state, seconds
from sessionstore import UNLIMITED, Geometry, Store
from tests.support.models import prose, tiny_copy
from tests.support.server import Server

TINY = Geometry.gqa("tiny", layers=1, kv_heads=1, head_dim=4)
STATE = random_state(TINY, 40)


def ids_of(number):
    """All sessions share an opening, as chats do, and branch after it."""
    return [1, 2, 3, 4, 5 + number, *random_ids(35, number)]


@functools.cache
def text():
    return prose()


def messages_of(number):
    """A question and a reply of ordinary English."""
    at = 397 * number % (len(text()) - 400)
    return [
        {"role": "user", "content": f"{text()[at : at + 80]} ticket{number}"},
        {"role": "assistant", "content": text()[at + 80 : at + 400]},
    ]


def filled(folder, sessions):
    # Only the filling skips the syncs.
    with Store(folder, max_bytes=UNLIMITED) as store, mock.patch("os.fsync"):
        for number in range(sessions):
            store.save(TINY, ids_of(number), STATE, session=str(number), messages=messages_of(number))
    return folder


def search(results, few, many):
    rows, slowest = [], 0
    with Store(few) as small, Store(many) as large:
        for query in ("ticket77", "the", "the value of a function is not", "nowhere"):
            found = compared(5, lambda store, query=query: seconds(store.search, query), (small, large))
            rows.append([f"`{query}`", *found.values()])
            slowest = max(slowest, found[large].median)
        doomed = {store: iter(range(99, 0, -1)) for store in (small, large)}
        found = compared(5, lambda store: seconds(store.delete, str(next(doomed[store]))), doomed)
    results.at_most("the slowest search at 100,000 sessions", slowest, 1, " s")
    results.table(
        "Search",
        "All sessions are one user's, and each has 400 characters of Python's manual. A search gives the latest 50.",
        ["query", "100 sessions", "100,000 sessions"],
        [*rows, ["a delete", *found.values()]],
    )


def run(results, work):
    few, some, many = (filled(work / str(count), count) for count in (100, 10_000, 100_000))
    fresh, known = itertools.count(10**6), itertools.cycle(range(90))
    rows = []

    def add_row(label, found, bound):
        rows.append([label, *found.values()])
        small, large = found.values()
        results.at_most(f"{label}, at 100,000 sessions against 100", large / small, bound)

    def save(store):
        number = next(fresh)
        return seconds(
            store.save, TINY, ids_of(number), STATE, session=str(number), messages=messages_of(number)
        )

    search(results, few, many)
    listing = in_turn(
        9,
        {
            "ls": lambda: command("ls", "--store", few)[0],
            "imports": lambda: in_process("import numpy, typer")[0],
        },
    )
    results.at_most(
        "`ls` on 100 sessions against importing numpy and typer", listing["ls"] / listing["imports"], 2
    )
    add_row("opening", compared(51, lambda folder: seconds(lambda: Store(folder).close()), (few, many)), 2)
    first_page = compared(9, lambda folder: command("ls", "--limit", 50, "--store", folder)[0], (few, many))
    add_row("`ls --limit 50`", first_page, 1.5)
    model = tiny_copy("qwen3", work / "model")
    with Server("--store", few, "-m", model) as small, Server("--store", many, "-m", model) as large:
        route = compared(51, lambda each: seconds(each.call, "GET", "/v1/sessions?limit=50"), (small, large))
        add_row("the first page of `GET /v1/sessions`", route, 1.5)
    with Store(few) as small, Store(some) as medium, Store(many) as large:
        add_row(
            "`match`",
            compared(301, lambda store: seconds(store.match, TINY, ids_of(next(known))), (small, large)),
            2,
        )
        drafts = compared(21, lambda store: seconds(store.recent_tokens, TINY), (medium, large))
        measure = "reading the ids to draft from, at 100,000 sessions"
        results.at_most(f"{measure} against 10,000", drafts[large] / drafts[medium], 1.5)
        results.at_most(measure, 1000 * drafts[large].median, 40, " ms")
        add_row("a small `save`", compared(51, save, (small, large)), 2)
        large.limits(max_bytes=large.stats().bytes)
        add_row(
            "a small `save` that must evict, against one that need not", compared(51, save, (small, large)), 3
        )
        assert sum(large.stats().evictions.values()) >= 50
    results.table(
        "Many sessions",
        "Sessions of 40 tokens with a common opening.",
        ["call", "100 sessions", "100,000 sessions"],
        rows,
    )

    rows = []
    for words in (["ls", "--json"], ["verify"], ["prune", "--max-bytes", "0"]):
        (fast, lean), (slow, fat) = (command(*words, "--store", folder) for folder in (some, many))
        rows.append([f"`{' '.join(words)}`", f"{fast:.1f} s, {lean:.0f} MiB", f"{slow:.1f} s, {fat:.0f} MiB"])
        if words[0] == "ls":
            results.at_most("`ls --json` at 100,000 sessions", slow, 10, " s")
        results.at_most(
            f"time or memory of `{words[0]}` at ten times the sessions", max(slow / fast, fat / lean), 12
        )
    results.table(
        "Housekeeping at scale",
        "The whole command, once.",
        ["command", "10,000 sessions", "100,000 sessions"],
        rows,
    )
