"""Merge runs of small segments, and compress cold segments and checkpoints."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator

from sessionstore.store import removal
from sessionstore.store.catalogue import checkpoints, entries, geometries, ledger, segments
from sessionstore.store.catalogue.checkpoints import Checkpoint
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.segments import Segment
from sessionstore.store.files import layout, reading, reserve
from sessionstore.store.files.folder import Folder
from sessionstore.store.files.layout import Damage
from sessionstore.store.results import Compacted, Progress

log = logging.getLogger(__name__)


def compact(folder: Folder, older_than: float, progress: Progress | None) -> Compacted:
    removal.finish(folder, wait=False)
    with folder.catalogue.read() as db:
        before = ledger.totals(db).bytes
        warm = segments.used_since(db, time.time() - older_than)
        planned = [(run, layout.RAW if run[-1].id in warm else layout.ZSTD) for run in _runs(db, warm)]
        raw = checkpoints.uncompressed(db)
    cold = [checkpoint for checkpoint in raw if checkpoint.segment not in warm]
    runs = [(run, codec) for run, codec in planned if len(run) > 1 or codec == layout.ZSTD != run[0].codec]
    merged = compressed = done = 0
    total = sum(segment.size for run, _ in runs for segment in run) + sum(found.size for found in cold)

    @contextlib.contextmanager
    def rewriting_of(size: int, position: int) -> Iterator[None]:
        nonlocal done
        if lacking := reserve.shortfall(folder.root, writing=size, growth=0):
            raise reserve.no_room(size, lacking)
        try:
            yield
        except Damage as damage:  # It is now marked, and the next save replaces it.
            log.warning("a file at token %d %s", position, damage)
        folder.writer.empty_trash()
        done += size
        if progress:
            progress(done, total)

    for run, codec in runs:
        with rewriting_of(sum(segment.size for segment in run), run[0].start):
            if removal.rewrite(folder, run, codec):
                merged += len(run) if len(run) > 1 else 0
                compressed += 1 if codec == layout.ZSTD else 0
    for checkpoint in cold:
        with rewriting_of(checkpoint.size, checkpoint.position):
            compressed += 1 if _compress_checkpoint(folder, checkpoint) else 0
    folder.catalogue.shrink(at_any_cost=True)
    with folder.catalogue.read() as db:
        return Compacted(merged, compressed, before, ledger.totals(db).bytes)


def _runs(db: Db, warm: set[int]) -> Iterator[list[Segment]]:
    """Every sound segment, in runs that can share a file.

    A run ends where a session does or two prompts diverge, so that eviction and pins still act on the same rows.
    """

    def kind_of(segment: Segment) -> tuple[str, int, bool]:
        return segment.owner, segment.one_off, segment.id in warm

    sound = [segment for segment in segments.parents_first(db) if not segment.damaged]
    ends = {entry.segment for entry in entries.in_segments(db, [segment.id for segment in sound])}
    following = defaultdict(list)
    for segment in sound:
        following[segment.parent, segment.start].append(segment)
    taken: set[int] = set()
    for first in sound:
        if first.id in taken:
            continue
        run, longest = [first], layout.segment_tokens(geometries.get(db, first.geometry))
        while run[-1].id not in ends and len(heirs := following[run[-1].id, run[-1].stop]) == 1:
            heir = heirs[0]
            if kind_of(heir) != kind_of(first) or heir.stop - first.start > longest:
                break
            run.append(heir)
        taken.update(segment.id for segment in run)
        yield run


def _compress_checkpoint(folder: Folder, checkpoint: Checkpoint) -> bool:
    """False if it does not compress, or changed meanwhile."""
    with folder.catalogue.read() as db:
        if not (current := checkpoints.get(db, checkpoint.id)):
            return False
        place = checkpoints.place_of(db, current)
    try:
        arrays = reading.read_checkpoint(folder.root, checkpoint.file, place)
    except Damage:
        with folder.catalogue.write() as db:
            current = checkpoints.get(db, checkpoint.id)
            if not current or current.file != checkpoint.file:
                return False  # Another process has evicted or compressed it.
            checkpoints.mark(db, checkpoint, damaged=True)
        raise
    with folder.writer.staging() as staging:
        (written,) = staging.write([layout.checkpoint_draft(place, arrays, layout.ZSTD)])
        if written.file.size >= checkpoint.size:
            return False
        with staging.commit() as (db, used):
            # Its segment may have been merged into another by now.
            if current := checkpoints.get(db, checkpoint.id):
                checkpoints.put(db, current.segment, current.position, written.file, current.clock)
                used.append(written.file)
    return bool(used)
