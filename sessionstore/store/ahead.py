"""Find the latest conversations of all users, and read their files before anyone asks, as after a power cut."""

import contextlib
from collections.abc import Iterator

from sessionstore.store import prefix, tokens
from sessionstore.store.catalogue import entries, geometries
from sessionstore.store.catalogue.database import Db
from sessionstore.store.files import disk
from sessionstore.store.files.folder import Folder
from sessionstore.store.geometry import Geometry
from sessionstore.store.results import Latest

_MOST_ENTRIES = 1024
_PIECE_BYTES = 2**20


def latest(db: Db, geometry: Geometry | None, limit: int) -> list[Latest]:
    wanted = geometries.find(db, geometry) if geometry else None
    if geometry and wanted is None:
        return []
    found = []
    for entry in entries.latest(db, wanted, limit, _MOST_ENTRIES):
        path = prefix.ending_in(db, entry.segment).up_to(entry.stop).sound()
        if path.segments:
            ids = b"".join(
                tokens.cut(segment.tokens, 0, stop - segment.start)
                for segment, stop in zip(path.segments, path.stops(), strict=True)
            )
            found.append(
                Latest(entry.user, geometries.get(db, path.segments[0].geometry), tokens.unpack(ids))
            )
    return found


def read_files(folder: Folder, geometry: Geometry, ids: bytes, user: str) -> Iterator[int]:
    with folder.catalogue.read() as db:
        path = prefix.walk(db, geometries.find(db, geometry), user, ids).sound()
        last_two = prefix.checkpoints_along(db, path, user, ids)[-2:]
    piece = memoryview(bytearray(_PIECE_BYTES))
    for file in [*(segment.file for segment in path.segments), *(checkpoint.file for checkpoint in last_two)]:
        # It may have been evicted meanwhile, and a load tells of any damage.
        with (
            contextlib.suppress(OSError, EOFError),
            disk.closing(disk.open_existing(folder.root / file.path)) as opened,
        ):
            for offset in range(0, file.size, _PIECE_BYTES):
                yield disk.read(opened, [piece[: file.size - offset]], offset) - offset
