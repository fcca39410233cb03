"""Store a system prompt once for everyone."""

import asyncio
import contextlib

import xxhash

from sessionstore import Session, SessionConflict, SessionNotFound, Store, StoreError, StoreFull, tokens
from sessionstore.common import checks
from sessionstore.results import Progress
from sessionstore.server.turn import Backend

_MARK = "shared_prompt"


def warm(
    backend: Backend, store: Store, system: str, name: str | None, user: str, progress: Progress
) -> Session:
    geometry, message = backend.geometry, {"role": "system", "content": system}
    if geometry is None:
        raise StoreError("this model's state cannot be stored")
    if name is None:
        name = f"system-{xxhash.xxh3_64_hexdigest(ascii((geometry.fingerprint, system)).encode())[:8]}"
    with contextlib.suppress(SessionNotFound):
        existing = store.session(checks.name(name, "a session's name"), user=user)
        if not existing.metadata.get(_MARK) or existing.message_count > 1:
            raise SessionConflict(f"session {name!r} is a conversation; choose another name")

    async def compute() -> list[int]:
        """All that two conversations with this system prompt have in common."""
        first, second = [
            await backend.prompt_ids([message, {"role": "user", "content": text}]) for text in ("A", "?")
        ]
        ids = first[: tokens.common_length(first, second)]
        await backend.share(ids, progress)
        return ids

    ids = asyncio.run(compute())
    saved = store.save(
        geometry,
        ids,
        None,
        session=name,
        user=user,
        messages=[message | {"end": len(ids)}],
        metadata={_MARK: True},
        shared=True,
    )
    if saved.length < len(ids):
        store.delete(name, user=user)
        raise StoreFull(
            f"the store's limits keep only {saved.length:,} of the prompt's {len(ids):,} tokens; raise them"
        )
    store.pin(name, user=user)
    return store.session(name, user=user)
