"""The rows that name checkpoints. Each belongs to the segment that holds the token before its position."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sessionstore.store import tokens
from sessionstore.store.catalogue import geometries, segments
from sessionstore.store.catalogue.database import IN_LIST, Db, as_list
from sessionstore.store.files.layout import RAW, File, Place


class Checkpoint(NamedTuple):
    id: int
    segment: int
    position: int
    clock: int
    damaged: int
    path: str
    size: int
    checksum: bytes
    codec: str
    owner: str

    @property
    def file(self) -> File:
        return File(self.path, 0, self.size, self.checksum, self.codec)


_COLUMNS = ", ".join(f"c.{name}" for name in Checkpoint._fields[:-1]) + ", s.owner"


def _select(db: Db, condition: str, parameters: Sequence[Any] = ()) -> list[Checkpoint]:
    sql = f"SELECT {_COLUMNS} FROM checkpoints c CROSS JOIN segments s ON s.id = c.segment WHERE {condition}"
    return list(map(Checkpoint._make, db.execute(sql, parameters)))


def get(db: Db, id_: int) -> Checkpoint | None:
    return next(iter(_select(db, "c.id = ?", (id_,))), None)


def every(db: Db) -> list[Checkpoint]:
    return _select(db, "1")


def uncompressed(db: Db) -> list[Checkpoint]:
    """But for those that are damaged."""
    return _select(db, "c.codec = ? AND NOT c.damaged", (RAW,))


def up_to(db: Db, stops: Mapping[int, int]) -> list[Checkpoint]:
    """Those in each of these segments at or before its stop, by position."""
    found = _select(db, f"c.segment {IN_LIST}", (as_list(stops),))
    return sorted((c for c in found if c.position <= stops[c.segment]), key=lambda c: c.position)


def past(db: Db, segment: int, position: int) -> list[Checkpoint]:
    return _select(db, "c.segment = ? AND c.position > ?", (segment, position))


def is_current(db: Db, checkpoint: Checkpoint) -> bool:
    return get(db, checkpoint.id) is not None


def place_of(db: Db, checkpoint: Checkpoint) -> Place:
    """What its file must say, going by the tree."""
    segment = segments.require(db, checkpoint.segment)
    ids = tokens.cut(segments.ids_before(db, segment) + segment.tokens, 0, checkpoint.position)
    return Place(
        geometries.get(db, segment.geometry), segment.owner, checkpoint.position, tokens.token_hash(ids)
    )


def oldest(db: Db, owner: str | None, spared: Iterable[int]) -> Checkpoint | None:
    condition = """(?1 IS NULL OR s.owner = ?1) AND c.id NOT IN (SELECT value FROM json_each(?2))
                   ORDER BY c.clock, c.id LIMIT 1"""
    return next(iter(_select(db, condition, (owner, as_list(spared)))), None)


def dead_ends_saved_with(db: Db, kept: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Each is the only other one of a save that wrote one of `kept`. No session ends there, and nothing goes on."""
    condition = """c.id IN (SELECT min(id) FROM checkpoints WHERE clock IN (SELECT value FROM json_each(?1))
                            AND id NOT IN (SELECT value FROM json_each(?2)) GROUP BY clock HAVING count(*) = 1)
        AND s.last_branch < c.position AND s.last_checkpoint = c.position
        AND NOT EXISTS (SELECT 1 FROM entries WHERE segment = s.id AND stop >= c.position AND +session IS NOT NULL)
        ORDER BY c.clock"""
    return _select(db, condition, (as_list(c.clock for c in kept), as_list(c.id for c in kept)))


def has_any_below(db: Db, segment: int) -> bool:
    """In the segment or in one of its descendants."""
    sql = """WITH RECURSIVE down(id, last) AS (
        SELECT id, last_checkpoint FROM segments WHERE id = ?
        UNION ALL SELECT s.id, s.last_checkpoint FROM segments s JOIN down ON s.parent = down.id
    ) SELECT 1 FROM down WHERE last > 0 LIMIT 1"""
    return bool(db.execute(sql, (segment,)).get)


def ends_with_more_than(db: Db, most: int, segment: int) -> list[int]:
    """The segments, from this one down, by whose end a path has passed more than `most` checkpoints since it."""
    sql = """WITH RECURSIVE down(id, passed) AS (
        SELECT ?1, 0 UNION ALL
        SELECT s.id, passed + (SELECT count(*) FROM checkpoints WHERE segment = down.id AND position <= s.start)
        FROM segments s JOIN down ON s.parent = down.id
    ) SELECT down.id FROM down JOIN checkpoints ON segment = down.id GROUP BY down.id HAVING passed + count(*) > ?2"""
    return [id_ for (id_,) in db.execute(sql, (segment, most))]


def put(db: Db, segment: int, position: int, file: File, clock: int) -> None:
    """One that is there already goes to the trash."""
    db.execute("DELETE FROM checkpoints WHERE segment = ? AND position = ?", (segment, position))
    values = (segment, position, clock, file.path, file.size, file.checksum, file.codec)
    db.execute("INSERT INTO checkpoints VALUES (NULL, ?, ?, ?, 0, ?, ?, ?, ?)", values)


def delete(db: Db, checkpoint: Checkpoint) -> None:
    db.execute("DELETE FROM checkpoints WHERE id = ?", (checkpoint.id,))


def mark(db: Db, checkpoint: Checkpoint, *, damaged: bool) -> None:
    db.execute("UPDATE checkpoints SET damaged = ? WHERE id = ?", (damaged, checkpoint.id))


def pinned(db: Db) -> list[Checkpoint]:
    return up_to(db, {segment.id: stop for segment, stop in segments.pinned(db)})
