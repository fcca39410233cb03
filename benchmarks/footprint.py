"""Bytes written, disk used and memory added."""

import os
import shutil

from benchmarks.measure import (
    GEOMETRIES,
    HISTORY,
    SMALL,
    added_mib,
    bytes_written,
    command,
    compared,
    folder_bytes,
    random_ids,
    random_state,
    seconds,
)
from sessionstore import UNLIMITED, Store
from sessionstore.engine import Engine
from sessionstore.formats import export_session
from tests.support.models import prose

SMOL = GEOMETRIES["SmolLM2-135M"]


def chat(folder, turns, length):
    """Returns the bytes written, the store's making and closing included."""
    ids, state, messages = random_ids(length), random_state(SMOL, length), []
    before = bytes_written()
    with Store(folder) as store:
        for turn in range(1, turns + 1):
            end = length * turn // turns
            messages += [
                {"role": role, "content": "word " * 20, "end": end} for role in ("user", "assistant")
            ]
            store.save(SMOL, ids[:end], state, session="s", messages=messages)
    return bytes_written() - before


def writing(results, work):
    chat(work / "fifty", 50, HISTORY)
    results.at_most(
        "the folder after 50 turns against the final state",
        folder_bytes(work / "fifty") / (HISTORY * SMOL.bytes_per_token),
        1.05,
    )
    written, final = chat(work / "hundred", 100, 4000), 4000 * SMOL.bytes_per_token
    results.at_most(
        "bytes written over 100 turns, catalogue included, against the final state", written / final, 1.1
    )

    system, state = random_ids(1000), random_state(SMOL, 1200)
    for name, shared in (("apart", False), ("shared", True)):
        with Store(work / name) as store:
            store.save(SMOL, system, state, user="0", shared=shared)
            for user in range(16):
                store.save(SMOL, system + random_ids(200, user + 1), state, session="s", user=str(user))
    results.table(
        "Bytes on the disk",
        "SmolLM2-135M's geometry. Writes are the process's `write_bytes`. "
        "The last column is calculated: one file of the whole state for each turn, or for each user.",
        ["work", "sessionstore", "whole snapshots"],
        [
            [
                "written over 100 turns of 40 tokens",
                f"{written / 1e6:,.0f} MB",
                f"{final * 101 / 2 / 1e6:,.0f} MB",
            ],
            *(
                [
                    f"16 users, a 1,000-token system prompt {how}, 200 tokens each",
                    f"{folder_bytes(work / name) / 1e6:,.0f} MB",
                    f"{16 * 1200 * SMOL.bytes_per_token / 1e6:,.0f} MB",
                ]
                for name, how in (("shared", "saved as shared"), ("apart", "not shared"))
            ),
        ],
    )


def compression(results, work):
    with Store(work / "real") as store:
        engine = Engine.load(SMALL, store=store)
        engine.generate(engine.tokenizer.encode(prose())[:HISTORY], max_tokens=0)
        done = store.compact(older_than=0)
    results.at_least(
        "`compact` on real float32 state (SmolLM2-135M)", done.bytes_before / done.bytes_after, 1.18
    )


def memory(results, work, name, length, bound):
    geometry, ids = GEOMETRIES[name], random_ids(length)
    state = random_state(geometry, length)
    with Store(work / name, max_bytes=UNLIMITED) as store:
        rise = added_mib(store.save, geometry, ids, state, session="s", metadata={"vocabulary": 50_000})
        rise = max(rise, added_mib(store.load, geometry, ids, into=state))
    results.at_most(
        f"memory that a save or load of {length * geometry.bytes_per_token / 1e6:,.0f} MB adds",
        rise,
        bound,
        " MiB",
    )


def streaming(results, work, name, kind):
    source, copy, target, peaks = work / "source", work / "copy", work / "target", []
    with Store(work / name) as store:
        export_session(store, "s", source, format=kind, overwrite=True)

    def copy_and_sync():
        shutil.copyfile(source, copy)
        with open(copy, "rb") as file:
            os.fsync(file.fileno())

    def timed(*arguments):
        taken, peak = command(*arguments)
        peaks.append(peak)
        return taken

    def afresh(label):
        copy.unlink(missing_ok=True)
        shutil.rmtree(target, ignore_errors=True)
        os.sync()
        return measures[label]()

    measures = {
        "copy and sync": lambda: seconds(copy_and_sync),
        "import": lambda: timed("import", source, "--store", target),
        "export": lambda: timed("export", "s", copy, "--format", kind, "--store", work / name),
    }
    found = compared(3, afresh, measures)
    return [kind, f"{source.stat().st_size / 1e9:.1f} GB", *found.values(), max(peaks)]


def run(results, work):
    memory(results, work, "SmolLM2-135M", HISTORY, 16)
    memory(results, work, "Qwen3-VL-2B", 8192, 64)
    memory(results, work, "GLM-5.2", 10_500, 64)
    writing(results, work)
    compression(results, work)
    rows = [
        streaming(results, work, *case)
        for case in [("Qwen3-VL-2B", "kestrel"), ("GLM-5.2", "colibri"), ("Qwen3-VL-2B", "safetensors")]
    ]
    results.at_most(
        "import or export of 1.9 GB against copying and syncing it, worst format",
        max(max(row[3] / row[2], row[4] / row[2]) for row in rows),
        3,
    )
    results.at_most("their whole process's peak memory", max(row[-1] for row in rows), 128, " MiB")
    results.table(
        "Import and export",
        "The whole command.",
        ["format", "file", "copy and sync", "import", "export", "peak"],
        [[*row[:-1], f"{row[-1]:.0f} MiB"] for row in rows],
    )
