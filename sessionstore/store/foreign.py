"""State that another engine computed: what an importer and an engine need to say to each other about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from sessionstore.store.geometry import Geometry, State
from sessionstore.store.results import Message

CHECKED_TOKENS = 16
DEFAULT_TOLERANCE = 0.05
"""The relative RMS error that each plane may have. 8-bit state and weights stay below it; another model does not."""
IMPORTED_ROLE = "imported"
"""The role of the one message that stands for all the imported tokens."""

_MARK = "import="


@dataclass(frozen=True)
class Binding:
    """An engine has checked that a file holds its model's state. This is how to store that state."""

    geometry: Geometry
    adjacent_pairs: bool
    """The file keeps RoPE pairs side by side, where the engine has them half-split."""
    error: float
    messages: list[Message]
    metadata: dict[str, Any]


class Binder(Protocol):
    @property
    def geometry(self) -> Geometry: ...

    def bind(
        self, tokens: list[int], first_rows: State, *, vocabulary: int | None, tolerance: float
    ) -> Binding: ...


def identity(digest: str, bound_to: Geometry | None) -> str:
    """Foreign rows are close to an engine's but not equal, so they never share its fingerprint."""
    return f"{bound_to.model} {_MARK}{digest}" if bound_to else f"{_MARK}{digest}"


def is_unbound(geometry: Geometry) -> bool:
    return geometry.model.startswith(_MARK)


def is_bound_to(geometry: Geometry, own: Geometry) -> bool:
    return geometry.planes == own.planes and geometry.model.startswith(identity("", own))


def reorder_pairs(state: Mapping[str, Any], *, to_halves: bool) -> None:
    """Between the two orders of RoPE pairs, in place."""
    for name, rows in state.items():
        if name.partition(".")[0] in ("k", "rope"):
            order = np.arange(rows.shape[-1]).reshape((-1, 2) if to_halves else (2, -1)).T.ravel()
            rows[...] = rows[..., order]
