"""Bring a prompt's state down from the remote, while that is quicker than computing it.

It is saved as an engine's rows are, so it meets the same limits and the same order of commits.
"""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from sessionstore.errors import RemoteError, SessionConflict
from sessionstore.remote.bucket import outcome
from sessionstore.remote.vault import Vault, place_of, unpack_checkpoint, unpack_rows
from sessionstore.store import eviction, holding, load, prefix, save, tokens
from sessionstore.store.catalogue import geometries, ledger, remote_state, replicas
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.remote_state import MARK_EVERY, Fate, Match, Record
from sessionstore.store.catalogue.segments import SHARED
from sessionstore.store.files.folder import Folder
from sessionstore.store.files.rows import PlaneRows
from sessionstore.store.geometry import Geometry
from sessionstore.store.results import TurnStart
from sessionstore.store.save import SaveRequest

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 2.0
"""A fetch ends when nothing has come for so long, or when it is so far behind computing."""
_MEMORY_SECONDS = 30
_BYTES_AHEAD = 32 * 2**20
_OBJECTS_AHEAD = 16
# Each save looks up the whole path, so smaller objects are saved together.
_LARGE_OBJECT_BYTES, _BATCH_BYTES = 4 * 2**20, 32 * 2**20
_MOST_DAMAGED = 4


class Pace:
    """The speed of a fetch that was given up. For a while, none is tried that this would be too slow for."""

    def __init__(self) -> None:
        self._bytes_a_second, self._until = math.inf, 0.0

    def note(self, bytes_a_second: float) -> None:
        self._bytes_a_second, self._until = bytes_a_second, time.monotonic() + _MEMORY_SECONDS

    def allows(self, bytes_a_second: float) -> bool:
        return time.monotonic() > self._until or self._bytes_a_second > bytes_a_second


class _Batch:
    """Rows that have come down and follow one another. Closing it saves them."""

    def __init__(self, folder: Folder, request: SaveRequest) -> None:
        self._folder, self._request = folder, request
        self._parts: list[tuple[Record, PlaneRows, int]] = []
        self._bytes = 0

    def add(self, record: Record, data: bytes) -> bool:
        """False if the store has no room for more."""
        if record.is_checkpoint:
            return self.close() and self._save_checkpoint(record, data)
        own_ids, rows = unpack_rows(data, self._request.geometry, record)
        stop = record.start + tokens.common_length(
            own_ids, tokens.cut(self._request.ids, record.start, record.stop)
        )
        is_large = len(data) >= _LARGE_OBJECT_BYTES
        for last, _, reached in self._parts[-1:]:
            follows = last.owner == record.owner and last.start <= record.start <= reached < stop
            if (is_large or not follows) and not self.close():
                return False
        self._parts.append((record, rows, stop))
        self._bytes += len(data)
        return self.close() if is_large or self._bytes >= _BATCH_BYTES else True

    def close(self) -> bool:
        parts, self._parts, self._bytes = self._parts, [], 0
        if not parts:
            return True
        record, rows, stop = parts[-1]
        if len(parts) > 1:
            edges = [*(part.start for _, part, _ in parts[1:]), stop]
            cut = [(part, edge) for (_, part, _), edge in zip(parts, edges, strict=True)]
            arrays = [
                np.concatenate([part.plane_rows(plane, part.start, edge) for part, edge in cut])
                for plane in range(len(rows.planes))
            ]
            rows = PlaneRows(rows.geometry, arrays, parts[0][1].start)
        return self._save(self._request, record, rows, stop)

    def _save_checkpoint(self, record: Record, data: bytes) -> bool:
        """A user's checkpoint needs a row of theirs before it, even where the shared rows go that far."""
        request, stop = self._request, record.stop
        rows = PlaneRows.allocate(request.geometry, stop - 1, stop)
        hit = load.load(
            self._folder, request.geometry, request.ids, request.user, rows.start, rows, rows_only=True
        )
        taken = {stop: unpack_checkpoint(data)}
        return hit.length >= stop and self._save(replace(request, checkpoints=taken), record, rows, stop)

    def _save(self, request: SaveRequest, record: Record, rows: PlaneRows, stop: int) -> bool:
        """The delete of the conversation that computed them takes these rows too."""
        if record.owner == SHARED:
            with self._folder.catalogue.read() as db:  # Shared rows hang only from shared rows.
                if prefix.walk(db, record.geometry, SHARED, request.ids).sound().length >= rows.start:
                    request = replace(request, owner=SHARED)
        turn = request.turn and replace(request.turn, quotes=record.whose_words or None)
        request = replace(request, ids=tokens.cut(request.ids, 0, stop), rows=rows, stop=stop, turn=turn)
        return not save.save(self._folder, request).detail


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

    def close(self) -> None:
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
        found = [] if id_ is None else remote_state.matches(db, id_, user, ids, max(0, had - MARK_EVERY))
    wanted = _wanted(found, geometry, path.length, had)
    if not wanted:
        return 0
    needed = sum(record.size for record, _ in wanted) / max(1, wanted[-1].reach - had) * tokens_a_second
    if not pace.allows(needed):
        return 0
    turn = TurnStart(None, None, True, totals.erasures_begun, totals.clock)
    request = SaveRequest(geometry, ids, None, 0, user, user, turn=turn, if_erasures=totals.erasures_begun)
    download = _Download(vault, [record for record, _ in wanted], needed)
    starts, batch, damaged = sorted({record.start for record, _ in wanted}), _Batch(folder, request), None
    before = dict(zip(starts, tokens.prefix_hashes(ids, starts), strict=True))
    try:
        with contextlib.closing(download), contextlib.closing(batch):
            for record, sealed in download:
                place = place_of(record, geometry, before[record.start])
                if not (data := sealed and vault.key.open(record.object, sealed, place)):
                    vault.require_ours(PATIENCE_SECONDS)
                    damaged = record
                    break
                if not batch.add(record, data):
                    break
    except SessionConflict:  # Something was deleted meanwhile, and this may be its state.
        pass
    except RemoteError as error:
        log.warning("%s", error)
        pace.note(0)
    except TimeoutError:
        log.info("the remote is slower than computing")
        pace.note(download.bytes_a_second)
    with folder.catalogue.read() as db:
        gained = max(0, prefix.resumable(db, prefix.walk(db, id_, user, ids), user, ids) - had)
    if gained:
        folder.catalogue.note(lambda db: _tidy(db, [record for record, _ in wanted], ids, user))
    if damaged:
        log.warning("the remote's state from token %d is missing or damaged", damaged.start)
        with folder.catalogue.write() as db:
            remote_state.set_fate(db, [damaged.object], Fate.GOES)
        if tries > 1:  # Without that object, an earlier checkpoint or another copy may serve.
            gained += fetch(folder, vault, pace, geometry, ids, user, tokens_a_second, tries - 1)
    return gained


def _tidy(db: Db, fetched: list[Record], ids: bytes, user: str) -> None:
    """Give the state to the sessions that computed it, and thin the checkpoints that several boards have sent."""
    for replica in replicas.of_conversation(db, fetched[-1].whose_words):
        holding.record_stored_state(db, replica.id)
    if fetched[-1].is_checkpoint:
        found = remote_state.matches(db, fetched[-1].geometry, user, ids)
        own = [
            r
            for r, _ in found
            if r.is_checkpoint and r.conversation == fetched[-1].conversation and r.owner == user
        ]
        surplus = eviction.thinned_out({record.stop for record in own})
        remote_state.set_fate(db, [record.object for record in own if record.stop in surplus], Fate.GOES)


def _wanted(found: list[Match], geometry: Geometry, rows: int, had: int) -> list[Match]:
    """Objects that go on from the `rows` that are here, and for a checkpointed geometry, the last checkpoint."""
    chain: list[Match] = []
    covered = perhaps = rows
    if mid := [match for match in found if match.record.start < rows and match.reach < match.record.stop]:
        # The rows between a mark and the next branch cannot be seen from here, and may be in one of these.
        found = [*found, *(match._replace(reach=rows + 1) for match in mid if _leads_on(match, found, rows))]
    waiting = sorted((m for m in found if not m.record.is_checkpoint), key=lambda m: m.record.start)[::-1]
    while True:
        usable = []
        while waiting and waiting[-1].record.start <= perhaps:
            usable.append(waiting.pop())
        best = max(usable, key=lambda match: match.reach, default=None)
        if best is None or best.reach <= covered:
            break
        chain.append(best)
        covered, perhaps = best.reach, min(best.record.stop, best.reach + MARK_EVERY - 1)
    if not geometry.checkpointed:
        # A whole object is not worth a few tokens, such as the template's own that every prompt begins with.
        is_worth_it = chain and (chain[-1].reach == chain[-1].record.stop or covered >= rows + MARK_EVERY)
        return chain if is_worth_it else []
    ends = [match for match in found if match.record.is_checkpoint and had < match.reach <= perhaps]
    return [*(match for match in chain if match.record.start < ends[-1].reach), ends[-1]] if ends else []


def _leads_on(match: Match, found: list[Match], rows: int) -> bool:
    return any(
        rows < other.record.start < min(match.record.stop, match.reach + MARK_EVERY) for other in found
    )
