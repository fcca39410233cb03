"""Gemma 3: most layers see a window, with a RoPE of their own, and each block has a norm on either side."""

from typing import ClassVar

from sessionstore.engine.kernels.reference import NO_WINDOW, Linear
from sessionstore.engine.models.decoder import Layer, gated
from sessionstore.engine.models.qwen import Qwen3
from sessionstore.engine.models.rope import Rope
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
        self.local_rope = self._rope("sliding_attention", published, 10_000.0)

    def read_rope(self, config: Config) -> Rope:
        published = {key: config.values.get(key) for key in ("rope_theta", "rope_scaling")}
        return self._rope("full_attention", published, 1_000_000.0)

    def _rope(self, kind: str, published: dict[str, object], default_theta: float) -> Rope:
        """Newer configs have the settings of each kind of layer in `rope_parameters`."""
        by_kind = self.config.values.get("rope_parameters")
        values = published | {"rope_parameters": by_kind.get(kind) if isinstance(by_kind, dict) else by_kind}
        return Rope(self.config.section(kind, values), self.head_dim, default_theta, name=kind)

    def rope_and_window(self, layer: int) -> tuple[Rope, int]:
        return (self.rope, NO_WINDOW) if layer in self.global_layers else (self.local_rope, self.window)

    def layer(self, weights: Weights, layer: int) -> Layer:
        attention, mlp = self.mixer(weights, layer), self.mlp(weights / "mlp", layer)
        before_attention, after_attention, before_mlp, after_mlp = (
            self.norm(weights, f"{name}_layernorm", self.hidden)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        return Layer(
            before_attention,
            lambda x, batch: after_attention(attention(x, batch)),
            before_mlp,
            lambda x: after_mlp(mlp(x)),
        )

    def mlp(self, weights: Weights, layer: int) -> Linear:
        gate_and_up = weights.linear(self.hidden, gate_proj=self.intermediate, up_proj=self.intermediate)
        return gated(
            gate_and_up, weights.kernels.geglu, weights.linear(self.intermediate, down_proj=self.hidden)
        )
