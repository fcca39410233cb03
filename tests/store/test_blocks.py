"""State in lists of blocks, and in the tensors of other libraries. tests/reference tries torch's own."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sessionstore import Geometry, InvalidInput, Store, as_array, checkpoint_positions
from tests.support.state import GEOMETRY, HYBRID, checkpoints_of, flip, ids, load, save, snapshot, state_of

UNTOUCHED = -1


class Foreign:
    """All that is known of it is that it speaks DLPack."""

    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


class Older(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


FORMS = {
    "contiguous": lambda shape: np.full(shape, UNTOUCHED, np.float32),
    "heads first": lambda shape: np.full(shape[::-1], UNTOUCHED, np.float32).T,
}


def in_blocks(edges, form="contiguous"):
    sizes = [stop - start for start, stop in itertools.pairwise(edges)]
    return {plane.name: [FORMS[form]((size, *plane.shape)) for size in sizes] for plane in GEOMETRY.planes}


@settings(max_examples=60)
@given(
    cuts=st.lists(st.integers(0, 600), max_size=9),
    start=st.integers(0, 300),
    common=st.integers(0, 600),
    form=st.sampled_from(list(FORMS)),
    wrap=st.sampled_from([np.asarray, Foreign, Older]),
    is_compressed=st.booleans(),
)
def test_blocks_of_any_sizes_are_one_array(tmp_path_factory, cuts, start, common, form, wrap, is_compressed):
    tokens, edges = ids(600), sorted([0, *cuts, 600])
    offered, filled = in_blocks(edges, form), in_blocks(edges, form)
    for name, rows in state_of(tokens).items():
        for block, first in zip(offered[name], edges, strict=False):
            block[...] = rows[first : first + len(block)]
    with Store(tmp_path_factory.mktemp("blocks")) as store:
        store.save(GEOMETRY, tokens, {name: list(map(wrap, each)) for name, each in offered.items()})
        if is_compressed:
            store.compact(older_than=0)
        assert load(store, tokens).length == 600
        into = {name: tuple(map(wrap, each)) for name, each in filled.items()}
        hit = store.load(GEOMETRY, tokens[:common] + [9999] * 300, start=start, into=into)
    assert hit.length == common and hit.state["k.0"] is into["k.0"]
    for name, rows in state_of(tokens).items():
        whole, count = np.concatenate(filled[name]), max(0, common - start)
        assert np.array_equal(whole[:count], rows[start:common]) and (whole[count:] == UNTOUCHED).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float16"])
def test_a_pool_is_read_and_written_in_place(store, dtype):
    geometry = Geometry.gqa("paged", layers=2, kv_heads=8, head_dim=128, dtype=dtype)
    first, second = (geometry.allocate(4096) for _ in range(2))
    for rows in first.values():
        rows.view(np.uint8)[...] = np.random.default_rng(0).integers(256, size=rows.view(np.uint8).shape)
    table = np.random.default_rng(1).permutation(256)
    offered, into = (
        {name: [rows[16 * block : 16 * block + 16] for block in table] for name, rows in pool.items()}
        for pool in (first, second)
    )
    tracemalloc.start()
    store.save(geometry, ids(4096), offered)
    assert store.load(geometry, ids(4096), into=into).length == 4096
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * geometry.bytes_per_token / 4 and store.verify().ok
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_checkpoint_may_be_blocks_and_is_loaded_in_place(store, is_compressed):
    def checkpoint(value):
        parts = [np.full((rows, 300), value + rows, np.float32) for rows in (1, 2)]
        return {"ssm": [parts[0], Foreign(parts[1])], "count": Foreign(np.array(value, np.int32))}

    store.save(HYBRID, ids(90), state_of(ids(90)), checkpoints={40: checkpoint(40), 90: checkpoint(90)})
    if is_compressed:
        store.compact(older_than=0)
    assert store.load(HYBRID, ids(90)).checkpoint["ssm"][:, 0].tolist() == [91, 92, 92]
    flip(store.path / checkpoints_of(store)[-1].path)
    into = checkpoint(0)
    hit = store.load(HYBRID, ids(90), checkpoint_into=into)
    assert (hit.length, hit.checkpoint, int(into["count"].array)) == (40, into, 40)
    assert (into["ssm"][0] == 41).all() and (into["ssm"][1].array == 42).all()
    with pytest.raises(InvalidInput, match=r"at 40 has 1 × ssm float32\[3, 300\]"):
        store.load(HYBRID, ids(90), checkpoint_into=into | {"ssm": into["ssm"][:1]})
    assert store.match(HYBRID, ids(90)) == 40


POOL = np.zeros((64, 2, 4), np.float32)


@pytest.mark.parametrize(
    ("plane", "cause"),
    [
        (Foreign(POOL, device=2), r"on a device.*\.cpu\(\)"),
        ([POOL[:32], Foreign(POOL[32:], device=8)], "on a device"),
        ([POOL[:16], POOL[16:32], POOL[:16]], "two blocks of 'k.0' overlap"),
        ([POOL[:33], POOL[32:]], "overlap"),
        ([POOL[::2], POOL[2::2]], "overlap"),
        ([POOL[:32], POOL[32:].astype(np.float16)], "may differ only in their first axis"),
        ([POOL[:32], POOL[32:, 0]], "may differ only in their first axis"),
        ([POOL[0], POOL[1]], r"must have shape \(tokens, 2, 4\)"),
        (POOL.tolist(), "must be a NumPy array or a tensor"),
        (Foreign(POOL.astype(bool)), "a type that the store does not know"),
    ],
)
def test_bad_blocks_are_refused_and_nothing_changes(store, plane, cause):
    save(store, ids(20))
    before, state = snapshot(store.path), GEOMETRY.allocate(64) | {"k.0": plane}
    for call in (store.save, store.save_in_background):
        with pytest.raises(InvalidInput, match=cause):
            call(GEOMETRY, ids(40), state)
    with pytest.raises(InvalidInput, match=cause):
        store.load(GEOMETRY, ids(20), into=state)
    assert snapshot(store.path) == before and not POOL.any() and not state["v.0"].any()


def test_blocks_may_interleave_but_those_of_two_planes_may_not_be_the_same(store):
    save(store, ids(32))
    pool = np.zeros((2, 16, 4, 2, 4), np.float32)
    into = {plane.name: list(pool[:, :, at]) for at, plane in enumerate(GEOMETRY.planes)}
    assert store.load(GEOMETRY, ids(32), into=into).length == 32
    assert np.array_equal(np.concatenate(into["v.1"]), state_of(ids(32))["v.1"])
    with pytest.raises(InvalidInput, match="share memory"):
        store.load(GEOMETRY, ids(32), into=into | {"v.1": [np.zeros((16, 2, 4), np.float32), into["k.0"][1]]})


def test_an_array_keeps_its_tensor_alive():
    seen = as_array(Foreign(np.arange(100_000.0)[::-2]))
    np.zeros(100_000)
    assert seen[:2].tolist() == [99_999, 99_997]


def test_the_rule_for_checkpoints_needs_only_ids():
    assert checkpoint_positions(ids(1500)) == [468, 980, 1492]
    assert checkpoint_positions(np.arange(300), start=10, matched=99, first_message=30) == [30, 99, 292]
    assert checkpoint_positions(ids(300), start=299, before_reply=299) == checkpoint_positions([]) == []


def test_an_array_that_repeats_one_row_is_not_filled(store):
    save(store, ids(32))
    repeated = np.lib.stride_tricks.as_strided(np.zeros((2, 4), np.float32), (32, 2, 4), (0, 16, 4))
    with pytest.raises(InvalidInput, match="broadcast"):
        store.load(GEOMETRY, ids(32), into=GEOMETRY.allocate(32) | {"k.0": repeated})
