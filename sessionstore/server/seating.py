"""Let waiting turns in fairly, as room becomes free."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from sessionstore import tokens
from sessionstore.server.turn import Turn

Seat = TypeVar("Seat")


@dataclass(eq=False)
class _Waiter(Generic[Seat]):
    user: str
    take: Callable[[], Seat | None]
    seat: "asyncio.Future[Seat]"


class Seating(Generic[Seat]):
    """The user with the fewest turns running goes first. Nobody passes them, so a large request cannot starve."""

    def __init__(self, give_back: Callable[[Seat], object]) -> None:
        self._give_back = give_back
        self._waiting: list[_Waiter[Seat]] = []
        self._seated: Counter[str] = Counter()

    @contextlib.asynccontextmanager
    async def seat(self, turn: Turn, take: Callable[[], Seat | None]) -> AsyncIterator[Seat | None]:
        """`take` gives None while there is no room. This gives None if the turn is cancelled while it waits."""
        waiter = _Waiter(turn.user, take, asyncio.get_running_loop().create_future())
        self._waiting.append(waiter)
        try:
            self._admit()
            if not waiter.seat.done():
                await turn.unless_cancelled(waiter.seat)
            yield waiter.seat.result() if waiter.seat.done() else None
        finally:
            if waiter.seat.done():
                self._seated -= Counter([turn.user])
                self._give_back(waiter.seat.result())
            else:
                self._waiting.remove(waiter)
            self._admit()

    def _admit(self) -> None:
        while self._waiting:
            first = min(self._waiting, key=lambda waiter: self._seated[waiter.user])
            if (seat := first.take()) is None:
                return
            self._waiting.remove(first)
            self._seated[first.user] += 1
            first.seat.set_result(seat)


def continued_tokens(held: list[int], prompt: bytes) -> int:
    """How much of a seat's state a prompt reuses, or 0 if under half: another conversation is worth keeping."""
    common = tokens.common_length(held, prompt)
    return common if 2 * common >= len(held) else 0
