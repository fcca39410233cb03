"""The rows of the segment tree."""

import itertools
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from sessionstore.store import tokens
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.ledger import Moment
from sessionstore.store.files.layout import File, Place, Written
from sessionstore.store.geometry import Geometry

ROOT: Final = 0
SHARED: Final = ""
SIZE_WITH_CHECKPOINTS = "s.size + (SELECT coalesce(sum(size), 0) FROM checkpoints WHERE segment = s.id)"
HAS_TAIL = "(8 * (last_branch - start) <= 7 * length OR last_checkpoint > last_branch)"
"""The condition of the indexes of tails, which SQLite uses only if a query repeats it."""


_FILE_COLUMNS = "length, file_rows, token_hash, path, size, checksum, codec, tokens"


class Segment(NamedTuple):
    id: int
    geometry: int
    owner: str
    parent: int
    start: int
    length: int
    damaged: int
    tokens: bytes
    path: str
    file_rows: int
    size: int
    checksum: bytes
    codec: str
    last_branch: int
    """Where its last child starts, or 0. Its rows past that are its tail."""
    one_off: int
    last_checkpoint: int | None
    """The position of its last checkpoint, or 0. None if its geometry has none."""

    @property
    def stop(self) -> int:
        return self.start + self.length

    def is_worth_cutting_at(self, stop: int) -> bool:
        """A cut writes the file again, so it must free an eighth. The indexes of tails have the same rule."""
        return 8 * (self.stop - stop) >= self.length

    @property
    def file(self) -> File:
        return File(self.path, self.file_rows, self.size, self.checksum, self.codec)

    def place(self, geometry: Geometry, prefix_hash: bytes) -> Place:
        """What its file must say, given the hash of the ids before it."""
        return Place(geometry, self.owner, self.start, prefix_hash, self.tokens)


COLUMNS = ", ".join(f"s.{name}" for name in Segment._fields)


_CHILD = f"""SELECT {COLUMNS} FROM segments s
             WHERE parent = ? AND owner = ? AND geometry = ? AND start = ? AND first_token = ?"""


def get(db: Db, id_: int) -> Segment | None:
    return _first(db, "id = ?", (id_,))


def require(db: Db, id_: int) -> Segment:
    """One that another row of this transaction refers to."""
    (segment,) = _select(db, "id = ?", (id_,))
    return segment


def checkpointed(db: Db) -> list[Segment]:
    """Those of the geometries that have checkpoints."""
    return _select(db, "last_checkpoint IS NOT NULL")


def is_current(db: Db, segment: Segment) -> bool:
    """Whether the row still names this file and these rows."""
    sql = "SELECT 1 FROM segments WHERE id = ? AND path = ? AND length = ?"
    return bool(db.execute(sql, (segment.id, segment.path, segment.length)).get)


def parents_first(db: Db) -> list[Segment]:
    return sorted(_select(db, "1"), key=lambda segment: segment.start)


def count(db: Db) -> int:
    return int(db.execute("SELECT count(*) FROM segments").get)


def forget_tree(db: Db) -> None:
    """Drop every row about state, and leave the files alone."""
    db.execute(
        "DELETE FROM entries; DELETE FROM checkpoints; DELETE FROM segments; DELETE FROM trash;"
        "DELETE FROM recent_prompts; DELETE FROM erased_users"
    )


def children_past(db: Db, parent: Segment, position: int) -> list[Segment]:
    """Those that are built on the parent's row at `position`."""
    return _select(db, "parent = ? AND start > ?", (parent.id, position))


def child_starts(db: Db, parent: int) -> list[tuple[int, int]]:
    return list(db.execute("SELECT id, start FROM segments WHERE parent = ?", (parent,)))


def roots_of(db: Db, owner: str) -> list[Segment]:
    """The owner's segments that hang from the root or from someone else's."""
    return _select(
        db, "owner = ?1 AND NOT EXISTS (SELECT 1 FROM segments WHERE id = s.parent AND owner = ?1)", (owner,)
    )


def latest_tails(db: Db, label: str, owner: str, among: int) -> list[int]:
    """Those of the model with this label, the latest first. It looks at so many of each kind."""
    of_kind = f"""SELECT * FROM (SELECT id, geometry, last_use FROM segments
                  WHERE owner = ?2 AND one_off = {{}} AND {HAS_TAIL} ORDER BY last_use DESC LIMIT ?3)"""
    sql = f"""SELECT id FROM ({of_kind.format(0)} UNION ALL {of_kind.format(1)})
              WHERE geometry IN (SELECT id FROM geometries WHERE label = ?1) ORDER BY last_use DESC, id DESC"""
    return [id_ for (id_,) in db.execute(sql, (label, owner, among))]


def own_ids(db: Db, id_: int, owner: str) -> tuple[int, int, bytes] | None:
    """Its parent, its start and its ids, if it is this owner's."""
    sql = "SELECT parent, start, tokens FROM segments WHERE id = ? AND owner = ?"
    return db.execute(sql, (id_, owner)).fetchone()


def pending_trims(db: Db) -> list[Segment]:
    return _select(db, "file_rows > length")


def reaching_past(db: Db, length: int) -> list[Segment]:
    """The segments with rows beyond the first `length` tokens, each before its parent."""
    return _select(db, "start + length > ? ORDER BY start DESC", (length,))


def child_along(db: Db, parent: int, owner: str, geometry: int, start: int, ids: bytes) -> Segment | None:
    """The child that begins at position `start` as `ids` go on there. It takes one probe of an index."""
    row = db.execute(_CHILD, (parent, owner, geometry, start, tokens.cut(ids, start, start + 1))).get
    return None if row is None else Segment._make(row)


def branch_points(db: Db, parent: int, owner: str, geometry: int, stop: int, ids: bytes) -> list[int]:
    """Positions up to `stop` where a child of this owner begins as `ids` go on."""
    sql = """
    WITH RECURSIVE starts(at) AS (
        SELECT min(start) FROM segments WHERE parent = ?1 AND owner = ?2 AND geometry = ?3
        UNION ALL
        SELECT (SELECT min(start) FROM segments WHERE parent = ?1 AND owner = ?2 AND geometry = ?3 AND start > at)
        FROM starts WHERE at < ?4
    ) SELECT at FROM starts WHERE at <= ?4 AND EXISTS (
        SELECT 1 FROM segments WHERE parent = ?1 AND owner = ?2 AND geometry = ?3 AND start = at
          AND first_token = substr(?5, 4 * at + 1, 4))"""
    return [start for (start,) in db.execute(sql, (parent, owner, geometry, stop, ids))]


def has_child_at(db: Db, parent: Segment, user: str, start: int) -> bool:
    sql = (
        "SELECT 1 FROM segments WHERE parent = ? AND owner IN (?, '') AND geometry = ? AND start = ? LIMIT 1"
    )
    return bool(db.execute(sql, (parent.id, user, parent.geometry, start)).get)


def latest_child(
    db: Db, parent: Segment, user: str, first: int, last: int, older_than: int | None, *, but: bytes = b""
) -> Segment | None:
    """Of the user's own and the shared ones that start from `first` to `last`, and not with the token `but`."""
    condition = """id = (SELECT max(id) FROM segments WHERE parent = ?1 AND owner IN (?2, '') AND geometry = ?3
                   AND start BETWEEN ?4 AND ?5 AND (?6 IS NULL OR +id < ?6) AND first_token != ?7)"""
    return _first(db, condition, (parent.id, user, parent.geometry, first, last, older_than, but))


def first_child_at_end(db: Db, parent: Segment) -> Segment | None:
    """It holds the rest of the prompt that the parent was written for, if that was longer."""
    condition = (
        "id = (SELECT min(id) FROM segments WHERE parent = ? AND owner = ? AND geometry = ? AND start = ?)"
    )
    return _first(db, condition, (parent.id, parent.owner, parent.geometry, parent.stop))


def latest_diverging(db: Db, user: str | None, limit: int) -> list[tuple[Segment, float]]:
    """Users' segments that begin where other rows went on already, with the time of their last use."""
    sql = f"""
    SELECT {COLUMNS}, s.used_at FROM segments s NOT INDEXED CROSS JOIN segments p ON p.id = s.parent
    WHERE s.owner != '' AND (?1 IS NULL OR s.owner = ?1) AND (s.start < p.start + p.length OR EXISTS (
        SELECT 1 FROM segments WHERE parent = p.id AND owner IN (s.owner, '') AND geometry = s.geometry
          AND start = s.start AND +id < s.id))
    ORDER BY s.id DESC LIMIT ?2"""
    return [(Segment._make(row[:-1]), row[-1]) for row in db.execute(sql, (user, limit))]


def lineage(db: Db, id_: int) -> list[Segment]:
    """The segment and its ancestors, root first."""
    sql = f"""
    WITH RECURSIVE up(id) AS (SELECT ? UNION SELECT parent FROM segments JOIN up USING (id))
    SELECT {COLUMNS} FROM up JOIN segments s USING (id) ORDER BY s.start"""
    return list(map(Segment._make, db.execute(sql, (id_,))))


def ids_before(db: Db, segment: Segment) -> bytes:
    line = lineage(db, segment.id)
    return b"".join(tokens.cut(up.tokens, 0, down.start - up.start) for up, down in itertools.pairwise(line))


def subtree(db: Db, id_: int) -> list[Segment]:
    """The segment and its descendants, each before its parent."""
    sql = f"""
    WITH RECURSIVE down(id) AS (SELECT ? UNION SELECT s.id FROM segments s JOIN down ON s.parent = down.id)
    SELECT {COLUMNS} FROM down JOIN segments s USING (id) ORDER BY s.start DESC"""
    return list(map(Segment._make, db.execute(sql, (id_,))))


def insert(
    db: Db, geometry: int, parent: int, written: Written, now: Moment, *, one_off: bool = False
) -> Segment:
    place = written.place
    sql = f"""INSERT INTO segments
              (geometry, owner, parent, start, first_token, one_off, last_checkpoint, last_use, used_at,
               {_FILE_COLUMNS})
              VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING {", ".join(Segment._fields)}"""
    where = (geometry, place.owner, parent, place.start, tokens.cut(place.tokens, 0, 1), one_off)
    last_checkpoint = 0 if place.geometry.checkpointed else None
    return Segment._make(db.execute(sql, (*where, last_checkpoint, *now, *_file_values(written))).get)


def replace_file(db: Db, id_: int, written: Written) -> None:
    """Give a row another file that starts at the same place. The old file goes to the trash."""
    sql = f"UPDATE segments SET ({_FILE_COLUMNS}, damaged) = (?, ?, ?, ?, ?, ?, ?, ?, 0) WHERE id = ?"
    db.execute(sql, (*_file_values(written), id_))


def shorten(db: Db, segment: Segment, stop: int) -> None:
    """Take the rows from `stop` out of use. The file keeps them until its trim is written."""
    length = stop - segment.start
    sql = "UPDATE segments SET length = ?, tokens = ? WHERE id = ?"
    db.execute(sql, (length, tokens.cut(segment.tokens, 0, length), segment.id))


def absorb(db: Db, heir: int, segment: int) -> None:
    """Hand all that refers to a segment to the one that now holds its rows, and delete it."""
    parameters = (heir, segment)
    db.execute("UPDATE segments SET parent = ?1 WHERE parent = ?2", parameters)
    db.execute("UPDATE checkpoints SET segment = ?1 WHERE segment = ?2", parameters)
    db.execute("UPDATE entries SET segment = ?1 WHERE segment = ?2", parameters)
    db.execute("UPDATE OR IGNORE former_branches SET segment = ?1 WHERE segment = ?2", parameters)
    delete(db, segment)


def delete(db: Db, id_: int) -> None:
    db.execute("DELETE FROM segments WHERE id = ?", (id_,))


def mark(db: Db, segment: Segment, *, damaged: bool) -> None:
    db.execute(
        "UPDATE segments SET damaged = ? WHERE id = ? AND path = ?", (damaged, segment.id, segment.path)
    )


def touch(db: Db, id_: int, now: Moment) -> None:
    db.execute("UPDATE segments SET last_use = ?, used_at = ? WHERE id = ?", (*now, id_))


def used_since(db: Db, time: float) -> set[int]:
    sql = """WITH RECURSIVE up(id) AS (
        SELECT id FROM segments WHERE used_at > ? UNION SELECT parent FROM segments JOIN up USING (id)
    ) SELECT id FROM up"""
    return {id_ for (id_,) in db.execute(sql, (time,))}


def clear_one_off(db: Db, id_: int) -> None:
    db.execute("UPDATE segments SET one_off = 0 WHERE id = ?", (id_,))


def one_off_bytes(db: Db, owner: str | None) -> int:
    sql = f"""SELECT total({SIZE_WITH_CHECKPOINTS}) FROM segments s INDEXED BY one_offs
              WHERE one_off AND (?1 IS NULL OR owner = ?1)"""
    return int(db.execute(sql, (owner,)).get)


def oldest_tails(db: Db, owner: str | None, protected: int, stop: int, before: float | None) -> list[Segment]:
    """The least recently used tail of a conversation, and that of a one-off prompt, the older one first.

    Left out is what a pin holds, and the rows of the `protected` segment up to `stop`.
    """
    index, whose = ("tails", "?1 IS NULL") if owner is None else ("tails_by_owner", "owner = ?1")
    sql = f"""
    SELECT s.last_use, {COLUMNS} FROM segments s INDEXED BY {index}
    WHERE {HAS_TAIL} AND {whose} AND one_off = ?2
      AND (id != ?3 OR 8 * (start + length - ?4) >= length) AND (?5 IS NULL OR used_at <= ?5)
      AND NOT EXISTS (SELECT 1 FROM entries INDEXED BY entries_by_segment
                      WHERE segment = s.id AND stop > s.start + s.length - (s.length + 7) / 8 AND pinned)
    ORDER BY last_use LIMIT 1"""
    rows = [row for one_off in (0, 1) for row in db.execute(sql, (owner, one_off, protected, stop, before))]
    return [Segment._make(row[1:]) for row in sorted(rows)]


def idle_tail(db: Db, owner: str | None, protected: int) -> Segment | None:
    """The least recently used segment that ends in rows which lead to no checkpoint. Pinned ones are left out."""
    sql = f"""
    SELECT {COLUMNS} FROM segments s INDEXED BY idle_tails
    WHERE 8 * (max(last_branch, last_checkpoint) - start) <= 7 * length AND (?1 IS NULL OR owner = ?1) AND id != ?2
      AND NOT EXISTS (SELECT 1 FROM entries INDEXED BY entries_by_segment WHERE segment = s.id AND pinned)
    ORDER BY last_use LIMIT 1"""
    return next(map(Segment._make, db.execute(sql, (owner, protected)).fetchall()), None)


def pinned(db: Db) -> list[tuple[Segment, int]]:
    """Every segment on a pinned session's path, and the position up to which pins need it."""
    sql = f"""WITH RECURSIVE up(id, stop) AS (
        SELECT segment, stop FROM entries WHERE pinned = 1 UNION SELECT parent, start FROM segments JOIN up USING (id)
    ) SELECT {COLUMNS}, max(up.stop) FROM up JOIN segments s USING (id) GROUP BY id"""
    return [(Segment._make(row[:-1]), row[-1]) for row in db.execute(sql)]


def _select(db: Db, condition: str, parameters: Sequence[Any] = ()) -> list[Segment]:
    return list(
        map(Segment._make, db.execute(f"SELECT {COLUMNS} FROM segments s WHERE {condition}", parameters))
    )


def _first(db: Db, condition: str, parameters: Sequence[Any]) -> Segment | None:
    return next(iter(_select(db, condition, parameters)), None)


def _file_values(written: Written) -> tuple[Any, ...]:
    path, rows, size, checksum, codec = written.file
    return rows, rows, written.token_hash, path, size, checksum, codec, written.place.tokens
