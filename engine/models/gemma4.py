"""Gemma 4: its last layers attend to the rows of earlier ones, and each layer has an embedding of its own."""

import re
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from sessionstore.engine.kernels.reference import NO_WINDOW, Floats, Linear, widen
from sessionstore.engine.models import experts
from sessionstore.engine.models.batch import Batch
from sessionstore.engine.models.decoder import Attention, Family, Layer, gated_mlp
from sessionstore.engine.models.rope import Rope, rope_of_kind
from sessionstore.engine.models.weights import Weights
from sessionstore.engine.sources.config import Config
from sessionstore.errors import ModelError
from sessionstore.store.geometry import Geometry, Plane

_FULL, _SLIDING = "full_attention", "sliding_attention"


class Heads(NamedTuple):
    """What differs between the two kinds of layer."""

    kv_heads: int
    width: int
    rope: Rope
    window: int
    has_own_values: bool
    """If not, the values are the keys before their norm."""


class Gemma4(Family):
    defaults: ClassVar = {
        "vocab_size": 262_144,
        "num_attention_heads": 8,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "rope_parameters": {
            _SLIDING: {"rope_theta": 10_000.0},
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
        },
    }
    layer_kinds = (_FULL, _SLIDING)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.choice("hidden_activation", "gelu_pytorch_tanh")
        config.choice("use_bidirectional_attention", None, "vision")
        config.choice("attention_bias", False)
        self.embedding_scale = self.hidden**0.5
        self.logit_cap = config.number("final_logit_softcapping", 0)
        full = {*self.full_attention_layers(lambda layer: layer % 6 == 5), self.layers - 1}
        self.kinds = [_FULL if layer in full else _SLIDING for layer in range(self.layers)]
        self.stateful_layers -= config.size("num_kv_shared_layers", 0, low=0, high=self.layers - 1)
        self.lenders = {kind: layer for layer, kind in enumerate(self.kinds[: self.stateful_layers])}
        """The last layer of each kind that makes rows."""
        if set(self.lenders) != set(self.kinds):
            raise ModelError(
                "in the config, num_kv_shared_layers leaves a kind of layer with no rows to share"
            )
        self.heads_of = {kind: self._heads(kind) for kind in self.lenders}
        self.rope = self.heads_of[_FULL].rope
        self.doubles_late_mlps = config.flag("use_double_wide_mlp", False)
        self.own_width = config.size("hidden_size_per_layer_input", 256, low=0)
        """Of each layer's own embedding."""
        self.own_vocabulary = config.size("vocab_size_per_layer_input", 262_144, low=0)
        if self.own_width and self.own_vocabulary < self.vocabulary:
            raise ModelError("in the config, vocab_size_per_layer_input must cover the vocabulary")
        self.routing = None
        if config.flag("enable_moe_block", False):
            self.routing = experts.Routing(
                experts=config.size("num_experts"),
                per_token=config.size("top_k_experts"),
                width=config.size("moe_intermediate_size"),
                normalised=True,
            )

    def _heads(self, kind: str) -> Heads:
        config, is_full = self.config, kind == _FULL
        shares = is_full and config.flag("attention_k_eq_v", False)
        usual = {
            "num_key_value_heads": config.size("num_key_value_heads", 4),
            "head_dim": config.size("head_dim", 256),
        }
        own = config.section(kind, usual | self._overrides(kind, shares))
        kv_heads, width = own.size("num_key_value_heads"), own.size("head_dim")
        if self.heads % kv_heads:
            raise ModelError(f"{self.heads} attention heads cannot share {kv_heads} key-value heads")
        window = NO_WINDOW if is_full else config.size("sliding_window", 512)
        return Heads(kv_heads, width, rope_of_kind(config, kind, width, 10_000.0), window, not shares)

    def _overrides(self, kind: str, shares_keys: bool) -> dict[str, object]:
        """Published configs have settings for the global layers, and newer ones list them layer by layer."""
        values = self.config.values
        if not isinstance(listed := values.get("per_layer_config"), dict):
            heads = values.get("num_global_key_value_heads") if shares_keys else None
            found = {"head_dim": values.get("global_head_dim", 512)} | (
                {"num_key_value_heads": heads} if heads else {}
            )
            return found if kind == _FULL else {}
        by_layer = {key.lstrip("0") or "0": value for key, value in listed.items()}
        first, *others = (by_layer.get(str(layer), {}) for layer, own in enumerate(self.kinds) if own == kind)
        is_known = isinstance(first, dict) and set(first) <= {"head_dim", "num_key_value_heads"}
        if not is_known or any(other != first for other in others):
            raise ModelError(
                f"in the config, per_layer_config may only give all {kind} layers the same heads"
            )
        return dict(first)

    def float_geometry(self, model: str, label: str) -> Geometry:
        planes = [
            Plane(f"{part}.{layer}", self.heads_of[kind][:2])
            for layer, kind in enumerate(self.kinds[: self.stateful_layers])
            for part in "kv"
        ]
        return Geometry(model, planes, label=label)

    def ignores(self, tensor: str) -> bool:
        unused = re.search(r"layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", tensor)
        return super().ignores(tensor) or bool(unused and int(unused[1]) >= self.stateful_layers)

    def attention(self, weights: Weights, layer: int) -> Attention:
        kernels, heads, makes_rows = weights.kernels, self.heads, layer < self.stateful_layers
        kv_heads, width, rope, window, has_own_values = self.heads_of[self.kinds[layer]]
        own = ("k_proj", "v_proj")[: makes_rows * (1 + has_own_values)]
        sizes = {"q_proj": heads * width} | dict.fromkeys(own, kv_heads * width)
        project = weights.linear(self.hidden, bias=False, always_used=True, **sizes)
        output = weights.linear(heads * width, o_proj=self.hidden)
        query_norm, ones = self.norm(weights, "q_norm", width), np.ones(width, np.float32)
        key_norm = self.norm(weights, "k_norm", width) if makes_rows else None
        keys, values = (f"{part}.{min(layer, self.lenders[self.kinds[layer]])}" for part in "kv")

        def attend(x: Floats, batch: Batch) -> Floats:
            qkv, angles = project(x).reshape(len(x), -1, width), batch.angles(rope)
            if key_norm:
                batch.keep(keys, kernels.rotate(key_norm(qkv[:, heads : heads + kv_heads]), *angles))
                batch.keep(values, kernels.rms_norm(qkv[:, -kv_heads:], ones, self.eps))
            queries = kernels.rotate(query_norm(qkv[:, :heads]), *angles)
            return output(batch.attend(queries, {keys: width}, values, 1.0, window).reshape(len(x), -1))

        return attend

    def all_layers(self, body: Weights) -> list[Layer]:
        return [
            layer._replace(finish=self._finish(body, index))
            for index, layer in enumerate(super().all_layers(body))
        ]

    def layer(self, weights: Weights, layer: int) -> Layer:
        before_attention, after_attention, before_mlp, after_mlp = (
            self.norm(weights, f"{name}_layernorm", self.hidden)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        width = self.intermediate * (2 if self.doubles_late_mlps and layer >= self.stateful_layers else 1)
        mlp = gated_mlp(weights / "mlp", self.hidden, width, activation=weights.kernels.geglu)
        plain = Layer(before_attention, self.mixer(weights, layer), before_mlp, mlp)
        if self.routing:
            plain = plain._replace(mlp_norm=lambda x: x, mlp=self._with_experts(weights, self.routing, plain))
        return plain.followed_by(after_attention, after_mlp)

    def _with_experts(self, weights: Weights, routing: experts.Routing, dense: Layer) -> Linear:
        """The router, the experts and the dense MLP each have a norm of their own."""
        kernels, hidden, router = weights.kernels, self.hidden, weights / "router"
        after_dense, after_experts, before_experts = (
            self.norm(weights, name, hidden)
            for name in (
                "post_feedforward_layernorm_1",
                "post_feedforward_layernorm_2",
                "pre_feedforward_layernorm_2",
            )
        )
        scale = router.vector("scale", hidden) * np.float32(hidden**-0.5)
        gains = router.vector("per_expert_scale", routing.experts)
        score = router.unquantised.linear(hidden, proj=routing.experts)
        mix = experts.mixture(weights / "experts", hidden, routing, kernels.geglu)

        def mlp(x: Floats) -> Floats:
            chosen, shares = experts.choose(
                routing, kernels.softmax(score(kernels.rms_norm(x, scale, self.eps)))
            )
            routed = mix(before_experts(x), (chosen, shares * gains[chosen]))
            return after_dense(dense.mlp(dense.mlp_norm(x))) + after_experts(routed)

        return mlp

    def _finish(self, body: Weights, layer: int) -> Callable[[Floats, Batch], Floats]:
        """The layer's own embedding is added through a gate, and then all is scaled."""
        weights, hidden, width = body / "layers" / layer, self.hidden, self.own_width
        gain = weights.vector("layer_scalar", 1)
        if not width:
            return lambda x, batch: x * gain
        own = slice(layer * width, (layer + 1) * width)
        table = body.tensor("embed_tokens_per_layer.weight", self.own_vocabulary, self.layers * width)
        projections = body.tensor("per_layer_model_projection.weight", self.layers * width, hidden)
        project = weights.precise.product("per_layer_model_projection", [projections[own]], always_used=True)
        projected_norm = self.norm(body, "per_layer_projection_norm", width)
        gate = weights.linear(hidden, per_layer_input_gate=width)
        output = weights.linear(width, per_layer_projection=hidden)
        output_norm = self.norm(weights, "post_per_layer_input_norm", hidden)

        def finish(x: Floats, batch: Batch) -> Floats:
            projected = projected_norm(project(batch.embedded) * np.float32(hidden**-0.5))
            if batch.own_embeddings is None:
                batch.own_embeddings = widen(table[batch.tokens]) * np.float32(width**0.5)
            embedded = (projected + batch.own_embeddings[:, own]) * np.float32(0.5**0.5)
            return (x + output_norm(output(body.kernels.geglu(gate(x), embedded)))) * gain

        return finish


class Gemma4Unified(Gemma4):
    """The text part of the models that have no encoders. Its layers have no embeddings of their own."""

    defaults: ClassVar = Gemma4.defaults | {
        "hidden_size_per_layer_input": 0,
        "sliding_window": 1024,
        "max_position_embeddings": 262_144,
    }
