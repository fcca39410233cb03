import hashlib

import numpy as np
import pytest

from sessionstore import Geometry, InvalidInput, Plane
from sessionstore.store.geometry import difference
from tests.support.state import save


def test_the_fingerprint_is_pinned():
    geometry = Geometry.gqa(model="golden", layers=1, kv_heads=2, head_dim=4)
    encoding = (
        b'sessionstore geometry 1\n{"model":"golden","planes":[{"name":"k.0","dtype":"float32","shape":[2,4]},'
        b'{"name":"v.0","dtype":"float32","shape":[2,4]}]}'
    )
    assert (
        geometry.fingerprint
        == hashlib.sha256(encoding).hexdigest()
        == "1e6f3dc2340dfef331fdf19e0a11535845e2c8ecc1f5c770a2d3e54b1d26ccf9"
    )


def test_the_token_hash_is_pinned_and_ignores_how_turns_were_cut(store):
    save(store, [1], "cut")
    save(store, [1, 2, 3], "cut")
    save(store, [1, 2, 3], "whole")
    golden = "4636993d3e1da4e9d6b8f87b79e8f7c6d018580d52661950eabc3845c5897a4d"
    assert store.session("cut").token_hash == store.session("whole").token_hash == golden


def test_every_difference_changes_the_fingerprint_but_the_label():
    base = {"model": "m", "layers": 2, "kv_heads": 2, "head_dim": 4}
    changes = [
        {},
        {"model": "n"},
        {"layers": 3},
        {"kv_heads": 4, "head_dim": 2},
        {"dtype": "float16"},
        {"dtype": "bfloat16"},
    ]
    assert len({Geometry.gqa(**base | change).fingerprint for change in changes}) == len(changes)
    assert Geometry.gqa(**base, label="other").fingerprint == Geometry.gqa(**base).fingerprint


def test_sizes_of_published_models():
    assert Geometry.gqa(model="m", layers=30, kv_heads=3, head_dim=64).bytes_per_token == 46_080
    glm = {"model": "m", "layers": 78, "kv_lora": 512, "qk_rope": 64}
    assert Geometry.mla(**glm).bytes_per_token == 179_712
    indexed = Geometry.mla(**glm, index_dim=128, index_layers=(6, 0))
    assert indexed.bytes_per_token == 179_712 + 2 * 512
    assert [plane.name for plane in indexed.planes[-2:]] == ["index.0", "index.6"]


def test_allocate_gives_token_major_planes():
    state = Geometry("m", [Plane("codes", (3, 2), np.int8), Plane("scale", ())]).allocate(5)
    assert {name: (a.shape, a.dtype.name) for name, a in state.items()} == {
        "codes": ((5, 3, 2), "int8"),
        "scale": ((5,), "float32"),
    }


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Geometry.gqa(model="", layers=1, kv_heads=1, head_dim=1), "identity"),
        (lambda: Geometry.gqa(model="m", layers=0, kv_heads=1, head_dim=1), "layers"),
        (lambda: Geometry.gqa(model="m", layers=10**9, kv_heads=1, head_dim=1), "layers"),
        (lambda: Geometry.gqa(model="m", layers=1, kv_heads=1.5, head_dim=1), "kv_heads"),
        (lambda: Geometry.gqa(model="m", layers=1, kv_heads=2**20, head_dim=2**20), "bytes a token"),
        (lambda: Geometry.gqa(model="m", layers=1, kv_heads=1, head_dim=1, dtype="complex64"), "dtype"),
        (
            lambda: Geometry.mla(model="m", layers=2, kv_lora=4, qk_rope=2, index_dim=2, index_layers=[2]),
            "index layer",
        ),
        (lambda: Geometry("m", []), "planes"),
        (lambda: Geometry("m", [Plane("a", (1,)), Plane("a", (2,))]), "same name"),
        (lambda: Plane("__tokens__", (1,)), "reserved"),
    ],
)
def test_a_bad_geometry_names_its_cause(make, cause):
    with pytest.raises(InvalidInput, match=cause):
        make()


@pytest.mark.parametrize(
    ("model", "label", "words"),
    [
        ("weights=c settings=b kernels=1", "two", "its model is one, not two"),
        ("weights=c settings=b kernels=1", "one", "weights are others"),
        ("weights=a settings=c kernels=1", "one", "RoPE"),
        ("weights=a settings=b kernels=2", "one", "version of the kernels"),
        ("weights=a settings=b kernels=1 lora=x", "one", "its lora is None, not x"),
    ],
)
def test_a_difference_names_the_setting_and_no_digest(model, label, words):
    planes = [Plane("k", ())]
    stored = Geometry("weights=a settings=b kernels=1", planes, label="one")
    assert words in difference(stored, Geometry(model, planes, label=label))
