"""The decoder that every family shares: embeddings, pre-norm layers of attention and an MLP, and a head."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sessionstore.engine.kernels.reference import Floats, Linear, widen
from sessionstore.engine.models.batch import Batch, Chunk
from sessionstore.engine.models.rope import Rope
from sessionstore.engine.models.state import kept_as
from sessionstore.engine.models.weights import Weights
from sessionstore.engine.sources.config import Config
from sessionstore.errors import ModelError
from sessionstore.store.geometry import MAX_PLANES, Geometry, Shapes

Attention = Callable[[Floats, Batch], Floats]
"""Whatever mixes tokens in a layer, which may be a convolution or a recurrence too."""
Activation = Callable[[Floats, Floats], Floats]
"""Of a gate, and the values that it lets through."""

# Where the files keep a decoder and its head, alone or inside a multimodal model.
_BODIES = {"model": "", "model.language_model": "", "language_model.model": "language_model."}
_NOT_FOR_TEXT = (
    "visual.",
    "vision_tower.",
    "vision_embedder.",
    "audio_tower.",
    "embed_vision.",
    "embed_audio.",
    "multi_modal_projector.",
    "mtp.",
)
_MEDIA_TOKENS = ("image_token_id", "image_token_index", "video_token_id", "audio_token_id")
MLP_NAMES = ("gate_proj", "up_proj", "down_proj")


class Layer(NamedTuple):
    attention_norm: Linear
    attention: Attention
    mlp_norm: Linear
    mlp: Linear
    finish: Attention | None = None
    """What it does last to the sum of its input and its blocks."""

    def followed_by(self, after_attention: Linear, after_mlp: Linear) -> "Layer":
        return self._replace(
            attention=lambda x, batch: after_attention(self.attention(x, batch)),
            mlp=lambda x: after_mlp(self.mlp(x)),
        )


class Family(abc.ABC):
    """An architecture. Making one reads and checks the whole config, and no weights."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """The settings that the family's configs may leave out."""
    aliases: ClassVar[Mapping[str, str]] = {}
    """The usual name of each setting that the family spells in its own way."""
    layer_kinds: tuple[str, ...] = ("full_attention", "deepseek_sparse_attention", "indexed_attention")
    """What `layer_types` may list."""
    default_eps = 1e-6
    norm_offset = 0.0
    """It is 1 where a norm's weights are stored as their difference from 1."""
    final_norm = "norm"
    embedding_scale = 1.0
    logit_cap = 0.0
    """If it is set, logits are squeezed between it and its negative."""
    rope: Rope

    def __init__(self, config: Config) -> None:
        self.config = config
        self.layers = config.size("num_hidden_layers", high=MAX_PLANES // 3)
        self.stateful_layers = self.layers
        """Those after them keep no state, so they run only for tokens whose logits are wanted."""
        self.hidden = config.size("hidden_size")
        self.heads = config.size("num_attention_heads")
        self.vocabulary = config.size("vocab_size")
        self.intermediate = config.size("intermediate_size")
        self.eps = config.number("rms_norm_eps", self.default_eps)
        self.tied = config.flag("tie_word_embeddings", False)
        self.mlp_bias = config.flag("mlp_bias", False)
        if config.marks("whole_norm_weights"):
            self.norm_offset = 0.0
        config.choice("hidden_act", "silu")
        self.media_tokens = frozenset(config.values.get(key) for key in _MEDIA_TOKENS)
        """Ids that stand for an image, a video or a sound."""
        # The context changes no state, so it is kept out of the identity.
        self._context = Config(config.values).size("max_position_embeddings", 2048)

    @property
    def context(self) -> int:
        return max(self._context, self.rope.longest_context)

    @property
    def expanded_values(self) -> int | None:
        """For latent attention: the values that one layer's full keys and values would take."""
        return None

    @property
    def recurrent_shapes(self) -> Shapes:
        """The arrays of a checkpoint. A family without recurrent layers has none."""
        return {}

    @abc.abstractmethod
    def float_geometry(self, model: str, label: str) -> Geometry: ...

    def geometry(self, model: str, kv_type: str, label: str) -> Geometry:
        return kept_as(kv_type, self.float_geometry(model, label))

    @abc.abstractmethod
    def attention(self, weights: Weights, layer: int) -> Attention: ...

    def all_layers(self, body: Weights) -> list[Layer]:
        return [self.layer(body / "layers" / index, index) for index in range(self.layers)]

    def layer(self, weights: Weights, layer: int) -> Layer:
        return Layer(
            self.norm(weights, "input_layernorm", self.hidden),
            self.mixer(weights, layer),
            self.norm(weights, "post_attention_layernorm", self.hidden),
            self.mlp(weights / "mlp", layer),
        )

    def mixer(self, weights: Weights, layer: int) -> Attention:
        """A family with several kinds of layer chooses among them here."""
        return self.attention(weights / "self_attn", layer)

    def mlp(self, weights: Weights, layer: int) -> Linear:
        return gated_mlp(weights, self.hidden, self.intermediate, bias=self.mlp_bias)

    def norm(self, weights: Weights, name: str, size: int) -> Linear:
        return weights.rms_norm(name, size, self.eps, offset=self.norm_offset)

    def by_layer(self, key: str, kinds: tuple[str, ...]) -> list[str]:
        """A setting that names one of these kinds for each layer. It is empty if the config lacks it."""
        listed = self.config.sequence(key, [])
        if listed and (len(listed) != self.layers or not all(kind in kinds for kind in listed)):
            raise ModelError(f"in the config, {key} must give one of {', '.join(kinds)} for each layer")
        return listed

    def full_attention_layers(self, usual: Callable[[int], bool]) -> list[int]:
        """Those that `layer_types` names, or else those for which `usual` holds."""
        if listed := self.by_layer("layer_types", self.layer_kinds):
            return [layer for layer, kind in enumerate(listed) if kind == "full_attention"]
        return list(filter(usual, range(self.layers)))

    def ignores(self, tensor: str) -> bool:
        """Whether a tensor that nothing read has no bearing on the text."""
        return tensor.endswith("rotary_emb.inv_freq") or tensor.removeprefix("model.").startswith(
            _NOT_FOR_TEXT
        )


def gated(gate_and_up: Linear, activation: Activation, down: Linear) -> Linear:
    def mlp(x: Floats) -> Floats:
        both = gate_and_up(x)
        width = both.shape[1] // 2
        return down(activation(both[:, :width], both[:, width:]))

    return mlp


def gated_mlp(
    weights: Weights,
    hidden: int,
    width: int,
    names: tuple[str, str, str] = MLP_NAMES,
    *,
    activation: Activation | None = None,
    bias: bool = False,
    always_used: bool = True,
) -> Linear:
    """The activation is SwiGLU unless another is given."""
    gate_and_up = weights.linear(
        hidden, bias=bias, always_used=always_used, **dict.fromkeys(names[:2], width)
    )
    down = weights.linear(width, bias=bias, always_used=always_used, **{names[2]: hidden})
    return gated(gate_and_up, activation or weights.kernels.swiglu, down)


class Decoder:
    def __init__(self, family: Family, weights: Weights) -> None:
        self.family, self._kernels, self._recurrent_shapes = family, weights.kernels, family.recurrent_shapes
        prefix = next((name for name in _BODIES if f"{name}.embed_tokens.weight" in weights), "model")
        body, head, hidden = weights / prefix, replace(weights, prefix=_BODIES[prefix]), family.hidden
        self._embeddings = body.tensor("embed_tokens.weight", family.vocabulary, hidden)
        self._layers = family.all_layers(body)
        self._norm = family.norm(body, family.final_norm, hidden)
        if family.tied and "lm_head.weight" not in head:
            self._head = body.precise.linear(hidden, embed_tokens=family.vocabulary)
        else:
            self._head = head.precise.linear(hidden, lm_head=family.vocabulary)
        if unread := sorted(name for name in weights.source.unread if not family.ignores(name)):
            raise ModelError(f"the model has tensor {unread[0]}, which its config does not account for")

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """Add the chunks' rows to their states. Returns the rows of logits that they want, in order."""
        family, tokens = self.family, [token for chunk in chunks for token in chunk.tokens]
        embedded = widen(self._embeddings[tokens]) * np.float32(family.embedding_scale)
        batch, x = Batch(chunks, embedded, self._kernels, self._recurrent_shapes), embedded.copy()
        for done, layer in enumerate(self._layers, start=1):
            x += layer.attention(layer.attention_norm(x), batch)
            if done == family.stateful_layers and len(wanted := batch.rows_with_logits) < len(x):
                # The state is complete by now, and the rest serves only the logits.
                if not wanted:
                    return np.empty((0, family.vocabulary), np.float32)
                x, batch = x[wanted], batch.for_logits()
            x += layer.mlp(layer.mlp_norm(x))
            if layer.finish:
                x = layer.finish(x, batch)
        logits = self._head(self._norm(x))
        if cap := np.float32(family.logit_cap):
            # This is cap × tanh(logits / cap). NumPy's tanh differs between CPUs.
            return (2 * self._kernels.sigmoid(logits * (2 / cap)) - 1) * cap
        return logits
