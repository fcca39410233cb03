"""LFM2: most layers mix tokens with a short gated convolution, and the others with attention."""

from typing import ClassVar

import numpy as np

from sessionstore.engine.kernels.reference import Floats, Linear
from sessionstore.engine.models.batch import Batch
from sessionstore.engine.models.decoder import Attention, Layer, gated_mlp
from sessionstore.engine.models.llama import Llama
from sessionstore.engine.models.weights import Weights
from sessionstore.engine.sources.config import Config
from sessionstore.store.geometry import Shapes


class Lfm2(Llama):
    defaults: ClassVar = {"tie_word_embeddings": True, "max_position_embeddings": 128_000}
    aliases: ClassVar = {
        "norm_eps": "rms_norm_eps",
        "block_ff_dim": "intermediate_size",
        "tie_embedding": "tie_word_embeddings",
    }
    layer_kinds: tuple[str, ...] = ("full_attention", "conv")
    default_eps = 1e-5
    default_theta = 1_000_000.0
    final_norm = "embedding_norm"
    output_name = "out_proj"
    head_norm_names = ("q_layernorm", "k_layernorm")
    mlp_names = ("w1", "w3", "w2")
    adjusts_mlp_width = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.taps = config.size("conv_L_cache", 3, low=2, high=256)
        self.conv_bias = config.flag("conv_bias", False)
        listed = config.sequence("full_attn_idxs", self.attention_layers)
        self.attention_layers = self.full_attention_layers(lambda layer: layer in listed)
        if self.adjusts_mlp_width and config.flag("block_auto_adjust_ff_dim", True):
            width = int(config.number("block_ffn_dim_multiplier", 1) * (2 * self.intermediate // 3))
            self.intermediate = width + -width % config.size("block_multiple_of", 256)

    @property
    def recurrent_shapes(self) -> Shapes:
        others = (layer for layer in range(self.layers) if layer not in self.attention_layers)
        return {f"conv.{layer}": ("float32", (self.taps - 1, self.hidden)) for layer in others}

    def layer(self, weights: Weights, layer: int) -> Layer:
        return Layer(
            self.norm(weights, "operator_norm", self.hidden),
            self.mixer(weights, layer),
            self.norm(weights, "ffn_norm", self.hidden),
            self.mlp(weights / "feed_forward", layer),
        )

    def mlp(self, weights: Weights, layer: int) -> Linear:
        return gated_mlp(weights, self.hidden, self.intermediate, self.mlp_names)

    def mixer(self, weights: Weights, layer: int) -> Attention:
        if layer in self.attention_layers:
            return super().mixer(weights, layer)
        own, kernels, hidden = weights / "conv", weights.kernels, self.hidden
        project = own.linear(hidden, in_proj=3 * hidden, bias=self.conv_bias)
        taps = own.taps("conv", hidden, self.taps)
        bias = own.vector("conv.bias", hidden) if self.conv_bias else np.float32(0)
        output = own.linear(hidden, out_proj=hidden, bias=self.conv_bias)

        def convolve(x: Floats, batch: Batch) -> Floats:
            input_gate, output_gate, values = np.split(project(x), 3, axis=1)
            inputs = input_gate * values
            mixed = batch.recur(
                f"conv.{layer}", lambda rows, before: kernels.convolve(inputs[rows], before, taps, silu=False)
            )
            return output(output_gate * (mixed + bias))

        return convolve
