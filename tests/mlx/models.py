"""Tiny models of mlx-lm's with random weights, and a count of the tokens that enter a model."""

import contextlib
import importlib
from unittest import mock

import mlx.core as mx

_COMMON = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 49152,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": True,
}
_SSM = {"state_size": 8, "conv_kernel": 4, "use_bias": False, "use_conv_bias": True, "time_step_rank": 4}
_LFM = {"norm_eps": 1e-5, "conv_bias": False, "conv_L_cache": 3, "block_dim": 64, "block_ff_dim": 64}
_LFM |= {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": False}
CONFIGS = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 24, "sliding_window_pattern": 2},
    "lfm2": _LFM | {"full_attn_idxs": [1]},
    "mamba": _SSM,
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_state": 32},
}


def tiny(kind, seed=0, **changes):
    module = importlib.import_module(f"mlx_lm.models.{kind}")
    mx.random.seed(seed)
    model = module.Model(module.ModelArgs.from_dict(_COMMON | CONFIGS[kind] | {"model_type": kind} | changes))
    mx.eval(model.eval().parameters())
    return model


@contextlib.contextmanager
def counting(model):
    fed, call = [], type(model).__call__

    def counted(self, ids, *arguments, **options):
        fed.append(ids.size)
        return call(self, ids, *arguments, **options)

    with mock.patch.object(type(model), "__call__", counted):
        yield fed
