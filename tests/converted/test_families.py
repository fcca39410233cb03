"""A tiny model of each family, converted and quantised by llama.cpp's own tools, against transformers and llama-server.

These tests need torch, and what `llama_tools` needs.
"""

import importlib
import shutil
import sys

import numpy as np
import pytest
import torch

from sessionstore.engine import Engine
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.sources.gguf.architectures import ARCHITECTURES
from sessionstore.engine.sources.gguf.source import Gguf
from tests.reference import tiny
from tests.support import llama_tools
from tests.support.bits import in_cuts
from tests.support.llama_server import llama_server
from tests.support.models import PROMPT, VOCABULARY, tiny_copy

# Most of GGUF's types need rows of whole multiples of 256.
WIDER = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "block_ff_dim"), 256) | {
    **dict.fromkeys(("head_dim", "query_pre_attn_scalar", "v_head_dim", "kv_lora_rank", "q_lora_rank"), 64),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "hidden_size_per_layer_input"), 32),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("global_head_dim", "index_head_dim"), 128),
    "block_multiple_of": 256,
    "mrope_section": [3, 3, 2],
}
SLIDING, FULL = "sliding_attention", "full_attention"
# By family: the architecture of its file, its type, and what must change since GGUF or llama.cpp cannot do it.
CASES = {
    "llama": ("llama", "Q4_K_M", {}),
    "llama-biased": ("llama", "Q4_0", {}),
    "mistral": ("llama", "Q5_1", {"sliding_window": None}),
    "smollm3": ("smollm3", "IQ4_XS", {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]}),
    "ministral3": ("mistral3", "Q5_K_M", {}),
    "qwen2": ("qwen2", "Q4_1", {}),
    "qwen3": ("qwen3", "Q6_K", {"rope_scaling": tiny.YARN | {"attn_factor": 0.5}}),
    "qwen3-moe": ("qwen3moe", "Q4_K_M", {"mlp_only_layers": [], "shared_expert_intermediate_size": 0}),
    "qwen3-vl": ("qwen3vl", "IQ4_NL", {"rope_scaling": tiny.MROPE | {"mrope_section": [11, 11, 10]}}),
    "qwen3.5": ("qwen35", "Q4_K_M", {}),
    "qwen3.5-moe": ("qwen35moe", "Q5_0", {}),
    "gemma3": ("gemma3", "Q4_K_M", {"num_hidden_layers": 7, "sliding_window_pattern": 6}),
    "gemma4": ("gemma4", "Q4_K_M", {"layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}),
    "gemma4-moe": (
        "gemma4",
        "IQ4_XS",
        {
            "per_layer_config": {"01": {"head_dim": 128, "num_key_value_heads": 1}},
            "layer_types": [SLIDING, FULL],
        },
    ),
    "lfm2": ("lfm2", "Q4_K_M", {}),
    "lfm2-moe": ("lfm2moe", "Q5_K_S", {"routed_scaling_factor": 1.0}),
    "lfm3": ("lfm3", "Q4_K_M", {}),
    # llama.cpp knows that the queries have no low rank from the number of layers.
    "deepseek-v2-lite": (
        "deepseek2",
        "Q4_K_M",
        {
            "num_hidden_layers": 26,
            "first_k_dense_replace": 25,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
        },
    ),
    "deepseek-v3": (
        "deepseek2",
        "Q4_K_M",
        {"rms_norm_eps": 1e-6, "rope_scaling": tiny.YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm": ("glm-dsa", "Q4_K_M", {"index_topk": 64, "index_n_heads": 32}),
}
MERGED = {"llama", "qwen2", "qwen3.5", "qwen3.5-moe", "gemma4", "lfm2"}
POSITIONS = range(40, len(PROMPT), 3)


def widened(config):
    return {
        key: widened(value)
        if isinstance(value, dict) and key != "vision_config"
        else value and WIDER.get(key, value)
        for key, value in config.items()
    }


def save(name, folder):
    config, changes = (tiny.CONFIGS | tiny.FURTHER_CONFIGS)[name], CASES[name][2]
    config = widened(config if "text_config" in config else tiny.COMMON | config)
    config.get("text_config", config).update(changes)
    model = tiny.random_model(config)
    for key, tensor in model.state_dict().items():
        if tensor.ndim > 1 and not key.endswith(("conv.weight", "conv1d.weight")):
            tensor *= 4 * tensor.shape[-1] ** -0.5  # Otherwise wide layers would blow small differences up.
    model.save_pretrained(folder)
    shutil.copy(tiny_copy("qwen3", folder / "text") / "tokenizer.json", folder)


def convert(folder, merged):
    """The converter knows only published tokenizers, so it is handed the vocabulary."""
    sys.path[1:1] = map(str, (llama_tools.source(), llama_tools.source() / "gguf-py"))
    conversion, gguf = map(importlib.import_module, ("conversion", "gguf"))
    settings = conversion.ModelBase.load_hparams(folder, False)
    kind = conversion.get_model_class(conversion.get_model_architecture(settings, conversion.ModelType.TEXT))
    if kind.supports_mtp_export:
        kind.no_mtp = True
    path = folder / "model.gguf"
    model = kind(folder, gguf.LlamaFileType.ALL_F32, path, fuse_qkv=merged, fuse_gate_up_exps=merged)
    model = getattr(model, "impl", model)

    def add_vocabulary():
        model.gguf_writer.add_tokenizer_model("gpt2")
        model.gguf_writer.add_tokenizer_pre("gpt-2")
        model.gguf_writer.add_token_list(["w", "0", *(f"w{number}" for number in range(VOCABULARY - 2))])
        model.gguf_writer.add_token_merges(["w 0"])

    model.set_vocab = add_vocabulary
    with torch.inference_mode():
        model.write()
    return path


def logits_of(model):
    state = model.geometry.allocate(len(PROMPT))
    return model.forward([Chunk(PROMPT, 0, state, drafts=len(PROMPT) - 1)])


def log_probabilities(logits):
    return torch.log_softmax(torch.tensor(logits[POSITIONS]), -1).numpy()


def served_log_probabilities(path):
    found = np.zeros((len(POSITIONS), VOCABULARY))
    with llama_server(path, path.parent, "-np", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off") as server:
        for row, position in zip(found, POSITIONS, strict=True):
            asked = {
                "prompt": PROMPT[: position + 1],
                "n_predict": 1,
                "n_probs": VOCABULARY,
                "cache_prompt": False,
            }
            for each in server.post("/completion", json=asked).json()["completion_probabilities"][0][
                "top_logprobs"
            ]:
                row[each["id"]] = each["logprob"]
    return found


def distance(some, others):
    """The median leaves out the few tokens at which a rounding chooses another expert."""
    return np.median(np.abs(some - others).mean(axis=1))


@pytest.mark.parametrize("name", CASES)
def test_a_converted_model_agrees_with_transformers_and_quantised_with_llama_server(
    name, tmp_path, cached_kernels
):
    architecture, kind, _ = CASES[name]
    save(name, tmp_path)
    wide = convert(tmp_path, name in MERGED)
    assert Gguf(wide)._architecture == architecture
    expected = tiny.logits(tmp_path, PROMPT)
    np.testing.assert_allclose(logits_of(Engine.load(wide).model), expected, atol=2e-4)

    quantised = llama_tools.quantise(wide, kind)
    model = Engine.load(quantised, threads=2).model
    ours, theirs = log_probabilities(logits_of(model)), served_log_probabilities(quantised)
    assert any(matrix.form for matrix in model.kernels.matrices.values())
    # Each side rounds its inputs to 8 bits in its own way, which matters much less than the rounding of the weights.
    assert distance(ours, theirs) < 0.6 * distance(theirs, log_probabilities(expected))
    assert all(map(np.array_equal, in_cuts(model, PROMPT, []), in_cuts(model, PROMPT, [1, 8, 70, 74])))


def test_every_architecture_has_a_case():
    assert {architecture for architecture, *_ in CASES.values()} == set(ARCHITECTURES)
