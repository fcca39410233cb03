"""Ids for the tokens of a picture. Its placeholders do not describe it, so the store gets ids that do."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

# The first id of a picture has the higher of these bits, and its other ids have both. No vocabulary is so large.
_PICTURE, _GOES_ON = 2**30, 2**29
_FEWEST_IDS = 5  # Each holds 29 bits of the digest.


class Picture(NamedTuple):
    start: int
    stop: int
    digest: bytes
    """Of all that decides its state, beside the model."""


def with_pictures(ids: Sequence[int], pictures: Iterable[Picture]) -> list[int]:
    """A picture of few tokens also marks those after it, so that at least 128 bits tell it from another."""
    marked = np.array(ids, np.int64)
    for start, stop, digest in pictures:
        own = marked[start : max(stop, start + _FEWEST_IDS)]
        opening = _PICTURE | (own[0] & _GOES_ON)  # It goes on if the picture before has marked it.
        drawn = hashlib.shake_256(b"%d " % (stop - start) + digest).digest(4 * len(own))
        own[:] = (own ^ np.frombuffer(drawn, "<u4")) % _GOES_ON
        own[0] |= opening
        own[1:] |= _PICTURE | _GOES_ON
    listed: list[int] = marked.tolist()
    return listed


def is_picture(id_: int) -> bool:
    return id_ >= _PICTURE


def outside_pictures(ids: Sequence[int], position: int) -> int:
    """This position, or the start of the picture that it cuts."""
    while position < len(ids) and ids[position] >= _PICTURE | _GOES_ON:
        position -= 1
    return position


def end_of_pictures(ids: Sequence[int]) -> int:
    """The position after the last picture; 0 if there is none."""
    return next((at + 1 for at in reversed(range(len(ids))) if is_picture(ids[at])), 0)
