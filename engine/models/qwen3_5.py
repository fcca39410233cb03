"""Qwen3.5: most layers are gated delta networks, and the others are attention with a gate on its output.

A delta network keeps one matrix for each head, which maps keys to values. Each token fades that matrix, corrects it
towards its own value, and reads it with its query. For text, the three axes of RoPE all hold the position.
"""

from typing import ClassVar

import numpy as np

from sessionstore.engine.kernels.reference import Floats, Linear, delta_state_shape
from sessionstore.engine.models.batch import Batch
from sessionstore.engine.models.decoder import Attention, gated_mlp
from sessionstore.engine.models.experts import Routing, routed_mlp
from sessionstore.engine.models.qwen import Qwen3
from sessionstore.engine.models.rope import Rope
from sessionstore.engine.models.weights import Weights
from sessionstore.engine.sources.config import Config
from sessionstore.errors import ModelError
from sessionstore.store.geometry import Shapes

_UNIT_LENGTH_EPS = 1e-6


class Qwen35(Qwen3):
    defaults: ClassVar = {"partial_rotary_factor": 0.25, "max_position_embeddings": 32_768}
    layer_kinds = ("full_attention", "linear_attention")
    default_head_dim = 256
    norm_offset = 1.0
    has_output_gate = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.choice("attn_output_gate", True)
        self.taps = config.size("linear_conv_kernel_dim", 4, low=2, high=256)
        self.key_heads = config.size("linear_num_key_heads", 16)
        self.value_heads = config.size("linear_num_value_heads", 32)
        self.key_width = config.size("linear_key_head_dim", 128)
        self.value_width = config.size("linear_value_head_dim", 128)
        if self.value_heads % self.key_heads:
            raise ModelError(f"{self.value_heads} value heads cannot share {self.key_heads} key heads")
        self.has_tiled_heads = config.marks("tiled_value_heads")
        """Whether the value heads take the key heads in turn. Otherwise neighbours share one."""
        self.channels = 2 * self.key_heads * self.key_width + self.value_heads * self.value_width
        period = config.size("full_attention_interval", 4)
        self.attention_layers = self.full_attention_layers(lambda layer: (layer + 1) % period == 0)

    def read_rope(self, config: Config) -> Rope:
        return Rope(config, self.head_dim, self.default_theta, partial=True)

    @property
    def recurrent_shapes(self) -> Shapes:
        shapes = {
            "conv": (self.taps - 1, self.channels),
            "delta": delta_state_shape(self.value_heads, self.key_width, self.value_width),
        }
        others = (layer for layer in range(self.layers) if layer not in self.attention_layers)
        return {f"{part}.{layer}": ("float32", shape) for layer in others for part, shape in shapes.items()}

    def mixer(self, weights: Weights, layer: int) -> Attention:
        if layer in self.attention_layers:
            return super().mixer(weights, layer)
        own, kernels, heads, key_width = (
            weights / "linear_attn",
            weights.kernels,
            self.value_heads,
            self.key_width,
        )
        channels, inner, key_channels = self.channels, heads * self.value_width, self.key_heads * key_width
        project = own.linear(
            self.hidden, in_proj_qkv=channels, in_proj_z=inner, in_proj_b=heads, in_proj_a=heads
        )
        taps, step_bias = own.taps("conv1d", channels, self.taps), own.vector("dt_bias", heads)
        if "A" in own:
            rates = -own.vector("A", heads)
        else:  # In float64 first: the last bit of a float32 exponential differs between CPUs.
            rates = np.exp(own.vector("A_log", heads).astype(np.float64)).astype(np.float32)
        norm, output = (
            own.rms_norm("norm", self.value_width, self.eps),
            own.linear(inner, out_proj=self.hidden),
        )
        # With these weights, an RMS norm gives keys of length 1, and queries of length 1 / √width.
        key_scale, query_scale = (np.full(key_width, key_width**power, np.float32) for power in (-0.5, -1.0))
        eps = _UNIT_LENGTH_EPS / key_width

        def recall(x: Floats, batch: Batch) -> Floats:
            inputs, gate, strength, step = np.split(project(x), [channels, -2 * heads, -heads], axis=1)
            mixed = batch.recur(
                f"conv.{layer}", lambda rows, before: kernels.convolve(inputs[rows], before, taps, silu=True)
            )
            q, k, v = np.split(mixed, [key_channels, 2 * key_channels], axis=1)
            q = kernels.rms_norm(q.reshape(len(x), -1, key_width), query_scale, eps)
            k = kernels.rms_norm(k.reshape(len(x), -1, key_width), key_scale, eps)
            if self.has_tiled_heads and heads > self.key_heads:
                q, k = (np.tile(part, (heads // self.key_heads, 1)) for part in (q, k))
            v = v.reshape(len(x), heads, -1)
            decays, strengths = kernels.decay(step + step_bias, rates), kernels.sigmoid(strength)
            recalled = batch.recur(
                f"delta.{layer}",
                lambda rows, before: kernels.delta_rule(
                    q[rows], k[rows], v[rows], decays[rows], strengths[rows], before
                ),
            )
            return output(kernels.swiglu(gate, norm(recalled).reshape(len(x), -1)))

        return recall


class Qwen35Moe(Qwen35):
    aliases: ClassVar = {"shared_expert_intermediate_size": "intermediate_size"}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.routing = Routing(
            experts=config.size("num_experts", 256),
            per_token=config.size("num_experts_per_tok", 8),
            width=config.size("moe_intermediate_size", 512),
            normalised=True,
        )

    def mlp(self, weights: Weights, layer: int) -> Linear:
        routed = routed_mlp(weights, self.hidden, self.routing)
        shared = gated_mlp(weights / "shared_expert", self.hidden, self.intermediate)
        gate = weights.unquantised.linear(self.hidden, shared_expert_gate=1)
        return lambda x: routed(x) + weights.kernels.sigmoid(gate(x)) * shared(x)
