"""Deal with the payloads that no row names.

Those of a writer that died were never committed, and the next open removes them. A repair puts any others back into
the tree: each file says where it belongs, and they may overlap.
"""

import bisect
import contextlib
import heapq
import itertools
from collections import defaultdict
from typing import NamedTuple

from sessionstore.store import eviction, holding, prefix, removal, tokens
from sessionstore.store.catalogue import checkpoints, geometries, ledger, segments, sessions
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.entries import ANY_CONVERSATION
from sessionstore.store.catalogue.segments import ROOT, SHARED
from sessionstore.store.files import disk, layout, reading, writer
from sessionstore.store.files.folder import Folder
from sessionstore.store.files.layout import Damage, File, Place, Written
from sessionstore.store.files.rows import PlaneRows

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


def recover(folder: Folder) -> None:
    """The payloads are listed only if there is a dead writer."""
    with removal.best_effort():
        folder.catalogue.index_left_over()
    with writer.dead_writers(folder.root) as dead:
        with folder.catalogue.read() as db:
            if not dead and not removal.is_unfinished(db):
                return
            owners = ledger.owners(db)
        paths = writer.payload_paths(folder.root) if dead else ()
        folder.writer.discard([path for path in paths if writer.writer_of(path) in dead])
        for name in dead:
            disk.unlink(folder.root / writer.WRITERS / name)
    if dead:  # It may have died between a save and that save's evictions.
        eviction.keep_limits(folder, owners)
    else:
        removal.finish(folder, wait=False)


def adopt(folder: Folder, paths: list[str]) -> None:
    """Files that are damaged, needless or cut off from position 0 are removed."""
    orphans: list[_Orphan] = []
    loose_checkpoints: dict[Place, File] = {}
    for path in paths:
        with contextlib.suppress(Damage, FileNotFoundError):
            header, file = reading.identify(folder.root, path)
            reading.verify(folder.root, file, header.place)
            if file.rows:
                orphans.append(_Orphan(header.place, file))
            else:
                loose_checkpoints[header.place] = file
    _sync_files(folder, [*(orphan.file for orphan in orphans), *loose_checkpoints.values()])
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
        for row in sessions.oldest_first(db) if orphans else ():
            holding.record_stored_state(db, row.id)
        _attach_checkpoints(db, loose_checkpoints)
    folder.writer.discard(paths)


def _sync_files(folder: Folder, files: list[File]) -> None:
    """Their writer may have been killed before it could sync them."""
    for file in files:
        with disk.closing(disk.open_existing(folder.root / file.path)) as descriptor:
            disk.sync(descriptor)
    for parent in {(folder.root / file.path).parent for file in files}:
        disk.sync_folder(parent)


def _attach_checkpoints(db: Db, loose: dict[Place, File]) -> None:
    positions = sorted({place.start for place in loose})
    tree = segments.checkpointed(db) if loose else []
    for segment in tree:
        first, last = (bisect.bisect_right(positions, edge) for edge in (segment.start, segment.stop))
        within = positions[first:last]
        ids = segments.ids_before(db, segment) + segment.tokens if within else b""
        held = {found.position for found in checkpoints.past(db, segment.id, 0) if not found.damaged}
        for position, token_hash in zip(within, tokens.prefix_hashes(ids, within), strict=True):
            place = Place(geometries.get(db, segment.geometry), segment.owner, position, token_hash)
            if position not in held and (file := loose.pop(place, None)):
                checkpoints.put(db, segment.id, position, file, ledger.tick(db).clock)
    for root in (segment for segment in tree if segment.parent == ROOT):
        eviction.thin_below(db, root)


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
        holding.record_end(db, whole, place.owner, None, now, quotes=ANY_CONVERSATION)
    return path.length


def _attach_tail(folder: Folder, orphan: _Orphan, ids: bytes, start: int) -> None:
    rows = PlaneRows.allocate(orphan.place.geometry, start, orphan.stop)
    reading.read_segment(folder.root, orphan.file, orphan.place, rows, orphan.stop)
    with folder.writer.staging() as staging:
        (written,) = staging.write(
            layout.segment_drafts(ids, orphan.place.owner, [(start, orphan.stop)], rows)
        )
        with staging.commit() as (db, used):
            if _attach(db, written, ids) == start:
                used.append(written.file)
