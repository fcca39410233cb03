"""What one forward pass works on: runs of tokens from any number of conversations."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sessionstore.engine.kernels.reference import NO_WINDOW, Floats, Kernels, Positions
from sessionstore.engine.models.rope import Rope
from sessionstore.engine.models.state import quantised_names, rows_of
from sessionstore.store.geometry import Shapes, State

Step = Callable[[slice, Floats], tuple[Floats, Floats]]
"""It takes some rows of a batch and a recurrent state, and gives their outputs and the next state."""


@dataclass(frozen=True)
class Chunk:
    """Tokens that continue one conversation. `state` has its rows before `start`, and room for these."""

    tokens: Sequence[int]
    start: int
    state: State = field(repr=False)
    wants_logits: bool = True
    """Whether the logits after its last token are needed."""
    before: State = field(default_factory=dict, repr=False)
    """The recurrent layers' state at `start`. A pass leaves it as it is, so it can serve as a checkpoint."""
    after: State = field(default_factory=dict, repr=False)
    """The pass fills it with their state at `stop`."""
    drafts: int = 0
    """So many of the last tokens are guesses. The logits before each of them are needed too."""
    replays: dict[str, Callable[[int], Floats]] = field(default_factory=dict, repr=False)
    """A pass with drafts fills it. Each computes a recurrent layer's state after only so many of the tokens."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def logit_rows(self) -> int:
        return 1 + self.drafts if self.wants_logits else 0


class Batch:
    def __init__(
        self, chunks: Sequence[Chunk], embedded: Floats, kernels: Kernels, recurrent_shapes: Shapes
    ) -> None:
        self.embedded = embedded
        """The first layer's input."""
        self.own_embeddings: Floats | None = None
        """Where each layer has one: those of all layers, looked up by the first."""
        edges = itertools.accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        self.chunks = list(zip(chunks, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
        """Each with its rows among the batch's."""
        self.chosen: list[Positions | None] = [None] * len(chunks)
        """For each chunk, the positions that sparse attention is kept to; None for all."""
        self._kernels, self._recurrent_shapes = kernels, recurrent_shapes
        self._angles: dict[Rope, tuple[Floats, Floats]] = {}

    @functools.cached_property
    def tokens(self) -> list[int]:
        return [token for chunk, _ in self.chunks for token in chunk.tokens]

    @property
    def rows_with_logits(self) -> list[int]:
        return [row for chunk, own in self.chunks for row in range(own.stop - chunk.logit_rows, own.stop)]

    def for_logits(self) -> "Batch":
        """Only those rows, for layers that keep no state."""
        ends = [
            Chunk(chunk.tokens[-count:], chunk.stop - count, chunk.state)
            for chunk, _ in self.chunks
            if (count := chunk.logit_rows)
        ]
        return Batch(ends, self.embedded[self.rows_with_logits], self._kernels, self._recurrent_shapes)

    def angles(self, rope: Rope) -> tuple[Floats, Floats]:
        """The cosines and the sines of the batch's positions."""
        if rope not in self._angles:
            cos, sin = np.concatenate(
                [rope.table(chunk.start, chunk.stop) for chunk, _ in self.chunks], axis=1
            )
            self._angles[rope] = cos, sin
        return self._angles[rope]

    def keep(self, plane: str, rows: Floats) -> None:
        """Rows take the plane's type here, before anything reads them, so a restored row equals a fresh one."""
        kept: State = {plane: rows}
        if self._is_quantised(plane):
            kept = dict(zip(quantised_names(plane), self._kernels.quantise_rows(rows), strict=True))
        elif self.chunks[0][0].state[plane].dtype == np.float16:
            kept = {plane: self._kernels.to_float16(rows)}
        for name, values in kept.items():
            for chunk, own in self.chunks:
                chunk.state[name][chunk.start : chunk.stop] = values[own]

    def _is_quantised(self, plane: str) -> bool:
        return plane not in self.chunks[0][0].state

    def as_kept(self, plane: str, x: Floats) -> Floats:
        """Quantised rows stay transformed, so a query is transformed to meet them. A second transform undoes one."""
        return self._kernels.hadamard(x) if self._is_quantised(plane) else x

    def attend(
        self, queries: Floats, keys: Mapping[str, int], values: str, scale: float, window: int = NO_WINDOW
    ) -> Floats:
        """Each chunk over its own state. `keys` gives the width of each plane; the values are as wide as the first."""
        edges = [0, *itertools.accumulate(keys.values())]
        if self._is_quantised(values):
            parts = [self._kernels.hadamard(queries[..., a:b]) for a, b in itertools.pairwise(edges)]
            queries = _joined(parts, axis=-1)
        mixed = [
            self._kernels.attend(
                queries[own],
                [rows_of(chunk.state, plane) for plane in keys],
                rows_of(chunk.state, values),
                chunk.start,
                scale,
                chosen,
                window,
            )
            for (chunk, own), chosen in zip(self.chunks, self.chosen, strict=True)
        ]
        return self.as_kept(values, _joined(mixed))[..., : edges[1]]

    def recur(self, name: str, step: Step) -> Floats:
        outputs = []
        for chunk, own in self.chunks:
            before = (
                chunk.before[name] if chunk.start else np.zeros(self._recurrent_shapes[name][1], np.float32)
            )
            output, chunk.after[name] = step(own, before)
            outputs.append(output)
            if chunk.drafts:
                chunk.replays[name] = functools.partial(_replayed, step, own.start, before)
        return _joined(outputs)


def _replayed(step: Step, first: int, before: Floats, count: int) -> Floats:
    return step(slice(first, first + count), before)[1]


def _joined(parts: Sequence[Floats], axis: int = 0) -> Floats:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)
