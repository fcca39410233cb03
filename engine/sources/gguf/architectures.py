"""A GGUF file's settings as the config of one of our families. A setting that nothing here reads is refused."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sessionstore.engine.kernels.reference import Stored, widen
from sessionstore.engine.sources.config import Config
from sessionstore.errors import ModelError
from sessionstore.store.geometry import MAX_PLANES

Values = dict[str, Any]

_FULL, _SLIDING = "full_attention", "sliding_attention"
# For text, every axis of a RoPE with sections holds the position. llama.cpp ignores yarn_attn_factor for these
# architectures, as transformers does the attn_factor that it is converted from.
_WITHOUT_EFFECT = (
    "vocab_size",
    "tensor_data_layout",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_attn_factor",
    "rope.dimension_sections",
    "n_deepstack_layers",
)
_SOFTMAX, _SIGMOID = 1, 2
_FIRST_GLM_CONTEXT_WITH_SHARED_INDEXERS = 2**20
_GEMMA3_27B_LAYERS = 62


class Settings(Config):
    """Those of the file's architecture, without its name before them."""

    def __init__(self, architecture: str, keys: Mapping[str, Any], tensors: Mapping[str, Stored]) -> None:
        prefix = f"{architecture}."
        own = {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}
        most = MAX_PLANES + 1  # A longer list is as wrong as one of this length.
        lists = {key: value[:most].tolist() for key, value in own.items() if isinstance(value, np.ndarray)}
        super().__init__(own | lists, prefix=prefix)
        self.tensors, self.blocks = tensors, self.size("block_count", high=MAX_PLANES // 3)
        self.layers = self.blocks - self.size("nextn_predict_layers", 0, low=0, high=self.blocks - 1)
        self.hidden = self.size("embedding_length")

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """The file gives one number for all layers, or one for each."""
        value = self.get(key, default)
        listed = value if isinstance(value, list) else [value] * self.layers
        if len(listed) not in (self.layers, self.blocks) or not all(isinstance(each, int) for each in listed):
            raise self._wrong(key, "a whole number, or one for each layer")
        return [int(each) for each in listed[: self.layers]]

    def shared(self, key: str, default: int | None = None, among: list[bool] | None = None) -> int:
        """What all the layers have, or all those `among`, but for those that have none."""
        found = {
            each for at, each in enumerate(self.by_layer(key, default)) if each and (not among or among[at])
        }
        if len(found) > 1:
            raise self._wrong(key, "the same in all layers of a kind")
        return found.pop() if found else default or 0

    def has(self, tensor: str) -> bool:
        return any(f"blk.{layer}.{tensor}" in self.tensors for layer in range(self.layers))


def config_of(architecture: str, keys: Mapping[str, Any], tensors: Mapping[str, Stored]) -> Values:
    if "token_embd.weight" not in tensors:
        raise ModelError("it lacks tensor token_embd.weight")
    file = Settings(architecture, keys, tensors)
    file.choice("attention.causal", True)
    file.choice("pooling_type", 0)
    config = {
        "num_hidden_layers": file.layers,
        "num_nextn_predict_layers": file.blocks - file.layers,
        "hidden_size": file.hidden,
        "num_attention_heads": file.shared("attention.head_count"),
        "vocab_size": len(tensors["token_embd.weight"]),
        "rms_norm_eps": file.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": file.size("context_length"),
        "tie_word_embeddings": True,  # A head of its own still wins.
    } | ARCHITECTURES[architecture](file)
    if "intermediate_size" not in config:
        config["intermediate_size"] = file.shared("feed_forward_length")
    for key in _WITHOUT_EFFECT:
        file.get(key)
    for key in sorted(file.values):
        if f"{architecture}.{key}" not in file.used:
            raise ModelError(f"the setting {f'{architecture}.{key}'!r:.100} is not supported")
    return config


def _rope(file: Settings) -> Values:
    kind = file.choice("rope.scaling.type", "linear", "none", "yarn")
    factor = file.number("rope.scaling.factor", file.number("rope.scale_linear", 0)) or 1.0
    file.choice("rope.scaling.attn_factor", 1.0)
    file.choice("rope.scaling.yarn_ext_factor", 1.0)
    rope = {
        "rope_type": "default" if kind == "none" or factor == 1 else kind,
        "rope_theta": file.number("rope.freq_base", 10_000),
        "factor": factor,
        "original_max_position_embeddings": file.size(
            "rope.scaling.original_context_length", file.size("context_length"), low=0
        ),
        "beta_fast": file.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": file.get("rope.scaling.yarn_beta_slow"),
        "truncate": file.get("rope.scaling.yarn_truncate"),
    }
    if (divisors := file.tensors.get("rope_freqs.weight")) is not None:
        rope["divisors"] = widen(divisors.reshape(-1)[:MAX_PLANES]).tolist()
    return rope


def _rope_by_kind(file: Settings) -> Values:
    file.number("rope.freq_base")  # The usual default would be far off.
    local = {"rope_theta": file.number("rope.freq_base_swa", 10_000)}
    return {"rope_parameters": {_FULL: _rope(file), _SLIDING: local}}


def _head_width(file: Settings, suffix: str = "", *, all_of_it_turns: bool = True) -> int:
    usual = file.hidden // max(1, file.shared("attention.head_count"))
    width = file.size(f"attention.key_length{suffix}", usual)
    file.choice(f"attention.value_length{suffix}", width)
    if all_of_it_turns:
        file.choice(f"rope.dimension_count{suffix}", width)
    return width


def _dense(file: Settings, model_type: str, *, all_of_it_turns: bool = True) -> Values:
    return {
        "model_type": model_type,
        "num_key_value_heads": file.shared("attention.head_count_kv", file.shared("attention.head_count")),
        "head_dim": _head_width(file, all_of_it_turns=all_of_it_turns),
        "rope_parameters": _rope(file),
    }


def _experts(file: Settings) -> Values:
    return {
        "num_experts": file.size("expert_count"),
        "num_experts_per_tok": file.shared("expert_used_count"),
        "moe_intermediate_size": file.shared("expert_feed_forward_length"),
    }


def _llama(file: Settings, model_type: str = "llama") -> Values:
    file.choice("expert_count", 0)
    file.choice("expert_used_count", 0)
    return _dense(file, model_type) | {
        "adjacent_rope_pairs": True,
        "attention_bias": file.has("attn_output.bias"),
        "mlp_bias": file.has("ffn_up.bias"),
    }


def _smollm3(file: Settings) -> Values:
    has_pattern = "attention.rope_pattern" in file.values
    return _llama(file, "smollm3") | {
        "no_rope_layers": file.by_layer("attention.rope_pattern") if has_pattern else None
    }


def _mistral3(file: Settings) -> Values:
    growth = file.number("attention.temperature_scale", 0)
    config = _llama(file, "ministral3" if growth else "llama")
    overall = file.number("rope.scaling.yarn_log_multiplier", 0)
    config["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": overall, "llama_4_scaling_beta": growth}
    return config


def _qwen3_moe(file: Settings) -> Values:
    file.choice("expert_shared_feed_forward_length", 0)
    return _dense(file, "qwen3_moe") | _experts(file) | {"norm_topk_prob": True}


def _qwen35(file: Settings, model_type: str = "qwen3_5_text") -> Values:
    config, heads = _dense(file, model_type, all_of_it_turns=False), file.size("ssm.time_step_rank")
    # The half keeps the share from rounding down to one value less.
    turned = file.size("rope.dimension_count", high=config["head_dim"]) + 0.5
    config["rope_parameters"]["partial_rotary_factor"] = turned / config["head_dim"]
    if "attention.recurrent_layers" in file.values:
        are_recurrent = file.by_layer("attention.recurrent_layers")
        config["layer_types"] = ["linear_attention" if each else _FULL for each in are_recurrent]
    return config | {
        "whole_norm_weights": True,
        "tiled_value_heads": True,
        "full_attention_interval": file.size("full_attention_interval", 4),
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_num_key_heads": file.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_value_head_dim": file.size("ssm.inner_size") // heads,
    }


def _qwen35_moe(file: Settings) -> Values:
    width = file.size("expert_shared_feed_forward_length", file.shared("feed_forward_length", 0))
    return _qwen35(file, "qwen3_5_moe_text") | _experts(file) | {"intermediate_size": width}


def _kinds(are_sliding: list[int]) -> list[str]:
    return [_SLIDING if each else _FULL for each in are_sliding]


def _gemma3(file: Settings) -> Values:
    config, window = _dense(file, "gemma3_text"), file.size("attention.sliding_window", 0, low=0)
    if isinstance(pattern := file.get("attention.sliding_window_pattern", 6), list) and window:
        config["layer_types"], pattern = _kinds(file.by_layer("attention.sliding_window_pattern")), None
    # The file does not hold the scale of the scores, and only the largest model departs from the usual one.
    usual = file.hidden // max(1, file.shared("attention.head_count"))
    return (
        config
        | _rope_by_kind(file)
        | {
            "whole_norm_weights": True,
            "query_pre_attn_scalar": usual if file.layers == _GEMMA3_27B_LAYERS else config["head_dim"],
            "sliding_window": window or None,
            "sliding_window_pattern": pattern if window else 1,
            "final_logit_softcapping": file.number("final_logit_softcapping", 0) or None,
        }
    )


def _gemma4(file: Settings) -> Values:
    kinds, widths = (
        _kinds(file.by_layer("attention.sliding_window_pattern")),
        file.by_layer("feed_forward_length"),
    )
    if kinds[-1] != _FULL:
        raise ModelError("a last layer with a sliding window is not supported")
    heads = {
        kind: {
            "head_dim": _head_width(file, suffix),
            "num_key_value_heads": file.shared(
                "attention.head_count_kv", 1, [each == kind for each in kinds]
            ),
        }
        for kind, suffix in ((_FULL, ""), (_SLIDING, "_swa"))
    }
    first_full = f"blk.{kinds.index(_FULL)}"
    config = _rope_by_kind(file) | {
        "model_type": "gemma4_text",
        "layer_types": kinds,
        "per_layer_config": {str(layer): heads[kind] for layer, kind in enumerate(kinds)},
        "sliding_window": file.size("attention.sliding_window"),
        "attention_k_eq_v": not {f"{first_full}.attn_v.weight", f"{first_full}.attn_qkv.weight"}
        & {*file.tensors},
        "num_kv_shared_layers": file.size("attention.shared_kv_layers", 0, low=0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": file.size("embedding_length_per_layer_input", 0, low=0),
        "vocab_size_per_layer_input": len(file.tensors["token_embd.weight"]),
        "final_logit_softcapping": file.number("final_logit_softcapping", 0),
    }
    if file.size("expert_count", 0, low=0):
        return (
            config
            | _experts(file)
            | {"enable_moe_block": True, "top_k_experts": file.shared("expert_used_count")}
        )
    file.choice("expert_used_count", 0)
    file.get("expert_feed_forward_length")
    return config


def _lfm2(file: Settings, model_type: str = "lfm2") -> Values:
    return _dense(file, model_type) | {
        "layer_types": [_FULL if heads else "conv" for heads in file.by_layer("attention.head_count_kv")],
        "conv_L_cache": file.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(file: Settings) -> Values:
    file.choice("expert_gating_func", _SIGMOID)
    own = {
        "num_dense_layers": file.size("leading_dense_block_count", 0, low=0),
        "use_expert_bias": file.has("exp_probs_b.bias"),
    }
    return _lfm2(file, "lfm2_moe") | _experts(file) | own


def _lfm3(file: Settings) -> Values:
    config = _lfm2(file, "lfm3")
    kinds = zip(config["layer_types"], file.by_layer("attention.sliding_window_pattern"), strict=True)
    own = {
        "layer_types": [_SLIDING if is_sliding and kind == _FULL else kind for kind, is_sliding in kinds],
        "sliding_window": file.size("attention.sliding_window"),
        "use_attention_gate": file.has("attn_gate.weight"),
        "use_sandwich_norm": file.has("post_ffw_norm.weight"),
    }
    return config | _rope_by_kind(file) | own


def _deepseek2(file: Settings) -> Values:
    """Older files give the widths of expanded keys and values without the suffix _mla."""
    keys, values = (
        file.size(f"attention.{part}_length_mla", file.size(f"attention.{part}_length"))
        for part in ("key", "value")
    )
    file.get("attention.head_count_kv")
    usual = _SIGMOID if file.has("exp_probs_b.bias") else _SOFTMAX
    is_v3 = file.choice("expert_gating_func", usual, _SOFTMAX + _SIGMOID - usual) == _SIGMOID
    groups, turned = file.size("expert_group_count", 1, low=0) or 1, file.size("rope.dimension_count")
    gain = 10 * file.number("rope.scaling.yarn_log_multiplier", 0)
    return _experts(file) | {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        "rope_parameters": _rope(file) | {"mscale": gain, "mscale_all_dim": gain},
        "q_lora_rank": file.size("attention.q_lora_rank", 0, low=0),
        "kv_lora_rank": file.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": keys - turned,
        "qk_rope_head_dim": turned,
        "v_head_dim": values,
        "first_k_dense_replace": file.size("leading_dense_block_count", 0, low=0),
        "n_routed_experts": file.size("expert_count"),
        "n_shared_experts": file.size("expert_shared_count", 0, low=0),
        "norm_topk_prob": file.flag("expert_weights_norm", False),
        "routed_scaling_factor": file.number("expert_weights_scale", 1) or 1.0,
        "topk_method": "noaux_tc" if is_v3 else "group_limited_greedy",
        "n_group": groups,
        "topk_group": file.size("expert_group_used_count", groups, low=0) or groups,
    }


def _glm(file: Settings) -> Values:
    config = _deepseek2(file) | {
        "model_type": "glm_moe_dsa",
        "index_n_heads": file.size("attention.indexer.head_count"),
        "index_head_dim": file.size("attention.indexer.key_length"),
        "index_topk": file.size("attention.indexer.top_k"),
    }
    if "attention.indexer.types" in file.values:
        config["indexer_types"] = [
            "full" if each else "shared" for each in file.by_layer("attention.indexer.types")
        ]
    elif file.size("context_length") >= _FIRST_GLM_CONTEXT_WITH_SHARED_INDEXERS:
        config |= {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    return config


ARCHITECTURES: dict[str, Callable[[Settings], Values]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "mistral3": _mistral3,
    "qwen2": lambda file: _dense(file, "qwen2"),
    "qwen3": lambda file: _dense(file, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen3vl": lambda file: _dense(file, "qwen3_vl"),
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
    "lfm3": _lfm3,
    "deepseek2": _deepseek2,
    "glm-dsa": _glm,
}
