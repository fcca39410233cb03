"""Llama: grouped-query attention with rotary positions. SmolLM2 and TinyLlama are of this family."""

from sessionstore.engine.kernels.reference import NO_WINDOW, Floats, Linear
from sessionstore.engine.models.batch import Batch
from sessionstore.engine.models.decoder import Attention, Family
from sessionstore.engine.models.rope import Rope
from sessionstore.engine.models.weights import Weights
from sessionstore.engine.sources.config import Config
from sessionstore.errors import ModelError
from sessionstore.store.geometry import Geometry, Plane


class Llama(Family):
    default_theta = 10_000.0
    default_head_dim: int | None = None
    output_name = "o_proj"
    head_norm_names: tuple[str, ...] = ()
    """Of the norms of queries and keys, which come before RoPE."""
    has_output_gate = False
    """Whether each head's query is followed by a gate for its output."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        if self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads")
        self.head_dim = config.size("head_dim", self.default_head_dim or self.hidden // self.heads)
        self.qkv_bias = self.output_bias = config.flag("attention_bias", False)
        self.adjacent_pairs = config.marks("adjacent_rope_pairs")
        self.scale = self.head_dim**-0.5
        self.rope = self.read_rope(config)
        self.attention_layers = list(range(self.layers))
        """Those that keep keys and values."""

    def read_rope(self, config: Config) -> Rope:
        return Rope(config, self.head_dim, self.default_theta)

    def float_geometry(self, model: str, label: str) -> Geometry:
        shape = self.kv_heads, self.head_dim
        planes = [Plane(f"{part}.{layer}", shape) for layer in self.attention_layers for part in "kv"]
        return Geometry(model, planes, label=label, checkpointed=bool(self.recurrent_shapes))

    def head_norms(self, weights: Weights) -> list[Linear]:
        return [self.norm(weights, name, self.head_dim) for name in self.head_norm_names]

    def placed_queries(self, queries: Floats, batch: Batch) -> Floats:
        """What their positions do to them besides RoPE."""
        return queries

    def head_gate(self, weights: Weights) -> Linear | None:
        """From the layer's input, one gate for each head's output."""
        return None

    def rope_and_window(self, layer: int) -> tuple[Rope | None, int]:
        """A window's rows are all kept, so that its state can be resumed at any token."""
        return self.rope, NO_WINDOW

    def attention(self, weights: Weights, layer: int) -> Attention:
        kernels, heads, kv_heads, width = weights.kernels, self.heads, self.kv_heads, self.head_dim
        stride = 2 if self.has_output_gate else 1
        sizes = {"q_proj": stride * heads * width, "k_proj": kv_heads * width, "v_proj": kv_heads * width}
        project = weights.linear(self.hidden, bias=self.qkv_bias, always_used=True, **sizes)
        output = weights.linear(
            heads * width, bias=self.output_bias, always_used=True, **{self.output_name: self.hidden}
        )
        norms, (rope, window) = self.head_norms(weights), self.rope_and_window(layer)
        head_gate = self.head_gate(weights)
        keys, values = f"k.{layer}", f"v.{layer}"

        def attend(x: Floats, batch: Batch) -> Floats:
            qkv = project(x).reshape(len(x), -1, width)  # (tokens, stride × heads + 2 kv_heads, width)
            q, k, v = (
                qkv[:, : stride * heads : stride],
                qkv[:, stride * heads : -kv_heads],
                qkv[:, -kv_heads:],
            )
            if norms:
                q, k = norms[0](q), norms[1](k)
            if rope:
                q, k = (kernels.rotate(part, *batch.angles(rope), self.adjacent_pairs) for part in (q, k))
            else:
                q = q.copy()  # The kernels take contiguous queries.
            batch.keep(keys, k)
            batch.keep(values, v)
            mixed = batch.attend(self.placed_queries(q, batch), {keys: width}, values, self.scale, window)
            if head_gate:
                mixed *= kernels.sigmoid(head_gate(x))[..., None]
            mixed = mixed.reshape(len(x), -1)
            if self.has_output_gate:
                mixed *= kernels.sigmoid(qkv[:, 1 : 2 * heads : 2].copy().reshape(len(x), -1))
            return output(mixed)

        return attend
