"""Make tiny random checkpoints with transformers, and record its logits for the tests that run without it.

`python -m tests.reference.tiny tests/fixtures/models` writes them again. No width is a multiple of 64.
"""

import copy
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support.models import PROMPT, RECORDED_POSITIONS, VOCABULARY

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 36,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
    "bos_token_id": 1,
}
GQA = {"num_attention_heads": 4, "num_key_value_heads": 2}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
MLA = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 18,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 7,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 5,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 24,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
MROPE = {"rope_type": "default", "mrope_section": [2, 2, 1], "mrope_interleaved": True}

SIGLIP = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 2,
}
QWEN3_5 = {
    **GQA,
    "head_dim": 24,
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": MROPE | {"mrope_section": [1, 1, 1], "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
QWEN3_5_MOE = {key: value for key, value in (COMMON | QWEN3_5).items() if key != "intermediate_size"} | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7,
    "shared_expert_intermediate_size": 9,
}
GEMMA3 = {
    "model_type": "gemma3_text",
    **GQA,
    "head_dim": 10,
    "query_pre_attn_scalar": 14,
    "num_hidden_layers": 3,
    "sliding_window": 20,
}
LFM2 = {"model_type": "lfm2", **GQA, "num_hidden_layers": 3, "norm_eps": 0.01, "block_multiple_of": 10}
MISTRAL = {"model_type": "mistral", **GQA, "head_dim": 10, "rope_theta": 1e5}
GEMMA4 = {
    "model_type": "gemma4_text",
    **GQA,
    "head_dim": 10,
    "global_head_dim": 16,
    "sliding_window": 20,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 6,
}
LFM2_MOE = {
    "model_type": "lfm2_moe",
    **GQA,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7,
}
LFM3 = {"model_type": "lfm3", **GQA, "head_dim": 12, "sliding_window": 20, "pad_token_id": 0}
MINISTRAL3 = MISTRAL | {
    "model_type": "ministral3",
    "rope_parameters": YARN
    | {"rope_theta": 1e5, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
}

# In the spellings of the published configs.
CONFIGS = {
    "llama": {
        "model_type": "llama",
        **GQA,
        "tie_word_embeddings": True,
        "rope_theta": 500.0,
        "rope_scaling": LLAMA3,
    },
    "llama-biased": {
        "model_type": "llama",
        "num_attention_heads": 2,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "smollm3": {
        "model_type": "smollm3",
        **GQA,
        "num_hidden_layers": 3,
        "no_rope_layers": [1, 0, 1],
        "rope_theta": 5e3,
        "pad_token_id": 0,
    },
    "qwen2": {
        "model_type": "qwen2",
        **GQA,
        "rope_theta": 1e6,
        "rope_scaling": YARN,
        "sliding_window": 16,
        "use_sliding_window": False,
    },
    "qwen3": {
        "model_type": "qwen3",
        **GQA,
        "head_dim": 22,
        "tie_word_embeddings": True,
        "rope_scaling": YARN | {"beta_fast": 8},
    },
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        **GQA,
        "head_dim": 10,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7,
        "norm_topk_prob": True,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "decoder_sparse_step": 1,
    },
    "qwen3-vl": {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "image_token_id": 298,
        "video_token_id": 299,
        "vision_config": VISION,
        "text_config": {
            "model_type": "qwen3_vl_text",
            **COMMON,
            **GQA,
            "head_dim": 10,
            "rope_theta": 5e6,
            "rope_scaling": MROPE,
        },
    },
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2",
        **MLA,
        "q_lora_rank": None,
        "topk_method": "greedy",
        "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek-v2": {
        "model_type": "deepseek_v2",
        **MLA,
        "q_lora_rank": 14,
        "topk_method": "group_limited_greedy",
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 4.0,
        "scoring_func": "softmax",
    },
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        **MLA,
        "q_lora_rank": 14,
        "n_group": 2,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "rms_norm_eps": 0.01,
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8},
    },
    "glm": {
        "model_type": "glm_moe_dsa",
        **MLA,
        "q_lora_rank": 14,
        "num_hidden_layers": 5,
        "first_k_dense_replace": 3,
        "index_topk": 20,
        "index_n_heads": 12,
        "index_head_dim": 10,
        "index_topk_freq": 2,
        "index_skip_topk_offset": 2,
        "rope_parameters": {"rope_theta": 1e6, "rope_type": "default"},
    },
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        **QWEN3_5,
        "linear_value_head_dim": 37,
        "tie_word_embeddings": True,
    },
    "qwen3.5-moe": {
        "model_type": "qwen3_5_moe",
        "image_token_id": 298,
        "vision_config": VISION,
        "text_config": QWEN3_5_MOE,
    },
    "gemma3": GEMMA3
    | {
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "lfm2": LFM2 | {"full_attn_idxs": [1], "block_ff_dim": 50, "rope_theta": 1e5},
    "mistral": MISTRAL | {"sliding_window": 33},
    "gemma4": GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": [
            "sliding_attention",
            "full_attention",
            "sliding_attention",
            "sliding_attention",
            "full_attention",
        ],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 3.0,
    },
    "lfm2-moe": LFM2_MOE
    | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm3": LFM3 | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "conv", "full_attention"]},
    "ministral3": MINISTRAL3,
}
# Other checkpoints and spellings of the same families, which only the tests with torch make.
FURTHER_CONFIGS = {
    "smollm3-interval": {
        "model_type": "smollm3",
        **GQA,
        "num_hidden_layers": 4,
        "no_rope_layer_interval": 2,
        "rope_scaling": YARN,
        "pad_token_id": 0,
    },
    "qwen3.5-vision": {
        "model_type": "qwen3_5",
        "vision_config": VISION,
        "text_config": COMMON | QWEN3_5 | {"layer_types": None, "full_attention_interval": 3},
    },
    "qwen3.5-moe-text": QWEN3_5_MOE | {"layer_types": ["linear_attention"] * 3},
    "gemma3-vision": {
        "model_type": "gemma3",
        "mm_tokens_per_image": 4,
        "vision_config": SIGLIP | {"image_size": 8},
        "text_config": COMMON
        | GEMMA3
        | {
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "sliding_window": 270,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e4},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
        },
    },
    "lfm2-vision": {
        "model_type": "lfm2_vl",
        "projector_hidden_size": 8,
        "vision_config": SIGLIP | {"num_patches": 4},
        "text_config": COMMON
        | LFM2
        | {
            "layer_types": ["conv", "conv", "full_attention"],
            "conv_bias": True,
            "block_auto_adjust_ff_dim": False,
        },
    },
    "mistral-vision": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "vision_config": SIGLIP | {"model_type": "pixtral", "head_dim": 4, "image_size": 8},
        "text_config": COMMON | MISTRAL | {"sliding_window": None},
    },
    "gemma4-moe": {key: value for key, value in GEMMA4.items() if key != "global_head_dim"}
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "per_layer_config": {"01": {"head_dim": 16, "num_key_value_heads": 1}},
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 7,
    },
    "gemma4-unified": {
        "model_type": "gemma4_unified",
        "vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8, "patch_size": 2, "mm_posemb_size": 4},
        "text_config": COMMON
        | {key: value for key, value in GEMMA4.items() if "per_layer" not in key}
        | {"model_type": "gemma4_unified_text"},
    },
    "gemma4-vision": {
        "model_type": "gemma4",
        "vision_config": SIGLIP | {"head_dim": 4, "num_key_value_heads": 2, "position_embedding_size": 4},
        "text_config": COMMON | GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    },
    "lfm2-moe-unbiased": LFM2_MOE
    | {"layer_types": ["full_attention", "conv"], "num_dense_layers": 0, "use_expert_bias": False},
    "lfm3-vision": {
        "model_type": "lfm3_vl",
        "projector_hidden_size": 8,
        "vision_config": SIGLIP | {"num_key_value_heads": 2},
        "text_config": COMMON
        | LFM3
        | {"num_hidden_layers": 6, "use_sandwich_norm": False, "use_attention_gate": False},
    },
    "ministral3-vision": {
        "model_type": "mistral3",
        "vision_config": SIGLIP | {"model_type": "pixtral", "head_dim": 4, "image_size": 8},
        "text_config": COMMON | MINISTRAL3 | {"tie_word_embeddings": True},
    },
}
STORED_AS = {"llama-biased": torch.float32, "qwen2": torch.float16}


def loader(config):
    return (
        transformers.AutoModelForImageTextToText
        if "text_config" in config
        else transformers.AutoModelForCausalLM
    )


def random_model(config):
    torch.manual_seed(0)
    model = loader(config).from_config(
        transformers.AutoConfig.for_model(**copy.deepcopy(config)), experts_implementation="eager"
    )
    # New norms and biases are ones and zeros, and would hide faults.
    for key, tensor in model.state_dict().items():
        tensor.normal_(1.0 if key.endswith(("norm.weight", "layer_scalar", "scale")) else 0.0, 0.2)
    return model


def make(name, folder, **saving):
    config = (CONFIGS | FURTHER_CONFIGS)[name]
    config = config if "text_config" in config else COMMON | config
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    random_model(config).to(STORED_AS.get(name, torch.bfloat16)).save_pretrained(
        folder, max_shard_size="20KB" if name == "llama" else "1GB", **saving
    )
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    np.save(folder / "logits.npy", logits(folder, PROMPT)[RECORDED_POSITIONS])


def logits(folder, tokens):
    config = json.loads((Path(folder) / "config.json").read_text())
    model = loader(config).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    for name, module in model.named_modules():  # transformers ignores GLM's setting here; its makers do not.
        if config["model_type"] == "glm_moe_dsa" and name.endswith("_a_layernorm"):
            module.variance_epsilon = model.config.rms_norm_eps
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()


if __name__ == "__main__":
    for each in CONFIGS:
        make(each, Path(sys.argv[1]) / each)
