"""A mixture of experts. An expert's weights are mapped, and read only when it is chosen."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sessionstore.engine.kernels.reference import Floats, Linear, top_k
from sessionstore.engine.models.decoder import MLP_NAMES, Activation, gated, gated_mlp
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
    """Scores by sigmoid; else by softmax."""
    bias_name: str | None = "gate.e_score_correction_bias"
    """With sigmoid, a learnt bias that sways only the choice."""
    groups: int = 1
    groups_per_token: int = 1
    scale: float = 1.0
    epsilon: float = 1e-20

    def __post_init__(self) -> None:
        in_reach = self.experts // self.groups * self.groups_per_token
        if self.experts % self.groups or self.groups_per_token > self.groups or self.per_token > in_reach:
            raise ModelError(
                f"in the config, {self.per_token} of {self.experts} experts cannot be chosen "
                f"from {self.groups_per_token} of {self.groups} groups"
            )


def routed_mlp(
    weights: Weights, hidden: int, routing: Routing, names: tuple[str, str, str] = MLP_NAMES
) -> Linear:
    gate, kernels = weights.unquantised.linear(hidden, gate=routing.experts), weights.kernels
    bias = (
        weights.vector(routing.bias_name, routing.experts) if routing.sigmoid and routing.bias_name else None
    )
    score = kernels.sigmoid if routing.sigmoid else kernels.softmax
    mix = mixture(weights / "experts", hidden, routing, kernels.swiglu, names)
    return lambda x: mix(x, choose(routing, score(gate(x)), bias))


def choose(routing: Routing, scores: Floats, bias: Floats | None = None) -> Choice:
    merit = scores if bias is None else scores + bias
    if routing.groups_per_token < routing.groups:
        grouped = merit.reshape(len(scores), routing.groups, -1)
        leaders = np.sort(grouped, axis=-1)[..., -2 if routing.sigmoid else -1 :].sum(axis=-1)
        is_open = np.zeros(leaders.shape, bool)
        np.put_along_axis(is_open, top_k(leaders, routing.groups_per_token), True, axis=-1)
        merit = np.where(is_open[..., None], grouped, -np.inf).reshape(len(scores), -1)
    chosen = top_k(merit, routing.per_token)
    shares = np.take_along_axis(scores, chosen, axis=-1)
    if routing.normalised:
        # Unlike sum, this adds in a fixed order.
        shares /= shares.cumsum(axis=-1)[:, -1:] + np.float32(routing.epsilon)
    return chosen, shares * np.float32(routing.scale)


def mixture(
    weights: Weights,
    hidden: int,
    routing: Routing,
    activation: Activation,
    names: tuple[str, str, str] = MLP_NAMES,
) -> Callable[[Floats, Choice], Floats]:
    """A model has tensors for each expert, or two that hold them all."""
    count, width = routing.experts, routing.width
    if "gate_up_proj" in weights:
        stacked = (
            weights.tensor("gate_up_proj", count, 2 * width, hidden),
            weights.tensor("down_proj", count, hidden, width),
        )
        experts = [
            gated(
                weights.product(f"{number}.gate_up_proj", [up], always_used=False),
                activation,
                weights.product(f"{number}.down_proj", [down], always_used=False),
            )
            for number, (up, down) in enumerate(zip(*stacked, strict=True))
        ]
    else:
        experts = [
            gated_mlp(weights / number, hidden, width, names, activation=activation, always_used=False)
            for number in range(count)
        ]

    def mix(x: Floats, choice: Choice) -> Floats:
        (chosen, shares), total = choice, np.zeros_like(x)
        for expert in sorted(set(chosen.ravel().tolist())):
            # Each token then sums its experts in one fixed order.
            tokens, slots = np.nonzero(chosen == expert)
            weights.kernels.mix(total, tokens, shares[tokens, slots], experts[expert](x[tokens]))
        return total

    return mix
