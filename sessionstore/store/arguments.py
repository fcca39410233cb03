"""Check the state that a caller offers, or wants filled, and see it as NumPy arrays. Nothing is copied."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sessionstore.common import checks
from sessionstore.common.tensorfile import DTYPES
from sessionstore.errors import InvalidInput
from sessionstore.store import blocks
from sessionstore.store.blocks import Blocks
from sessionstore.store.dlpack import Tensor, as_array
from sessionstore.store.geometry import MAX_CHECKPOINT_ARRAYS, MAX_CHECKPOINT_BYTES, Geometry, numpy_dtype
from sessionstore.store.tokens import MAX_TOKENS

Arrays: TypeAlias = Mapping[str, Tensor | Sequence[Tensor]]
Checked: TypeAlias = dict[str, NDArray[Any] | Blocks]

MAX_OFFERED_CHECKPOINTS = 1024

_form_of = operator.attrgetter("dtype", "shape")


def planes(geometry: Geometry, state: Arrays, what: str) -> dict[str, Blocks]:
    """In the geometry's order, if they are its planes and no others."""
    if not isinstance(state, Mapping):
        raise InvalidInput(f"{what} must map plane names to arrays, as geometry.allocate() does")
    found = {}
    for plane in geometry.planes:
        given, dtype = state.get(plane.name), numpy_dtype(plane.dtype)
        if given is None:
            raise InvalidInput(f"{what} lacks plane {plane.name!r}")
        is_empty = isinstance(given, list | tuple) and not given
        rows = np.empty((0, *plane.shape), dtype) if is_empty else _seen(given, f"plane {plane.name!r}")
        if rows.dtype != dtype:
            raise InvalidInput(f"plane {plane.name!r} must have dtype {plane.dtype}, not {rows.dtype}")
        if not rows.shape or rows.shape[1:] != plane.shape:
            wanted = ", ".join(map(str, ("tokens", *plane.shape)))
            raise InvalidInput(f"plane {plane.name!r} must have shape ({wanted}), not {rows.shape}")
        found[plane.name] = blocks.of(rows)
    if len(state) != len(found):
        extra = next(name for name in state if name not in found)
        raise InvalidInput(f"{what} has plane {extra!r}, which the geometry does not")
    return found


def checkpoints(geometry: Geometry, given: Mapping[int, Arrays], stop: int) -> dict[int, Checked]:
    if not isinstance(given, Mapping) or len(given) > MAX_OFFERED_CHECKPOINTS:
        raise InvalidInput(
            f"checkpoints must map at most {MAX_OFFERED_CHECKPOINTS:,} positions to arrays by name"
        )
    positions = [checks.integer(at, "a checkpoint's position", low=1, high=stop) for at in given]
    return {
        at: checkpoint(geometry, arrays, f"the checkpoint at {at:,}")
        for at, arrays in zip(positions, given.values(), strict=True)
    }


def checkpoint(geometry: Geometry, arrays: Arrays, what: str) -> Checked:
    if not geometry.checkpointed:
        raise InvalidInput("checkpoints need a Geometry with checkpointed=True")
    if not isinstance(arrays, Mapping) or not 1 <= len(arrays) <= MAX_CHECKPOINT_ARRAYS:
        raise InvalidInput(f"{what} must map 1 to {MAX_CHECKPOINT_ARRAYS:,} names to arrays")
    found: Checked = {}
    for name, given in arrays.items():
        if checks.name(name, f"the name of an array in {what}").startswith("__"):
            raise InvalidInput(f"names that start with __ are reserved: {name!r} in {what}")
        array = found[name] = _seen(given, f"{name!r} in {what}")
        if array.dtype.name not in DTYPES or not array.dtype.isnative:
            raise InvalidInput(f"{name!r} in {what} must be one of {', '.join(DTYPES)}, not {array.dtype}")
    if (size := sum(array.nbytes for array in found.values())) > MAX_CHECKPOINT_BYTES:
        raise InvalidInput(f"{what} has {size:,} bytes, more than the limit of {MAX_CHECKPOINT_BYTES:,}")
    return found


def require_own_blocks(*groups: Mapping[str, NDArray[Any] | Blocks]) -> None:
    """Of state to be saved. Two planes may be one array, but a block that comes twice is a slip in a block table."""
    for name, array in (item for group in groups for item in group.items()):
        if isinstance(array, Blocks) and len(array.arrays) > 1 and blocks.overlap([array]):
            raise _overlapping(name)


def require_fillable(*groups: Mapping[str, NDArray[Any] | Blocks]) -> None:
    """They may be views of one array, as long as no byte belongs to two of them."""
    names = [name for group in groups for name in group]
    each = [blocks.of(array) for group in groups for array in group.values()]
    for name, array in zip(names, each, strict=True):
        if array.is_read_only:
            raise InvalidInput(f"{name!r} is a read-only array, and so cannot be filled")
        if not array.is_contiguous and any(map(_repeats_itself, array.arrays)):
            raise InvalidInput(f"{name!r} is broadcast; each position needs memory of its own")
    if shared := blocks.overlap(each):
        first, second = shared
        if first == second:
            raise _overlapping(names[first])
        raise InvalidInput(f"{names[first]!r} and {names[second]!r} share memory; each needs its own")


def _repeats_itself(array: NDArray[Any]) -> bool:
    return any(size > 1 and not step for size, step in zip(array.shape, array.strides, strict=True))


def _overlapping(name: str) -> InvalidInput:
    return InvalidInput(f"two blocks of {name!r} overlap; each position needs memory of its own")


def _seen(given: Any, what: str) -> NDArray[Any] | Blocks:
    if not isinstance(given, list | tuple):
        return as_array(given, what=what)
    if not 0 < len(given) <= MAX_TOKENS:
        raise InvalidInput(f"{what} must have 1 to {MAX_TOKENS:,} blocks")
    arrays = list(given)
    if set(map(type, arrays)) != {np.ndarray}:
        arrays = [np.asarray(as_array(block, what=f"each block of {what}")) for block in arrays]
    forms = set(map(_form_of, arrays))
    if len({(dtype, shape[1:]) for dtype, shape in forms}) > 1 or not all(shape for _, shape in forms):
        listed = ", ".join(sorted(f"{dtype}{list(shape)}" for dtype, shape in forms))
        raise InvalidInput(f"the blocks of {what} may differ only in their first axis, but are {listed:.200}")
    if not all(shape[0] for _, shape in forms):
        arrays = [block for block in arrays if len(block)] or arrays[:1]
    return Blocks(arrays)
