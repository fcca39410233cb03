"""The adapter against plain mlx-lm, on MLX's CPU build."""

import json
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
from mlx_lm.models import cache as caches
from mlx_lm.sample_utils import make_logits_processors
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_tokenizer

from sessionstore import InvalidInput
from sessionstore.adapters.mlx import identity_of, restore, save, stream_generate
from sessionstore.engine.sources import hub
from tests.mlx.models import CONFIGS, counting, tiny
from tests.support.models import REAL
from tests.support.state import ids

PROMPT, REPLY = ids(70, 100), 5
IN_A_NEW_PROCESS = """
import json, sys, mlx.core as mx, mlx_lm
from sessionstore import Store
from sessionstore.adapters.mlx import stream_generate
from tests.mlx.models import counting, tiny
real, tokenizer = mlx_lm.load(sys.argv[1])
found = {}
for kind, prompt in json.loads(sys.argv[3]).items():
    model = real if kind == "real" else tiny(kind)
    with counting(model) as fed:
        replies = list(stream_generate(model, tokenizer, prompt, 5, store=Store(sys.argv[2])))
    found[kind] = sum(fed), [each.token for each in replies], replies[0].logprobs.astype(mx.float32).tolist()
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(hub.locate(REAL))


def tokens_of(replies):
    return [each.token for each in replies]


def logprobs_of(replies):
    return np.array([np.array(each.logprobs.astype(mx.float32)) for each in replies])


def resumed(model, tokenizer, prompt, store, tolerance=1e-3, **options):
    """How many tokens of the prompt were not fed, and the prompt with its reply, which equals a cold run's."""
    cold = {name: value for name, value in options.items() if name not in ("session", "user")}
    expected = list(mlx_lm.stream_generate(model, tokenizer, prompt, REPLY, **cold))
    with counting(model) as fed:
        replies = list(stream_generate(model, tokenizer, prompt, REPLY, store=store, **options))
    assert tokens_of(replies) == tokens_of(expected) and replies[-1].prompt_tokens == len(prompt)
    np.testing.assert_allclose(logprobs_of(replies), logprobs_of(expected), atol=tolerance)
    return len(prompt) + REPLY - sum(fed), prompt + tokens_of(replies)


def test_in_a_new_process_only_the_new_tokens_enter_the_model(store, tokenizer):
    models = {kind: tiny(kind) for kind in CONFIGS} | {"real": mlx_lm.load(hub.locate(REAL))[0]}
    first = tokenizer.encode("Ada keeps bees in Turin, and her brother keeps goats in Genoa. " * 2)
    prompts = {
        kind: first + tokens_of(stream_generate(model, tokenizer, first, REPLY, store=store)) + first[:3]
        for kind, model in models.items()
    }
    arguments = [hub.locate(REAL), store.path, json.dumps(prompts)]
    found = json.loads(subprocess.check_output([sys.executable, "-c", IN_A_NEW_PROCESS, *arguments]))
    for kind, (fed, tokens, logprobs) in found.items():
        cold = list(mlx_lm.stream_generate(models[kind], tokenizer, prompts[kind], REPLY))
        assert (fed, tokens) == (3 + REPLY, tokens_of(cold)), kind
        # The real model computes in bfloat16.
        np.testing.assert_allclose(logprobs, logprobs_of(cold)[0], atol=0.5 if kind == "real" else 1e-3)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_repeat_and_an_edit_resume_as_far_as_they_can(store, tokenizer, kind):
    model, is_plain = tiny(kind), kind in ("llama", "qwen3")
    _, said = resumed(model, tokenizer, PROMPT, store, session="s", user="ada")
    assert store.session("s", user="ada").tokens == said
    assert resumed(model, tokenizer, PROMPT, store, user="ada")[0] == (69 if is_plain else 62)
    for last, reused in ((7, 40 if is_plain else 0), (8, 40)):
        assert resumed(model, tokenizer, PROMPT[:40] + [last] * 20, store, user="ada")[0] == reused
    assert resumed(model, tokenizer, PROMPT, store, user="bob")[0] == 0


def test_quantised_rows_serve_only_where_mlx_lm_would_have_them(store, tokenizer):
    model, options = tiny("llama"), {"kv_bits": 8, "kv_group_size": 32, "tolerance": 0.05}
    _, said = resumed(model, tokenizer, PROMPT, store, quantized_kv_start=50, **options)
    assert resumed(model, tokenizer, [*said, 7], store, quantized_kv_start=50, **options)[0] == len(said)
    assert resumed(model, tokenizer, PROMPT[:30], store, quantized_kv_start=50, **options)[0] == 0
    assert resumed(model, tokenizer, PROMPT, store)[0] == 30
    sizes = sorted(geometry.bytes_per_token for geometry in store.geometries())
    assert sizes == [2 * 2 * (32 + 8), 2 * 2 * 128]


def test_a_cache_that_keeps_its_first_tokens_has_state_of_its_own(store, tokenizer):
    model = tiny("qwen3")  # A model that makes its own cache, as Llama does, ignores this option.
    reused = [resumed(model, tokenizer, PROMPT, store, max_kv_size=size)[0] for size in (32, 32, 48, None)]
    assert reused == [0, 69, 0, 0]


def test_penalties_and_progress_see_the_whole_prompt(store, tokenizer):
    model, seen = tiny("llama"), []
    options = {
        "logits_processors": make_logits_processors(repetition_penalty=3.0, repetition_context_size=99)
    }
    resumed(model, tokenizer, PROMPT, store, prefill_step_size=16, **options)
    options["prompt_progress_callback"] = lambda *both: seen.append(both)
    assert resumed(model, tokenizer, PROMPT, store, **options)[0] == 69 and seen[-2:] == [(69, 70), (70, 70)]


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_a_reply_that_is_left_early_is_saved(store, tokenizer, kind):
    replies = stream_generate(model := tiny(kind), tokenizer, mx.array(PROMPT), store=store, session="s")
    said = PROMPT + [next(replies).token for _ in range(3)]
    replies.close()
    assert store.session("s").tokens == said and resumed(model, tokenizer, [*said, 7], store)[0] == 73


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "quantised"])
def test_a_loop_of_ones_own(store, kind):
    model = tiny("llama" if kind == "quantised" else kind)
    model.set_dtype(mx.bfloat16)
    first, second = (
        [caches.QuantizedKVCache(32, 4) for _ in model.layers]
        if kind == "quantised"
        else caches.make_prompt_cache(model)
        for _ in range(2)
    )
    assert restore(model, PROMPT, first, store=store) == 0
    model(mx.array([PROMPT[:60]]), cache=first)
    assert save(model, PROMPT, first, store=store).length == restore(model, PROMPT, second, store=store) == 60
    assert mx.array_equal(*(model(mx.array([PROMPT[60:]]), cache=cache) for cache in (first, second)))


def test_the_identity_covers_weights_quantisation_adapters_and_settings():
    model = tiny("llama")
    seen = [
        identity_of(model),
        identity_of(tiny("llama", seed=1)),
        identity_of(tiny("llama", rope_theta=9.0)),
    ]
    assert identity_of(tiny("llama")) == seen[0]
    model.model.norm.weight *= 2
    seen.append(identity_of(model))
    nn.quantize(model, 32, 8)
    seen.append(identity_of(model))
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    seen.append(identity_of(model))
    model.layers[-1].self_attn.q_proj.scale = 2.0
    assert len({*seen, identity_of(model)}) == len(seen) + 1


def test_what_cannot_be_restored_is_refused_by_name(store, tokenizer):
    model = tiny("llama")
    model(mx.array([PROMPT] * 2), cache=(batch := caches.make_prompt_cache(model)))
    for cause, options in {
        "ChunkedKVCache": {"prompt_cache": [caches.ChunkedKVCache(8) for _ in model.layers]},
        "must be empty": {"prompt_cache": batch},
        "1 layers": {"prompt_cache": [caches.KVCache()]},
        "draft_model": {"draft_model": model},
        "input_embeddings": {"input_embeddings": mx.zeros((70, 64))},
    }.items():
        with pytest.raises(InvalidInput, match=cause):
            next(stream_generate(model, tokenizer, PROMPT, store=store, **options))
    with pytest.raises(InvalidInput, match="a batch"):
        save(model, PROMPT, batch, store=store)
    with pytest.raises(InvalidInput, match="dynamic RoPE"):
        dynamic = tiny("llama", rope_scaling={"rope_type": "dynamic", "factor": 2.0})
        restore(dynamic, PROMPT, caches.make_prompt_cache(dynamic), store=store)
    assert store.stats().tokens == 0


def test_a_window_model_takes_kv_bits_as_long_as_mlx_lm_does(store, tokenizer):
    assert [resumed(tiny("gemma3_text"), tokenizer, PROMPT, store, kv_bits=8)[0] for _ in range(2)] == [0, 62]


def test_rows_that_were_computed_over_quantised_keys_serve_no_later_start(store, tokenizer):
    model, options = tiny("llama"), {"kv_bits": 4, "kv_group_size": 32, "prefill_step_size": 8}
    list(stream_generate(model, tokenizer, PROMPT, REPLY, store=store, quantized_kv_start=0, **options))
    assert resumed(model, tokenizer, PROMPT, store, quantized_kv_start=55, **options)[0] == 0


def test_a_cache_that_was_trimmed_to_nothing_has_no_rows_to_save(store):
    model = tiny("llama")
    model(mx.array([PROMPT]), cache=(cache := caches.make_prompt_cache(model)))
    caches.trim_prompt_cache(cache, len(PROMPT))
    with pytest.raises(InvalidInput, match="0 rows"):
        save(model, ids(30), cache, store=store)
