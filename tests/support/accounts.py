"""Root is refused nothing, so tests of permissions give it up for a while."""

import os

NOBODY = 65534


def as_another_account(call):
    if os.geteuid() != 0:
        return call()
    os.seteuid(NOBODY)
    try:
        return call()
    finally:
        os.seteuid(0)
