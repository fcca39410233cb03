"""How a model's parts take their tensors from its files."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from sessionstore.engine.kernels import blocks
from sessionstore.engine.kernels.layout import PANEL
from sessionstore.engine.kernels.quantisation import block_count
from sessionstore.engine.kernels.reference import Floats, Kernels, Linear, Stored, widen


class Tensors(Protocol):
    unread: set[str]

    def __contains__(self, name: str) -> bool: ...

    def tensor(self, name: str, *shape: int) -> Stored: ...


@dataclass
class Footprint:
    """The bytes of a model's matrices, in the form that the kernels read."""

    always_used: int = 0
    routed: int = 0
    """Experts, which need memory only while they are chosen."""

    def add(self, matrices: Sequence[Stored], bits: int | None, *, always_used: bool) -> None:
        size = sum(matrix.nbytes for matrix in matrices)
        if form := blocks.form_of(matrices[0], bits):
            outputs = sum(matrix.size // matrix.shape[-1] for matrix in matrices)
            size = outputs * block_count(blocks.width_of(matrices[0])) * form.block_bytes // PANEL
        if always_used:
            self.always_used += size
        else:
            self.routed += size


@dataclass(frozen=True)
class Weights:
    """The tensors whose names start with `prefix`."""

    source: Tensors
    kernels: Kernels
    bits: int | None = None
    """What the matrices are quantised to."""
    prefix: str = ""
    footprint: Footprint = field(default_factory=Footprint)

    @property
    def precise(self) -> "Weights":
        """For the few matrices that 4 bits would harm most."""
        return replace(self, bits=self.bits and 8)

    @property
    def unquantised(self) -> "Weights":
        """For small matrices that make choices."""
        return replace(self, bits=None)

    def __truediv__(self, part: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{part}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.source

    def tensor(self, name: str, *shape: int) -> Stored:
        return self.source.tensor(self.prefix + name, *shape)

    def vector(self, name: str, size: int) -> Floats:
        return widen(self.tensor(name, size)).copy()

    def linear(self, inputs: int, *, bias: bool = False, always_used: bool = True, **outputs: int) -> Linear:
        """Layers with the same input as one, their outputs side by side in the order named."""
        matrices = [self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        product = self.product("+".join(outputs), matrices, always_used=always_used)
        if not bias:
            return product
        offsets = np.concatenate([self.vector(f"{name}.bias", size) for name, size in outputs.items()])
        return lambda x: product(x) + offsets

    def product(self, name: str, matrices: Sequence[Stored], *, always_used: bool) -> Linear:
        runs = [list(run) for _, run in itertools.groupby(matrices, lambda each: each.dtype.names)]
        if len(runs) > 1:  # Matrices that come quantised in different types cannot share panels.
            parts = [
                self.product(f"{name}.{at}", run, always_used=always_used) for at, run in enumerate(runs)
            ]
            return lambda x: np.concatenate([part(x) for part in parts], axis=1)
        self.footprint.add(matrices, self.bits, always_used=always_used)
        return self.kernels.linear(self.prefix + name, matrices, bits=self.bits, always_used=always_used)

    def head_linear(self, name: str, matrices: Stored) -> Linear:
        self.footprint.add([matrices], self.bits, always_used=True)
        return self.kernels.head_linear(self.prefix + name, matrices, bits=self.bits)

    def rms_norm(self, name: str, size: int, eps: float, *, offset: float = 0.0) -> Linear:
        weight, kernels = self.vector(f"{name}.weight", size), self.kernels
        if offset:
            weight += np.float32(offset)
        return lambda x: kernels.rms_norm(x, weight, eps)

    def taps(self, name: str, width: int, count: int) -> Floats:
        """A depthwise convolution's weights, as `Kernels.convolve` takes them."""
        return widen(self.tensor(f"{name}.weight", width, 1, count))[:, 0].T.copy()
