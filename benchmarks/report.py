"""Turn results.json into docs/benchmarks.md and its chart."""

import json
import re
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt

RESULTS = Path(__file__).parents[1] / "docs" / "benchmarks" / "results.json"
DEFAULT_MODEL = "SmolLM2-360M"

OPENING = """\
# Benchmarks

This page has the figures to choose by, and every target that is missed. [results.json](benchmarks/results.json) has
the other figures and all the targets. `sessionstore bench` measures your own disk and model in a minute.

`make bench` installs the peers in `.venv-bench`, runs every suite, and writes both files. It takes about five hours,
and needs Linux, a C++ compiler, micromamba, 20 GiB of memory and 60 GB of disk. `make bench ARGS="engine scale"` runs
only those suites. Each section names its suite and its CPU. To race other CPU engines, build them yourself and list
their programs as in `LLAMA_BENCH="name=/path/llama-bench -rtr 1;other=/path/llama-bench"`.

{machines}

Times are in milliseconds unless a unit is given: the median and, if the work ran more than once, the lowest and the
highest. Every ratio comes from one run. The virtual machines hand idle memory back to their host, so short work that
fills fresh memory, such as a restore, can differ between runs by a factor of two. No board was measured.
"""

CAUSES = """\
- A plain file or a slot file skips work that the store does. A load looks the ids up, records the use and checksums
  every byte, and a save also syncs and commits. A cold load opens many files, and read-ahead starts anew in each.
- A decode step reads all of the weights and the state once, so any engine is held near the speed of the memory.
  Conversations that are decoded together share the weights, but each has its own state to read.
  llama.cpp and ik_llama.cpp reach that speed on most GGUF types. Our integer kernels stay below it, and each pass
  also takes about 4 ms of Python.
- Each block of a paged cache takes about 2 microseconds of Python to check and to hand to the kernel. That is as long
  as reading a block of 16 KB from the page cache, so a model with small blocks feels it most.
- In front of llama-server, a restore builds a slot file in fresh memory and checks it, where a restore by hand finds
  its file in the page cache. Ours is also timed on processes that have just started.
- A fetch from a remote decrypts, writes and syncs what a plain GET only receives, which shows on a quick link.
"""


def cell(value):
    if not isinstance(value, dict):
        return value
    digits = 0 if value["median"] > 0.05 else 1 if value["median"] > 0.001 else 2
    median, low, high = (f"{1000 * value[key]:,.{digits}f}" for key in ("median", "low", "high"))
    return median if value["low"] == value["high"] else f"{median} ({low}–{high})"


def table(columns, rows):
    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in [columns, ["---"] * len(columns), *rows])


def paragraph(text):
    return textwrap.fill(text, 120, break_on_hyphens=False)


def vectors_of(suite):
    return re.search(r"\((\w+)\)", suite["machine"])[1].replace("512F", "-512")


def at_8k(columns, rows):
    def with_gain(cold, taken):
        return f"{cell(taken)}, {cold['median'] / taken['median']:.0f}× sooner"

    shown = [
        [kind, size, cold, *(with_gain(cold, taken) for taken in restored)]
        for model, kind, tokens, size, cold, *restored in rows
        if (model, tokens) == (DEFAULT_MODEL, "8,100")
    ]
    return (
        f"![First token against history length](benchmarks/first-token.png)\n\nWith {DEFAULT_MODEL} and 8,100 stored "
        f"tokens:\n\n{table([columns[1], *columns[3:]], shown)}\n\n"
        + paragraph(
            "After a power cut the weights must be read too, with or without the store. A restore wins wherever a "
            "machine prefills fewer tokens a second than its disk's speed divided by the bytes of a token."
        )
    )


def as_ratios(_, rows):
    cells, works = {}, list(dict.fromkeys(row[1] for row in rows))
    for pair, work, ours, on, off in rows:
        ratio = min(on["median"], off["median"]) / ours["median"]
        mark = "†" if off["median"] < on["median"] else ""
        cells.setdefault(pair, {})[work] = f"{ratio:.2f}×{mark} ({1000 * ours['median']:,.0f})"
    shown = [[pair, *(found.get(work, "") for work in works)] for pair, found in cells.items()]
    legend = "A cell has our speed against llama.cpp's quicker setting, and then our time. † marks flash attention off."
    return f"{table(['model', *works], shown)}\n\n{legend} Qwen3.5's weights are random."


def short_and_long(columns, rows):
    return table(columns, [row for row in rows if "2,056" not in row[0] and row[1] != "safetensors, synced"])


# The tables that the page shows, each with what lays it out. The rows of tables with one title are joined.
SHOWN = {
    "The first token after a restart": at_8k,
    "The engine beside llama.cpp": as_ratios,
    "The engine beside other CPU engines": table,
    "GGUF files": table,
    "The kernels' shares of the machine's peaks": table,
    "Speculation": table,
    "The first token at 32K": table,
    "What quantising costs in accuracy": table,
    "The adapters": table,
    "A paged cache": table,
    "mlx-lm": table,
    "Two models in room for one": table,
    "A document that is read once": table,
    "An agent's run": table,
    "A real model at an agent's tasks": table,
    "Save and load: SmolLM2-135M": short_and_long,
    "Bytes on the disk": table,
    "A hybrid model: the first token at 8K": table,
    "A hybrid model on llama.cpp: the first token at 8K": table,
    "A hybrid model: a chat of 100 turns": table,
    "A remote: the first token on a second board": table,
    "Search": table,
    "Deleting and rewriting a long session": table,
}


def page(suites):
    hardware, packages = {}, {}
    for suite in suites.values():
        machine, _, software = suite["machine"].removeprefix("Measured on ").partition(". ")
        hardware[machine] = None
        packages |= dict.fromkeys(re.findall(r"[\w-]+ \d[\w.+]*\w", software))
    machines = (
        f"The machines had {'; and '.join(hardware)}. They ran {', '.join(packages)}. llama.cpp is the one that "
        "llama-cpp-python ships, compiled for the CPU."
    )
    parts = [OPENING.format(machines=paragraph(machines))]
    for title, lay_out in SHOWN.items():
        found = [(name, each) for name in suites for each in suites[name]["tables"] if each["title"] == title]
        if found:
            first = found[0][1]
            origin = ", ".join(f"`{name}` on {vectors_of(suites[name])}" for name in dict(found))
            body = lay_out(first["columns"], [row for _, each in found for row in each["rows"]])
            method = paragraph(f"{first['method']} ({origin}.)")
            parts.append(f"## {title}\n\n{method}\n\n{body}\n")
    goals = [(name, goal) for name, suite in suites.items() for goal in suite["targets"]]
    missed = [
        [
            goal["measure"],
            f"{goal['value']:,.2f}{goal['unit']}",
            goal["target"],
            f"`{name}` on {vectors_of(suites[name])}",
        ]
        for name, goal in goals
        if not goal["met"]
    ]
    listed = table(["measure", "measured", "target", "suite"], missed)
    parts.append(
        f"## Where we lose\n\nOf {len(goals)} targets, these {len(missed)} are missed:\n\n{listed}\n\n{CAUSES}"
    )
    return "\n".join(parts)


def chart(rows):
    figure, axes = plt.subplots(figsize=(7.6, 3.8), layout="constrained")
    for label, kind, column, colour, line in (
        ("computed again", "float32", 4, "#6b7470", "o-"),
        ("float32 state, 125 MB/s", "float32", 6, "#b5651d", "o--"),
        ("int8 state, 125 MB/s", "int8", 6, "#2f6c9e", "o--"),
        ("float32 state, page cache", "float32", 5, "#23705b", "o-"),
    ):
        own = [row for row in rows if row[:2] == [DEFAULT_MODEL, kind]]
        points = [(int(row[2].replace(",", "")), row[column]["median"]) for row in own]
        axes.plot(*zip(*points, strict=True), line, color=colour, markersize=4)
        text = f"{points[-1][1]:.2g} s, {label}" if points[-1][1] < 10 else f"{points[-1][1]:.0f} s, {label}"
        axes.annotate(text, points[-1], (8, 0), textcoords="offset points", va="center", color=colour)
    axes.set(xlabel="tokens of history", ylabel="seconds (log scale)", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"First token of a turn with 24 new tokens, with {DEFAULT_MODEL} loaded")
    figure.savefig(RESULTS.parent / "first-token.png", dpi=110)


def write():
    suites = json.loads(RESULTS.read_text())
    RESULTS.parent.with_suffix(".md").write_text(page(suites))
    if "engine" in suites:
        chart(suites["engine"]["tables"][0]["rows"])


if __name__ == "__main__":
    write()
