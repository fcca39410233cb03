"""How weights, their inputs and state are quantised, in plain NumPy. The compiled kernels give the same codes.

Values are taken in blocks, and a last block is filled up with zeros. Each block first goes through a Hadamard
transform. That keeps its dot products with other blocks, and spreads an outlier over all its values, where it would
otherwise take the precision from the rest. The block then becomes whole numbers, its codes, and one scale.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sessionstore.engine.kernels.layout import BLOCK, HADAMARD_GAIN, LEAST_SCALE, SCALE_SEARCH, SCALES_TRIED


class Quantised(NamedTuple):
    codes: NDArray[np.int8]
    """(…, blocks × BLOCK)"""
    scales: NDArray[Any]
    """(…, blocks)"""

    def values(self, stop: int | None = None) -> NDArray[np.float32]:
        """Those of the first rows, still transformed."""
        codes = self.codes[:stop]
        blocks: NDArray[np.float32] = _in_blocks(codes) * self.scales[:stop, ..., None]
        return blocks.reshape(codes.shape)


def block_count(width: int) -> int:
    return -(-width // BLOCK)


def _in_blocks(x: NDArray[Any]) -> NDArray[np.float32]:
    filled = np.zeros((*x.shape[:-1], block_count(x.shape[-1]) * BLOCK), np.float32)
    filled[..., : x.shape[-1]] = x
    return filled.reshape(*x.shape[:-1], -1, BLOCK)


def hadamard(x: NDArray[np.float32]) -> NDArray[np.float32]:
    """Of each block of the last axis."""
    values = _in_blocks(x)
    for distance in 2 ** np.arange(BLOCK.bit_length() - 1):
        first, second = np.moveaxis(values.reshape(-1, 2, distance), 1, 0)
        values = np.stack([first + second, first - second], axis=1)
    return values.reshape(*x.shape[:-1], -1) * np.float32(HADAMARD_GAIN)


def _codes(
    blocks: NDArray[np.float32], scales: NDArray[Any], lowest: int, highest: int
) -> NDArray[np.float32]:
    scales = scales.astype(np.float32)[..., None]
    inverses = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) >= LEAST_SCALE)
    # A value that is not finite shows in its scale.
    return np.clip(np.rint(np.nan_to_num(blocks * inverses)), lowest, highest)


def quantise(x: NDArray[np.float32], scale_type: DTypeLike, *, transformed: bool = True) -> Quantised:
    """To 8 bits, with the scale that makes each block's largest value ±127.

    Weights that come quantised were not transformed, so their inputs are not either.
    """
    blocks = _in_blocks(hadamard(x) if transformed else x)
    scales = (np.abs(blocks).max(axis=-1) / np.float32(127)).astype(scale_type)
    return Quantised(_codes(blocks, scales, -127, 127).astype(np.int8).reshape(*x.shape[:-1], -1), scales)


def quantise_weights(matrix: NDArray[np.float32], bits: int) -> Quantised:
    """Weights are quantised once, so several scales are tried for each block, and the closest is kept."""
    blocks, top, (first, step) = _in_blocks(hadamard(matrix)), 2 ** (bits - 1), SCALE_SEARCH[bits]
    highest, lowest = blocks.max(axis=-1), blocks.min(axis=-1)
    # There is one more negative code than positive ones, so the largest weight is sent that way.
    largest = np.where(highest < -lowest, lowest, highest)
    for attempt in range(SCALES_TRIED):
        scales = largest / np.float32(attempt * step - first)
        scales = (scales.view(np.uint32) & 0xFFFF0000).view(np.float32)  # This is bfloat16.
        misses = blocks - _codes(blocks, scales, -top, top - 1) * scales[..., None]
        errors = np.cumsum(misses * misses, axis=-1)[..., -1]  # Unlike sum, this adds in a fixed order.
        if attempt == 0:
            best, least = scales, errors
        best, least = np.where(errors < least, scales, best), np.minimum(errors, least)
    return Quantised(
        _codes(blocks, best, -top, top - 1).astype(np.int8).reshape(*matrix.shape[:-1], -1), best
    )
