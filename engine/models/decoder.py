"""The decoder that every family shares: embeddings, pre-norm layers of attention and an MLP, and a head."""

import abc
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sessionstore.engine.config import Config
from sessionstore.engine.errors import ModelError
from sessionstore.engine.kernels.reference import Floats, Linear, widen
from sessionstore.engine.models.batch import Batch, Chunk
from sessionstore.engine.models.rope import Rope
from sessionstore.engine.models.weights import Weights
from sessionstore.geometry import MAX_PLANES, Geometry

Attention = Callable[[Floats, Batch], Floats]


class Family(abc.ABC):
    """An architecture. Making one reads and checks the whole config, and no weights."""

    body = "model"
    """The prefix of the decoder's tensors."""
    default_eps = 1e-6
    media_tokens: frozenset[object] = frozenset()
    """Ids that stand for an image or a video."""
    rope: Rope

    def __init__(self, config: Config) -> None:
        self.config = config
        self.layers = config.size("num_hidden_layers", high=MAX_PLANES // 3)
        self.hidden = config.size("hidden_size")
        self.heads = config.size("num_attention_heads")
        self.vocabulary = config.size("vocab_size")
        self.intermediate = config.size("intermediate_size")
        self.eps = config.number("rms_norm_eps", self.default_eps)
        self.tied = config.flag("tie_word_embeddings", False)
        self.mlp_bias = config.flag("mlp_bias", False)
        config.choice("hidden_act", "silu")
        # The context changes no state, so it is kept out of the identity.
        self._context = Config(config.values).size("max_position_embeddings", 2048)

    @property
    def context(self) -> int:
        return max(self._context, self.rope.longest_context)

    @property
    def expanded_values(self) -> int | None:
        """For latent attention: the values that one layer's full keys and values would take."""
        return None

    @abc.abstractmethod
    def geometry(self, model: str, dtype: str, label: str) -> Geometry: ...

    @abc.abstractmethod
    def attention(self, weights: Weights, layer: int) -> Attention: ...

    def mlp(self, weights: Weights, layer: int) -> Linear:
        return gated_mlp(weights, self.hidden, self.intermediate, bias=self.mlp_bias)

    def ignores(self, tensor: str) -> bool:
        """Whether a tensor that nothing read has no bearing on the text."""
        return tensor.endswith("rotary_emb.inv_freq")


def gated_mlp(
    weights: Weights, hidden: int, width: int, *, bias: bool = False, always_used: bool = True
) -> Linear:
    gate_and_up = weights.linear(hidden, gate_proj=width, up_proj=width, bias=bias, always_used=always_used)
    down = weights.linear(width, down_proj=hidden, bias=bias, always_used=always_used)
    return lambda x: down(weights.kernels.swiglu(gate_and_up(x)))


class _Layer(NamedTuple):
    attention_norm: Linear
    attention: Attention
    mlp_norm: Linear
    mlp: Linear


class Decoder:
    def __init__(self, family: Family, weights: Weights) -> None:
        self.family = family
        body, hidden, eps = weights / family.body, family.hidden, family.eps
        self._embeddings = body.tensor("embed_tokens.weight", family.vocabulary, hidden)
        self._layers = []
        for index in range(family.layers):
            layer = body / "layers" / index
            self._layers.append(
                _Layer(
                    layer.rms_norm("input_layernorm", hidden, eps),
                    family.attention(layer / "self_attn", index),
                    layer.rms_norm("post_attention_layernorm", hidden, eps),
                    family.mlp(layer / "mlp", index),
                )
            )
        self._norm = body.rms_norm("norm", hidden, eps)
        if family.tied and "lm_head.weight" not in weights:
            self._head = body.linear(hidden, embed_tokens=family.vocabulary)
        else:
            self._head = weights.linear(hidden, lm_head=family.vocabulary)
        if unread := sorted(name for name in weights.checkpoint.unread if not family.ignores(name)):
            raise ModelError(
                f"the checkpoint has tensor {unread[0]}, which its config.json does not account for"
            )

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """Add the chunks' rows to their states. Returns a row of logits for each chunk that wants one."""
        edges = list(itertools.accumulate((len(chunk.tokens) for chunk in chunks), initial=0))
        cos, sin = np.concatenate(
            [self.family.rope.table(chunk.start, chunk.stop) for chunk in chunks], axis=1
        )
        placed = [(chunk, slice(*edges[at : at + 2])) for at, chunk in enumerate(chunks)]
        batch = Batch(placed, cos, sin, chosen=[None] * len(chunks))
        x = widen(self._embeddings[[token for chunk in chunks for token in chunk.tokens]])
        wanted = [rows.stop - 1 for chunk, rows in batch.chunks if chunk.wants_logits]
        for layer in self._layers:
            x += layer.attention(layer.attention_norm(x), batch)
            if layer is self._layers[-1]:
                # The state is complete by now, and the rest serves only the logits.
                if not wanted:
                    return np.empty((0, self.family.vocabulary), np.float32)
                x = x[wanted]
            x += layer.mlp(layer.mlp_norm(x))
        return self._head(self._norm(x))
