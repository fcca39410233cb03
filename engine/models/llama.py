"""Llama: grouped-query attention with rotary positions. SmolLM2 and TinyLlama are of this family."""

import numpy as np

from sessionstore.engine.config import Config
from sessionstore.engine.errors import ModelError
from sessionstore.engine.kernels.reference import Floats, Linear
from sessionstore.engine.models.batch import Batch
from sessionstore.engine.models.decoder import Attention, Family
from sessionstore.engine.models.rope import Rope
from sessionstore.engine.models.weights import Weights
from sessionstore.geometry import Geometry


class Llama(Family):
    default_theta = 10_000.0
    default_head_dim: int | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        if self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads")
        self.head_dim = config.size("head_dim", self.default_head_dim or self.hidden // self.heads)
        self.qkv_bias = self.output_bias = config.flag("attention_bias", False)
        self.rope = Rope(config, self.head_dim, self.default_theta)

    def geometry(self, model: str, dtype: str, label: str) -> Geometry:
        return Geometry.gqa(
            model,
            layers=self.layers,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            dtype=dtype,
            label=label,
        )

    def head_norms(self, weights: Weights) -> tuple[Linear, Linear] | None:
        """For queries and keys, before RoPE."""
        return None

    def attention(self, weights: Weights, layer: int) -> Attention:
        kernels, heads, kv_heads, width = weights.kernels, self.heads, self.kv_heads, self.head_dim
        sizes = {"q_proj": heads * width, "k_proj": kv_heads * width, "v_proj": kv_heads * width}
        project = weights.linear(self.hidden, bias=self.qkv_bias, always_used=True, **sizes)
        output = weights.linear(heads * width, o_proj=self.hidden, bias=self.output_bias)
        norms = self.head_norms(weights)
        keys, values = f"k.{layer}", f"v.{layer}"

        def attend(x: Floats, batch: Batch) -> Floats:
            qkv = project(x).reshape(len(x), -1, width)  # (tokens, heads + 2 kv_heads, width)
            q, k, v = qkv[:, :heads], qkv[:, heads:-kv_heads], qkv[:, -kv_heads:]
            if norms:
                q, k = norms[0](q), norms[1](k)
            q = kernels.rotate(q, batch.cos, batch.sin)
            batch.keep(keys, kernels.rotate(k, batch.cos, batch.sin))
            batch.keep(values, v)
            mixed = [
                kernels.attend(q[rows], [chunk.state[keys]], chunk.state[values], chunk.start, width**-0.5)
                for chunk, rows in batch.chunks
            ]
            return output(np.concatenate(mixed).reshape(len(x), -1))

        return attend
