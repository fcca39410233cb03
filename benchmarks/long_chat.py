"""How costs grow with a conversation."""

import contextlib

from benchmarks.measure import GEOMETRIES, compared, random_ids, random_state, seconds
from sessionstore import Store


def run(results, work):
    geometry, ids = GEOMETRIES["SmolLM2-135M"], random_ids(9000)
    state = random_state(geometry, len(ids))
    with contextlib.ExitStack() as stack:
        stores = {name: stack.enter_context(Store(work / name)) for name in ("short", "turns", "once")}
        messages = {name: [] for name in stores}

        def turn(name, end):
            messages[name] += [
                {"role": role, "content": "word " * 16, "end": end} for role in ("user", "assistant")
            ]
            return seconds(
                stores[name].save, geometry, ids[:end], state, session="s", messages=messages[name]
            )

        for number in range(1, 201):
            turn("turns", 8192 * number // 200)
        turn("once", 8192), turn("short", 256)
        loads = compared(
            21, lambda name: seconds(stores[name].load, geometry, ids[:8192], into=state), ("once", "turns")
        )
        turns = compared(15, lambda name: turn(name, messages[name][-1]["end"] + 40), ("short", "turns"))
    results.at_most(
        "loading 8,192 tokens saved in 200 turns against saved at once", loads["turns"] / loads["once"], 1.5
    )
    results.at_most(
        "a 40-token turn after 8,192 tokens in 200 turns against after 256",
        turns["turns"] / turns["short"],
        2,
    )
    results.table(
        "A long conversation",
        "SmolLM2-135M's geometry, with two messages a turn.",
        ["call", "the easy case", "8,192 tokens in 200 turns"],
        [
            ["a load; the easy case was saved at once", *loads.values()],
            ["a turn; the easy case has 256 tokens", *turns.values()],
        ],
    )
