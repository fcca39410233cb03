"""Every kernel in plain NumPy: the readable definition, and the fallback.

BLAS picks its order of summation by shape, so a row's last bits here depend on the rows beside it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sessionstore.engine.kernels import blocks, quantisation
from sessionstore.engine.kernels.layout import GELU_CUBIC, GELU_LINEAR, PANEL
from sessionstore.engine.kernels.quantisation import Quantised

Floats: TypeAlias = NDArray[np.float32]
Stored: TypeAlias = NDArray[Any]
"""Weights or state, in the type that they are kept in.

uint16 stands for bfloat16: importing ml_dtypes can take a second. Records are the blocks of `blocks.py`.
"""
Rows: TypeAlias = Stored | Quantised
"""State, by position."""
Positions: TypeAlias = NDArray[np.intp]
Linear: TypeAlias = Callable[[Floats], Floats]

NO_WINDOW = 2**31

_WIDENED_VALUES = 2**18  # Weights are widened in blocks that fit a core's cache.


def widen(values: Stored) -> Floats:
    if values.dtype == np.uint16:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return blocks.values(values) if blocks.are_blocks(values) else values.astype(np.float32, copy=False)


def first_rows(rows: Rows, stop: int) -> Floats:
    return rows.values(stop) if isinstance(rows, Quantised) else widen(rows[:stop])


def top_k(scores: NDArray[np.floating], count: int) -> Positions:
    """Where each row's highest scores are, in ascending order. Of equal scores, the first wins."""
    return np.sort(np.argsort(-scores, axis=-1, kind="stable")[..., :count], axis=-1)


class Kernels:
    version = "numpy-1"
    """Part of a model's identity: it changes whenever any sum would."""
    are_batch_invariant = False
    """Whether a row's bits are the same whatever rows are beside it."""

    def for_another_model(self) -> "Kernels":
        """They run on the same threads, so the two models must take turns."""
        return self

    def linear(
        self, name: str, matrices: Sequence[Stored], *, bits: int | None = None, always_used: bool = True
    ) -> Linear:
        """x @ matrix.T for each (outputs, inputs) matrix, side by side.

        With `bits`, the weights are quantised to that many, and each row of x to 8. So is x for weights that come
        quantised, which must all have one type.
        """
        step = max(64, _WIDENED_VALUES // blocks.width_of(matrices[0]))
        pieces = [
            matrix[first : first + step] for matrix in matrices for first in range(0, len(matrix), step)
        ]

        def plain(x: Floats) -> Floats:
            return np.concatenate([x @ widen(piece).T for piece in pieces], axis=1)

        if blocks.are_blocks(matrices[0]):
            return lambda x: plain(quantisation.quantise(x, np.float32, transformed=False).values())
        if not bits:
            return plain
        weights = functools.cache(
            lambda: [quantisation.quantise_weights(widen(piece), bits) for piece in pieces]
        )

        def product(x: Floats) -> Floats:
            inputs = quantisation.quantise(x, np.float32).values()
            return np.concatenate([inputs @ piece.values().T for piece in weights()], axis=1)

        return product

    def quantised_product(self, x: Floats, weights: Stored, bits: int | None = None) -> Floats:
        """With weights that are used once, and so are not packed. Their outputs fill whole panels."""
        return self.linear("", [weights], bits=bits)(x)

    def head_linear(self, name: str, matrices: Stored, *, bits: int | None = None) -> Linear:
        """x (tokens, heads, inputs), with a matrix for each head: (heads, outputs, inputs)."""
        products = [self.linear(name, [matrix], bits=bits) for matrix in matrices]
        return lambda x: np.stack([product(x[:, head]) for head, product in enumerate(products)], axis=1)

    def hadamard(self, x: Floats) -> Floats:
        return quantisation.hadamard(x)

    def to_float16(self, x: Floats) -> Stored:
        return x.astype(np.float16)

    def quantise_rows(self, x: Floats) -> Quantised:
        """As int8 state keeps them."""
        return quantisation.quantise(x, np.float16)

    def layer_norm(self, x: Floats, weight: Floats, bias: Floats, eps: float) -> Floats:
        return self.rms_norm(self.centre(x), weight, eps) + bias

    def centre(self, x: Floats) -> Floats:
        return widen(x - x.mean(axis=-1, keepdims=True))

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        """Over the last axis."""
        return widen(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight)

    def rotate(self, x: Floats, cos: Floats, sin: Floats, adjacent: bool = False) -> Floats:
        """RoPE on the first pairs of x (tokens, heads, width). cos, sin: (tokens, pairs).

        The pairs come half-split or `adjacent`, and leave half-split.
        """
        turned, rest = np.split(x, [2 * cos.shape[1]], axis=-1)
        first, second = (turned[..., 0::2], turned[..., 1::2]) if adjacent else np.split(turned, 2, axis=-1)
        cos, sin = cos[:, None], sin[:, None]
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)

    def sigmoid(self, x: Floats) -> Floats:
        return widen(1 / (1 + np.exp(-np.maximum(x, -87))))

    def softmax(self, x: Floats) -> Floats:
        powers = np.exp(x - x.max(axis=-1, keepdims=True))
        return widen(powers / powers.sum(axis=-1, keepdims=True))

    def swiglu(self, gate: Floats, up: Floats) -> Floats:
        return widen(gate * self.sigmoid(gate) * up)

    def geglu(self, gate: Floats, up: Floats) -> Floats:
        return widen(gate * self.sigmoid(widen(GELU_LINEAR * gate + GELU_CUBIC * gate**3)) * up)

    def decay(self, x: Floats, rates: Floats) -> Floats:
        """exp(-rate × softplus(x)), with a rate for each column."""
        return widen(np.exp(-rates * np.logaddexp(x, 0)))

    def convolve(self, x: Floats, before: Floats, taps: Floats, *, silu: bool) -> tuple[Floats, Floats]:
        """A causal convolution of each column, and the inputs that the next token needs as its `before`.

        taps: (count, width), the oldest first. before: (count - 1, width).
        """
        inputs = np.concatenate([before, x])
        sums = np.sum([tap * inputs[age : age + len(x)] for age, tap in enumerate(taps)], axis=0)
        return sums * self.sigmoid(sums) if silu else sums, latest_inputs(before, x)

    def delta_rule(
        self, queries: Floats, keys: Floats, values: Floats, decays: Floats, strengths: Floats, before: Floats
    ) -> tuple[Floats, Floats]:
        """The gated delta rule: its outputs, and the state after the last token.

        queries, keys: (tokens, key heads, key width). values: (tokens, heads, width). decays, strengths:
        (tokens, heads). The state has the shape that `delta_state_shape` gives.
        """
        (_, heads, width), key_width = values.shape, keys.shape[-1]
        queries, keys = (np.repeat(x, heads // x.shape[1], axis=1) for x in (queries, keys))
        state = (
            before.reshape(heads, -1, key_width, PANEL).swapaxes(1, 2).reshape(heads, key_width, -1).copy()
        )
        memory, out = state[..., :width], np.empty(values.shape, np.float32)
        for token, key in enumerate(keys):
            memory *= decays[token, :, None, None]
            change = (values[token] - np.einsum("hkv,hk->hv", memory, key)) * strengths[token, :, None]
            memory += key[:, :, None] * change[:, None]
            out[token] = np.einsum("hkv,hk->hv", memory, queries[token])
        return out, state.reshape(heads, key_width, -1, PANEL).swapaxes(1, 2).reshape(before.shape)

    def mix(self, total: Floats, tokens: Positions, shares: Floats, outputs: Floats) -> None:
        """Add one expert's outputs to the rows of the tokens that chose it."""
        total[tokens] += shares[:, None] * outputs

    def index_scores(self, queries: Floats, keys: Rows, shares: Floats, start: int) -> Floats:
        """(tokens, positions): the sum over heads of share × relu(query · key), and -inf for the future."""
        stop = start + len(queries)
        scores = np.einsum("th,thp->tp", shares, np.maximum(queries @ first_rows(keys, stop).T, 0))
        return hide_future(scores, start)

    def attend(
        self,
        queries: Floats,
        keys: Sequence[Rows],
        values: Rows,
        start: int,
        scale: float,
        chosen: Positions | None = None,
        window: int = NO_WINDOW,
    ) -> Floats:
        """Causal attention for the tokens from position `start`, whose own rows are already in the state.

        queries: (tokens, heads, width). keys: one or two planes (capacity, kv_heads, part of that
        width). values: (capacity, kv_heads, value width). A plane of two axes has one head.
        chosen: each token's positions, if sparse. window: how many positions a token sees, its own included.
        """
        count, heads, _ = queries.shape
        stop = start + count
        all_keys = np.concatenate([first_rows(part, stop) for part in keys], axis=-1)
        all_keys = all_keys.reshape(stop, -1, all_keys.shape[-1])
        kv_heads = all_keys.shape[1]
        grouped = queries.reshape(count, kv_heads, heads // kv_heads, -1).transpose(1, 2, 0, 3)
        scores = (
            grouped @ all_keys.transpose(1, 2, 0)[:, None] * scale
        )  # (kv_heads, group, tokens, positions)
        visible = np.full((count, stop), chosen is None)
        if chosen is not None:
            np.put_along_axis(visible, chosen, True, axis=-1)
        visible &= np.arange(stop) > np.arange(start, stop)[:, None] - window
        scores = np.where(visible & _causal(start, stop), scores, np.float32(-np.inf))
        mixed = (
            self.softmax(widen(scores))
            @ first_rows(values, stop).reshape(stop, kv_heads, -1).transpose(1, 0, 2)[:, None]
        )
        return mixed.transpose(2, 0, 1, 3).reshape(count, heads, -1)


def latest_inputs(before: Floats, x: Floats) -> Floats:
    return np.concatenate([before[len(x) :], x[-len(before) :]])


def delta_state_shape(heads: int, key_width: int, value_width: int) -> tuple[int, ...]:
    """Each head's matrix is cut into panels of columns, as packed weights are."""
    return heads * -(-value_width // PANEL), key_width, PANEL


def _causal(start: int, stop: int) -> NDArray[np.bool_]:
    return np.arange(stop) <= np.arange(start, stop)[:, None]


def hide_future(scores: Floats, start: int) -> Floats:
    return widen(np.where(_causal(start, start + len(scores)), scores, -np.inf))
