import contextlib
import shutil
import sqlite3
import threading

import numpy as np
import pytest

from sessionstore import CatalogueDamaged, InvalidInput, Store, StoreError
from sessionstore.store.keyring import Keyring
from tests.support.state import (
    GEOMETRY,
    file_at,
    flip,
    ids,
    load,
    payload_bytes,
    payloads,
    said,
    save,
    snapshot,
)

BRANCH = ids(300) + ids(30, 5000)


def fill(root):
    with Store(root, max_sessions=50) as store:
        save(store, ids(20), shared=True)
        save(store, ids(600), "long", messages=said("a", "b"), metadata={"k": 1})
        save(store, BRANCH, "branch", messages=said("c"))
        save(store, ids(40), "hers", user="ada", messages=said("d"))
        store.pin("hers", user="ada")


def lengths(store):
    return [
        load(store, tokens, user=user).length
        for tokens, user in [(ids(600), "default"), (BRANCH, "default"), (ids(600), "ada"), (ids(600), "bob")]
    ]


def sql(root, statement):
    db = sqlite3.connect(root / "catalogue.db")
    db.executescript(statement)
    db.close()


def test_verify_finds_each_fault_twice_and_repair_names_the_survivors(tmp_path):
    fill(tmp_path)
    with Store(tmp_path) as store:
        assert store.verify().ok
        damaged, missing = file_at(store, "long", 3), file_at(store, "hers", 1, user="ada")
        flip(damaged)
        missing.unlink()
        shutil.copy(file_at(store, "long", 1), copy := damaged.with_name("copy.safetensors"))
        (junk := tmp_path / "payloads" / "junk").write_text("x")
        before = snapshot(tmp_path)
        expected = {("damaged", damaged), ("missing", missing), ("orphan", copy), ("orphan", junk)}
        for _ in range(2):
            report = store.verify()
            assert not report.ok and {(p.kind, tmp_path / p.subject) for p in report.problems} == expected
        assert snapshot(tmp_path) == before

        report = store.verify(repair=True)
        assert report.ok and report.repaired and store.verify().problems == ()
        assert lengths(store) == [532, 330, 20, 20] and len(payloads(tmp_path)) == 4
        assert store.session("hers", user="ada").tokens == ids(40)


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("UPDATE store SET bytes = 5", "wrong_totals"),
        ("UPDATE segments SET last_branch = 0", "wrong_totals"),
        ("UPDATE segments SET damaged = 1 WHERE start = 20", "damaged"),
        ("UPDATE segments SET start = 9999 WHERE start = 532", "misplaced"),
        ("UPDATE session_tokens SET tokens = x'01000000' WHERE session = 2", "damaged_session"),
        ("UPDATE messages SET body = '{' WHERE number = 1", "damaged_session"),
        ("UPDATE messages SET body = replace(body, '\"c\"', '\"x\"')", "damaged_session"),
    ],
)
def test_wrong_rows_are_found_and_mended(tmp_path, statement, kind):
    fill(tmp_path)
    sql(tmp_path, statement)
    with Store(tmp_path) as store:
        assert {problem.kind for problem in store.verify().problems} == {kind}
        assert store.verify(repair=True).ok and store.verify().ok
        assert store.session("long").messages[:1] == said("a") and lengths(store)[1:] == [330, 40, 20]


@pytest.mark.parametrize("lose", [lambda path: path.unlink(), lambda path: path.write_bytes(b"")])
def test_a_lost_catalogue_is_an_error_and_its_tree_comes_back_from_the_payloads(tmp_path, lose):
    fill(tmp_path)
    lose(tmp_path / "catalogue.db")
    with pytest.raises(CatalogueDamaged, match="verify --repair"):
        Store(tmp_path)
    assert "limits are lost" in Store.rebuild(tmp_path).problems[0].detail
    with Store(tmp_path) as store:
        assert lengths(store) == [600, 330, 40, 20] and store.verify().ok


def test_sessions_are_salvaged_from_behind_a_ruined_first_page(tmp_path):
    fill(tmp_path)
    with open(tmp_path / "catalogue.db", "r+b") as file:
        file.write(b"\xff" * 4096)
    ruined = (tmp_path / "catalogue.db").read_bytes()
    with pytest.raises(CatalogueDamaged):
        Store(tmp_path)
    assert "3 sessions salvaged" in Store.rebuild(tmp_path).problems[0].detail
    assert (tmp_path / "catalogue.damaged-1.db").read_bytes() == ruined
    with Store(tmp_path) as store:
        session = store.session("long")
        assert (session.tokens, session.messages, session.metadata) == (ids(600), said("a", "b"), {"k": 1})
        assert store.limits().max_sessions == 50 and store.verify().ok
        store.prune(max_bytes=0)
        assert lengths(store) == [20, 20, 40, 20]  # the pin held


@pytest.mark.thorough
def test_whichever_page_is_ruined_repair_ends_with_a_sound_store(tmp_path):
    fill(tmp_path / "whole")
    with Store(tmp_path / "whole") as store:
        for number in range(60):
            store.save(
                GEOMETRY,
                ids(9, 4000),
                None,
                session=f"s{number}",
                messages=said("text " * 60),
                metadata={"m": "x" * 200},
            )
    image, salvaged = (tmp_path / "whole" / "catalogue.db").read_bytes(), []
    for page in range(len(image) // 4096):
        root = shutil.copytree(tmp_path / "whole", tmp_path / str(page))
        noise = np.random.default_rng(page).bytes(4096)
        (root / "catalogue.db").write_bytes(image[: page * 4096] + noise + image[(page + 1) * 4096 :])
        try:
            with Store(root) as store:
                assert not store.verify().ok, page
                assert store.verify(repair=True).ok and store.verify().ok, page
        except CatalogueDamaged:
            assert Store.rebuild(root).ok
        with Store(root) as store:
            assert store.verify().ok and lengths(store) == [600, 330, 40, 20], page
            salvaged.append(len(store.sessions()))
    # Only a page of the sessions' own table, or of the schema, loses any; a leaf loses just its own.
    assert salvaged.count(63) >= len(salvaged) - 10 and any(40 < count < 63 for count in salvaged)


def test_the_tree_is_rebuilt_from_files_that_overlap(tmp_path):
    variants = {
        "turns": [ids(stop) for stop in (40, 80, 300)],
        "whole": [ids(280)],
        "other": [ids(60) + ids(30, 900)],
    }
    for name, saves in variants.items():
        with Store(tmp_path / name) as store:
            for tokens in saves:
                save(store, tokens)
        shutil.copytree(tmp_path / name / "payloads", tmp_path / "mixed" / "payloads", dirs_exist_ok=True)
    Store.rebuild(tmp_path / "mixed")
    with Store(tmp_path / "mixed") as store:
        assert [load(store, saves[-1]).length for saves in variants.values()] == [300, 280, 90]
        assert store.stats().tokens == 330 and store.verify().ok


def test_a_catalogue_is_not_replaced_under_an_open_store(store, monkeypatch):
    monkeypatch.setattr("sessionstore.store.maintenance.rebuilding._WAIT_SECONDS", 0.01)
    with pytest.raises(StoreError, match="another process has the store"):
        Store.rebuild(store.path)


def test_a_backup_made_during_saves_restores_the_transcripts(tmp_path):
    root, file, stop = tmp_path / "store", tmp_path / "backup.db", threading.Event()
    fill(root)
    with Store(root) as store:

        def chatter():
            for turn in range(1, 10_000):
                save(store, ids(turn, 7000), "busy", messages=said(*map(str, range(turn))))
                if stop.is_set():
                    return

        thread = threading.Thread(target=chatter)
        thread.start()
        while len(store.sessions()) < 4:
            pass
        count = store.backup(file)
        stop.set()
        thread.join()
        with pytest.raises(InvalidInput, match="already exists"):
            store.backup(file)
        with pytest.raises(InvalidInput, match="inside the store"):
            store.backup(root / "catalogue.db", overwrite=True)
    assert count == 4 and sorted(path.name for path in tmp_path.iterdir()) == ["backup.db", "store"]

    (root / "catalogue.db").unlink()
    for target, expected in ((root, [600, 330, 40, 20]), (tmp_path / "new board", [0, 0, 0, 0])):
        Store.rebuild(target, backup=file)
        with Store(target) as store:
            busy = store.session("busy")
            assert len(busy.tokens) == len(busy.messages) and store.session("long").messages == said("a", "b")
            assert lengths(store) == expected and store.verify().ok


def test_compact_merges_turns_and_compresses_only_cold_state(store):
    for stop in range(10, 610, 10):
        save(store, ids(stop), "s")
    save(store, BRANCH[:315], "branch")
    size = payload_bytes(store.path)
    merged = store.compact()
    assert (merged.merged_segments, merged.compressed_segments, merged.bytes_before) == (60, 0, size)
    assert [(s.start, s.length) for s in store.segments(session="s")] == [
        (0, 250),
        (250, 50),
        (300, 250),
        (550, 50),
    ]
    packed = store.compact(older_than=0)
    assert (
        packed.compressed_segments == 5
        and packed.bytes_after == payload_bytes(store.path) < merged.bytes_after
    )
    assert store.compact(older_than=0).compressed_segments == 0
    assert lengths(store)[:2] == [600, 315] and store.verify().ok
    store.truncate("s", 100)
    store.delete("branch")  # trims a compressed file
    assert lengths(store)[:2] == [100, 100] and store.verify().ok


def test_every_bit_pattern_survives_compression(store):
    state = GEOMETRY.allocate(256)
    for rows in state.values():  # NaNs, infinities and denormals among them
        rows.view(np.uint32)[...] = np.random.default_rng(1).integers(0, 2**23, rows.shape) | np.uint32(
            0xFF800000
        )
        rows.view(np.uint32)[::2] &= 0x807FFFFF
    store.save(GEOMETRY, ids(256), state)
    assert store.compact(older_than=0).compressed_segments == 1
    loaded = store.load(GEOMETRY, ids(256)).state
    assert all(loaded[name].tobytes() == rows.tobytes() for name, rows in state.items())


def test_a_backups_settings_enter_an_unused_store_but_not_one_in_use(store, tmp_path):
    save(store, ids(5), "a")
    store.limits(max_tokens=77)
    key = Keyring(store).add("ada")
    store.backup(tmp_path / "backup.db")
    Keyring(store).remove("ada")
    store.close()
    Store(tmp_path / "unused").close()

    Store.rebuild(tmp_path / "unused", backup=tmp_path / "backup.db")
    with Store(tmp_path / "unused") as restored:
        assert restored.limits().max_tokens == 77 and Keyring(restored).holder_of(key).user == "ada"
    assert (tmp_path / "unused" / "keys-required").exists()

    assert "keeps its own" in Store.rebuild(store.path, backup=tmp_path / "backup.db").problems[0].detail
    with Store(store.path) as in_use:
        assert Keyring(in_use).holder_of(key) is None


def test_a_backup_is_read_even_when_an_earlier_rebuild_was_cut_off(store, tmp_path):
    save(store, ids(5), "a")
    store.backup(tmp_path / "backup.db")
    store.delete("a")
    save(store, ids(5), "b")
    store.close()
    (store.path / "catalogue.db").rename(store.path / "catalogue.rebuilt")
    assert Store.rebuild(store.path, backup=tmp_path / "backup.db").sessions == 2
    with Store(store.path) as rebuilt:
        assert rebuilt.erasures() == 1
    (tmp_path / "empty").touch()
    with pytest.raises(InvalidInput, match="not a backup"):
        Store.rebuild(store.path, backup=tmp_path / "empty")


def test_a_repaired_sessions_messages_keep_their_positions(store):
    for count in (1, 2, 3):
        save(store, ids(10 * count), "a", messages=said(*"äöü"[:count]))
    with contextlib.closing(sqlite3.connect(store.path / "catalogue.db")) as db, db:
        db.execute("UPDATE sessions SET metadata = '{'")
    assert store.verify(repair=True).repaired
    store.truncate("a", 20)
    assert store.truncate("a", 10).messages == said("ä")


@pytest.mark.parametrize(
    "value", ["1e999", "NaN", '"\\ud800"', "[" * 2000 + "]" * 2000], ids=lambda value: value[:6]
)
def test_json_that_cannot_be_stored_again_is_repaired(tmp_path, value):
    fill(tmp_path)
    sql(tmp_path, f"""UPDATE sessions SET metadata = '{{"k":{value}}}' WHERE name = 'long'""")
    sql(tmp_path, f"""UPDATE messages SET body = '{{"role":"user","end":{value}}}' WHERE number = 1""")
    with Store(tmp_path) as store:
        assert store.verify(repair=True).repaired and store.verify().ok
        assert store.fork("long", "fork").messages[:1] == said("a")
