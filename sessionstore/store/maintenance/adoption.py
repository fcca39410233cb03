"""Put payloads that no row names back into the tree. Each file says where it belongs; they may overlap."""

import bisect
import contextlib
import heapq
import itertools
from collections import defaultdict
from typing import NamedTuple

from sessionstore.store import editing, prefix, thinning, tokens
from sessionstore.store.catalogue import checkpoints, geometries, ledger, segments, sessions
from sessionstore.store.catalogue.connections import Db
from sessionstore.store.catalogue.entries import ANY_CONVERSATION
from sessionstore.store.catalogue.segments import ROOT, SHARED, Written
from sessionstore.store.files import checkpoints as checkpoint_files
from sessionstore.store.files import disk, layout, reading
from sessionstore.store.files.layout import Damage, File, Place
from sessionstore.store.files.opened import Folder
from sessionstore.store.files.rows import Rows

_PER_TRANSACTION = 256


class _Orphan(NamedTuple):
    place: Place
    file: File

    @property
    def stop(self) -> int:
        return self.place.start + self.file.rows


class _Queue:
    """Files wait under the hash of the ids before them, until some path spells those ids."""

    def __init__(self, orphans: list[_Orphan]) -> None:
        self._waiting = defaultdict(list)
        for orphan in orphans:
            self._waiting[orphan.place.prefix_hash].append(orphan)
        self._starts = sorted({orphan.place.start for orphan in orphans})
        self._order = itertools.count()
        self.ready: list[tuple[tuple[int, ...], _Orphan, bytes]] = []

    def reveal(self, ids: bytes, start: int) -> None:
        """`ids` are known, and were not before position `start`."""
        last = bisect.bisect_right(self._starts, tokens.count(ids))
        positions = self._starts[bisect.bisect_left(self._starts, start) : last]
        for position, digest in zip(positions, tokens.prefix_hashes(ids, positions), strict=True):
            for orphan in self._waiting.pop(digest, ()):
                self.push(orphan, tokens.cut(ids, 0, position) + orphan.place.tokens)

    def push(self, orphan: _Orphan, ids: bytes) -> None:
        # Parents first; then the longest, which makes the pieces that it was merged from needless.
        rank = (orphan.place.start, orphan.place.owner == SHARED, -orphan.stop, next(self._order))
        heapq.heappush(self.ready, (rank, orphan, ids))


def adopt(folder: Folder, paths: list[str]) -> None:
    """Files that are damaged, needless or cut off from position 0 are removed."""
    orphans: list[_Orphan] = []
    loose_checkpoints: dict[checkpoint_files.Place, File] = {}
    for path in paths:
        with contextlib.suppress(Damage, FileNotFoundError):
            if checkpoint_files.is_one(folder.root, path):
                described, file = checkpoint_files.identify(folder.root, path)
                checkpoint_files.read(folder.root, file, described.place)
                loose_checkpoints[described.place] = file
            else:
                header, file = reading.identify(folder.root, path)
                reading.read(folder.root, file, header.place)
                orphans.append(_Orphan(header.place, file))
    _sync(folder, [*(orphan.file for orphan in orphans), *loose_checkpoints.values()])
    queue = _Queue(orphans)
    queue.reveal(b"", 0)
    with folder.catalogue.read() as db:
        for segment in segments.parents_first(db) if orphans else ():
            queue.reveal(segments.ids_before(db, segment) + segment.tokens, segment.start)
    while queue.ready:
        with folder.catalogue.write() as db:
            overlap = _attach_some(db, queue)
        if overlap:
            _attach_tail(folder, *overlap)
    with folder.catalogue.write() as db:
        for row in sessions.select(db, "1 ORDER BY last_use", ()) if orphans else ():
            editing.record_stored_state(db, row, sessions.read_ids(db, row.id))
        _attach_checkpoints(db, loose_checkpoints)
    folder.discard_files(paths)


def _sync(folder: Folder, files: list[File]) -> None:
    """Their writer may have been killed before it could sync them."""
    for file in files:
        with disk.closing(disk.open_existing(folder.root / file.path)) as descriptor:
            disk.sync(descriptor)
    for parent in {(folder.root / file.path).parent for file in files}:
        disk.sync_folder(parent)


def _attach_checkpoints(db: Db, loose: dict[checkpoint_files.Place, File]) -> None:
    positions = sorted({place.position for place in loose})
    tree = segments.select(db, "last_checkpoint IS NOT NULL") if loose else []
    for segment in tree:
        first, last = (bisect.bisect_right(positions, edge) for edge in (segment.start, segment.stop))
        within = positions[first:last]
        ids = segments.ids_before(db, segment) + segment.tokens if within else b""
        held = {found.position for found in checkpoints.past(db, segment.id, 0) if not found.damaged}
        for position, token_hash in zip(within, tokens.prefix_hashes(ids, within), strict=True):
            place = checkpoint_files.Place(
                geometries.get(db, segment.geometry), segment.owner, position, token_hash
            )
            if position not in held and (file := loose.pop(place, None)):
                checkpoints.put(db, segment.id, position, file, ledger.tick(db).clock)
    for root in (segment for segment in tree if segment.parent == ROOT):
        thinning.thin_below(db, root)


def _attach_some(db: Db, queue: _Queue) -> tuple[_Orphan, bytes, int] | None:
    """Stops at a file whose first rows the tree has already, and returns where its new ones start."""
    for _ in range(_PER_TRANSACTION):
        if not queue.ready:
            break
        _, orphan, ids = heapq.heappop(queue.ready)
        queue.reveal(ids, orphan.place.start)
        covered = _attach(db, Written(orphan.place, orphan.file, tokens.token_hash(ids)), ids)
        if orphan.place.start < covered < orphan.stop:
            return orphan, ids, covered
    return None


def _attach(db: Db, written: Written, ids: bytes) -> int:
    """Returns how many of `ids` the tree had. The file is used only if that is just where it starts."""
    place = written.place
    geometry = geometries.register(db, place.geometry)
    path = prefix.walk(db, geometry, place.owner, ids)
    if path.length == place.start:
        now = ledger.tick(db)
        segment = segments.insert(db, geometry, path.last_id, written, now)
        whole = prefix.Path([*path.segments, segment], segment.stop)
        editing.record_end(db, whole, place.owner, None, now, quotes=ANY_CONVERSATION)
    return path.length


def _attach_tail(folder: Folder, orphan: _Orphan, ids: bytes, start: int) -> None:
    rows = Rows.allocate(orphan.place.geometry, start, orphan.stop)
    reading.read(folder.root, orphan.file, orphan.place, rows, orphan.stop)
    with folder.staging() as staging:
        (written,) = staging.write(ids, orphan.place.owner, [(start, orphan.stop)], rows, layout.RAW)
        with staging.commit() as (db, used):
            if _attach(db, written, ids) == start:
                used.append(written.file)
