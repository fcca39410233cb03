import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sessionstore import InvalidInput
from sessionstore.engine import Engine, ModelError
from sessionstore.engine.model import read_family
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.sources.folder import Folder
from sessionstore.store.geometry import numpy_dtype
from tests.support.models import FAMILIES, GLM_5_2, PROMPT, RECORDED_POSITIONS, TINY, tiny_copy

RESTORE = """
import json, sys
from sessionstore import Store
from sessionstore.engine import Engine
from tests.support.models import PROMPT, count_fed
engine = Engine.load(sys.argv[1], store=Store(sys.argv[2]))
fed = count_fed(engine)
print(json.dumps([engine.generate(PROMPT, max_tokens=0).prompt_logits.tolist(), fed]))
"""


@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_decode_give_the_logits_recorded_from_transformers(
    family, kernels, cached_kernels, monkeypatch
):
    monkeypatch.setenv("SESSIONSTORE_KERNELS", kernels)
    model = Engine.load(TINY / family).model
    assert model.kernels.version.startswith("numpy") == (kernels == "numpy")
    chunk = Chunk([], 0, model.geometry.allocate(len(PROMPT)))
    for position, recorded in zip(RECORDED_POSITIONS, np.load(TINY / family / "logits.npy"), strict=True):
        chunk = Chunk(PROMPT[chunk.stop : position + 1], chunk.stop, chunk.state, before=chunk.after)
        (logits,) = model.forward([chunk])
        np.testing.assert_allclose(logits, recorded, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_process_restores_and_computes_only_the_rest(family, store):
    Engine.load(TINY / family, store=store).generate(PROMPT[:60], max_tokens=0)
    printed = subprocess.check_output(
        [sys.executable, "-c", RESTORE, TINY / family, store.path], cwd=TINY.parents[2]
    )
    logits, fed = json.loads(printed)
    assert sum(fed) == 15
    np.testing.assert_allclose(logits, np.load(TINY / family / "logits.npy")[-1], atol=1e-4, rtol=0)
    assert logits == Engine.load(TINY / family).generate(PROMPT, max_tokens=0).prompt_logits.tolist()


def test_mla_keeps_the_latent_and_index_rows_only_where_there_is_an_index(tmp_path):
    planes = [plane.name for plane in Engine.load(TINY / "glm").geometry.planes]
    latents = [f"{part}.{n}" for n in range(5) for part in ("latent", "rope")]
    assert planes == [*latents, "index.0", "index.1", "index.3"]
    (tmp_path / "config.json").write_text(json.dumps(GLM_5_2))
    geometry = read_family(Folder(str(tmp_path))).geometry("glm", "float32", "glm")
    assert sum(plane.row_bytes for plane in geometry.planes if not plane.name.startswith("index")) == 179_712


def test_gemma_4_keeps_shared_rows_once_and_runs_the_layers_that_borrow_them_only_for_logits(cached_kernels):
    model, rows = Engine.load(TINY / "gemma4").model, []
    assert [(plane.name, plane.shape[1]) for plane in model.geometry.planes][::2] == [
        ("k.0", 10),
        ("k.1", 16),
        ("k.2", 10),
    ]
    attend = model.kernels.attend
    model.kernels.attend = lambda queries, *rest: rows.append(len(queries)) or attend(queries, *rest)
    state = model.geometry.allocate(len(PROMPT))
    model.forward([Chunk(PROMPT[:50], 0, state, wants_logits=False)])
    model.forward([Chunk(PROMPT[50:], 50, state)])
    assert rows == [50, 50, 50, 25, 25, 25, 1, 1]


def test_an_expert_that_is_not_chosen_is_not_read(tmp_path):
    folder = tiny_copy("qwen3-moe", tmp_path / "moe")
    numpy_dtype("bfloat16")  # teaches NumPy the name
    before = Engine.load(folder).generate([5], max_tokens=0).prompt_logits
    sound, harmless = load_file(folder / "model.safetensors"), 0
    experts = {
        name.rpartition(".down_proj")[0] for name in sound if ".experts." in name and "down_proj" in name
    }
    for expert in experts:
        poisoned = {
            name: tensor * np.nan if name.startswith(expert + ".") else tensor
            for name, tensor in sound.items()
        }
        save_file(
            {name: tensor.astype(sound[name].dtype) for name, tensor in poisoned.items()}, folder / "next"
        )
        (folder / "next").replace(folder / "model.safetensors")
        with contextlib.suppress(ModelError):
            harmless += np.array_equal(Engine.load(folder).generate([5], max_tokens=0).prompt_logits, before)
    routing = read_family(Folder(str(folder))).routing
    assert harmless == len(experts) // routing.experts * (routing.experts - routing.per_token) > 0


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"model_type": "gpt2"}, "family 'gpt2'"),
        ("llama", {"sliding_window": 4096}, "sliding_attention layers"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 16}, "sliding_attention layers"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ("llama", {"model_type": "mamba2"}, "llama.cpp runs others"),
        ("llama", {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 4}, "no rows to share"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 16}}}, "the same heads"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3.5", {"layer_types": ["linear_attention"]}, "for each layer"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "cannot share"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "total length"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "total length"),
        ("llama", {"rope_scaling": {"rope_type": "novel"}}, "'novel' is not supported"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "quantised checkpoints (awq)"),
        ("deepseek-v3", {"scoring_func": "tanh"}, "scoring_func"),
        ("llama", {"num_hidden_layers": 2**31}, "num_hidden_layers"),
        ("llama", {"hidden_size": 64}, "but the config implies"),
        ("llama-biased", {"mlp_bias": False}, "does not account for"),
    ],
)
def test_what_cannot_be_resumed_or_computed_right_is_declined_by_name(family, settings, cause, tmp_path):
    with pytest.raises(ModelError) as refusal:
        Engine.load(tiny_copy(family, tmp_path / "model", **settings))
    assert cause in str(refusal.value)


def test_an_image_is_refused(tmp_path):
    engine = Engine.load(tiny_copy("qwen3-vl", tmp_path / "model", image_token_id=7))
    with pytest.raises(InvalidInput, match="image"):
        engine.generate([5, 7], max_tokens=1)


def test_a_cut_checkpoint_and_a_config_with_a_bom(tmp_path):
    folder = tiny_copy("qwen3", tmp_path / "model")
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b", ", b",\r\n"))
    assert Engine.load(folder).geometry == Engine.load(TINY / "qwen3").geometry
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ModelError, match="its header describes"):
        Engine.load(folder)


def test_glms_latent_norms_follow_its_config_and_deepseeks_do_not(tmp_path):
    folders = [tiny_copy(name, tmp_path / name, rms_norm_eps=0.5) for name in ("glm", "deepseek-v3")]
    assert [read_family(Folder(str(folder))).latent_eps for folder in folders] == [0.5, 1e-6]
