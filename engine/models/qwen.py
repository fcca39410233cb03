"""Qwen: Llama with biases (2) or per-head norms (3), with routed experts (MoE), or inside a vision model (VL)."""

from sessionstore.engine.kernels.reference import Linear
from sessionstore.engine.models.experts import Routing, routed_mlp
from sessionstore.engine.models.llama import Llama
from sessionstore.engine.models.weights import Weights
from sessionstore.engine.sources.config import Config
from sessionstore.errors import ModelError


class Qwen2(Llama):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.qkv_bias, self.output_bias = True, False
        if config.values.get("dual_chunk_attention_config"):
            raise ModelError(
                "dual chunk attention is not supported; remove it from config.json to run without"
            )


class Qwen3(Llama):
    default_head_dim: int | None = 128
    head_norm_names = ("q_norm", "k_norm")


class Qwen3Moe(Qwen3):
    default_head_dim = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.routing = Routing(
            experts=config.size("num_experts", config.values.get("num_local_experts", 128)),
            per_token=config.size("num_experts_per_tok", 8),
            width=config.size("moe_intermediate_size", 768),
            normalised=config.flag("norm_topk_prob", False),
        )
        self.sparse_step = config.size("decoder_sparse_step", 1)
        self.dense_layers = config.sequence("mlp_only_layers", [])

    def mlp(self, weights: Weights, layer: int) -> Linear:
        if layer in self.dense_layers or (layer + 1) % self.sparse_step:
            return super().mlp(weights, layer)
        return routed_mlp(weights, self.hidden, self.routing)


class Qwen3VL(Qwen3):
    """For text, the three axes of its RoPE all hold the position, which makes it plain RoPE."""

    default_theta = 500_000.0
