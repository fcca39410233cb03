"""Replace segments' files with one new file: to trim, to merge or to compress. Compress checkpoints too."""

from sessionstore.store import tokens
from sessionstore.store.catalogue import checkpoints, geometries, segments
from sessionstore.store.catalogue.checkpoints import Checkpoint
from sessionstore.store.catalogue.segments import Segment
from sessionstore.store.files import checkpoints as checkpoint_files
from sessionstore.store.files import layout, reading
from sessionstore.store.files.layout import Damage, File, Place
from sessionstore.store.files.opened import Folder
from sessionstore.store.files.rows import Rows


def rewrite(folder: Folder, run: list[Segment], codec: str) -> File | None:
    """Put the live rows of a run of segments, each the continuation of the one before, into one file.

    None if the run changed meanwhile. Loads that race this find the old file gone, and look again.
    """
    first = run[0]
    with folder.catalogue.read() as db:
        if not all(segments.is_current(db, segment) for segment in run):
            return None
        geometry = geometries.get(db, first.geometry)
        ids = segments.ids_before(db, first) + b"".join(segment.tokens for segment in run)

    rows = Rows.allocate(geometry, first.start, run[-1].stop)
    for segment, prefix_hash in zip(run, tokens.prefix_hashes(ids, [s.start for s in run]), strict=True):
        place = Place(geometry, segment.owner, segment.start, prefix_hash, segment.tokens)
        try:
            reading.read(folder.root, segment.file, place, rows, segment.stop)
        except Damage:
            with folder.catalogue.write() as db:
                if not segments.is_current(db, segment):
                    return None
                segments.mark(db, segment, damaged=True)
            raise

    with folder.staging() as staging:
        (written,) = staging.write(ids, first.owner, [(rows.start, rows.stop)], rows, codec)
        if (
            codec != layout.RAW
            and len(run) == 1
            and first.codec == layout.RAW
            and written.file.size >= first.size
        ):
            return None  # This state does not compress.
        with staging.commit() as (db, used):
            if not all(segments.is_current(db, segment) for segment in run):
                return None
            for segment in run[1:]:
                segments.absorb(db, first.id, segment.id)
            segments.replace_file(db, first.id, written)
            used.append(written.file)
    return written.file


def compress_checkpoint(folder: Folder, checkpoint: Checkpoint) -> bool:
    """False if it does not compress, or changed meanwhile."""
    with folder.catalogue.read() as db:
        if not (current := checkpoints.select(db, "c.id = ?", (checkpoint.id,))):
            return False
        place = checkpoints.place_of(db, current[0])
    try:
        arrays = checkpoint_files.read(folder.root, checkpoint.file, place)
    except Damage:
        with folder.catalogue.write() as db:
            # Another process may have evicted or compressed it.
            if checkpoint.file not in [
                now.file for now in checkpoints.select(db, "c.id = ?", (checkpoint.id,))
            ]:
                return False
            checkpoints.mark(db, checkpoint, damaged=True)
        raise
    with folder.staging() as staging:
        (file,) = staging.write_checkpoints([(place, arrays)], layout.ZSTD)
        if file.size >= checkpoint.size:
            return False
        with staging.commit() as (db, used):
            # Its segment may have been merged into another by now.
            for now in checkpoints.select(db, "c.id = ?", (checkpoint.id,)):
                checkpoints.put(db, now.segment, now.position, file, now.clock)
                used.append(file)
    return bool(used)
