import logging
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

from sessionstore import Geometry, Plane, Store
from sessionstore.store.files.threads import Threads
from tests.support.state import GEOMETRY, file_at, flip, ids, load, payload_bytes, payloads, save, state_of

GEOMETRIES = [
    GEOMETRY,
    Geometry.gqa(model="half", layers=2, kv_heads=1, head_dim=3, dtype="float16"),
    Geometry.gqa(model="brain", layers=1, kv_heads=3, head_dim=5, dtype="bfloat16"),
    Geometry.mla(model="latent", layers=3, kv_lora=8, qk_rope=4, index_dim=6, index_layers=(0, 2)),
    Geometry("quantised", [Plane("codes", (7,), "int8"), Plane('sca"le é', ())]),
    Geometry("more planes than IOV_MAX", [Plane(f"p{n}", (1,), "uint8") for n in range(1500)]),
]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=lambda geometry: geometry.model)
def test_state_comes_back_after_reopening_and_after_compacting(tmp_path, geometry):
    with Store(tmp_path) as store:
        saved = save(store, ids(300), geometry=geometry)
    assert (saved.length, saved.new_tokens, saved.bytes_written) == (300, 300, payload_bytes(tmp_path))
    with Store(tmp_path) as store:
        hit = load(store, ids(300), geometry)
        assert (hit.length, hit.reason) == (300, "complete")
        store.compact(older_than=0)
        assert load(store, ids(290), geometry, start=5).length == 290


def test_a_match_is_exact_at_every_edge(store):
    save(store, ids(600))
    for length in (0, 1, 255, 256, 257, 511, 512, 513, 599, 600):
        assert store.match(GEOMETRY, ids(length)) == load(store, ids(length)).length == length
        hit = load(store, [*ids(length), 9999])
        assert (hit.length, hit.reason) == (length, "diverged" if 0 < length < 600 else "not_stored")
    assert load(store, ids(601)).length == 600


def test_a_turn_writes_only_its_new_tokens(store):
    save(store, ids(500), "chat")
    before = {path: path.read_bytes() for path in payloads(store.path)}
    saved = save(store, ids(540), "chat")
    assert (saved.length, saved.new_tokens) == (540, 40)
    assert saved.bytes_written < 40 * GEOMETRY.bytes_per_token + 2000
    assert {path: path.read_bytes() for path in before} == before
    assert save(store, ids(540), "chat").bytes_written == save(store, ids(100)).bytes_written == 0


@pytest.mark.parametrize("order", [1, -1], ids=["forward", "reverse"])
def test_a_branch_inside_a_segment_never_gets_its_parents_tail(store, monkeypatch, order):
    def in_order(_self, job, items, *, size):
        return [job(item) for item in list(items)[::order]][::order]

    monkeypatch.setattr(Threads, "each", in_order)
    trunk, branch = ids(200), ids(70) + ids(50, 1000)
    twig = branch[:90] + ids(5, 2000)
    assert [save(store, tokens).new_tokens for tokens in (trunk, branch, twig)] == [200, 50, 5]
    for tokens in (trunk, branch, twig):
        assert load(store, tokens, into=GEOMETRY.allocate(256)).length == len(tokens)


def test_ranges_stream_in_and_out(store):
    tokens, state = ids(700), state_of(ids(700))
    for start in range(0, 700, 300):
        part = {name: rows[start : start + 300] for name, rows in state.items()}
        stop = min(700, start + 300)
        assert store.save(GEOMETRY, tokens, part, start=start, stop=stop).length == stop
    assert load(store, tokens, start=250, into=GEOMETRY.allocate(100)).length == 350
    assert load(store, tokens, start=650, into=GEOMETRY.allocate(100)).length == 700
    assert load(store, tokens, start=300).state["k.0"].shape == (400, 2, 4)


def test_a_range_whose_earlier_rows_are_gone_writes_nothing(store):
    saved = store.save(GEOMETRY, ids(20), GEOMETRY.allocate(10), start=10, session="s")
    assert (saved.length, saved.bytes_written, store.session("s").tokens) == (0, 0, ids(20))
    assert "before position 10" in saved.detail


def test_arrays_may_be_longer_and_not_contiguous(store):
    def strided():
        return {name: np.zeros((4, 2, 900), np.float32).T[::2] for name in GEOMETRY.allocate(0)}

    given = strided()
    for name, rows in state_of(ids(300)).items():
        given[name][:300] = rows
    store.save(GEOMETRY, np.arange(300, dtype=np.uint16), given)
    into = strided()
    hit = load(store, ids(300), into=into)
    assert hit.length == 300 and hit.state["k.0"] is into["k.0"]


def test_neither_direction_copies_the_state(store):
    geometry = Geometry.gqa(model="wide", layers=4, kv_heads=8, head_dim=128)
    state = geometry.allocate(1500)  # 49 MB
    tracemalloc.start()
    store.save(geometry, ids(1500), state)
    length = store.load(geometry, ids(1400), into=state).length
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == 1400 and peak < 8 * 2**20


def test_a_payload_is_a_safetensors_file(store):
    save(store, ids(9), "s")
    tensors = safetensors.numpy.load_file(file_at(store, "s", 0))
    assert tensors["__tokens__"].tolist() == ids(9)
    assert np.array_equal(tensors["v.1"], state_of(ids(9))["v.1"])


def test_files_and_folders_are_private(store):
    save(store, ids(9), "s")
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in [store.path, *store.path.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


def swap(path, other):
    first, second = path.read_bytes(), other.read_bytes()
    path.write_bytes(second)
    other.write_bytes(first)


DAMAGE = {
    "flipped row": lambda path, _: flip(path, -500),
    "flipped header": lambda path, _: flip(path, 300),
    "flipped checksum": lambda path, _: flip(path, -1),
    "cut": lambda path, _: path.write_bytes(path.read_bytes()[:-7]),
    "grown": lambda path, _: path.write_bytes(path.read_bytes() + b"x"),
    "emptied": lambda path, _: path.write_bytes(b""),
    "removed": lambda path, _: path.unlink(),
    "swapped": swap,
}


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_gives_a_shorter_hit_and_the_next_save_heals_it(store, kind, compressed, caplog):
    tokens = ids(1024)
    save(store, tokens, "s")
    if compressed:
        assert store.compact(older_than=0).compressed_segments == 4
    DAMAGE[kind](file_at(store, "s", 1), file_at(store, "s", 2))
    with caplog.at_level(logging.WARNING):
        hit = load(store, tokens)
    assert (hit.length, hit.reason) == (256, "damaged") and "token 256" in hit.detail in caplog.text
    assert store.match(GEOMETRY, tokens) == store.session("s").cached_tokens == 256
    assert save(store, tokens, "s").new_tokens == (512 if kind == "swapped" else 256)
    assert load(store, tokens).length == 1024 and store.verify().ok


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": "tuned"}, "tuned"),
        ({"dtype": "float16"}, "float16"),
        ({"head_dim": 8}, "shape"),
        ({"layers": 3}, "planes"),
    ],
)
def test_another_geometry_misses_and_says_what_differs(store, change, words):
    save(store, ids(20))
    other = Geometry.gqa(**{"model": "test", "layers": 2, "kv_heads": 2, "head_dim": 4} | change)
    hit = store.load(other, ids(20))
    assert (hit.length, hit.reason) == (0, "other_geometry") and words in hit.detail
    assert load(store, ids(20)).length == 20


def test_empty_prompts_and_stores_are_no_error(store):
    assert store.match(GEOMETRY, []) == load(store, []).length == load(store, [1]).length == 0
    assert save(store, [], "blank").length == 0
    assert (store.session("blank").tokens, store.prune().segments, store.stats().bytes) == ([], 0, 0)


def test_discard_drops_rows_from_a_position_with_all_built_on_them(store):
    branch = ids(150) + ids(20, 1000)
    save(store, ids(300), "s")
    save(store, branch)
    assert store.discard(GEOMETRY, ids(300), start=100).tokens == 220
    assert load(store, ids(300)).length == load(store, branch).length == 100
    assert store.session("s").tokens == ids(300) and store.verify().ok
