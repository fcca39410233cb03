"""DeepSeek V2 and V3: multi-head latent attention, and experts that are routed in groups or shared.

Keys and values are never expanded. The key half of `kv_b_proj` is applied to the queries and its value
half to the result, so attention runs on the stored latent itself.
"""

from collections.abc import Callable

import numpy as np

from sessionstore.engine.kernels import blocks
from sessionstore.engine.kernels.reference import Floats, Linear, Stored, widen
from sessionstore.engine.models.batch import Batch
from sessionstore.engine.models.decoder import Attention, Family, gated_mlp
from sessionstore.engine.models.experts import Routing, routed_mlp
from sessionstore.engine.models.rope import Rope
from sessionstore.engine.models.weights import Weights
from sessionstore.engine.sources.config import Config
from sessionstore.store.geometry import Geometry

Indexer = Callable[[Floats, Floats, Batch], None]
"""Gets a layer's input and its queries' low rank, and sets `batch.chosen`."""


class DeepseekV3(Family):
    latent_eps = 1e-6  # DeepSeek's own code ignores rms_norm_eps for the norms of the latents.
    default_dense_layers = 3
    default_groups = (8, 4)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.q_lora = config.size("q_lora_rank", 0, low=0)
        self.kv_lora = config.size("kv_lora_rank")
        self.qk_nope = config.size("qk_nope_head_dim")
        self.qk_rope = config.size("qk_rope_head_dim")
        self.value_width = config.size("v_head_dim")
        self.attention_bias = config.flag("attention_bias", False)
        self.adjacent_pairs = config.flag("rope_interleave", True)
        self.rope = Rope(config, self.qk_rope, 10_000.0)
        gain = self.rope.yarn_gain(self.rope.settings.number("mscale_all_dim", 0))
        self.scale = (self.qk_nope + self.qk_rope) ** -0.5 * gain**2
        config.choice("moe_layer_freq", 1)
        self.dense_layers = config.size("first_k_dense_replace", self.default_dense_layers, low=0)
        self.shared_experts = config.size("n_shared_experts", 0, low=0)
        self.routing = self._routing(config)

    def _routing(self, config: Config) -> Routing:
        config.choice("scoring_func", "sigmoid")
        config.choice("topk_method", "noaux_tc")
        return Routing(
            experts=config.size("n_routed_experts"),
            per_token=config.size("num_experts_per_tok"),
            width=config.size("moe_intermediate_size"),
            normalised=config.flag("norm_topk_prob", True),
            sigmoid=True,
            groups=config.size("n_group", self.default_groups[0]),
            groups_per_token=config.size("topk_group", self.default_groups[1]),
            scale=config.number("routed_scaling_factor", 2.5),
        )

    @property
    def expanded_values(self) -> int:
        return self.heads * (self.qk_nope + self.qk_rope + self.value_width)

    def float_geometry(self, model: str, label: str) -> Geometry:
        return Geometry.mla(
            model, layers=self.layers, kv_lora=self.kv_lora, qk_rope=self.qk_rope, label=label
        )

    def is_dense(self, layer: int) -> bool:
        return layer < self.dense_layers

    def mlp(self, weights: Weights, layer: int) -> Linear:
        if self.is_dense(layer):
            return super().mlp(weights, layer)
        routed = routed_mlp(weights, self.hidden, self.routing)
        if not self.shared_experts:
            return routed
        shared = gated_mlp(
            weights / "shared_experts",
            self.hidden,
            self.routing.width * self.shared_experts,
            bias=self.mlp_bias,
        )
        return lambda x: routed(x) + shared(x)

    def ignores(self, tensor: str) -> bool:
        """Layers past the last only draft further tokens."""
        drafts = range(
            self.layers, self.layers + Config(self.config.values).size("num_nextn_predict_layers", 0, low=0)
        )
        return any(tensor.startswith(f"model.layers.{layer}.") for layer in drafts) or super().ignores(tensor)

    def indexer(self, weights: Weights, layer: int) -> Indexer | None:
        return None

    def rotated(self, weights: Weights, x: Floats, batch: Batch) -> Floats:
        """x: (tokens, heads, qk_rope). Whichever way its pairs come, they leave half-split."""
        return weights.kernels.rotate(x, *batch.angles(self.rope), self.adjacent_pairs)

    def attention(self, weights: Weights, layer: int) -> Attention:
        heads, nope, lora, bias = self.heads, self.qk_nope, self.kv_lora, self.attention_bias
        low_rank, queries = self._queries(weights)
        compress = weights.linear(self.hidden, kv_a_proj_with_mqa=lora + self.qk_rope, bias=bias)
        latent_norm = weights.rms_norm("kv_a_layernorm", lora, self.latent_eps)
        key_half, value_half = self._expansions(weights)
        into_latent = weights.precise.head_linear("kv_b_proj.keys", key_half)
        out_of_latent = weights.precise.head_linear("kv_b_proj.values", value_half)
        output = weights.linear(heads * self.value_width, o_proj=self.hidden, bias=bias)
        indexer = self.indexer(weights, layer)
        latent, rope = f"latent.{layer}", f"rope.{layer}"

        def attend(x: Floats, batch: Batch) -> Floats:
            compressed = compress(x)  # (tokens, kv_lora + qk_rope)
            batch.keep(latent, latent_norm(compressed[:, :lora]))
            batch.keep(rope, self.rotated(weights, compressed[:, None, lora:], batch)[:, 0])
            q_low = low_rank(x)
            q = queries(q_low).reshape(len(x), heads, -1)  # (tokens, heads, qk_nope + qk_rope)
            q = np.concatenate(
                [into_latent(q[..., :nope]), self.rotated(weights, q[..., nope:], batch)], axis=-1
            )
            if indexer:
                indexer(x, q_low, batch)
            # All query heads share the latent as their one head.
            mixed = batch.attend(q, {latent: lora, rope: self.qk_rope}, latent, self.scale)
            return output(out_of_latent(mixed).reshape(len(x), -1))

        return attend

    def _expansions(self, weights: Weights) -> tuple[Stored, Stored]:
        """For each head, the matrices into the latent and out of it. Newer GGUF files have them ready."""
        heads, nope, width, lora = self.heads, self.qk_nope, self.value_width, self.kv_lora
        if "k_b_proj.weight" in weights:
            return weights.tensor("k_b_proj.weight", heads, lora, nope), weights.tensor(
                "v_b_proj.weight", heads, width, lora
            )
        both = weights.tensor("kv_b_proj.weight", heads * (nope + width), lora).reshape(
            heads, nope + width, -1
        )
        # Blocks run along the latent, so they cannot be transposed.
        keys = widen(both[:, :nope]) if blocks.are_blocks(both) else both[:, :nope]
        return keys.transpose(0, 2, 1), both[:, nope:]

    def _queries(self, weights: Weights) -> tuple[Linear, Linear]:
        """Down to the low rank, if there is one, and up from it."""
        width = self.heads * (self.qk_nope + self.qk_rope)
        if not self.q_lora:
            return lambda x: x, weights.linear(self.hidden, q_proj=width)
        down = weights.linear(self.hidden, q_a_proj=self.q_lora, bias=self.attention_bias)
        norm = weights.rms_norm("q_a_layernorm", self.q_lora, self.latent_eps)
        return lambda x: norm(down(x)), weights.linear(self.q_lora, q_b_proj=width)


class DeepseekV2(DeepseekV3):
    default_dense_layers = 0

    def _routing(self, config: Config) -> Routing:
        config.choice("scoring_func", "softmax")
        in_groups = config.choice("topk_method", "greedy", "group_limited_greedy") != "greedy"
        return Routing(
            experts=config.size("n_routed_experts"),
            per_token=config.size("num_experts_per_tok"),
            width=config.size("moe_intermediate_size"),
            normalised=config.choice("norm_topk_prob", False),  # Implementations disagree on what true means.
            groups=config.size("n_group") if in_groups else 1,
            groups_per_token=config.size("topk_group") if in_groups else 1,
            scale=config.number("routed_scaling_factor", 1),
        )
