"""Version vectors: which change of a conversation follows which, without a clock.

A version counts, for each writer, its changes on the way there. Histories never merge, so versions form a tree. Any
part of a version that holds its last change therefore tells as well as the whole which versions go on from it.
"""

import functools
import json
import os
from collections.abc import Iterable
from typing import Any

import xxhash

NONE = "{}"
"""Every version goes on from this one."""

_NOBODY = "~"  # It begins the actor of a change that no person made.


class Writer:
    """It is new for each connection, so a copied card or a restored backup never repeats another's version."""

    def __init__(self) -> None:
        self._name = os.urandom(8).hex()

    def next_version(self, *values: Any) -> str:
        """Each session counts on its own, since two branches of one conversation may both go on here."""
        version, session = values
        actor = xxhash.xxh3_64_hexdigest(f"{self._name} {session}".encode())[:12]
        return _text(_counts(version) | {actor: _counts(version).get(actor, 0) + 1})


def branched(version: str) -> str:
    """One that goes on from this version, and that no other does."""
    return Writer().next_version(version, 0)


def tidied(version: str) -> str:
    """After a change that no person made. Every board gives it the same version, and it outlives no delete."""
    return _text(_counts(version) | {_NOBODY + xxhash.xxh3_64_hexdigest(version.encode())[:12]: 1})


def upgraded(*values: Any) -> str:
    """For the changes that format 2 had not yet counted. The same contents give the same version in every copy."""
    version, *contents = values
    return _text(_counts(version) | {xxhash.xxh3_64_hexdigest(repr(contents).encode())[:12]: 1})


def unsure(version: str) -> str:
    """After changes that a later version may or may not have. None replaces it, but their deletes take it."""
    return _text(_counts(version) | {_NOBODY + os.urandom(6).hex(): 1})


def by_people(version: str) -> str:
    return _text({actor: count for actor, count in _counts(version).items() if actor[0] != _NOBODY})


@functools.lru_cache(maxsize=1024)
def _counts(version: str) -> dict[str, int]:
    return dict(json.loads(version))


def _text(counts: dict[str, int]) -> str:
    return json.dumps(counts, sort_keys=True, separators=(",", ":"))


def is_readable(version: bytes) -> bool:
    try:
        return all(type(count) is int for count in _counts(version.decode()).values())
    except (ValueError, TypeError):
        return False


def depth(version: str) -> int:
    return sum(_counts(version).values())


def includes(later: str, earlier: str) -> bool:
    """Whether `later` is `earlier`, or goes on from it."""
    return all(count <= _counts(later).get(actor, 0) for actor, count in _counts(earlier).items())


def difference(later: str, earlier: str) -> str:
    return _text(dict(_counts(later).items() - _counts(earlier).items()))


def joined(differences: Iterable[str]) -> str:
    """They come in order, the earliest first."""
    return _text({actor: count for each in differences for actor, count in _counts(each).items()})
