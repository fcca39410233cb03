"""A mixture of experts. An expert's weights are mapped, and read only when it is chosen."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sessionstore.engine.kernels.reference import Floats, Linear, top_k
from sessionstore.engine.models.decoder import gated, gated_mlp
from sessionstore.engine.models.weights import Weights
from sessionstore.errors import ModelError

Choice = tuple[NDArray[np.intp], Floats]
"""Each token's experts, and their shares."""


@dataclass(frozen=True, kw_only=True)
class Routing:
    experts: int
    per_token: int
    width: int
    normalised: bool
    sigmoid: bool = False
    """Scores by sigmoid, with a learnt bias that sways only the choice; else by softmax."""
    groups: int = 1
    groups_per_token: int = 1
    scale: float = 1.0

    def __post_init__(self) -> None:
        in_reach = self.experts // self.groups * self.groups_per_token
        if self.experts % self.groups or self.groups_per_token > self.groups or self.per_token > in_reach:
            raise ModelError(
                f"config.json: {self.per_token} of {self.experts} experts cannot be chosen "
                f"from {self.groups_per_token} of {self.groups} groups"
            )


def routed_mlp(weights: Weights, hidden: int, routing: Routing) -> Linear:
    route, kernels = _router(weights, hidden, routing), weights.kernels
    experts = _experts(weights / "experts", hidden, routing)

    def mlp(x: Floats) -> Floats:
        chosen, shares = route(x)
        total = np.zeros_like(x)
        for expert in sorted(set(chosen.ravel().tolist())):
            # Each token then sums its experts in one fixed order.
            tokens, slots = np.nonzero(chosen == expert)
            kernels.mix(total, tokens, shares[tokens, slots], experts[expert](x[tokens]))
        return total

    return mlp


def _experts(weights: Weights, hidden: int, routing: Routing) -> list[Linear]:
    """A model has tensors for each expert, or two that hold them all."""
    count, width, kernels = routing.experts, routing.width, weights.kernels
    if "gate_up_proj" not in weights:
        return [gated_mlp(weights / number, hidden, width, always_used=False) for number in range(count)]
    stacked = (
        weights.tensor("gate_up_proj", count, 2 * width, hidden),
        weights.tensor("down_proj", count, hidden, width),
    )
    return [
        gated(
            weights.product(f"{number}.gate_up_proj", [up], always_used=False),
            kernels.swiglu,
            weights.product(f"{number}.down_proj", [down], always_used=False),
        )
        for number, (up, down) in enumerate(zip(*stacked, strict=True))
    ]


def _router(weights: Weights, hidden: int, routing: Routing) -> Callable[[Floats], Choice]:
    gate, kernels = weights.unquantised.linear(hidden, gate=routing.experts), weights.kernels
    bias = (
        weights.vector("gate.e_score_correction_bias", routing.experts) if routing.sigmoid else np.float32(0)
    )

    def route(x: Floats) -> Choice:
        scores = kernels.sigmoid(gate(x)) if routing.sigmoid else kernels.softmax(gate(x))
        merit = scores + bias
        if routing.groups_per_token < routing.groups:
            grouped = merit.reshape(len(x), routing.groups, -1)
            leaders = np.sort(grouped, axis=-1)[..., -2 if routing.sigmoid else -1 :].sum(axis=-1)
            is_open = np.zeros(leaders.shape, bool)
            np.put_along_axis(is_open, top_k(leaders, routing.groups_per_token), True, axis=-1)
            merit = np.where(is_open[..., None], grouped, -np.inf).reshape(len(x), -1)
        chosen = top_k(merit, routing.per_token)
        shares = np.take_along_axis(scores, chosen, axis=-1)
        if routing.normalised:
            # Unlike sum, this adds in a fixed order.
            shares /= shares.cumsum(axis=-1)[:, -1:] + np.float32(1e-20)
        return chosen, shares * np.float32(routing.scale)

    return route
