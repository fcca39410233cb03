"""How much memory a model's weights take, from its config alone: the model is built over tensors that hold nothing."""

from collections.abc import Sequence

import numpy as np

from sessionstore.engine.errors import ModelError
from sessionstore.engine.kernels.reference import Kernels, Linear, Stored
from sessionstore.engine.models.decoder import Decoder, Family
from sessionstore.engine.models.weights import Footprint, Weights

MAX_TENSORS = 250_000


class _EmptyCheckpoint:
    def __init__(self, dtype: type[np.generic]) -> None:
        self.unread: set[str] = set()
        self._zero, self._count = np.zeros(1, dtype), 0

    def __contains__(self, name: str) -> bool:
        return False

    def tensor(self, name: str, *shape: int) -> Stored:
        self._count += 1
        if self._count > MAX_TENSORS:
            raise ModelError(f"config.json describes more than the limit of {MAX_TENSORS:,} tensors")
        return np.ndarray(shape, self._zero.dtype, self._zero, strides=[0] * len(shape))


class _NoKernels(Kernels):
    def linear(self, name: str, matrices: Sequence[Stored], **_: object) -> Linear:
        return lambda x: x


def of(family: Family, bits: int | None) -> Footprint:
    values = family.config.values
    is_float32 = "float32" in (values.get("dtype"), values.get("torch_dtype"))
    weights = Weights(_EmptyCheckpoint(np.float32 if is_float32 else np.uint16), _NoKernels(), bits)
    Decoder(family, weights)
    return weights.footprint
