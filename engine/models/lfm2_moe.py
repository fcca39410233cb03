"""LFM2 with a mixture of experts in all but its first layers."""

from sessionstore.engine.kernels.reference import Linear
from sessionstore.engine.models.experts import Routing, routed_mlp
from sessionstore.engine.models.lfm2 import Lfm2
from sessionstore.engine.models.weights import Weights
from sessionstore.engine.sources.config import Config


class Lfm2Moe(Lfm2):
    adjusts_mlp_width = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.dense_layers = config.size("num_dense_layers", 2, low=0)
        self.routing = Routing(
            experts=config.size("num_experts", 32),
            per_token=config.size("num_experts_per_tok", 4),
            width=config.size("moe_intermediate_size", 1792),
            normalised=config.flag("norm_topk_prob", True),
            sigmoid=True,
            bias_name="expert_bias" if config.flag("use_expert_bias", True) else None,
            scale=config.number("routed_scaling_factor", 1),
            epsilon=1e-6,
        )

    def mlp(self, weights: Weights, layer: int) -> Linear:
        if layer < self.dense_layers:
            return super().mlp(weights, layer)
        return routed_mlp(weights, self.hidden, self.routing, self.mlp_names)
