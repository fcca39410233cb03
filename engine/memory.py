"""Size memory: what this process can count on, what the weights take, and how many rows fit beside them."""

from collections.abc import Sequence

import numpy as np

from sessionstore import InvalidInput
from sessionstore.common import checks
from sessionstore.common.units import format_size
from sessionstore.engine.kernels.reference import Kernels, Linear, Stored
from sessionstore.engine.models.decoder import Decoder, Family
from sessionstore.engine.models.weights import Footprint, Tensors, Weights
from sessionstore.errors import ModelError
from sessionstore.store.geometry import Geometry, Shapes, size_of

_SPARE_ROWS = 256
_WORKING_BYTES = 400 * 2**20
_KEPT_CHECKPOINTS = 2
_SHORTEST_DEFAULT_CONTEXT = 512
_SHORTEST_SERVED_CONTEXT = 64
_MAX_TENSORS = 250_000


def available() -> int:
    import psutil

    free = int(psutil.virtual_memory().available)
    try:  # In a container or a systemd unit, the group's limit binds first.
        with (
            open("/proc/self/cgroup") as groups,
            open(f"/sys/fs/cgroup{groups.read().strip()[3:]}/memory.max") as limit,
        ):
            return min(free, int(limit.read()))
    except (OSError, ValueError):
        return free


def rows_that_fit(size: int, weights_bytes: int) -> int:
    return max(0, available() - weights_bytes - _WORKING_BYTES) // size


def context_and_rows(
    family: Family,
    size: int,
    extra: int,
    weights_bytes: int,
    context: int | None,
    *,
    serves: bool,
    limit: int | None,
) -> tuple[int, int]:
    """The tokens of one conversation, and the rows for all. Only a server keeps several, within `limit` bytes.

    A row has `size` bytes, and each conversation takes `extra` rows more than it has tokens.
    """
    fitting = rows_that_fit(size, weights_bytes) if context is None or serves else 0
    if context is None:
        context = min(family.context, max(_SHORTEST_DEFAULT_CONTEXT, fitting - extra))
    context = checks.integer(context, "the context of this model", low=2, high=family.context)
    if not serves:
        return context, context + extra
    rows = max(context + extra, fitting) if limit is None else limit // size
    if rows - extra < min(_SHORTEST_SERVED_CONTEXT, context):
        least = format_size((_SHORTEST_SERVED_CONTEXT + extra) * size)
        raise InvalidInput(f"--memory must be at least {least} for this model")
    return min(context, rows - extra), rows


def capacity_for(length: int) -> int:
    """The rows to grant a conversation of this length, with room for its reply."""
    return length + max(_SPARE_ROWS, length // 8)


def checkpoint_rows(size: int, recurrent_shapes: Shapes, passes: int = 1) -> int:
    """What a slot's checkpoints take of the pool's budget, in rows of this size. Each pass adds one to those kept."""
    return -(-(_KEPT_CHECKPOINTS + passes) * size_of(recurrent_shapes) // size)


def row_bytes(*geometries: Geometry) -> int:
    """The unit of the pool's budget, which even a model without rows needs."""
    return max(1, sum(geometry.bytes_per_token for geometry in geometries))


def footprint_of(family: Family, bits: int | None, tensors: Tensors | None = None) -> Footprint:
    """Of the weights. Without their tensors it follows from the config: the model is built over empty ones."""
    values = family.config.values
    is_float32 = "float32" in (values.get("dtype"), values.get("torch_dtype"))
    weights = Weights(tensors or _EmptyTensors(np.float32 if is_float32 else np.uint16), _NoKernels(), bits)
    Decoder(family, weights)
    return weights.footprint


class _EmptyTensors:
    def __init__(self, dtype: type[np.generic]) -> None:
        self.unread: set[str] = set()
        self._zero, self._count = np.zeros(1, dtype), 0

    def __contains__(self, name: str) -> bool:
        return False

    def tensor(self, name: str, *shape: int) -> Stored:
        self._count += 1
        if self._count > _MAX_TENSORS:
            raise ModelError(f"the config describes more than the limit of {_MAX_TENSORS:,} tensors")
        return np.ndarray(shape, self._zero.dtype, self._zero, strides=[0] * len(shape))


class _NoKernels(Kernels):
    def linear(self, name: str, matrices: Sequence[Stored], **_: object) -> Linear:
        return lambda x: x
