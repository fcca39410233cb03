"""A token's state and logits depend on the tokens up to it, and on nothing else."""

import random

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from sessionstore.engine import Engine
from sessionstore.engine.kernels import target
from sessionstore.engine.kernels.reference import widen
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.sources.checkpoint import MappedFile
from sessionstore.store.files import disk
from tests.support import bits, cpus
from tests.support.bits import LONG, QUANTISED, in_cuts
from tests.support.models import FAMILIES, REAL, TINY, tiny_copy


def assert_equal(found, expected):
    assert all(np.array_equal(*pair) for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("kv_type", ["float32", "float16", "int8"])
@pytest.mark.parametrize("weights", ["original", "int8", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_cuts_threads_and_neighbours_change_no_bit(family, weights, kv_type):
    def load(threads):
        return Engine.load(TINY / family, weights=weights, kv_type=kv_type, threads=threads).model

    whole = in_cuts(load(1), LONG, [])
    for threads in (1, 2, 5) if (weights, kv_type) in [("original", "float32"), ("int4", "int8")] else (2,):
        choose, model = random.Random(threads), load(threads)

        def strangers(choose=choose, model=model):
            counts = [choose.randint(1, 9) for _ in range(choose.randint(0, 2))]
            return [
                Chunk(choose.choices(range(290), k=count), 0, model.geometry.allocate(count))
                for count in counts
            ]

        edges = {*choose.sample(range(1, len(LONG)), 12), *range(253, 259), len(LONG) - 1}
        assert_equal(in_cuts(model, LONG, sorted(edges), strangers), whole)


@pytest.mark.parametrize("window", [255, 256, 300])
def test_a_window_as_long_as_a_span(tmp_path, window):
    model = Engine.load(tiny_copy("mistral", tmp_path / "model", sliding_window=window)).model
    assert_equal(
        in_cuts(model, LONG, [100, 254, 255, 256, 257, 510, 511, 512, 513, 599]), in_cuts(model, LONG, [])
    )


def test_a_sparse_choice_longer_than_a_span(tmp_path, monkeypatch):
    folder = tiny_copy("glm", tmp_path / "glm", index_topk=300)
    model = Engine.load(folder).model
    whole = in_cuts(model, LONG, [])
    assert_equal(in_cuts(model, LONG, [100, 299, 300, 301, 302, 599]), whole)
    monkeypatch.setenv("SESSIONSTORE_KERNELS", "numpy")
    np.testing.assert_allclose(in_cuts(Engine.load(folder).model, LONG, [])[0], whole[0], atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_read_in_place_give_the_same_bits_as_packed_ones(family, store, monkeypatch, request):
    packed = Engine.load(TINY / family).model
    request.getfixturevalue("own_cache")
    with monkeypatch.context() as short:
        short.setattr(disk, "space", lambda path: (10**6, 10**9))
        in_place = Engine.load(TINY / family, store=store).model
    assert all(matrix.packed is not None for matrix in packed.kernels.matrices.values())
    assert all(matrix.packed is None for matrix in in_place.kernels.matrices.values())
    assert_equal(in_cuts(in_place, LONG[:90], [89]), in_cuts(packed, LONG[:90], []))


@pytest.mark.parametrize(("weights", "kv_type"), [("original", "float32"), ("int4", "int8")])
def test_with_a_real_model_a_hit_equals_a_miss(store, weights, kv_type):
    def load(**more):
        return Engine.load(REAL, store=store, weights=weights, kv_type=kv_type, **more)

    prompt = random.Random(2).choices(range(100, 40_000), k=290)
    load().generate(prompt[:263], max_tokens=2)
    hit = load(threads=1).generate(prompt, max_tokens=4)
    miss = load().generate(prompt, max_tokens=4, user="someone else")
    assert (hit.cached_tokens, miss.cached_tokens) == (263, 0)
    assert np.array_equal(hit.prompt_logits, miss.prompt_logits)
    assert hit.tokens == miss.tokens


def test_the_sums_are_those_that_the_kernels_version_names():
    """Stored state is trusted by this name. If this fails, a sum has changed, and so must the version."""
    windowed_or_hybrid = ["gemma3", "lfm2", "mistral", "qwen3.5", "qwen3.5-moe"]
    newest = ["gemma4", "lfm2-moe", "lfm3", "ministral3"]
    earlier = [family for family in FAMILIES if family not in ("smollm3", *newest)]
    others = [family for family in earlier if family not in windowed_or_hybrid]
    assert bits.digest(others) == "numba-1 869d595d7a685ae5"
    assert bits.digest(windowed_or_hybrid) == "numba-1 590ad9ca5ada448d"
    assert bits.digest(["smollm3"]) == "numba-1 2e2159fcef08d6da"
    assert bits.digest(newest) == "numba-1 b81f1e9443372b38"
    assert bits.digest_of_gguf_types() == "numba-1 002a0581e9536d41"
    assert [bits.digest(earlier, *pair) for pair in QUANTISED] == [
        "numba-1 eb010efde72306f0",
        "numba-1 4d5dab296e76d56b",
        "numba-1 8e6ebfa5eea07b5a",
        "numba-1 8aa6b7faf8ce8ce9",
    ]


@pytest.mark.thorough
def test_the_other_x86_kernels_that_run_here_give_the_same_bits(monkeypatch):
    here, expected = target.host(), bits.digests(300)
    for cpu in (cpus.AVX2, cpus.AVX_VNNI, cpus.AVX512, cpus.AVX512_VNNI):
        if all(here.has(feature[1:]) for feature in cpu.features.split(",")):
            # A named CPU would bring other instructions with it.
            generic = cpu._replace(cpu="x86-64-v4" if cpu.has("avx512f") else "x86-64-v3")
            monkeypatch.setattr(target, "host", lambda generic=generic: generic)
            assert bits.digests(300) == expected, cpu


def test_a_checkpoint_of_mixed_types_gives_the_same_bits(tmp_path):
    file = tiny_copy("qwen3", tmp_path / "mixed") / "model.safetensors"
    tensors = {
        name: widen(t) if "k_proj" in name else t.view(ml_dtypes.bfloat16)
        for name, t in MappedFile(file, remember_digest=False).safetensors().items()
    }
    save_file(tensors, file.with_name("next"))
    file.with_name("next").replace(file)
    assert_equal(
        *(in_cuts(Engine.load(folder).model, LONG[:20], []) for folder in (file.parent, TINY / "qwen3"))
    )
