"""Stores of every released format open whole. `python -m tests.faults.test_versions DIR` writes today's."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from sessionstore import Geometry, Store, StoreError
from sessionstore.formats import export_session, import_session
from sessionstore.remote import vault
from sessionstore.store.catalogue import database
from tests.support.state import GEOMETRY, HYBRID, ids, load, said, save, snapshot

FIXTURES = Path(__file__).parents[1] / "fixtures"
LATENT = Geometry.mla(
    model="latent", layers=2, kv_lora=4, qk_rope=2, index_dim=3, index_layers=[1], dtype="bfloat16"
)
BRANCH = ids(30) + ids(5, 900)


def write_fixture(root):
    with Store(root, max_sessions=20) as store:
        save(store, ids(10), shared=True)
        save(store, ids(200), "cold", LATENT, user="bob", messages=said("z"))
        save(store, ids(40), "trip", user="ada", messages=said("héllo", "b"), metadata={"k": [1]})
        store.compact(older_than=0)
        save(store, BRANCH, "branch", user="ada")
        save(store, ids(7, 500), user="bob")
        store.save(GEOMETRY, ids(3, 700), None, session="evicted", messages=said("kept"))
        store.pin("trip", user="ada")
        store.quota("bob", 10**6)
    (root / "reserve").unlink()


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_a_released_format_opens_whole(tmp_path, fixture):
    with Store(shutil.copytree(FIXTURES / fixture, tmp_path / "store")) as store:
        assert store.verify().problems == ()
        trip = store.session("trip", user="ada")
        assert (trip.tokens, trip.messages, trip.metadata, trip.pinned) == (
            ids(40),
            said("héllo", "b"),
            {"k": [1]},
            True,
        )
        assert (store.session("evicted").messages, store.session("cold", user="bob").geometry) == (
            said("kept"),
            LATENT,
        )
        wanted = [
            (ids(40), GEOMETRY, "ada"),
            (BRANCH, GEOMETRY, "ada"),
            (ids(200), LATENT, "bob"),
            (ids(7, 500), GEOMETRY, "bob"),
        ]
        assert all(
            load(store, tokens, geometry, user=user).length == len(tokens)
            for tokens, geometry, user in wanted
        )
        assert load(store, ids(40), user="cy").length == 10
        assert [found.excerpt for found in store.search("hello", user="ada")] == ["héllo"]
        assert (store.limits().max_sessions, store.limits().quotas) == (20, {"bob": 10**6})
        assert save(store, ids(45), "trip", user="ada").new_tokens == 5


def test_a_released_checkpoint_and_a_released_backup_open_whole(tmp_path):
    with Store(shutil.copytree(FIXTURES / "format-2", tmp_path / "store")) as store:
        assert [load(store, ids(count, 2000), HYBRID, user="cy").length for count in (29, 30)] == [10, 30]
    for root in (tmp_path / "store", tmp_path / "new card"):
        assert Store.rebuild(root, backup=FIXTURES / "format-2.backup").sessions == 5
        with Store(root) as store:
            assert store.session("trip", user="ada").messages == said("héllo", "b") and store.verify().ok


@pytest.mark.parametrize("is_migrated", [False, True])
@pytest.mark.parametrize(("fixture", "count"), [("format-1", 4), ("format-2", 5)])
def test_a_released_store_is_salvaged_from_behind_a_ruined_first_page(tmp_path, fixture, count, is_migrated):
    root = shutil.copytree(FIXTURES / fixture, tmp_path / "store")
    if is_migrated:
        Store(root).close()
    with open(root / "catalogue.db", "r+b") as file:
        file.write(b"\xff" * 4096)
    assert f"{count} sessions salvaged" in Store.rebuild(root).problems[0].detail
    with Store(root) as store:
        assert store.session("cold", user="bob").geometry == LATENT and store.limits().max_sessions == 20


def test_a_delete_gives_space_back_in_a_released_store_too(tmp_path):
    root = shutil.copytree(FIXTURES / "format-1", tmp_path / "store")
    with Store(root) as store:
        save(store, ids(3), "large", messages=said("x" * 3_000_000))
        store.delete("large")
        assert (root / "catalogue.db").stat().st_size < 450_000 and store.verify().ok


@pytest.mark.parametrize("way", ["store", "backup", "ruin", "repair", "export", "remote"])
def test_the_ends_that_the_first_release_guessed_are_dropped_and_no_others(tmp_path, way):
    ours = Geometry("llama.cpp weights=1 probe=2", GEOMETRY.planes)
    kinds = {"guessed": (ours, {}), "found": (ours, {"llama_args": []})}
    kinds["another program's"] = Geometry("llama.cpp of mine", GEOMETRY.planes), {}
    plain = said("é\n", "b")
    placed = [message | {"end": 8 + number} for number, message in enumerate(plain)]
    with Store(tmp_path / "old") as store:
        for name, (geometry, metadata) in kinds.items():
            store.save(geometry, ids(9), None, session=name, messages=placed, metadata=metadata)
        store.backup(tmp_path / "backup")
    root = tmp_path / ("new" if way == "backup" else "old")
    if way in ("store", "repair", "ruin"):
        query(root, "PRAGMA user_version = 8")
    if way == "repair":
        query(root, "UPDATE sessions SET message_hash = zeroblob(24)")
        with Store(root) as store:
            assert len(store.verify(repair=True).problems) == 3
    if way == "ruin":
        with open(root / "catalogue.db", "r+b") as file:
            file.write(b"\xff" * 100)
    if way in ("backup", "ruin"):
        Store.rebuild(root, backup=tmp_path / "backup" if way == "backup" else None)
    with Store(root) as store:
        for number, (name, (geometry, metadata)) in enumerate(kinds.items()):
            if way == "export":
                path = export_session(store, name, tmp_path / f"{number}.json").path
                found = store.session(import_session(store, path).session).messages
            elif way == "remote":
                document = {
                    "geometry": geometry.to_json(),
                    "metadata": json.dumps(metadata),
                    "messages": placed,
                }
                found = vault._from_format_1("t/1", document | {"ids": "", "used_at": 0})["messages"]
            else:
                found = store.session(name).messages
            assert found == (plain if name == "guessed" else placed)
        assert store.verify().problems == ()


def query(root, sql):
    with contextlib.closing(sqlite3.connect(root / "catalogue.db", isolation_level=None)) as db:
        return db.execute(sql).fetchall()


def test_a_newer_store_is_refused_untouched(tmp_path):
    write_fixture(tmp_path)
    query(tmp_path, "PRAGMA user_version = 999")
    before = snapshot(tmp_path)
    for use in (Store, Store.rebuild):
        with pytest.raises(StoreError, match=r"format 999.*upgrade"):
            use(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_migration_that_fails_half_way_changes_nothing(tmp_path, monkeypatch):
    write_fixture(tmp_path / "store")
    (script := tmp_path / "next.sql").write_text("CREATE TABLE added (x); INSERT INTO missing VALUES (1);")
    known = database.migrations()
    monkeypatch.setattr(database, "migrations", lambda: (*known, script))
    with pytest.raises(StoreError, match="missing"):
        Store(tmp_path / "store")
    assert query(tmp_path / "store", "PRAGMA user_version") == [(len(known),)]
    assert query(tmp_path / "store", "SELECT 1 FROM sqlite_schema WHERE name = 'added'") == []


def test_racing_processes_migrate_once(tmp_path):
    write_fixture(tmp_path / "store")
    slowly = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2000000) SELECT max(i) FROM n"
    (script := tmp_path / "next.sql").write_text(f"CREATE TABLE added (x); INSERT INTO added {slowly};")
    program = (
        "import sys, pathlib; from sessionstore import Store; from sessionstore.store.catalogue import database\n"
        "known = (*database.migrations(), pathlib.Path(sys.argv[1])); database.migrations = lambda: known\n"
        "print(flush=True); sys.stdin.read(); print(len(Store(sys.argv[2]).sessions()))"
    )
    command = [sys.executable, "-P", "-c", program, script, tmp_path / "store"]
    racers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    assert [(racer.stdout.read(), racer.wait()) for racer in racers] == [(b"4\n", 0)] * 3
    assert query(tmp_path / "store", "SELECT count(*) FROM added") == [(1,)]


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
