import gc
import os
import re
import threading

import ml_dtypes
import numpy as np
import pytest
from llvmlite import binding, ir

from sessionstore.engine import Engine
from sessionstore.engine.kernels import best_kernels, forms, library, quantisation, workers
from sessionstore.engine.kernels.reference import Kernels, top_k
from sessionstore.engine.kernels.source import build, dots, integer_tile, language, tile
from sessionstore.runtime import caches
from tests.support import cpus
from tests.support.models import PROMPT, TINY
from tests.support.state import flip

TARGETS = {
    "cortex-a76": (cpus.CORTEX_A76, r"fmla\s+v\d+\.4s", 4),
    "avx2": (cpus.AVX2, r"vfmadd\w+ps.*ymm", 8),
    "avx512": (cpus.AVX512, r"vfmadd\w+ps.*zmm", 16),
}


def assembly(code, machine):
    return build.optimised(code, machine).emit_assembly(code)


def inner_loops(name, kind, rows, vectors):
    module = ir.Module()
    tile.define(module, kind, rows, vectors)
    text = assembly(binding.parse_assembly(str(module)), TARGETS[name][0])
    loops = re.findall(
        r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s(?:j\w+|b\.\w+)\s+\1$", text, re.MULTILINE | re.DOTALL
    )
    assert loops
    return [body for _, body in loops]


def spills(loop):
    return re.findall(r"[xyz]mm.*\(%rsp\)|\(%rsp\).*[xyz]mm|\s[qd]\d+,.*\[sp", loop)


@pytest.mark.parametrize("kind", language.KINDS)
@pytest.mark.parametrize("name", TARGETS)
def test_the_inner_loop_is_vector_fused_multiply_adds_with_no_spills(name, kind):
    machine, fused, lanes = TARGETS[name]
    for rows, vectors in enumerate(machine.tile_vectors, 1):
        for loop in inner_loops(name, kind, rows, vectors):
            assert len(re.findall(fused, loop)) == rows * vectors * 16 // lanes
            assert not spills(loop)


@pytest.mark.parametrize("name", ["cortex-a76", "avx2"])
def test_a_tile_too_large_for_the_registers_is_seen_to_spill(name):
    assert spills(inner_loops(name, language.BFLOAT16, 6, 2)[0])


@pytest.mark.parametrize("codes", [forms.FOUR_BITS, forms.INDICES, forms.SIX_BITS])
@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        (cpus.CORTEX_A53, r"sm(ull|lal)2?\s+v\d+\.8h"),
        (cpus.CORTEX_A76, r"sdot\s+v\d+\.4s"),
        (cpus.AVX2, r"vpmaddubsw.*ymm"),
        (cpus.AVX_VNNI, r"vpdpbusd.*ymm"),
        (cpus.AVX512, r"vpmaddubsw.*zmm"),
        (cpus.AVX512_VNNI, r"vpdpbusd.*zmm"),
    ],
    ids=lambda value: getattr(value, "cpu", ""),
)
def test_a_quantised_product_uses_the_cpus_own_integer_instructions(cpu, instruction, codes):
    module = ir.Module()
    integer_tile.define(module, dots.best_for(cpu, codes))
    assert len(re.findall(instruction, assembly(binding.parse_assembly(str(module)), cpu))) >= 16


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_product_agrees_with_the_reference_at_any_size(bits):
    fast, plain, random = best_kernels(3, write_cache=False), Kernels(), np.random.default_rng(0)
    for rows, inputs, outputs in [(1, 1, 32), (7, 33, 64), (33, 100, 96), (70, 256, 32)]:
        x, weights = (random.standard_normal((count, inputs), np.float32) for count in (rows, outputs))
        x[0], weights[1], weights[2] = 0, 0, 1e-38
        found = fast.quantised_product(x, weights, bits)
        np.testing.assert_allclose(found, plain.quantised_product(x, weights, bits), atol=1e-4)
        assert np.abs(found - x @ weights.T).mean() < {4: 0.09, 8: 0.008}[bits] * inputs**0.5


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_codes_do_not_saturate(bits):
    # The transform turns a block's first value into 32 equal ones, and each of them gets an extreme code.
    x, weights = np.zeros((2, 32), np.float32), np.zeros((32, 32), np.float32)
    x[:, 0], weights[:, 0] = [1, -1], [3, -3] * 16
    weights[16:, 1:] = 0.1
    assert (np.abs(quantisation.quantise(x, np.float32).codes) == 127).all()
    found = best_kernels(1, write_cache=False).quantised_product(x, weights, bits)
    np.testing.assert_allclose(found, Kernels().quantised_product(x, weights, bits), atol=1e-5)


def test_quantised_rows_have_the_references_codes_and_attend_as_it_does():
    fast, plain, random = best_kernels(3, write_cache=False), Kernels(), np.random.default_rng(0)
    for tokens, start, heads, kv_heads, width in [
        (1, 700, 6, 2, 64),
        (1, 300, 2, 2, 96),
        (70, 500, 8, 1, 22),
    ]:
        rows = random.standard_normal((2, start + tokens, kv_heads, width), np.float32)
        keys, values = map(fast.quantise_rows, rows)
        assert all(map(np.array_equal, keys, plain.quantise_rows(rows[0])))
        queries = fast.hadamard(random.standard_normal((tokens, heads, width), np.float32))
        for window in (40, 10**6):
            arguments = queries, [keys], values, start, 0.3, None, window
            np.testing.assert_allclose(fast.attend(*arguments), plain.attend(*arguments), atol=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_quantising_does_not_hide_a_value_that_is_not_finite(bad):
    fast, x = best_kernels(1, write_cache=False), np.ones((32, 64), np.float32)
    spoilt = x.copy()
    spoilt[0, 40] = bad
    assert np.isfinite(fast.quantise_rows(spoilt).scales[0]).tolist() == [True, False]
    for pair in (spoilt, x), (x, spoilt):
        assert not np.isfinite(fast.quantised_product(*pair, 4)[0, 0])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint16])
def test_odd_sizes_agree_with_the_reference(dtype):
    fast, plain, random = best_kernels(3, write_cache=False), Kernels(), np.random.default_rng(0)

    def values(*shape):
        return random.standard_normal(shape, np.float32)

    def narrow(*shape):
        return values(*shape).astype(ml_dtypes.bfloat16 if dtype == np.uint16 else dtype).view(dtype)

    for rows, inputs, outputs in [(1, 1, 1), (7, 33, 31), (50, 100, 97), (13, 7, 64)]:
        x, matrices = values(rows, inputs), [narrow(outputs, inputs), narrow(5, inputs)]
        np.testing.assert_allclose(fast.linear("", matrices)(x), plain.linear("", matrices)(x), atol=1e-4)
        for name, arguments in {
            "softmax": (x * 30,),
            "sigmoid": (x * 60,),
            "rms_norm": (x, x[0], 1e-5),
            "centre": (x,),
            "swiglu": (x * 3, x),
            "geglu": (x * 3, x),
            "decay": (x * 20, np.abs(x[0])),
        }.items():
            np.testing.assert_allclose(
                getattr(fast, name)(*arguments), getattr(plain, name)(*arguments), atol=1e-5
            )
    for tokens, start, heads, kv_heads, width in [
        (1, 700, 6, 2, 64),
        (70, 500, 8, 1, 22),
        (300, 0, 3, 3, 32),
    ]:
        keys, stored = (narrow(start + tokens, kv_heads, width) for _ in range(2))
        arguments = values(tokens, heads, width), [keys], stored, start, 0.3
        for window in (1, 40, 256, 257, 10**6):
            np.testing.assert_allclose(
                fast.attend(*arguments, window=window), plain.attend(*arguments, window=window), atol=1e-4
            )


def test_of_equal_scores_the_first_wins():
    assert top_k(np.array([[1.0, 3, 1, 3, 1], [0, 0, 0, 0, 0]]), 3).tolist() == [[0, 1, 3], [0, 1, 2]]


@pytest.mark.thorough
def test_damaged_caches_are_made_again(store, tmp_path, monkeypatch):
    monkeypatch.setenv("SESSIONSTORE_CACHE", str(tmp_path / "cache"))
    first = Engine.load(TINY / "llama", store=store).generate(PROMPT, max_tokens=0)
    files = [*caches.folder().glob("weights/*.safetensors"), *caches.folder().glob("kernels/*.o")]
    sound = [file.read_bytes() for file in files]
    assert len(files) == 2
    for file in files:
        flip(file, -5000)
    again = Engine.load(TINY / "llama", store=store).generate(PROMPT, max_tokens=0, user="cold")
    assert np.array_equal(first.prompt_logits, again.prompt_logits)
    assert [file.read_bytes() for file in files] == sound


def test_without_the_compiler_numpy_runs_under_another_fingerprint(store, monkeypatch, caplog):
    Engine.load(TINY / "llama", store=store).generate(PROMPT, max_tokens=0)
    monkeypatch.setattr(library, "load", lambda *_, **__: __import__("numba_is_missing"))
    result = Engine.load(TINY / "llama", store=store).generate(PROMPT, max_tokens=0)
    assert (result.cached_tokens, result.reuse.reason) == (0, "other_geometry")
    assert "NumPy's slower kernels" in caplog.text


def test_an_engine_takes_its_threads_with_it():
    gc.collect()
    before = threading.active_count()
    engine = Engine.load(TINY / "llama", threads=4)
    assert threading.active_count() == before + 3
    del engine
    gc.collect()
    assert threading.active_count() == before


@pytest.mark.parametrize(("allowed", "threads"), [(range(8), 4), (range(4), 4), ([0, 1, 7], 1), ([5, 6], 2)])
def test_the_default_is_the_big_cores_that_are_allowed(allowed, threads, tmp_path, monkeypatch):
    for number in range(8):  # an RK3588
        (cpu := tmp_path / f"devices/system/cpu/cpu{number}").mkdir(parents=True)
        (cpu / "cpu_capacity").write_text("414\n" if number < 4 else "1024\n")
    monkeypatch.setattr(workers.sys, "platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert workers.default_threads(tmp_path) == threads


@pytest.mark.parametrize(
    ("target", "value", "cause"),
    [
        ("layout.ARRAY_DATA", object.__basicsize__ + 8, "lays its arrays out"),
        ("compiled.CompiledKernels.rms_norm", lambda self, x, *_: x, "wrong answer"),
        ("library.load", lambda *_, **__: {}["a private name"], "a private name"),
    ],
)
def test_kernels_that_fail_their_check_give_way_to_numpy_with_a_warning(
    monkeypatch, caplog, target, value, cause
):
    monkeypatch.setattr(f"sessionstore.engine.kernels.{target}", value)
    assert type(best_kernels(1, write_cache=False)) is Kernels and cause in caplog.text
