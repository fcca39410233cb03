"""What one forward pass works on: runs of tokens from any number of conversations."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sessionstore.engine.kernels.reference import Floats, Positions
from sessionstore.geometry import State


@dataclass(frozen=True)
class Chunk:
    """Tokens that continue one conversation. `state` has its rows before `start`, and room for these."""

    tokens: Sequence[int]
    start: int
    state: State = field(repr=False)
    wants_logits: bool = True
    """Whether the logits after its last token are needed."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


@dataclass
class Batch:
    chunks: list[tuple[Chunk, slice]]
    """Each with its rows among the batch's."""
    cos: Floats
    sin: Floats
    chosen: list[Positions | None]
    """For each chunk, the positions that sparse attention is kept to; None for all."""

    def keep(self, plane: str, rows: Floats) -> None:
        """Rows take the plane's type here, before anything reads them, so a restored row equals a fresh one."""
        for chunk, own in self.chunks:
            chunk.state[plane][chunk.start : chunk.stop] = rows[own]
