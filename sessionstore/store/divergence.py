"""Two prompts that begin alike and then part, and what the later one lost by that."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sessionstore.store.geometry import Geometry

# Any two prompts have shorter runs in common, of their template or of JSON.
_RUN = 32
_MULTIPLIERS = np.cumprod(np.full(_RUN, 0x9E3779B97F4A7C15, np.uint64))


@dataclass(frozen=True, eq=False)
class Divergence:
    """The place where a prompt leaves a stored one."""

    geometry: Geometry
    user: str
    before: NDArray[np.int32] = field(repr=False)
    """The ids that both prompts begin with."""
    stored: NDArray[np.int32] = field(repr=False)
    """How the earlier prompt went on, with its reply."""
    new: NDArray[np.int32] = field(repr=False)
    is_shared: bool = False
    """Whether the earlier one is shared state. Its ids are then not to be shown to the user."""
    used_at: float = 0

    @classmethod
    def at(
        cls,
        position: int,
        geometry: Geometry,
        user: str,
        ids: bytes,
        stored: bytes,
        *,
        is_shared: bool = False,
        used_at: float = 0,
    ) -> Self:
        """`ids` are all of the later prompt's, and `stored` the earlier one's from `position` on. Both are packed."""
        new = np.frombuffer(ids, "<i4")
        return cls(
            geometry, user, new[:position], np.frombuffer(stored, "<i4"), new[position:], is_shared, used_at
        )

    @property
    def position(self) -> int:
        """How many tokens the two have in common."""
        return len(self.before)

    @cached_property
    def cost(self) -> int:
        """How many of the new tokens the earlier prompt also had. They were computed again because the two part."""
        if min(len(self.stored), len(self.new)) < _RUN:
            return 0
        stored, new = (
            sliding_window_view(ids.astype(np.uint64), _RUN) @ _MULTIPLIERS for ids in (self.stored, self.new)
        )
        covered = np.convolve(np.isin(new, stored), np.ones(_RUN, bool))
        return min(int(covered.sum()), len(self.stored))
