"""A token's state and logits depend on the tokens up to it, and on nothing else."""

import itertools
import os
import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import xxhash
from safetensors.numpy import save_file

from sessionstore import disk
from sessionstore.engine import Engine
from sessionstore.engine.checkpoint import MappedFile
from sessionstore.engine.kernels.reference import widen
from sessionstore.engine.models.batch import Chunk
from tests.support.models import FAMILIES, REAL, TINY, tiny_copy

LONG = random.Random(1).choices(range(3, 290), k=600)  # three spans of attention


def in_cuts(model, tokens, edges, beside=list):
    state, recurrent = model.geometry.allocate(len(tokens)), {}
    for start, stop in itertools.pairwise([0, *edges, len(tokens)]):
        before, chunk, after = beside(), Chunk(tokens[start:stop], start, state, before=recurrent), beside()
        logits, recurrent = model.forward([*before, chunk, *after])[len(before)], chunk.after
    return [logits, *state.values(), *recurrent.values()]


def assert_equal(found, expected):
    assert all(np.array_equal(*pair) for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("kv_type", ["float32", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_cuts_threads_and_neighbours_change_no_bit(family, kv_type):
    whole = in_cuts(Engine.load(TINY / family, kv_type=kv_type, threads=1).model, LONG, [])
    for seed, threads in enumerate((1, 2, 5)):
        choose, model = (
            random.Random(seed),
            Engine.load(TINY / family, kv_type=kv_type, threads=threads).model,
        )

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
def test_weights_read_in_place_give_the_same_bits_as_packed_ones(family, store, monkeypatch, tmp_path):
    packed = Engine.load(TINY / family).model
    monkeypatch.setenv("SESSIONSTORE_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as short:
        short.setattr(disk, "space", lambda path: (10**6, 10**9))
        in_place = Engine.load(TINY / family, store=store).model
    assert all(matrix.packed is not None for matrix in packed.kernels.matrices.values())
    assert all(matrix.packed is None for matrix in in_place.kernels.matrices.values())
    assert_equal(in_cuts(in_place, LONG[:90], [89]), in_cuts(packed, LONG[:90], []))


@pytest.mark.parametrize("kv_type", ["float32", "float16"])
def test_with_a_real_model_a_hit_equals_a_miss(store, kv_type):
    prompt = random.Random(2).choices(range(100, 40_000), k=290)
    Engine.load(REAL, store=store, kv_type=kv_type).generate(prompt[:263], max_tokens=2)
    hit = Engine.load(REAL, store=store, kv_type=kv_type, threads=1).generate(prompt, max_tokens=4)
    miss = Engine.load(REAL, store=store, kv_type=kv_type).generate(prompt, max_tokens=4, user="someone else")
    assert (hit.cached_tokens, miss.cached_tokens) == (263, 0)
    assert np.array_equal(hit.prompt_logits, miss.prompt_logits)
    assert hit.tokens == miss.tokens


def digest_of_all_families(families=FAMILIES):
    digest = xxhash.xxh3_64()
    for family in families:
        model = Engine.load(TINY / family).model
        digest.update(in_cuts(model, LONG, [])[0].tobytes())
    return f"{model.kernels.version} {digest.hexdigest()}"


def test_the_sums_are_those_that_the_kernels_version_names():
    """Stored state is trusted by this name. If this fails, a sum has changed, and so must the version."""
    windowed_or_hybrid = ["gemma3", "lfm2", "mistral", "qwen3.5", "qwen3.5-moe"]
    others = [family for family in FAMILIES if family not in windowed_or_hybrid]
    assert digest_of_all_families(others) == "numba-1 869d595d7a685ae5"
    assert digest_of_all_families(windowed_or_hybrid) == "numba-1 590ad9ca5ada448d"


@pytest.mark.thorough
def test_another_cpus_tiles_give_the_same_bits(tmp_path):
    program = (
        "from sessionstore.engine.kernels.target import Target; Target.tile_vectors = (1, 2, 2, 2, 1, 2, 2, 2);"
        f"import {__name__} as here; print(here.digest_of_all_families())"
    )
    environment = os.environ | {"SESSIONSTORE_CACHE": str(tmp_path)}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=TINY.parents[2], env=environment, text=True
    )
    assert printed.strip() == digest_of_all_families()


def test_a_checkpoint_of_mixed_types_gives_the_same_bits(tmp_path):
    file = tiny_copy("qwen3", tmp_path / "mixed") / "model.safetensors"
    tensors = {
        name: widen(t) if "k_proj" in name else t.view(ml_dtypes.bfloat16)
        for name, t in MappedFile(file, remember_digest=False).tensors.items()
    }
    save_file(tensors, file.with_name("next"))
    file.with_name("next").replace(file)
    assert_equal(
        *(in_cuts(Engine.load(folder).model, LONG[:20], []) for folder in (file.parent, TINY / "qwen3"))
    )
