"""What one forward pass works on: runs of tokens from any number of conversations."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from sessionstore.engine.kernels.reference import Floats, Positions
from sessionstore.engine.models.rope import Rope
from sessionstore.geometry import Shapes, State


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

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Batch:
    def __init__(self, chunks: Sequence[Chunk], recurrent_shapes: Shapes) -> None:
        edges = itertools.accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        self.chunks = list(zip(chunks, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
        """Each with its rows among the batch's."""
        self.chosen: list[Positions | None] = [None] * len(chunks)
        """For each chunk, the positions that sparse attention is kept to; None for all."""
        self._recurrent_shapes = recurrent_shapes
        self._angles: dict[Rope, tuple[Floats, Floats]] = {}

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
        for chunk, own in self.chunks:
            chunk.state[plane][chunk.start : chunk.stop] = rows[own]

    def recur(self, name: str, step: Callable[[slice, Floats], tuple[Floats, Floats]]) -> Floats:
        """`step` takes one chunk's rows and the state of this name, and gives their outputs and the next state."""
        outputs = []
        for chunk, own in self.chunks:
            before = (
                chunk.before[name] if chunk.start else np.zeros(self._recurrent_shapes[name][1], np.float32)
            )
            output, chunk.after[name] = step(own, before)
            outputs.append(output)
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)
