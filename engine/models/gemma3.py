"""Gemma 3: most layers see a window, with a RoPE of their own, and each block has a norm on either side."""

from typing import ClassVar

from sessionstore.engine.kernels.reference import NO_WINDOW, Linear
from sessionstore.engine.models.decoder import Layer, gated_mlp
from sessionstore.engine.models.qwen import Qwen3
from sessionstore.engine.models.rope import Rope, rope_of_kind
from sessionstore.engine.models.weights import Weights
from sessionstore.engine.sources.config import Config


class Gemma3(Qwen3):
    defaults: ClassVar = {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
    }
    layer_kinds = ("full_attention", "sliding_attention")
    default_head_dim = 256
    norm_offset = 1.0

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.choice("hidden_activation", "gelu_pytorch_tanh")
        config.choice("use_bidirectional_attention", False)
        config.choice("attn_logit_softcapping", None)
        config.choice("final_logit_softcapping", None)
        self.embedding_scale = self.hidden**0.5
        self.scale = config.size("query_pre_attn_scalar", 256) ** -0.5
        self.window = config.size("sliding_window", 4096)
        period = config.size("sliding_window_pattern", 6)
        self.global_layers = self.full_attention_layers(lambda layer: (layer + 1) % period == 0)
        published = {"rope_theta": config.values.get("rope_local_base_freq")}
        self.local_rope = rope_of_kind(config, "sliding_attention", self.head_dim, 10_000.0, published)

    def read_rope(self, config: Config) -> Rope:
        published = {key: config.values.get(key) for key in ("rope_theta", "rope_scaling")}
        return rope_of_kind(config, "full_attention", self.head_dim, 1_000_000.0, published)

    def rope_and_window(self, layer: int) -> tuple[Rope, int]:
        return (self.rope, NO_WINDOW) if layer in self.global_layers else (self.local_rope, self.window)

    def layer(self, weights: Weights, layer: int) -> Layer:
        attention, mlp = self.mixer(weights, layer), self.mlp(weights / "mlp", layer)
        before_attention, after_attention, before_mlp, after_mlp = (
            self.norm(weights, f"{name}_layernorm", self.hidden)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        return Layer(before_attention, attention, before_mlp, mlp).followed_by(after_attention, after_mlp)

    def mlp(self, weights: Weights, layer: int) -> Linear:
        return gated_mlp(weights, self.hidden, self.intermediate, activation=weights.kernels.geglu)
