"""Put payloads that no row names back into the tree. Each file says where it belongs; they may overlap."""

import bisect
import heapq
import itertools
from collections import defaultdict
from typing import NamedTuple

from sessionstore import disk, tokens
from sessionstore.catalogue import geometries, ledger, segments, sessions
from sessionstore.catalogue.connections import Db
from sessionstore.catalogue.segments import SHARED, Written
from sessionstore.folder.opened import Folder
from sessionstore.operations import editing, prefix
from sessionstore.payload import layout, reading
from sessionstore.payload.layout import Damage, File, Place
from sessionstore.payload.rows import Rows

_PER_TRANSACTION = 256


class _Stray(NamedTuple):
    place: Place
    file: File

    @property
    def stop(self) -> int:
        return self.place.start + self.file.rows


class _Queue:
    """Files wait under the hash of the ids before them, until some path spells those ids."""

    def __init__(self, strays: list[_Stray]) -> None:
        self._waiting = defaultdict(list)
        for stray in strays:
            self._waiting[stray.place.prefix_hash].append(stray)
        self._starts = sorted({stray.place.start for stray in strays})
        self._order = itertools.count()
        self.ready: list[tuple[tuple[int, ...], _Stray, bytes]] = []

    def reveal(self, ids: bytes, start: int) -> None:
        """`ids` are known, and were not before position `start`."""
        last = bisect.bisect_right(self._starts, tokens.count(ids))
        positions = self._starts[bisect.bisect_left(self._starts, start) : last]
        for position, digest in zip(positions, tokens.prefix_hashes(ids, positions), strict=True):
            for stray in self._waiting.pop(digest, ()):
                self.push(stray, tokens.cut(ids, 0, position) + stray.place.tokens)

    def push(self, stray: _Stray, ids: bytes) -> None:
        # Parents first; then the longest, which makes the pieces that it was merged from needless.
        rank = (stray.place.start, stray.place.owner == SHARED, -stray.stop, next(self._order))
        heapq.heappush(self.ready, (rank, stray, ids))


def adopt(folder: Folder, paths: list[str]) -> None:
    """Files that are damaged, needless or cut off from position 0 are removed."""
    strays = list(filter(None, (_verified(folder, path) for path in paths)))
    for parent in {(folder.root / stray.file.path).parent for stray in strays}:
        disk.sync_folder(parent)
    queue = _Queue(strays)
    queue.reveal(b"", 0)
    with folder.catalogue.read() as db:
        for segment in segments.parents_first(db) if strays else ():
            queue.reveal(segments.ids_before(db, segment) + segment.tokens, segment.start)
    while queue.ready:
        with folder.catalogue.write() as db:
            overlap = _attach_some(db, queue)
        if overlap:
            _attach_tail(folder, *overlap)
    with folder.catalogue.write() as db:
        for row in sessions.select(db, "1 ORDER BY last_use", ()) if strays else ():
            editing.record_stored_state(db, row, sessions.read_ids(db, row.id))
    folder.discard_files(paths)


def _verified(folder: Folder, path: str) -> _Stray | None:
    try:
        header, file = reading.identify(folder.root, path)
        reading.read(folder.root, file, header.place)
    except (Damage, FileNotFoundError):
        return None
    with disk.closing(disk.open_existing(folder.root / path)) as descriptor:
        disk.sync(descriptor)  # its writer may have been killed before it could
    return _Stray(header.place, file)


def _attach_some(db: Db, queue: _Queue) -> tuple[_Stray, bytes, int] | None:
    """Stops at a file whose first rows the tree has already, and returns where its new ones start."""
    for _ in range(_PER_TRANSACTION):
        if not queue.ready:
            break
        _, stray, ids = heapq.heappop(queue.ready)
        queue.reveal(ids, stray.place.start)
        covered = _attach(db, Written(stray.place, stray.file, tokens.token_hash(ids)), ids)
        if stray.place.start < covered < stray.stop:
            return stray, ids, covered
    return None


def _attach(db: Db, written: Written, ids: bytes) -> int:
    """Returns how many of `ids` the tree had. The file is used only if that is just where it starts."""
    place = written.place
    geometry = geometries.register(db, place.geometry)
    path = prefix.walk(db, geometry, place.owner, ids)
    if path.length == place.start:
        now = ledger.tick(db)
        segment = segments.insert(db, geometry, path.last_id, written, now)
        editing.record_end(db, prefix.Path([*path.segments, segment], segment.stop), place.owner, None, now)
    return path.length


def _attach_tail(folder: Folder, stray: _Stray, ids: bytes, start: int) -> None:
    rows = Rows.allocate(stray.place.geometry, start, stray.stop)
    reading.read(folder.root, stray.file, stray.place, rows, stray.stop)
    with folder.staging() as staging:
        (written,) = staging.write(ids, stray.place.owner, [(start, stray.stop)], rows, layout.RAW)
        with staging.commit() as (db, used):
            if _attach(db, written, ids) == start:
                used.append(written)
