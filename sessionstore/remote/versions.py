"""Version vectors: which change of a conversation follows which, without a clock.

A version counts, for each writer, its changes on the way there. Histories never merge, so versions form a tree.
"""

import functools
import json
import os
from collections.abc import Iterable

import xxhash

from sessionstore.catalogue.replicas import Tombstone


class Writer:
    """It is new for each open store, so a copied card or a restored backup never repeats another's version."""

    def __init__(self) -> None:
        self.name = os.urandom(8).hex()

    def next_version(self, version: str, session: int) -> str:
        """Each session counts on its own, since two branches of one conversation may both go on here."""
        counts, actor = (
            dict(_counts(version)),
            xxhash.xxh3_64_hexdigest(f"{self.name} {session}".encode())[:12],
        )
        counts[actor] = counts.get(actor, 0) + 1
        return json.dumps(counts, sort_keys=True, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def _counts(version: str) -> dict[str, int]:
    return dict(json.loads(version))


def changes(version: str) -> int:
    return sum(_counts(version).values())


def includes(later: str, earlier: str) -> bool:
    """Whether `later` is `earlier`, or goes on from it."""
    return all(count <= _counts(later).get(actor, 0) for actor, count in _counts(earlier).items())


def is_deleted(version: str, tombstones: Iterable[Tombstone]) -> bool:
    """A delete takes the whole conversation, but for the branches that its board held as other sessions."""

    def is_on_branch(spared: str, deleted: str) -> bool:
        return any(
            min(count, _counts(spared).get(actor, 0)) > _counts(deleted).get(actor, 0)
            for actor, count in _counts(version).items()
        )

    return any(
        not any(is_on_branch(spared, tombstone.version) for spared in tombstone.spared_versions)
        for tombstone in tombstones
    )
