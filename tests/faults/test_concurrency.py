import contextlib
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from sessionstore import Store
from sessionstore.store.files import reading
from sessionstore.store.files.threads import Threads
from tests.support.state import ids, load, payload_bytes, payloads, save

PROJECT = Path(__file__).parents[2]


def start_worker(root, number):
    command = [sys.executable, "-m", "tests.faults.worker", str(root), f"w{number}"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=PROJECT, bufsize=0, **pipes)


def release(workers):
    for worker in workers:
        assert worker.stdout.readline() == b"ready\n"
    for worker in workers:
        worker.stdin.write(b"\n")


@pytest.mark.thorough
def test_eight_processes_share_a_folder_from_its_first_open_while_some_are_killed(tmp_path):
    root, chance, largest_wal = tmp_path / "store", random.Random(1), 0
    workers = [start_worker(root, number) for number in range(8)]
    alive = list(workers)
    try:
        release(workers)
        for number in range(8, 14):
            for _ in range(20):
                time.sleep(0.04)
                largest_wal = max([largest_wal, *(wal.stat().st_size for wal in root.glob("*-wal"))])
            alive.pop(chance.randrange(8)).kill()
            workers.append(start_worker(root, number))
            alive.append(workers[-1])
            release(workers[-1:])
        results = [worker.communicate(timeout=120) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert not (told := "".join(errors.decode() for _, errors in results)), told
    assert [worker.returncode for worker in alive] == [0] * 8

    acknowledged = dict(line.split() for lines, _ in results for line in lines.decode().splitlines())
    assert len(acknowledged) >= 8 and largest_wal < 16 * 2**20
    with Store(root) as store:
        for name, turn in acknowledged.items():
            assert int(store.session(name, user="ada").messages[0]["content"]) >= int(turn)
        assert store.verify().problems == () and list((root / "writers").iterdir()) == []
        assert payload_bytes(root) == store.stats().bytes <= 8 * 2**20


def during_the_first_read(monkeypatch, *command):
    real = reading.read_segment

    def read(*arguments):
        monkeypatch.setattr(reading, "read_segment", real)
        subprocess.run([sys.executable, "cli.py", *command], cwd=PROJECT, check=True, capture_output=True)
        real(*arguments)

    monkeypatch.setattr(reading, "read_segment", read)


def test_eviction_by_another_process_during_a_load_is_a_shorter_hit_and_no_damage(store, monkeypatch):
    save(store, ids(600))
    during_the_first_read(monkeypatch, "prune", "--max-bytes", "40k", "--store", store.path)
    hit = load(store, ids(600))
    assert (hit.length, hit.reason) == (256, "not_stored") and store.verify().ok


def test_compaction_by_another_process_during_a_load_costs_no_token(store, monkeypatch):
    for stop in range(20, 200, 20):
        save(store, ids(stop), "s")
    during_the_first_read(monkeypatch, "compact", "--older-than", "0", "--store", store.path)
    assert load(store, ids(180)).length == 180 and len(payloads(store.path)) == 1


def test_a_live_writers_uncommitted_file_is_left_alone_and_a_dead_ones_is_reclaimed(store):
    script = (
        "import sys; from sessionstore import Store; from tests.support.state import *\n"
        "from sessionstore.store.files.writer import Staging; Staging.commit = lambda _: (print(flush=True), input())\n"
        "save(Store(sys.argv[1]), ids(9))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, store.path], cwd=PROJECT, stdin=-1, stdout=-1
    ) as writer:
        writer.stdout.readline()
        with Store(store.path) as other:
            assert other.verify(repair=True).problems == () and len(payloads(store.path)) == 1
        writer.kill()
    Store(store.path).close()
    assert payloads(store.path) == []


def test_jobs_that_wait_for_the_disk_get_four_threads_and_a_failure_leaves_none_running():
    together, running = threading.Barrier(4, timeout=60), set()

    def job(number):
        running.add(number)
        try:
            together.wait() if 8 <= number < 12 else time.sleep(0.01)
            return 1 / (number - 14)
        finally:
            running.remove(number)

    with contextlib.closing(Threads()) as threads:
        assert threads.each(job, range(12), size=2**30) == [1 / (number - 14) for number in range(12)]
        with pytest.raises(ZeroDivisionError):
            threads.each(job, range(12, 40), size=2**30)
        assert not running
