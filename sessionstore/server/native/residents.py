"""The conversations that are in memory, within a budget. Only the event loop calls this."""

from dataclasses import dataclass

from sessionstore import Geometry, Store, tokens
from sessionstore.engine.conversation import Conversation
from sessionstore.server.seating import continued_tokens

_MAX_BUSY = 8
_MAX_BUSY_FOR_A_USER = 6  # so that someone else's short message never waits for a long prefill to end
_MAX_RESIDENTS = 256


@dataclass(eq=False)
class Resident:
    conversation: Conversation
    rows: int
    """What it may hold, and what the budget counts."""
    busy: bool = True
    may_be_erased: bool = False
    """Something was deleted while it was busy."""


class Residents:
    def __init__(self, store: Store | None, budget_rows: int) -> None:
        self._store = store
        self._budget_rows = budget_rows
        self._residents: list[Resident] = []  # least recently used first
        self._erasures = store.erasures() if store else 0

    def __len__(self) -> int:
        return len(self._residents)

    @property
    def rows(self) -> int:
        return sum(resident.rows for resident in self._residents)

    def take(self, user: str, geometry: Geometry, ids: list[int], rows: int) -> Resident | None:
        """This conversation as it was left, or an empty one, with room for `rows`. None while there is no room."""
        busy = [resident for resident in self._residents if resident.busy]
        free_rows = self._budget_rows - sum(resident.rows for resident in busy)
        own = sum(resident.conversation.user == user for resident in busy)
        if len(busy) >= _MAX_BUSY or own >= _MAX_BUSY_FOR_A_USER or rows > free_rows:
            return None
        taken = self._closest(user, geometry, ids, free_rows)
        if taken is None:
            taken = Resident(Conversation(geometry, user, self._store), rows)
            self._residents.append(taken)
        taken.busy, taken.rows = True, max(taken.rows, rows)
        while self.rows > self._budget_rows or len(self) > _MAX_RESIDENTS:
            self._drop(next(resident for resident in self._residents if not resident.busy))
        return taken

    def give_back(self, resident: Resident) -> None:
        resident.busy = False
        self._residents.remove(resident)
        self._residents.append(resident)

    def forget_erased(self) -> None:
        """After any delete, keep only what the store still has whole."""
        if self._store is None:
            return
        if (erasures := self._store.erasures()) != self._erasures:
            self._erasures = erasures
            for resident in self._residents:
                resident.may_be_erased = True
        for resident in [
            resident for resident in self._residents if resident.may_be_erased and not resident.busy
        ]:
            held = resident.conversation
            if self._store.match(held.geometry, held.ids, user=held.user) < len(held.ids):
                self._drop(resident)
            resident.may_be_erased = False

    def _closest(self, user: str, geometry: Geometry, ids: list[int], most_rows: int) -> Resident | None:
        wanted, best, longest = tokens.pack(ids), None, 0
        for resident in self._residents:
            held = resident.conversation
            if (
                not resident.busy
                and (held.user, held.geometry) == (user, geometry)
                and resident.rows <= most_rows
            ):
                common = continued_tokens(held.ids, wanted)
                if common > longest:
                    best, longest = resident, common
        return best

    def _drop(self, resident: Resident) -> None:
        self._residents.remove(resident)
        resident.conversation.clear()  # now, whoever still refers to it
