"""How a model's parts take their tensors from a checkpoint."""

from dataclasses import dataclass, replace

import numpy as np

from sessionstore.engine.checkpoint import Checkpoint
from sessionstore.engine.kernels.reference import Floats, Kernels, Linear, Stored, widen


@dataclass(frozen=True)
class Weights:
    """The tensors whose names start with `prefix`."""

    checkpoint: Checkpoint
    kernels: Kernels
    prefix: str = ""

    def __truediv__(self, part: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{part}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def tensor(self, name: str, *shape: int) -> Stored:
        return self.checkpoint.tensor(self.prefix + name, *shape)

    def vector(self, name: str, size: int) -> Floats:
        return widen(self.tensor(name, size)).copy()

    def linear(self, inputs: int, *, bias: bool = False, always_used: bool = True, **outputs: int) -> Linear:
        """Layers with the same input as one, their outputs side by side in the order named."""
        matrices = [self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        if always_used:
            self.checkpoint.always_used_bytes += sum(matrix.nbytes for matrix in matrices)
        product = self.kernels.linear(self.prefix + "+".join(outputs), matrices, always_used=always_used)
        if not bias:
            return product
        offsets = np.concatenate([self.vector(f"{name}.bias", size) for name, size in outputs.items()])
        return lambda x: product(x) + offsets

    def head_linear(self, name: str, matrices: Stored) -> Linear:
        self.checkpoint.always_used_bytes += matrices.nbytes
        return self.kernels.head_linear(self.prefix + name, matrices)

    def rms_norm(self, name: str, size: int, eps: float, *, offset: float = 0.0) -> Linear:
        weight, kernels = self.vector(f"{name}.weight", size), self.kernels
        if offset:
            weight += np.float32(offset)
        return lambda x: kernels.rms_norm(x, weight, eps)

    def taps(self, name: str, width: int, count: int) -> Floats:
        """A depthwise convolution's weights, as `Kernels.convolve` takes them."""
        return widen(self.tensor(f"{name}.weight", width, 1, count))[:, 0].T.copy()
