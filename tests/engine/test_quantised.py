"""Quantised weights and state, from the outside."""

import numpy as np
import pytest

from sessionstore import InvalidInput
from sessionstore.engine import Engine, ModelError, memory
from sessionstore.runtime import caches
from sessionstore.store.files import disk
from tests.support.bits import LONG, in_cuts
from tests.support.models import FAMILIES, PROMPT, REAL, TINY, prose


def logits(model, tokens, **settings):
    return in_cuts(Engine.load(model, **settings).model, tokens, [])[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantised_family_resumes_exactly_and_apart_from_the_others(family, store):
    def generate(prompt, **settings):
        return Engine.load(TINY / family, store=store, **settings).generate(prompt, max_tokens=0)

    both = {"weights": "int4", "kv_type": "int8"}
    generate(PROMPT[:60], **both)
    hit = generate(PROMPT, **both)
    assert hit.cached_tokens == 60
    assert np.array_equal(hit.prompt_logits, logits(TINY / family, PROMPT, **both))
    for other in ({"weights": "int8"}, {"kv_type": "float16"}):
        assert generate(PROMPT, **both | other).reuse.reason == "other_geometry"


@pytest.mark.parametrize("family", FAMILIES)
def test_eight_bits_stay_near_the_original_in_both_sets_of_kernels(family, monkeypatch):
    original = logits(TINY / family, LONG[:6])
    for kernels in ("compiled", "numpy"):
        monkeypatch.setenv("SESSIONSTORE_KERNELS", kernels)
        found = logits(TINY / family, LONG[:6], weights="int8", kv_type="int8")
        assert 0 < np.linalg.norm(found - original) < 0.1 * np.linalg.norm(original)


def test_a_real_model_keeps_its_predictions():
    engine = Engine.load(REAL)
    ids = engine.tokenizer.encode(prose())[:120]

    def log_softmax(x):
        return x - np.logaddexp.reduce(x)

    original = log_softmax(in_cuts(engine.model, ids, [])[0])
    for settings, bound in [({"weights": "int8", "kv_type": "int8"}, 0.01), ({"weights": "int4"}, 0.5)]:
        assert np.exp(original) @ (original - log_softmax(logits(REAL, ids, **settings))) < bound


@pytest.mark.parametrize("family", FAMILIES)
def test_the_size_of_the_weights_is_known_from_the_config(family):
    model = Engine.load(TINY / family, weights="int4").model
    assert memory.footprint_of(model.family, 4).always_used == model.resident_bytes


def test_weights_that_exceed_memory_are_packed_to_the_disk_or_refused(store, monkeypatch, request):
    expected = logits(TINY / "llama", PROMPT, weights="int4")
    request.getfixturevalue("own_cache")
    monkeypatch.setattr(memory, "available", lambda: 1000)
    with monkeypatch.context() as full:
        full.setattr(disk, "space", lambda path: (10**6, 10**9))
        with pytest.raises(ModelError, match=r"more than the free memory.*no room"):
            Engine.load(TINY / "llama", store=store, weights="int4")
    assert np.array_equal(logits(TINY / "llama", PROMPT, store=store, weights="int4"), expected)
    assert len(list(caches.folder().glob("weights/*.safetensors"))) == 1


@pytest.mark.parametrize("setting", ["weights", "kv_type"])
def test_an_unknown_type_is_refused_with_the_known_ones(setting):
    with pytest.raises(InvalidInput, match=f"{setting} must be .*int8.*not 'q4_0'"):
        Engine.load(TINY / "llama", **{setting: "q4_0"})
