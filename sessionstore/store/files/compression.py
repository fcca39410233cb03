"""The codec for cold state: each byte of a value goes to a lane of its own, then through zstandard.

Only the lane with the sign and exponent compresses. Mixed with the others, it gains half as much.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sessionstore.store.files.layout import Damage

_LEVEL = 1  # The gain comes from entropy coding, which higher levels do no better.


def compress(rows: NDArray[Any]) -> bytes:
    """One zstandard frame that holds the lanes one after another."""
    import zstandard

    lanes = np.ascontiguousarray(rows).reshape(-1).view(np.uint8).reshape(-1, rows.itemsize).T
    stream = zstandard.ZstdCompressor(level=_LEVEL).compressobj(size=rows.nbytes)
    parts = []
    for lane in lanes:
        # A block of its own gives each lane its own code table.
        parts += [stream.compress(lane.tobytes()), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*parts, stream.flush()])


def decompress(frame: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    import zstandard

    rows = np.empty(shape, dtype)
    try:
        if zstandard.frame_content_size(frame) != rows.nbytes:
            raise Damage("has a compressed plane of the wrong size")
        lanes = np.frombuffer(zstandard.ZstdDecompressor().decompress(frame), np.uint8)
    except zstandard.ZstdError:
        raise Damage("has a plane that does not decompress") from None
    interleaved = rows.reshape(-1).view(np.uint8)
    for index, lane in enumerate(lanes.reshape(dtype.itemsize, -1)):
        interleaved[index :: dtype.itemsize] = lane
    return rows
