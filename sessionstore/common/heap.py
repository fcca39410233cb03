"""Keep glibc from holding on to memory that has been freed. With another C library, it is left as it is."""

import contextlib
import ctypes

_M_ARENA_MAX = -8


def share_among_threads() -> None:
    """Each thread would get an arena, which grows to the most that it ever held. Call this before any starts."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
