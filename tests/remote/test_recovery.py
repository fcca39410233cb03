"""Repairs, backups, a lost log and an older release lose nothing that some board or object still has."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import apsw
import pytest
import zstandard

from sessionstore import CatalogueDamaged, RemoteError, Store
from sessionstore.remote import log
from sessionstore.remote.cipher import Key
from sessionstore.store.files import disk
from tests.remote.conftest import sync, texts
from tests.support.state import GEOMETRY, HYBRID, holders, ids, load, said, save

pytestmark = [pytest.mark.parametrize("remote", ["folder"], indirect=True), pytest.mark.thorough]

FIXTURES = Path(__file__).parents[1] / "fixtures"
SIXTY = [f"message {number:02} " + "and so on " * 30 for number in range(60)]


def sql(root, statement, *parameters):
    with contextlib.closing(sqlite3.connect(root / "catalogue.db")) as db, db:
        return db.execute(statement, parameters).fetchall()


def repair_without(store, text):
    """Zero the page that holds this text."""
    store.close()
    image = bytearray((store.path / "catalogue.db").read_bytes())
    page = image.index(text.encode()) // 4096 * 4096
    image[page : page + 4096] = bytes(4096)
    (store.path / "catalogue.db").write_bytes(image)
    try:
        with Store(store.path) as opened:
            return opened.verify(repair=True)
    except CatalogueDamaged:
        return Store.rebuild(store.path)


@pytest.mark.parametrize("later", [[], ["unsent"], ["unsent", "after the repair"]], ids=len)
def test_a_salvaged_session_is_mended_from_the_remote(board, later):
    a, b = board("a"), board("b")
    save(a, ids(60), "s", messages=said(*SIXTY))
    sync(a, b)
    if later:
        save(a, ids(61), "s", messages=said(*SIXTY, later[0]))
    assert "damaged_session" in [problem.kind for problem in repair_without(a, "message 30 and").problems]
    a = board("a")
    salvaged = texts(a)["default", "s"]
    assert 40 < len(salvaged) < 60
    if later[1:]:
        save(a, ids(62), "s", messages=said(*salvaged, later[1]))
    sync(a, b)
    assert texts(a) == texts(b) == texts(board("c")) == {("default", "s"): SIXTY + later}


def test_a_salvaged_session_that_the_remote_cannot_mend_replaces_no_whole_one(board, remote):
    a, away = board("a"), board("away")
    save(a, ids(60), "s", messages=said(*SIXTY))
    sync(a, away)
    for name in (*remote.names("transcripts"), *remote.names("log")):
        del remote[name]
    repair_without(a, "message 30 and")
    sync(a := board("a"), away)
    assert texts(a) == texts(away) and len(texts(a)) == 2 and SIXTY in texts(a).values()


def test_a_salvaged_session_is_mended_from_a_backup(board, tmp_path):
    a = board("a")
    save(a, ids(60), "s", messages=said(*SIXTY))
    a.backup(tmp_path / "backup")
    save(a, ids(61), "s", messages=said(*SIXTY, "later"))
    repair_without(a, "message 30 and")
    Store.rebuild(a.path, backup=tmp_path / "backup")
    assert texts(board("a")) == {("default", "s"): [*SIXTY, "later"]}


def test_a_repair_keeps_the_remote_whose_address_it_cannot_read(board, remote):
    a = board("a")
    a.close()
    ((page,),) = sql(a.path, "SELECT rootpage FROM sqlite_schema WHERE name = 'remote'")
    with open(a.path / "catalogue.db", "r+b") as file:
        file.seek(4096 * (page - 1)), file.write(bytes(4096))
    Store.rebuild(a.path)
    with Store(a.path) as repaired:
        assert repaired.remote.status().url == remote.url


def test_damage_that_nobody_has_noticed_is_not_published(board):
    a, b = board("a"), board("b")
    save(a, ids(3), "s", messages=said("one", "two", "three"))
    sync(a, b)
    a.hand_over("s", "ada")
    a.close()
    image = (a.path / "catalogue.db").read_bytes()
    (a.path / "catalogue.db").write_bytes(image.replace(b'"two"', b'"twp"'))
    sync(a := board("a"), b)
    assert texts(a) == texts(b) and ["one", "two", "three"] in texts(b).values()


@pytest.mark.parametrize("is_released", [False, True])
def test_a_backup_from_before_the_remote_undoes_no_delete_and_doubles_nothing(board, tmp_path, is_released):
    backup = FIXTURES / "format-2.backup"
    shutil.copytree(FIXTURES / "format-2", tmp_path / "a")
    if not is_released:
        with Store(tmp_path / "a") as alone:
            alone.backup(backup := tmp_path / "backup")
    a, b = board("a"), board("b")
    a.delete("evicted")
    a.rename("branch", "renamed", user="ada")
    save(a, ids(50), "trip", user="ada", messages=said("héllo", "b", "c"))
    sync(a, b)
    expected = texts(a)
    Store.rebuild(tmp_path / "new card", backup=backup)
    sync(restored := board("new card"), b)
    assert texts(restored) == texts(b) == expected and len(expected) == 4


def test_a_session_that_is_restored_beside_its_successor_is_a_conversation_of_its_own(board, tmp_path):
    a, b = board("a"), board("b")
    for name in ("old", "deleted", "same"):
        save(a, [], name, messages=said(name))
    a.backup(tmp_path / "backup")
    a.rename("old", "new"), a.delete("deleted")
    save(a, [], "new", messages=said("old", "more"))
    a.close()
    assert (
        "1 session of the backup had been deleted"
        in Store.rebuild(a.path, backup=tmp_path / "backup").problems[0].detail
    )
    sync(a := board("a"), b)
    assert [name for _, name in sorted(texts(b))] == ["new", "old", "same"]
    b.delete("new")
    sync(b, a)
    assert texts(a) == {("default", "old"): ["old"], ("default", "same"): ["same"]}


@pytest.mark.parametrize("harm", ["flipped snapshot", "no log"])
def test_the_transcripts_and_the_deletes_outlast_the_log(board, remote, monkeypatch, harm):
    monkeypatch.setattr(log, "MOST_ENTRIES", 10)
    a, away = board("a"), board("away")
    save(a, ids(9), "doomed", messages=said("a secret"))
    sync(a, away)
    a.delete("doomed")
    for number in range(17):
        for part in range(3):
            save(a, ids(9, 100 * number), f"s{number}.{part}", messages=said(f"text {number}"))
        a.remote.sync()
    for name in remote.names("snapshots"):
        remote[name] = remote[name][:-1]
    for name in remote.names("log") if harm == "no log" else ():
        del remote[name]
    monkeypatch.setattr("sessionstore.remote.pruning.ORPHAN_SECONDS", -1)
    with contextlib.suppress(RemoteError):
        board("b")
    b = board("b")
    assert len(texts(b)) == 51
    b.remote.prune(unreadable=True), b.remote.prune()
    sync(b, away)
    assert texts(board("c")) == texts(away) == texts(a) and holders(away.path, "secret") == []


@pytest.mark.parametrize("turns", range(19, 24))
def test_a_remote_that_loses_its_last_files_and_keeps_its_removals_loses_one_turn(
    board, remote, monkeypatch, turns
):
    monkeypatch.setattr(log, "MOST_ENTRIES", 8)
    a = board("a")
    for turn in range(1, turns + 1):
        before = remote.names()
        # The last reply is spelt anew once another message follows it, as many templates do.
        messages = [
            each | {"end": 9 * at + (at == turn)} for at, each in enumerate(said(*"x" * turn), start=1)
        ]
        save(a, [*ids(9 * turn), 999], "s", messages=messages)
        a.remote.sync()
    for name in set(remote.names()) - set(before):
        del remote[name]
    assert texts(board("b")) == {("default", "s"): ["x"] * (turns - 1)}
    a.remote.sync()
    assert texts(board("c")) == texts(a)


def test_what_reads_of_a_damaged_conversation_is_kept_and_the_whole_one_can_still_return(board, remote):
    a, objects = board("a"), []
    for turn in range(1, 6):
        save(a, ids(9 * turn), "s", messages=said(*"abcde"[:turn]))
        a.remote.sync()
        objects += set(remote.names("transcripts")) - set(objects)
    remote[objects[2]] = b"rubbish"
    with pytest.raises(RemoteError, match="prune --unreadable"):
        board("b")
    b = board("b")
    assert texts(b) == {("default", "s"): list("ab")}
    b.remote.prune(unreadable=True)
    assert texts(b) == texts(board("c")) == {("default", "s"): list("abde")}
    sync(a, b)
    assert sorted(texts(b).values()) == [list("abcde"), list("abde")]


def test_a_successor_is_durable_and_named_before_anything_is_removed(board, tmp_path, monkeypatch):
    a, events = board("a"), []
    save(a, [], "s", messages=said("one"))
    a.remote.sync()
    save(a, [], "s", messages=said("edited"))
    sync_folder, root = disk.sync_folder, tmp_path / "remote"

    def noted(path):
        sync_folder(path)
        if Path(path).parent == root:
            events.append((Path(path).name, len(list((root / "transcripts").iterdir()))))

    monkeypatch.setattr(disk, "sync_folder", noted)
    a.remote.sync()
    assert events == [("transcripts", 2), ("log", 2), ("log", 2), ("transcripts", 1)]


@pytest.fixture
def released(tmp_path, remote):
    """A remote of format 1 and its key, and the store of a board that has missed its last changes."""
    shutil.copytree(FIXTURES / "remote-1", tmp_path, dirs_exist_ok=True)
    sql(tmp_path / "away", "UPDATE remote SET url = ?, key_file = ?", remote.url, str(tmp_path / "key"))
    return {
        ("ada", "trip"): ["one", "two"],
        ("default", "hybrid"): ["state"],
        ("default", "draft"): ["start"],
    }


@pytest.mark.parametrize("first", ["away", "new"])
def test_a_released_remote_and_its_boards_open_whole(released, board, remote, tmp_path, first):
    legacy = remote.names("transcripts")
    board(first).remote.sync()
    away, new = board("away"), board("new")
    sync(away, new)
    assert texts(away) == texts(new) == released | {("default", "draft"): ["start", "unsent"]}
    assert new.session("trip", user="ada").metadata == {"k": [1]}
    assert (
        load(new, ids(40), GEOMETRY, user="ada").length == 40 and load(new, ids(30, 300), HYBRID).length == 30
    )
    assert holders(away.path, "secret") == holders(away.path, "private") == []
    assert not set(legacy) & set(remote.names()), "each session was sent anew"
    # The release refuses a format above 1, and looks at the marker when it cannot open an entry.
    key, entry = Key(tmp_path / "key"), next(name for name in remote.names("log") if "7306bdc" not in name)
    assert json.loads(zstandard.decompress(key.open("sessionstore", remote["sessionstore"]))) == {"format": 2}
    assert key.open(entry, remote[entry]) is None


def test_a_released_remote_is_read_without_its_log(released, board, remote):
    for name in remote.names("log"):
        del remote[name]
    assert texts(board("new")) == texts(board("newer")) == released


@pytest.mark.parametrize("how", ["repair", "new card", "connected card"])
@pytest.mark.parametrize("has_deleted_a_fork", [False, True])
def test_turns_that_a_released_store_had_not_sent_outlast_its_repair_and_its_backup(
    released, board, tmp_path, how, has_deleted_a_fork
):
    old = tmp_path / "away"
    if has_deleted_a_fork:
        fork = (
            "INSERT INTO tombstones SELECT conversation, 'id', ?, '[]', NULL FROM replicas WHERE is_changed"
        )
        sql(old, fork, '{"0123456789ab":1}')
    if how == "repair":
        b = board("b")
        b.delete("draft")
        b.remote.sync()
        Store.rebuild(old)
    else:
        if how == "connected card":
            board("card").close()
        Store.rebuild(tmp_path / "card", backup=old / "catalogue.db")
    sync(board("away" if how == "repair" else "card"), c := board("c"))
    assert ["start", "unsent"] in texts(c).values()
    assert len(texts(c)) == len(released) + (how == "connected card")


def test_copies_of_a_released_store_double_nothing(board, tmp_path):
    for name in "ab":
        shutil.copytree(FIXTURES / "format-2", tmp_path / name)
    Store.rebuild(tmp_path / "b")
    expected = texts(a := board("a"))
    sync(a, b := board("b"))
    assert texts(a) == texts(b) == expected


@pytest.mark.parametrize("is_migrated", [False, True])
def test_a_backup_undoes_no_delete_in_a_released_store_that_was_disconnected(released, tmp_path, is_migrated):
    old = tmp_path / "away"
    shutil.copy(old / "catalogue.db", tmp_path / "backup")
    with contextlib.closing(apsw.Connection(str(old / "catalogue.db"))) as db:
        db.execute("PRAGMA foreign_keys = ON; DELETE FROM remote; DELETE FROM sessions")
    if is_migrated:
        Store(old).close()
    Store.rebuild(old, backup=tmp_path / "backup")
    with Store(old) as store:
        assert texts(store) == {}


def test_a_second_restore_doubles_nothing_and_undoes_no_delete(board, tmp_path):
    a = board("a")
    for name in ("kept", "deleted"):
        save(a, [], name, messages=said(name))
    a.backup(tmp_path / "backup")
    a.rename("kept", "one"), a.rename("deleted", "two")
    a.close()
    Store.rebuild(a.path, backup=tmp_path / "backup")
    with Store(a.path) as store:
        store.delete("deleted")
    Store.rebuild(a.path, backup=tmp_path / "backup")
    assert sorted(name for _, name in texts(board("a"))) == ["kept", "one", "two"]


def test_a_backup_brings_back_a_pinned_session_that_expired_elsewhere(board, tmp_path):
    a, b = board("a"), board("b")
    save(a, [], "s", messages=said("one"))
    sync(a, b)
    b.pin("s")
    b.backup(tmp_path / "backup")
    a.expire("s")
    a.remote.sync()
    board("card").close()
    Store.rebuild(tmp_path / "card", backup=tmp_path / "backup")
    sync(board("card"), a)
    assert texts(a) == {("default", "s"): ["one"]}
