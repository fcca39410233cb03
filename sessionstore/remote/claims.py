"""Write an object only if it is absent, on a remote that may have no such request.

Backblaze B2 refuses `If-None-Match`, other servers ignore it, and exFAT has no hard links. So a writer leaves a
claim and then lists the claims. Of two that do so at once, at least one sees the other's, and steps back.
"""

import asyncio
import contextlib
import os
import random
from collections.abc import Callable

from sessionstore.errors import RemoteError
from sessionstore.remote.client import Client, Refused

_LAPSE_SECONDS = 60
"""Far longer than a try may take, so an older claim is a dead writer's."""
_TRIES = 8
_FIRST_PAUSE_SECONDS = 0.05
_WITHDRAWAL_SECONDS = 2


async def put_if_absent(client: Client, name: str, data: bytes, renew_deadline: Callable[[], object]) -> None:
    prefix = f"{name}-claim-"
    for attempt in range(_TRIES):
        renew_deadline()
        claim = prefix + os.urandom(8).hex()
        try:
            await client.put(claim, b"")
            is_alone = await _is_alone(client, prefix, claim)
            if await client.get(name, 0, int) is not None:
                return
            if is_alone:
                return await client.put(name, data)
        finally:
            with contextlib.suppress(RemoteError, TimeoutError):  # A claim that stays lapses.
                await asyncio.wait_for(client.delete(claim), _WITHDRAWAL_SECONDS)
        await asyncio.sleep(random.uniform(0, _FIRST_PAUSE_SECONDS * 2**attempt))
    raise Refused("another board is setting it up; try again in a minute")


async def _is_alone(client: Client, prefix: str, claim: str) -> bool:
    claims = await client.starting_with(prefix)
    if (now := claims.pop(claim, None)) is None:  # A listing that lags may lack a rival's claim too.
        return False
    lapsed = [rival for rival, written_at in claims.items() if written_at < now - _LAPSE_SECONDS]
    for rival in lapsed:
        await client.delete(rival)
    return len(lapsed) == len(claims)
