"""Token ids. Inside the store they are packed as little-endian int32, which compares and hashes fast."""

import array
import hashlib
from collections.abc import Sequence, Sized
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sessionstore.common import checks
from sessionstore.errors import InvalidInput

Tokens: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]

ID_BYTES = 4
MAX_ID = 2**31 - 1
MAX_TOKENS = 2**24


def pack(tokens: Tokens) -> bytes:
    given: Any = tokens
    if isinstance(given, str | bytes | dict | set) or not isinstance(given, Sized):
        raise InvalidInput(f"tokens must be a sequence of ids, not {type(given).__name__}")
    if getattr(given, "ndim", 1) != 1:
        raise InvalidInput(f"tokens must be one flat sequence of ids, not of shape {np.shape(tokens)}")
    if len(given) > MAX_TOKENS:
        raise InvalidInput(f"{len(given):,} tokens are more than the limit of {MAX_TOKENS:,}")
    if len(given) == 0:
        return b""
    try:
        # For a list, NumPy would choose a type that fits every item, which for one long text is huge.
        is_list = isinstance(given, list | tuple)
        ids = np.frombuffer(array.array("i", tokens), np.intc) if is_list else np.asarray(given)
    except (ValueError, TypeError, OverflowError):
        ids = np.empty(0, object)
    if (
        isinstance(next(iter(tokens)), bool)
        or ids.ndim != 1
        or ids.dtype.kind not in "iu"
        or ids.min() < 0
        or ids.max() > MAX_ID
    ):
        # This is the slow way, which finds the first offender.
        ids = np.array(
            [
                checks.integer(id_, f"the token id at position {at}", high=MAX_ID)
                for at, id_ in enumerate(tokens)
            ]
        )
    return ids.astype("<i4", copy=False).tobytes()


def unpack(packed: bytes) -> list[int]:
    ids: list[int] = np.frombuffer(packed, "<i4").tolist()
    return ids


def count(packed: bytes) -> int:
    return len(packed) // ID_BYTES


def cut(packed: bytes, start: int, stop: int) -> bytes:
    return packed[start * ID_BYTES : stop * ID_BYTES]


def common_length(first: bytes | Tokens, second: bytes | Tokens) -> int:
    """How many leading ids agree, packed or not."""
    first = first if isinstance(first, bytes) else pack(first)
    second = second if isinstance(second, bytes) else pack(second)
    length = min(count(first), count(second))
    if first.startswith(second) or second.startswith(first):
        return length
    differs = np.frombuffer(first, "<i4", length) != np.frombuffer(second, "<i4", length)
    return int(differs.argmax())


def token_hash(packed: bytes) -> bytes:
    """SHA-256 of all ids from position 0, so it does not depend on how turns were cut."""
    return hashlib.sha256(packed).digest()


def prefix_hashes(packed: bytes, positions: Sequence[int]) -> list[bytes]:
    """The token hash of the ids before each of the ascending `positions`, in one pass."""
    running, done, hashes = hashlib.sha256(), 0, []
    for position in positions:
        running.update(cut(packed, done, position))
        hashes.append(running.digest())
        done = position
    return hashes


def hashes_after(before: "hashlib._Hash", packed: bytes) -> list[bytes]:
    """The token hash after each of these ids, where `before` has taken in all that precede them."""
    running, hashes = before.copy(), []
    for at in range(0, len(packed), ID_BYTES):
        running.update(packed[at : at + ID_BYTES])
        hashes.append(running.digest())
    return hashes
