"""The compiled kernels, behind the reference's interface. A row's result never depends on the other rows.

The arrays' last axis must be contiguous, which is how the models make them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sessionstore.engine.kernels import blocks
from sessionstore.engine.kernels.forms import Form
from sessionstore.engine.kernels.layout import (
    BLOCK,
    LANES,
    MOST_INPUT_BYTES,
    PANEL,
    QUERY_BLOCK,
    QUERY_GROUP,
    ROW_GROUP,
    SPAN,
    Kernel,
)
from sessionstore.engine.kernels.quantisation import Quantised, block_count
from sessionstore.engine.kernels.reference import (
    NO_WINDOW,
    Floats,
    Kernels,
    Linear,
    Positions,
    Rows,
    Stored,
    hide_future,
    latest_inputs,
)
from sessionstore.engine.kernels.workers import WorkerPool, aligned

_ALL_POSITIONS = np.empty((0, 0), np.intp)
_NO_SCALES = np.empty((0, 0, 0), np.float16)
_PARTIALS_BYTES = 4 * 2**20
_LARGEST_KEPT_BYTES = 31 * 2**20
_VALUES_FOR_A_THREAD = 2**14  # Below this, handing work to another thread costs more than it saves.


def padded(outputs: int) -> int:
    return outputs + -outputs % PANEL


@dataclass
class Matrix:
    """A layer's weights: parts of (heads, outputs, inputs), whose outputs lie side by side."""

    parts: Sequence[Stored]
    form: Form | None = None
    """Of quantised weights, which can be used only once they are packed."""
    always_used: bool = True
    packed: Stored | None = None
    """The same as (heads × panels, inputs, PANEL), which is faster and gives the same sums.

    With a form, it is (heads × panels, blocks, bytes of a block).
    """

    def __post_init__(self) -> None:
        self.outputs = sum(part.shape[1] for part in self.parts)


def _codes_and_scales(rows: Rows) -> tuple[Stored, Stored]:
    return rows if isinstance(rows, Quantised) else (rows, _NO_SCALES)


class CompiledKernels(Kernels):
    version = "numba-1"
    are_batch_invariant = True

    def __init__(self, workers: WorkerPool) -> None:
        self._workers, self._run, self._threads = workers, workers.run, workers.threads
        self._partials = np.empty(0, np.float32)
        # glibc keeps twice the largest block that was ever freed. With less, it would return a prefill's arrays to the
        # system after each layer, and fault them in again.
        np.empty(_LARGEST_KEPT_BYTES, np.uint8)
        workers.need_scratch(4 * PANEL * 2 * ROW_GROUP)  # The quantising kernels take no more.
        self.matrices: dict[str, Matrix] = {}
        """Those to be packed: the quantised ones, and the others if every token reads them."""

    def for_another_model(self) -> Kernels:
        return CompiledKernels(self._workers)

    def linear(
        self, name: str, matrices: Sequence[Stored], *, bits: int | None = None, always_used: bool = True
    ) -> Linear:
        matrix = Matrix([part[None] for part in matrices], blocks.form_of(matrices[0], bits), always_used)
        if always_used or matrix.form:
            self.matrices[name] = matrix
        return lambda x: self._multiply(x, matrix)

    def head_linear(self, name: str, matrices: Stored, *, bits: int | None = None) -> Linear:
        matrix = self.matrices[name] = Matrix([matrices], blocks.form_of(matrices, bits))
        return lambda x: self._multiply(x, matrix)

    def quantised_panels(self, weights: Stored, form: Form) -> Stored:
        """Weights (outputs in whole panels, inputs), as `Matrix.packed` holds them."""
        if blocks.are_blocks(weights):
            return blocks.panels(weights)
        out = np.zeros((len(weights) // PANEL, block_count(weights.shape[1]), form.block_bytes), np.uint8)
        self._run(Kernel.QUANTISE_WEIGHTS, self._threads, (out, weights), 0, 0, 0.0)
        return out

    def quantised_product(self, x: Floats, weights: Stored, bits: int | None = None) -> Floats:
        form = blocks.form_of(weights, bits)
        assert form
        return self._multiply(x, Matrix([weights[None]], form, packed=self.quantised_panels(weights, form)))

    def _multiply(self, x: Floats, matrix: Matrix) -> Floats:
        # With few rows, memory is the limit, and one long run for each thread streams best.
        tasks, outputs = self._threads * (1 if len(x) < 32 else 8), matrix.outputs
        if matrix.packed is not None:
            out = np.empty((*x.shape[:-1], padded(outputs)), np.float32)
            if matrix.form:
                shape, form = (
                    (*x.shape[1:-1], len(x), matrix.packed.shape[1] * MOST_INPUT_BYTES),
                    matrix.form.words,
                )
                inputs = self._by_row(Kernel.QUANTISE_INPUTS, np.empty(shape, np.uint8), x, form)
                self._run(Kernel.INTEGER_LINEAR, tasks, (out, inputs, matrix.packed, form), 0, 0, 0.0)
            else:
                self._run(Kernel.PACKED_LINEAR, tasks, (out, x, matrix.packed), 0, 0, 0.0)
            return out[..., :outputs] if outputs % PANEL else out
        assert not matrix.form
        self._workers.need_scratch(4 * PANEL * x.shape[-1])
        out, first = np.empty((*x.shape[:-1], outputs + PANEL), np.float32), 0
        for part in matrix.parts:  # Each part overwrites the padding of the one before.
            self._run(Kernel.PLAIN_LINEAR, tasks, (out[..., first:], x, part), 0, 0, 0.0)
            first += part.shape[1]
        return out[..., :outputs]

    def _by_row(self, kernel: Kernel, out: Stored, *arguments: Stored, factor: float = 0.0) -> Stored:
        tasks = self._threads if out.size > _VALUES_FOR_A_THREAD else 1
        self._run(kernel, tasks, (out, *arguments), 0, 0, factor)
        return out

    def hadamard(self, x: Floats) -> Floats:
        out = np.empty((*x.shape[:-1], block_count(x.shape[-1]) * BLOCK), np.float32)
        return self._by_row(Kernel.HADAMARD, out, x)

    def to_float16(self, x: Floats) -> Stored:
        width = x.shape[-1]
        out = np.empty((*x.shape[:-1], width + -width % LANES), np.float16)
        return self._by_row(Kernel.TO_FLOAT16, out, x)[..., :width]

    def quantise_rows(self, x: Floats) -> Quantised:
        rows, blocks = x.shape[:-1], block_count(x.shape[-1])
        out = Quantised(np.empty((*rows, blocks * BLOCK), np.int8), np.empty((*rows, blocks), np.float16))
        self._by_row(Kernel.QUANTISE_ROWS, out.codes, x, out.scales)
        return out

    def centre(self, x: Floats) -> Floats:
        return self._by_row(Kernel.CENTRE, np.empty(x.shape, np.float32), x)

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        return self._by_row(Kernel.RMS_NORM, np.empty(x.shape, np.float32), x, weight, factor=eps)

    def rotate(self, x: Floats, cos: Floats, sin: Floats, adjacent: bool = False) -> Floats:
        turned = 2 * cos.shape[1]
        out = np.empty(x.shape, np.float32) if turned == x.shape[-1] else x.copy()
        self._by_row(Kernel.ROTATE, out[..., :turned], x[..., :turned], cos, sin, factor=float(adjacent))
        return out

    def sigmoid(self, x: Floats) -> Floats:
        return self._by_row(Kernel.SIGMOID, np.empty(x.shape, np.float32), x)

    def softmax(self, x: Floats) -> Floats:
        return self._by_row(Kernel.SOFTMAX, np.empty(x.shape, np.float32), x)

    def swiglu(self, gate: Floats, up: Floats) -> Floats:
        return self._by_row(Kernel.SWIGLU, np.empty(up.shape, np.float32), gate, up)

    def geglu(self, gate: Floats, up: Floats) -> Floats:
        return self._by_row(Kernel.GEGLU, np.empty(up.shape, np.float32), gate, up)

    def decay(self, x: Floats, rates: Floats) -> Floats:
        return self._by_row(Kernel.DECAY, np.empty(x.shape, np.float32), x, rates)

    def convolve(self, x: Floats, before: Floats, taps: Floats, *, silu: bool) -> tuple[Floats, Floats]:
        out = self._by_row(
            Kernel.CONVOLVE, np.empty(x.shape, np.float32), x, before, taps, factor=float(silu)
        )
        return out, latest_inputs(before, x)

    def delta_rule(
        self, queries: Floats, keys: Floats, values: Floats, decays: Floats, strengths: Floats, before: Floats
    ) -> tuple[Floats, Floats]:
        out = np.empty(values.shape, np.float32)
        after = aligned(before.nbytes).view(np.float32).reshape(before.shape)
        arrays = out, after, before, queries, keys, values, decays, strengths
        self._run(Kernel.DELTA_RULE, self._threads, arrays, 0, 0, 0.0)
        return out, after

    def mix(self, total: Floats, tokens: Positions, shares: Floats, outputs: Floats) -> None:
        self._by_row(Kernel.MIX, total, outputs, tokens, shares)

    def index_scores(self, queries: Floats, keys: Rows, shares: Floats, start: int) -> Floats:
        stop = start + len(queries)
        keys = keys.values(stop) if isinstance(keys, Quantised) else keys[:stop]
        matrix = Matrix([keys[None]])
        scores = np.zeros((len(queries), matrix.outputs), np.float32)
        step = max(1, _PARTIALS_BYTES // (4 * matrix.outputs * queries.shape[1]))
        for first in range(0, len(queries), step):
            rows = slice(first, first + step)
            products = self._multiply(queries[rows].reshape(-1, keys.shape[1]), matrix)
            for head, product in enumerate(
                products.reshape(-1, queries.shape[1], matrix.outputs).swapaxes(0, 1)
            ):
                scores[rows] += shares[rows, head, None] * np.maximum(product, 0)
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
        state = *_codes_and_scales(values), *_codes_and_scales(keys[0]), *_codes_and_scales(keys[-1])
        (tokens, heads, width), value_width = queries.shape, state[0].shape[-1]
        kv_heads = state[0].shape[1] if state[0].ndim == 3 else 1
        spans = -(-(start + tokens if chosen is None else chosen.shape[1]) // SPAN)
        chosen = _ALL_POSITIONS if chosen is None else chosen
        # In each row, the highest score and the sum of weights follow the values.
        row = padded(value_width) + LANES
        is_few = chosen is _ALL_POSITIONS and tokens * heads <= QUERY_GROUP * kv_heads
        scored = tokens * heads if is_few else QUERY_GROUP
        self._workers.need_scratch(4 * (SPAN * (width + row) + scored * (SPAN + LANES + width)))
        kernel = Kernel.ATTEND_IN_ORDER if is_few else Kernel.ATTEND_SPANS
        out = np.empty((tokens, heads, row), np.float32)
        at_once = max(1, _PARTIALS_BYTES // out.nbytes)
        if self._partials.size < at_once * out.size:
            self._partials = aligned(max(_PARTIALS_BYTES, out.nbytes)).view(np.float32)
        tasks = self._threads * (1 if is_few or tokens * heads < QUERY_BLOCK else 8)
        reach = np.array([window], np.int64)
        for first in range(max(0, start + 1 - window) // SPAN, spans, at_once):
            count = min(at_once, spans - first)
            partials = self._partials[: count * out.size].reshape(count * kv_heads, -1, row)
            arrays = partials, chosen, queries, reach, *state
            self._run(kernel, tasks, arrays, start, first, scale)
            mergers = self._threads if partials.size > _VALUES_FOR_A_THREAD else 1
            self._run(Kernel.MERGE_SPANS, mergers, (partials, chosen, out, reach), start, first, 0.0)
        return out[..., :value_width]
