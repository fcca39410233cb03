"""What a sync sends and does depends on what has changed, and not on how much there is. Work is counted, not timed."""

import contextlib

import pytest

from sessionstore.remote import cipher, send_sessions
from sessionstore.store.results import MAX_CHECKPOINTS
from tests.remote.conftest import sync, texts
from tests.support.state import GEOMETRY, HYBRID, checkpoints_of, ids, load, said, save

pytestmark = [pytest.mark.parametrize("remote", ["folder"], indirect=True), pytest.mark.thorough]


def lines(count):
    return [f"{number} {hash((number, 1.5))}" for number in range(count)]


@pytest.fixture
def cost(monkeypatch):
    """The bytes that one sync seals, and the steps of SQLite's that it takes."""

    def of_sync(store):
        spent, seal, borrow = [0, 0], cipher.Key.seal, store.folder.catalogue.borrow

        def sealing_counted(key, name, plain, *rest):
            spent[0] += len(plain)
            return seal(key, name, plain, *rest)

        def step():
            spent[1] += 1
            return False

        @contextlib.contextmanager
        def counted():
            with borrow() as db:
                db.set_progress_handler(step, 20)
                yield db
                db.set_progress_handler(None)

        with monkeypatch.context() as patch:
            patch.setattr(cipher.Key, "seal", sealing_counted)
            patch.setattr(store.folder.catalogue, "borrow", counted)
            store.remote.sync()
        return spent

    return of_sync


def test_a_turn_sends_what_it_adds(board, cost):
    a, costs = board("a"), []
    for length in (150, 1500):
        for turn in range(length, length + 3):
            save(a, ids(4 * turn, length), str(length), messages=said(*lines(turn)))
            spent = cost(a)
        costs.append(spent)
    assert all(long < 1.2 * short for short, long in zip(*costs, strict=True)), costs
    assert texts(board("b")) == texts(a)


def test_only_the_first_edit_sends_a_long_session_again(board, cost, remote):
    a, sent = board("a"), []
    for turn in range(1500, 1504):
        save(a, [], "s", messages=said(*lines(turn), f"a draft {turn}"))
        sent.append(cost(a)[0])
    assert max(sent[2:]) < sent[0] / 10 and len(remote.names("transcripts")) == 2
    assert texts(board("b")) == texts(a)


def test_each_opening_of_a_store_adds_nothing_to_later_turns(board, remote):
    sizes = []
    for turn in range(1, 21):
        with board("a") as a:
            before = remote.sizes("transcripts")
            save(a, [], "s", messages=said(*"x" * turn))
            a.remote.sync()
        sizes += [size for name, size in remote.sizes("transcripts").items() if name not in before]
    assert len(sizes) == 20 and sizes[-1] < sizes[1] + 30


def test_the_sync_after_a_delete_looks_at_no_other_session(board, cost):
    a, costs = board("a"), []
    for first, last in ((0, 10), (10, 100)):
        for number in range(first, last):
            save(a, ids(20) + ids(20, 100 * number + 50), str(number))
        a.remote.sync()
        a.delete(str(last - 1))
        costs.append(cost(a)[1])
    assert costs[1] < 1.5 * costs[0]


@pytest.mark.parametrize("boards", ["a", "ab"])
def test_thinning_reaches_the_remote(board, remote, boards):
    stores, turns = [board(name) for name in boards], 45
    for turn in range(1, turns + 1):
        here = stores[turn % len(stores)]
        here.remote.sync()
        assert load(here, ids(20 * turn), HYBRID).length == 20 * (turn - 1)
        save(here, ids(20 * turn), "s", HYBRID)
        here.remote.sync()
    assert len(checkpoints_of(here)) == MAX_CHECKPOINTS
    assert len(remote.names("state")) - turns <= MAX_CHECKPOINTS + len(stores) - 1


def test_small_objects_are_fetched_together_and_not_sent_back(board, remote):
    a = board("a")
    for turn in range(1, 31):
        save(a, ids(23 * turn), "s")
    a.remote.sync()
    b, before = board("b"), remote.names("state")
    assert load(b, ids(50)).length == 50 and load(b, ids(690)).length == 690 and len(b.segments()) == 4
    b.remote.sync()
    assert len(set(remote.names("state")) - set(before)) <= 1


def test_a_session_that_is_too_large_for_one_object_travels_in_several(board, remote, monkeypatch):
    monkeypatch.setattr(send_sessions, "_MOST_PIECE_BYTES", 500)
    a, b = board("a"), board("b")
    for messages in (lines(100), [*lines(70), "edited"]):
        a.save(GEOMETRY, ids(len(messages)), None, session="s", messages=said(*messages))
        sync(a, b)
        assert texts(b) == {("default", "s"): messages} and b.session("s").tokens == ids(len(messages))
    assert len(remote.names("transcripts")) > 5 and b.remote.status().sessions == 1
