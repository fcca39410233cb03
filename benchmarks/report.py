"""Turn the results into docs/benchmarks.md and its charts."""

import matplotlib
import matplotlib.pyplot as plt

OURS, PEER = "#23705b", "#9aa39f"
# Round figures for sequential reads, in MB/s. They are assumptions, not measurements.
DISKS = {"SD card": 40, "eMMC": 250, "NVMe": 1500}

OPENING = """\
# Benchmarks

{headlines}

![First token against history length](benchmarks/first-token.png)

## Where we lose

{losses}

{causes}
## Method

`make bench` installs the peers in `.venv-bench`, runs every suite, and writes this page, its charts and
[results.json](benchmarks/results.json). It takes about three hours, and needs Linux, a C++ compiler, micromamba,
20 GiB of memory and 40 GB of disk. `make bench ARGS="engine scale"` runs only some of the suites. `sessionstore bench`
measures your own disk and model in a minute.

Times are in milliseconds: the median, then the lowest and the highest. Contenders take turns within one run, and
every ratio comes from one run. No board was measured.

{machines}

## The targets that are met

{wins}

![Saving one turn](benchmarks/turn.png)
"""

# Each is a question, and the name of the target that answers it.
HEADLINES = {
    "How much sooner does a conversation of 8,100 tokens answer after a restart? (SmolLM2-360M)": (
        "SmolLM2-360M: first token with 8,100 stored against a full prefill"
    ),
    "How much of an agent's reusable prompt is reused, over 30 steps and two kills?": (
        "an agent, chat completions, the bundled engine: tokens reused of those that could be"
    ),
    "How much sooner than llama.cpp does the engine answer after a restore? (SmolLM2-1.7B, 4 bits)": (
        "int4 against Q4_0: first token after a restore, speed"
    ),
    "How many times its final state does a chat of 100 turns write to the disk?": (
        "bytes written over 100 turns, catalogue included, against the final state"
    ),
    "How much sooner does a second board answer at 8,100 tokens, with the remote on loopback?": (
        "a second board, loopback: first token at 8K against cold"
    ),
}

CAUSES = """\
A plain file skips work that the store does. A load looks the ids up, records the use and checksums every byte, and a
save also syncs its folder and commits. The fixed part of that outweighs reading a short state from the page cache. A
cold load opens many files, and read-ahead starts anew in each. A fetch from a remote also decrypts, writes and syncs
what a plain GET only receives, which shows when the link is quicker than the disk. A second board fetches, loads and
then computes the new tokens, one after the other. Over the slow link, nearly all of its wait is the transfer.

A decode step reads all of the weights and the state once, so any engine is held near the speed of the memory. Decoding
several conversations together shares the weights among them, but each still has its own state to read.

In front of llama-server, a restore builds a slot file in fresh memory and checks it, where a restore by hand finds its
file in the page cache. Ours is also timed on processes that have just started, and the one by hand is not.
With the hybrid model, most of the wait after a restart is llama-server's own time for the new tokens.

The measured virtual machine hands idle memory back to its host, and touching that memory again is slow. So the times
of short work that fills fresh memory, such as a restore, differ between runs by as much as a factor of two.
"""


def cell(value):
    if not isinstance(value, dict):
        return value
    digits = 0 if value["median"] > 0.05 else 1 if value["median"] > 0.001 else 2
    return "{:,.{d}f} ({:,.{d}f}–{:,.{d}f})".format(
        *(1000 * value[key] for key in ("median", "low", "high")), d=digits
    )


def table(columns, rows):
    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in [columns, ["---"] * len(columns), *rows])


def figure(goal):
    is_count = goal["unit"].startswith(" of ")
    digits = 2 if goal["unit"] == "%" or (goal["value"] <= 20 and not is_count) else 0
    return f"{goal['value']:,.{digits}f}{goal['unit']}"


def boards(figures, geometries):
    rows = [
        [name, f"{size:,}", *(f"{speed * 1e6 / size:,.0f}" for speed in DISKS.values())]
        for name, size in geometries.items()
    ]
    return {
        "title": "When a restore beats a prefill: a calculation",
        "method": "A restore wins wherever a board prefills fewer tokens a second than this: the "
        "disk's read speed over the bytes of a token. The speeds are assumed, and float16 state doubles "
        "each figure. For scale, the measured machine prefills "
        f"SmolLM2-135M at {figures['tokens'] / figures['computed']['median']:,.0f} tokens a second.",
        "columns": [
            "float32 geometry",
            "bytes a token",
            *(f"{disk}, {speed:,} MB/s" for disk, speed in DISKS.items()),
        ],
        "rows": rows,
    }


def page(suites, geometries):
    machines = {}
    for name, suite in suites.items():
        machines.setdefault(suite["machine"], []).append(f"`{name}`")
    named = (f"Suites {', '.join(names)}. {machine}" for machine, names in machines.items())
    targets = {goal["measure"]: goal for suite in suites.values() for goal in suite["targets"]}
    answers = [[question, figure(targets[name])] for question, name in HEADLINES.items() if name in targets]

    def listed(*, met):
        rows = [[name, figure(goal), goal["target"]] for name, goal in targets.items() if goal["met"] == met]
        return table(["measure", "measured", "target"], rows)

    parts = [
        OPENING.format(
            headlines=table(["question", "measured"], answers),
            losses=listed(met=False),
            causes=CAUSES,
            machines="\n\n".join(named),
            wins=listed(met=True),
        )
    ]
    tables = [found for suite in suites.values() for found in suite["tables"]]
    if "engine" in suites:
        tables.append(boards(suites["engine"]["figures"]["first token"]["SmolLM2-135M"][2], geometries))
    for found in tables:
        parts.append(
            "\n\n".join(
                filter(
                    None, [f"## {found['title']}", found["method"], table(found["columns"], found["rows"])]
                )
            )
            + "\n"
        )
    return "\n".join(parts)


def charts(suites, folder):
    matplotlib.rcParams |= {"axes.spines.top": False, "axes.spines.right": False, "savefig.dpi": 110}
    if "engine" in suites:
        points = suites["engine"]["figures"]["first token"]["SmolLM2-360M"]
        figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
        for key, label, colour in (
            ("computed", "computed again", "#6b7470"),
            ("restored", "restored from the store", OURS),
        ):
            line = [(point["tokens"], point[key]["median"]) for point in points]
            axes.plot(*zip(*line, strict=True), "o-", color=colour, label=label)
            for tokens, taken in line:
                axes.annotate(
                    f"{taken:.2g} s",
                    (tokens, taken),
                    (-6, 7),
                    textcoords="offset points",
                    ha="center",
                    color=colour,
                )
        axes.set(
            title="First token of a turn with 24 new tokens, SmolLM2-360M",
            xlabel="tokens of history",
            ylabel="seconds (log scale)",
            yscale="log",
        )
        axes.yaxis.set_major_formatter("{x:g}")
        axes.margins(x=0.09, y=0.15)
        axes.legend(frameon=False, loc="center right")
        figure.savefig(folder / "first-token.png")
    if "store" in suites:
        turns = {name: 1000 * found["median"] for name, found in suites["store"]["figures"]["turn"].items()}
        names = sorted(turns, key=turns.get, reverse=True)
        figure, axes = plt.subplots(figsize=(7, 2.6), layout="constrained")
        bars = axes.barh(
            names,
            [turns[name] for name in names],
            color=[OURS if name == "sessionstore" else PEER for name in names],
        )
        axes.bar_label(bars, fmt="{:,.0f} ms", padding=3)
        axes.set(title="Saving a 40-token turn at 8,192 tokens, SmolLM2-135M", xlabel="milliseconds")
        axes.margins(x=0.12)
        figure.savefig(folder / "turn.png")
