"""What a user's state takes of the disk, and how they can free some."""

import asyncio
from collections import Counter, defaultdict
from typing import Any

from fastapi import APIRouter

from sessionstore import Store
from sessionstore.server.routes.responses import RESPONSE_PREFIX
from sessionstore.server.services import Kept, Served, User

router = APIRouter(prefix="/v1")

_MOST_NAMED = 20


@router.get("/storage")
def storage(store: Kept, user: User) -> dict[str, Any]:
    stats = store.stats()
    own = [part for part in stats.usage if part.user == user]
    total, anonymous = sum(part.bytes for part in own), sum(part.anonymous_bytes for part in own)
    return {
        "user": user,
        "bytes": total,
        "anonymous_bytes": anonymous,
        "transcript_bytes": sum(part.bytes for part in stats.transcripts if part.user == user),
        "transcript_limit": stats.limits.max_user_transcript_bytes,
        "quota": stats.limits.quota_of(user),
        "store_limit": stats.limits.max_bytes,
        "parts": _parts(store, user, total, anonymous, sum(part.unanswered_bytes for part in own)),
    }


def _parts(store: Store, user: str, total: int, anonymous: int, unanswered: int) -> list[dict[str, Any]]:
    """They add up to the total, since each row counts once, however many sessions hold it."""
    # For each segment: up to which position its children need it, and for which sessions.
    needs: dict[int | None, list[tuple[int, set[str]]]] = defaultdict(list)
    alone, kinds = Counter[str](), Counter[str]()
    for segment in reversed(store.segments(user=user)):  # Children come before their parents.
        size = segment.size + sum(each.size for each in segment.checkpoints) if segment.user == user else 0
        ending = (segment.start + segment.length, {name for _, name in segment.sessions})
        ordered = sorted([ending, *needs.pop(segment.id, ())], key=lambda need: -need[0])
        edges = [size * (stop - segment.start) // segment.length for stop, _ in ordered]
        holders: set[str] = set()
        for (_, more), top, bottom in zip(ordered, edges, [*edges[1:], 0], strict=True):
            names = [name for name in holders | more if not name.startswith(RESPONSE_PREFIX)]
            holders = set(names[:2] or list(holders | more)[:1])  # Any more would tell nothing new.
            if len(names) == 1:
                alone[names[0]] += top - bottom
            elif holders:
                kinds["common" if names else "responses"] += top - bottom
        needs[segment.parent].append((segment.start, holders))
    largest = dict(alone.most_common(_MOST_NAMED))
    kinds["other_sessions"] = alone.total() - sum(largest.values())
    kinds["former_branches"] = total - anonymous - kinds.total() - sum(largest.values())
    kinds["unanswered"], kinds["anonymous"] = unanswered, anonymous - unanswered
    parts = [{"kind": "session", "name": name, "bytes": size} for name, size in largest.items() if size]
    return parts + [{"kind": kind, "bytes": size} for kind, size in kinds.items() if size > 0]


@router.delete("/storage/anonymous")
async def erase_anonymous_state(services: Served, store: Kept, user: User) -> dict[str, Any]:
    removed = await asyncio.to_thread(store.delete_user, user, anonymous_only=True)
    await services.dispatcher.forget_deleted()
    return {"bytes_freed": removed.bytes_freed, "warning": removed.detail or None}
