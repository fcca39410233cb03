"""A GGUF file's tensors under the names that a checkpoint would give them. Each stays a view of the file."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sessionstore.engine.kernels.reference import Stored
from sessionstore.errors import ModelError

_MAX_TENSORS = 250_000
_MLP = ("gate", "up", "down")

# A key with a suffix names a whole tensor, and one without it names both a weight and a bias.
_OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_USUAL = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{
        f"attn_{part}": f"self_attn.{part}_proj"
        for part in ("q", "k", "v", "q_a", "q_b", "k_b", "v_b", "kv_b")
    },
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _MLP},
    **{f"ffn_{part}_exps": f"mlp.experts.*.{part}_proj" for part in _MLP},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in _MLP},
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_QWEN35 = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _MLP},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    **{f"ffn_{part}_exps": f"experts.*.{part}_proj" for part in _MLP},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_LFM3 = {
    "token_embd_norm": "model.embedding_norm",
    "output_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
    "attn_gate": "self_attn.gate_proj",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    **{f"ffn_{part}": f"feed_forward.w{number}" for part, number in zip(_MLP, "132", strict=True)},
    **{
        f"ffn_{part}_exps": f"feed_forward.experts.*.w{number}"
        for part, number in zip(_MLP, "132", strict=True)
    },
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_LFM2 = _LFM3 | {
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
}
_OWN_NAMES = {
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "gemma3": _GEMMA,
    "gemma4": _GEMMA,
    "lfm2": _LFM2,
    "lfm2moe": _LFM2,
    "lfm3": _LFM3,
}


def renamed(architecture: str, config: Mapping[str, Any], tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """One that is not known keeps its name, by which it is then refused."""
    names, found = _OUTER | _USUAL | _OWN_NAMES.get(architecture, {}), {}
    for name, whole in tensors.items():
        block = re.fullmatch(r"blk\.(\d{1,9})\.(.*)", name)
        past_the_last = int(block[1]) - config["num_hidden_layers"] if block else -1
        if name == "rope_freqs.weight" or 0 <= past_the_last < config["num_nextn_predict_layers"]:
            continue  # The config has the first, and layers past the last only draft further tokens.
        prefix, own = (f"model.layers.{block[1]}.", block[2]) if block else ("", name)
        for part, tensor in _unmerged(own, whole, config, tensors, f"blk.{block[1]}" if block else ""):
            stem, _, suffix = part.rpartition(".")
            known = names.get(part) or (f"{names[stem]}.{suffix}" if stem in names else None)
            if known is None or past_the_last >= 0:
                found[name] = tensor
            elif "*" in known and len(found) + len(tensor) <= _MAX_TENSORS:
                found |= {prefix + known.replace("*", str(at)): expert for at, expert in enumerate(tensor)}
            elif "*" in known:
                raise ModelError(f"its experts have more than the limit of {_MAX_TENSORS:,} tensors")
            else:
                found[prefix + known] = _with_unit_axes(stem, tensor)
    return found


def _unmerged(
    name: str, tensor: Stored, config: Mapping[str, Any], tensors: Mapping[str, Stored], block: str
) -> Iterator[tuple[str, Stored]]:
    """A converter may have joined matrices that have the same input. The last part takes the rows that are left."""
    stem, _, suffix = name.rpartition(".")
    axis, sizes = 0, {stem: 0}
    if stem == "ffn_gate_up_exps" and tensor.ndim == 3:
        axis, sizes = 1, {"ffn_gate_exps": tensor.shape[1] // 2, "ffn_up_exps": 0}
    elif stem == "ssm_beta_alpha":
        sizes = {"ssm_beta": len(tensor) // 2, "ssm_alpha": 0}
    elif stem == "attn_qkv_gate" and "linear_num_value_heads" in config:
        gates = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        sizes = {"attn_qkv": len(tensor) - gates, "attn_gate": 0}
    elif stem == "attn_qkv" and f"{block}.ssm_a" not in tensors:
        heads = config.get("per_layer_config", {}).get(block.removeprefix("blk."), config)
        keys = heads.get("num_key_value_heads", 0) * heads.get("head_dim", 0)
        sizes = {"attn_q": len(tensor) - 2 * keys, "attn_k": keys, "attn_v": 0}
    if len(sizes) == 1:
        yield name, tensor
    else:
        parts = np.split(tensor, np.cumsum(list(sizes.values())[:-1]), axis)
        yield from zip((f"{each}.{suffix}" for each in sizes), parts, strict=True)


def _with_unit_axes(stem: str, tensor: Stored) -> Stored:
    """The converter drops them."""
    if stem in ("shortconv.conv", "ssm_conv1d") and tensor.ndim == 2:
        return tensor[:, None]
    return tensor[None] if stem == "ffn_gate_inp_shexp" and tensor.ndim == 1 else tensor
