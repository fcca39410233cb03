"""Write one payload from the caller's arrays."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import xxhash

from sessionstore.store import tokens
from sessionstore.store.files import compression, disk, layout
from sessionstore.store.files.layout import File, Place
from sessionstore.store.files.rows import BATCH_BYTES, Rows


def write(root: Path, path: str, place: Place, rows: Rows, codec: str) -> File:
    """Create and sync the file. Its folder is left for the caller to sync."""
    count = tokens.count(place.tokens)
    stop = place.start + count
    planes: Iterable[memoryview]
    if codec == layout.RAW:
        header, planes = layout.header(place), rows.chunks(place.start, stop)
    else:
        frames = [
            compression.compress(rows.plane_rows(at, place.start, stop)) for at in range(len(rows.arrays))
        ]
        header, planes = layout.header(place, [len(frame) for frame in frames]), map(memoryview, frames)
    return File(path, count, *with_checksum(root / path, header + place.tokens, planes), codec)


def with_checksum(path: Path, head: bytes, chunks: Iterable[memoryview]) -> tuple[int, bytes]:
    """Write these bytes and then their checksum, and sync the file. Returns its size and the checksum."""
    checksum = xxhash.xxh3_128()
    batch: disk.Buffers = []
    offset = waiting = 0
    with disk.closing(disk.create(path)) as descriptor:
        for chunk in itertools.chain([memoryview(head)], chunks):
            checksum.update(chunk)
            batch.append(chunk)
            waiting += len(chunk)
            if waiting >= BATCH_BYTES:
                offset = disk.write(descriptor, batch, offset)
                batch, waiting = [], 0
        size = disk.write(descriptor, [*batch, memoryview(checksum.digest())], offset)
        disk.sync(descriptor)
    return size, checksum.digest()
