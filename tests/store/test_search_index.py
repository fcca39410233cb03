"""The search index stays right through every change, and keeping it holds up no other writer."""

import contextlib
import shutil
import subprocess
import sys
import threading
import time

import apsw
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sessionstore import Store
from sessionstore.store import removal, words
from sessionstore.store.catalogue import database, search_index
from tests.faults.seam import Observer, observed
from tests.support.state import GEOMETRY, holders, ids, said

SYSTEM = {"role": "system", "content": "Be brief"}
LONG = [
    {"role": "user", "content": " ".join(f"w{number}x{word}y" for word in range(60)), "end": number + 1}
    for number in range(600)
]


def write(store, name, messages, **options):
    store.save(GEOMETRY, ids(len(messages)), None, session=name, messages=messages, **options)


def found(store, query, **options):
    return [(each.session.name, each.message) for each in store.search(query, **options)]


def unindexed(store):
    with store.folder.catalogue.read() as db:
        return db.execute("SELECT count(*) FROM unindexed").get


def terms(store):
    with store.folder.catalogue.read() as db:
        return {term for (listed,) in db.execute("SELECT terms FROM search") for term in listed.split()}


def terms_of(*texts):
    return set(words.terms_of_text(" ".join(texts)))


@pytest.fixture
def before_indexing(monkeypatch):
    """Takes what is to happen once, after a writer has read the messages that it is about to index."""

    def arrange(happen):
        runs_of = search_index.runs_of

        def interrupted(change):
            monkeypatch.setattr(search_index, "runs_of", runs_of)
            happen()
            return runs_of(change)

        monkeypatch.setattr(search_index, "runs_of", interrupted)

    return arrange


VOCABULARY = [f"word{letter}" for letter in "abcdefgh"]
TEXTS = st.lists(st.lists(st.sampled_from(VOCABULARY), max_size=3).map(" ".join), max_size=6)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 8), TEXTS, st.integers(0, 8)), max_size=6), st.integers(0, 200))
def test_the_index_lists_exactly_the_words_that_any_edits_leave(tmp_path_factory, edits, bytes_under_lock):
    with pytest.MonkeyPatch.context() as patch, Store(tmp_path_factory.mktemp("store")) as store:
        patch.setattr(search_index, "_RUN_BYTES", 20)
        patch.setattr(search_index, "_BYTES_UNDER_LOCK", bytes_under_lock)
        texts = []
        for start, new, stop in edits:
            texts[start:stop] = new
            write(store, "s", said(*texts))
            assert terms(store) == terms_of("s", *texts) and not unindexed(store)
            for word in VOCABULARY:
                holding = [("s", number) for number, text in enumerate(texts) if word in text]
                assert found(store, word) == holding[:1]


@pytest.mark.parametrize(
    ("change", "query", "expected"),
    [
        (lambda store: write(store, "s", [SYSTEM, *LONG]), "w599x1y", [("s", 600)]),
        (lambda store: write(store, "s", [*said("fresh"), *LONG[1:]]), "fresh w599x1y", [("s", 0)]),
        (lambda store: write(store, "s", [*said("fresh"), *LONG[1:]]), "w0x1y", []),
        (lambda store: store.fork("s", "copy"), "w599x1y", [("copy", 599), ("s", 599)]),
        (lambda store: store.rename("resp_api_1", "shown"), "w599x1y", [("s", 599), ("shown", 599)]),
    ],
)
def test_others_write_and_search_while_a_long_session_is_indexed(
    store, before_indexing, change, query, expected
):
    write(store, "resp_api_1", LONG)
    write(store, "s", LONG)
    seen = []

    def meanwhile():
        with Store(store.path) as other:
            write(other, "theirs", said("hello"), user="bob")
            seen.append((found(other, query), found(other, "hello", user="bob"), unindexed(other)))

    before_indexing(meanwhile)
    change(store)
    assert seen == [(expected, [("theirs", 0)], 1)]
    assert found(store, query) == expected and not unindexed(store)


def test_changes_that_add_no_text_split_at_most_one_run_into_words(store, monkeypatch):
    write(store, "s", LONG)
    split, text_of = [], words.text_of
    with monkeypatch.context() as patch:
        patch.setattr(words, "text_of", lambda body: split.append(body) or text_of(body))
        store.rename("s", "t")
        store.hand_over("t", "ada")
        assert split == []
        store.truncate("t", 300, user="ada")
        assert len(split) < 8
    assert (found(store, "w299x1y", user="ada"), found(store, "w300x1y", user="ada")) == ([("t", 299)], [])
    store.rename("t", "resp_api_1", user="ada")
    assert terms(store) == set() and found(store, "w1x1y", user="ada") == []


def test_a_delete_wins_over_indexing_that_is_under_way(store, before_indexing):
    before_indexing(lambda: store.delete("s"))
    write(store, "s", LONG)
    assert terms(store) == set() and holders(store.path, "x1y") == []


def test_an_edit_wins_over_indexing_that_is_under_way(store, before_indexing):
    before_indexing(lambda: write(store, "s", said("short")))
    write(store, "s", LONG)
    assert terms(store) == terms_of("s short") and not unindexed(store)


def killed(root, where, call):
    """Run a call in a process that dies on reaching this function."""
    program = f"""import os, sys
from sessionstore import Store
from sessionstore.store.catalogue import search_index
from sessionstore.store import removal
store = Store(sys.argv[1])
{where} = lambda *_: os._exit(9)
{call}"""
    assert subprocess.run([sys.executable, "-P", "-c", program, root]).returncode == 9


def test_what_a_killed_writer_left_is_found_and_later_indexed(store, monkeypatch):
    write(store, "s", LONG)
    killed(store.path, "search_index.put", "store.fork('s', 'copy')")
    assert unindexed(store) == 1 and found(store, "w7x1y copy") == [("copy", 7)]
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    Store(store.path).close()
    assert not unindexed(store) and found(store, "w7x1y copy") == [("copy", 7)]


def test_the_next_open_finishes_a_killed_delete(tmp_path):
    with Store(tmp_path) as store:
        write(store, "s", LONG)
    killed(tmp_path, "removal.finish", "store.delete('s')")
    assert holders(tmp_path, "W7x1y")
    with Store(tmp_path):
        assert holders(tmp_path, "x1y") == []


def test_a_save_stands_when_the_disk_has_no_room_for_its_index(store, before_indexing):
    def fail():
        raise apsw.FullError("database or disk is full")

    before_indexing(fail)
    write(store, "s", LONG)
    assert unindexed(store) == 1 and found(store, "w599x1y") == [("s", 599)]
    write(store, "s", [*LONG, *said("more")])
    assert not unindexed(store) and found(store, "w599x1y") == [("s", 599)]


class Pages(Observer):
    count = 0

    def after(self, call):
        if call.kind == "write" and call.path.name.endswith("-wal"):
            self.count += len(call.argument[1]) == database.PAGE_BYTES

    def of(self, work, *arguments):
        before = self.count
        work(*arguments)
        return self.count - before


def test_a_turn_and_a_delete_write_few_pages_however_large_the_index(tmp_path):
    with observed(Pages()) as pages, Store(tmp_path) as store:
        write(store, "large", LONG)
        write(store, "small", LONG[:10])
        assert pages.of(write, store, "large", [*LONG, *said(" ".join(map(str, range(200))))]) <= 20
        assert pages.of(store.delete, "small") <= 30


def test_others_write_while_a_delete_waits_for_a_reader(store, monkeypatch):
    monkeypatch.setattr(removal, "_WAIT_FOR_READERS_SECONDS", 600)
    write(store, "s", said("secret"))
    catalogue, is_waiting = store.folder.catalogue, threading.Event()
    empty_wal = catalogue.empty_wal
    monkeypatch.setattr(catalogue, "empty_wal", lambda seconds: is_waiting.set() or empty_wal(seconds))
    deleting = threading.Thread(target=store.delete, args=("s",))
    with catalogue.read() as db:
        db.execute("SELECT * FROM sessions").fetchall()
        deleting.start()
        is_waiting.wait()
        with Store(store.path) as other:
            for each in (store, other):
                write(each, "theirs", said("hello"))
        assert deleting.is_alive()
    deleting.join()
    assert holders(store.path, "ecret") == []


def test_a_save_during_a_delete_leaves_the_shrinking_to_the_delete(store, monkeypatch):
    empty = (store.path / database.FILE_NAME).stat().st_size
    write(store, "s", LONG)
    finish, sizes = removal.finish, []

    def after_a_save(folder):
        monkeypatch.setattr(removal, "finish", finish)
        write(store, "theirs", said("hello"))
        sizes.append((store.path / database.FILE_NAME).stat().st_size)
        return finish(folder)

    monkeypatch.setattr(removal, "finish", after_a_save)
    store.delete("s")
    assert (store.path / database.FILE_NAME).stat().st_size - empty < (sizes[0] - empty) / 2
    assert holders(store.path, "x1y") == []


def test_a_store_with_the_fts5_index_migrates_and_keeps_none_of_its_terms(tmp_path):
    path = tmp_path / database.FILE_NAME
    with pytest.MonkeyPatch.context() as patch:
        released = database.migrations()[:6]
        patch.setattr(database, "migrations", lambda: released)
        db = database.start_file(path)
    db.create_scalar_function("message_terms", lambda *_: "abc1234", 2)
    db.execute(
        """INSERT INTO geometries (fingerprint, label, description) VALUES (?, 'test', ?);
           INSERT INTO sessions (user, name, geometry, length, token_hash, revision, last_use, created_at, used_at)
           VALUES ('default', 'old', 1, 0, x'', 1, 0, 0, 0), ('default', 'resp_api_1', 1, 0, x'', 1, 0, 0, 0);
           INSERT INTO messages SELECT id, 0, 0, '{"role":"user","content":"apple"}' FROM sessions""",
        (GEOMETRY.fingerprint, GEOMETRY.to_json()),
    )
    database.finish_file(db, path)
    assert holders(tmp_path, "abc1234")
    with Store(tmp_path) as store:
        assert terms(store) == terms_of("old apple") and found(store, "apple") == [("old", 0)]
        store.delete("old")
        assert holders(tmp_path, "abc1234") == holders(tmp_path, "Apple") == []


def spoil(root, sql):
    with contextlib.closing(database.configure(database.connect(root / database.FILE_NAME))) as db:
        db.execute(sql)


def test_a_repair_that_drops_a_message_moves_the_later_ones_in_the_index(store):
    write(store, "s", LONG)
    spoil(store.path, "UPDATE messages SET body = '{' WHERE number = 3")
    assert store.verify(repair=True).repaired and not unindexed(store)
    assert (found(store, "w3x1y"), found(store, "w599x1y")) == ([], [("s", 598)])


def test_a_damaged_index_is_reported_and_rebuilt(store, tmp_path_factory):
    write(store, "s", LONG)
    store.close()
    root = shutil.copytree(store.path, tmp_path_factory.mktemp("damaged") / "store")
    spoil(root, "UPDATE search SET terms = x'20' WHERE stop = 600")
    with Store(root) as damaged:
        assert "search index" in damaged.verify().problems[0].detail
    Store.rebuild(root)
    with Store(root) as rebuilt:
        assert found(rebuilt, "w599x1y") == [("s", 599)] and not unindexed(rebuilt) and rebuilt.verify().ok
