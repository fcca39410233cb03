"""Root is refused nothing, so tests of permissions give that up for a while."""

import contextlib
import ctypes
import os

NOBODY = 65534
_CAPABILITIES_VERSION = 0x20080522
_OVERRIDING_PERMISSIONS = 0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH


@contextlib.contextmanager
def bound_by_permissions():
    """Root keeps its account, since another may be unable to read Python's files or ours."""
    if os.geteuid() != 0:
        yield
        return
    libc = ctypes.CDLL(None)
    header, held = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, held) == 0
    assert libc.capset(header, type(held)(held[0] & ~_OVERRIDING_PERMISSIONS, *held[1:])) == 0
    try:
        yield
    finally:
        libc.capset(header, held)


@contextlib.contextmanager
def as_nobody():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)
