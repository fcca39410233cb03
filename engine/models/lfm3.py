"""LFM3: LFM2 with windows in some layers, a gate on each head, and a norm on either side of each block."""

from typing import ClassVar

from sessionstore.engine.kernels.reference import NO_WINDOW, Linear
from sessionstore.engine.models.decoder import Layer
from sessionstore.engine.models.lfm2 import Lfm2
from sessionstore.engine.models.rope import Rope, rope_of_kind
from sessionstore.engine.models.weights import Weights
from sessionstore.engine.sources.config import Config

_FULL, _SLIDING = "full_attention", "sliding_attention"


class Lfm3(Lfm2):
    defaults: ClassVar = Lfm2.defaults | {
        "conv_L_cache": 7,
        "num_key_value_heads": 4,
        "rope_parameters": {
            _SLIDING: {"rope_theta": 10_000.0},
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1_000_000.0},
        },
    }
    layer_kinds = (_FULL, _SLIDING, "conv")
    default_head_dim = 128
    output_name = "o_proj"
    head_norm_names = ("q_norm", "k_norm")
    adjusts_mlp_width = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        usual = ["conv", *["conv", _FULL, "conv", _SLIDING] * self.layers][: self.layers]
        self.kinds = self.by_layer("layer_types", self.layer_kinds) or usual
        self.attention_layers = [layer for layer, kind in enumerate(self.kinds) if kind != "conv"]
        self.window = config.size("sliding_window", 256)
        self.local_rope = rope_of_kind(config, _SLIDING, self.head_dim, self.default_theta)
        self.has_head_gate = config.flag("use_attention_gate", True)
        self.has_norms_after = config.flag("use_sandwich_norm", True)

    def read_rope(self, config: Config) -> Rope:
        return rope_of_kind(config, _FULL, self.head_dim, self.default_theta)

    def rope_and_window(self, layer: int) -> tuple[Rope, int]:
        return (self.rope, NO_WINDOW) if self.kinds[layer] == _FULL else (self.local_rope, self.window)

    def head_gate(self, weights: Weights) -> Linear | None:
        if not self.has_head_gate:
            return None
        # transformers has its own name for it, and may save that.
        name = "g_proj" if "g_proj.weight" in weights else "gate_proj"
        return weights.precise.linear(self.hidden, bias=False, always_used=True, **{name: self.heads})

    def layer(self, weights: Weights, layer: int) -> Layer:
        plain = super().layer(weights, layer)
        if not self.has_norms_after:
            return plain
        return plain.followed_by(
            *(self.norm(weights, f"post_{name}_norm", self.hidden) for name in ("operator", "ffn"))
        )
