"""Bring a prompt's state down from the remote, while that is quicker than computing it.

Each object is saved as an engine's rows are, so it meets the same limits and the same order of commits.
"""

import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace

from sessionstore import tokens
from sessionstore.catalogue import geometries, ledger, remote_state
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.remote_state import MARK_EVERY, Fate, Match, Record
from sessionstore.catalogue.segments import SHARED
from sessionstore.errors import RemoteError, SessionConflict
from sessionstore.folder.opened import Folder
from sessionstore.geometry import Geometry
from sessionstore.operations import loading, prefix, saving
from sessionstore.operations.planning import SaveRequest
from sessionstore.payload.rows import Rows
from sessionstore.remote import objects
from sessionstore.remote.bucket import outcome
from sessionstore.remote.vault import Vault
from sessionstore.results import TurnStart

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 2.0
"""A fetch ends when nothing has come for so long, or when it is so far behind computing."""
_MEMORY_SECONDS = 30
_BYTES_AHEAD = 32 * 2**20
_OBJECTS_AHEAD = 4
_MOST_DAMAGED = 4


class Pace:
    """The speed of a fetch that was given up. For a while, none is tried that this would be too slow for."""

    def __init__(self) -> None:
        self._bytes_a_second, self._until = math.inf, 0.0

    def note(self, bytes_a_second: float) -> None:
        self._bytes_a_second, self._until = bytes_a_second, time.monotonic() + _MEMORY_SECONDS

    def allows(self, bytes_a_second: float) -> bool:
        return time.monotonic() > self._until or self._bytes_a_second > bytes_a_second


def fetch(
    folder: Folder,
    vault: Vault,
    pace: Pace,
    geometry: Geometry,
    ids: bytes,
    user: str,
    tokens_a_second: float,
    tries: int = _MOST_DAMAGED,
) -> int:
    """Returns how many more tokens can be resumed."""
    with folder.catalogue.read() as db:
        id_, totals = geometries.find(db, geometry), ledger.totals(db)
        path = prefix.walk(db, id_, user, ids).sound()
        had = prefix.resumable(db, path, user, ids)
        wanted = _wanted(db, id_, geometry, ids, user, path.length, had)
    if not wanted:
        return 0
    needed = sum(record.size for record, _ in wanted) / max(1, wanted[-1].reach - had) * tokens_a_second
    if not pace.allows(needed):
        return 0
    turn = TurnStart(None, None, True, totals.erasures_begun, totals.clock)
    request = SaveRequest(geometry, ids, None, 0, user, user, turn=turn, if_erasures=totals.erasures_begun)
    download = _Download(vault, [record for record, _ in wanted], needed)
    damaged = None
    try:
        for record, sealed in download:
            data = sealed and vault.key.open(record.object, sealed, objects.place_of(record, geometry, ids))
            if not data:
                vault.require_ours(PATIENCE_SECONDS)
                damaged = record
                break
            if not _save(folder, request, record, data):
                break
    except SessionConflict:  # Something was deleted meanwhile, and this may be its state.
        pass
    except RemoteError as error:
        log.warning("%s", error)
        pace.note(0)
    except TimeoutError:
        log.info("the remote is slower than computing")
        pace.note(download.bytes_a_second)
    finally:
        download.cancel()
    with folder.catalogue.read() as db:
        gained = max(0, prefix.resumable(db, prefix.walk(db, id_, user, ids), user, ids) - had)
    if damaged:
        log.warning("the remote's state from token %d is missing or damaged", damaged.start)
        with folder.catalogue.write() as db:
            remote_state.set_fate(db, [damaged.object], Fate.GOES)
        if tries > 1:  # Without that object, an earlier checkpoint or another copy may serve.
            gained += fetch(folder, vault, pace, geometry, ids, user, tokens_a_second, tries - 1)
    return gained


def _wanted(
    db: Db, id_: int | None, geometry: Geometry, ids: bytes, user: str, rows: int, had: int
) -> list[Match]:
    """Objects that go on from the `rows` that are here, and for a checkpointed geometry, the last checkpoint."""
    found = remote_state.matches(db, id_, user, ids, max(0, had - MARK_EVERY))
    chain: list[Match] = []
    covered = perhaps = rows
    if mid := [match for match in found if match.record.start < rows and match.reach < match.record.stop]:
        # The rows between a mark and the next branch cannot be seen from here, and may be in one of these.
        found = [*found, *(match._replace(reach=rows + 1) for match in mid if _leads_on(match, found, rows))]
    while usable := [
        m for m in found if not m.record.is_checkpoint and m.record.start <= perhaps and m.reach > covered
    ]:
        chain.append(best := max(usable, key=lambda match: match.reach))
        covered, perhaps = best.reach, min(best.record.stop, best.reach + MARK_EVERY - 1)
    if not geometry.checkpointed:
        # A whole object is not worth a few tokens, such as the template's own that every prompt begins with.
        return (
            chain
            if chain and (chain[-1].reach == chain[-1].record.stop or covered >= rows + MARK_EVERY)
            else []
        )
    ends = [match for match in found if match.record.is_checkpoint and had < match.reach <= perhaps]
    return [*(match for match in chain if match.record.start < ends[-1].reach), ends[-1]] if ends else []


def _leads_on(match: Match, found: list[Match], rows: int) -> bool:
    return any(
        rows < other.record.start < min(match.record.stop, match.reach + MARK_EVERY) for other in found
    )


def _save(folder: Folder, request: SaveRequest, record: Record, data: bytes) -> bool:
    """False if the store has no room for more."""
    geometry, ids = request.geometry, request.ids
    if record.is_checkpoint:
        # A user's checkpoint needs a row of theirs before it, even where the shared rows go that far.
        rows, stop = Rows.allocate(geometry, record.stop - 1, record.stop), record.stop
        if loading.load(folder, geometry, ids, request.user, rows.start, rows, rows_only=True).length < stop:
            return False
        request = replace(request, checkpoints={stop: objects.unpack_checkpoint(data)})
    else:
        own_ids, rows = objects.unpack_rows(data, geometry, record)
        stop = record.start + tokens.common_length(own_ids, tokens.cut(ids, record.start, record.stop))
    if record.owner == SHARED:
        with folder.catalogue.read() as db:  # Shared rows hang only from shared rows.
            if prefix.walk(db, record.geometry, SHARED, ids).sound().length >= rows.start:
                request = replace(request, owner=SHARED)
    return not saving.save(
        folder, replace(request, ids=tokens.cut(ids, 0, stop), rows=rows, stop=stop)
    ).detail


class _Download:
    """Objects in order, a few ahead. Raises TimeoutError once they fall behind `needed` bytes a second."""

    def __init__(self, vault: Vault, records: list[Record], needed: float) -> None:
        self._vault, self._records, self._needed = vault, records, needed
        self._calls: dict[int, Future[bytes | None]] = {}
        self._began = self._last_heard = time.monotonic()
        self._arrived = 0

    @property
    def bytes_a_second(self) -> float:
        return self._arrived / (time.monotonic() - self._began)

    def __iter__(self) -> Iterator[tuple[Record, bytes | None]]:
        for index, record in enumerate(self._records):
            for ahead in range(index + len(self._calls), min(index + _OBJECTS_AHEAD, len(self._records))):
                if (
                    ahead == index
                    or sum(each.size for each in self._records[index : ahead + 1]) <= _BYTES_AHEAD
                ):
                    self._calls[ahead] = self._vault.bucket.get(self._records[ahead].object, self._hear)
            self._last_heard = time.monotonic()
            yield record, self._await(self._calls[index])
            del self._calls[index]

    def cancel(self) -> None:
        for call in self._calls.values():
            call.cancel()

    def _hear(self, size: int) -> None:
        self._arrived, self._last_heard = self._arrived + size, time.monotonic()

    def _await(self, call: Future[bytes | None]) -> bytes | None:
        while True:
            limit = min(self._last_heard, self._began + self._arrived / self._needed) + PATIENCE_SECONDS
            left = limit - time.monotonic()
            try:
                return outcome(call, max(0, left))
            except TimeoutError:
                if left <= 0:
                    raise
