"""Queries that report on the whole catalogue."""

import json
from collections.abc import Iterable
from typing import Any

from sessionstore.catalogue.connections import Db
from sessionstore.results import SegmentInfo, Usage


def usage(db: Db) -> tuple[Usage, ...]:
    """Only shared segments and those on an anonymous prompt's path can be anonymous, so only those are looked at."""
    sql = """
    WITH RECURSIVE candidates(id) AS (
        SELECT segment FROM entries WHERE session IS NULL
        UNION SELECT id FROM segments WHERE owner = '' AND 8 * (last_branch - start) <= 7 * length
        UNION SELECT parent FROM segments JOIN candidates USING (id) WHERE parent
    ), named(id) AS (
        SELECT id FROM candidates c
        WHERE EXISTS (SELECT 1 FROM entries WHERE segment = c.id AND +session IS NOT NULL)
           OR EXISTS (SELECT 1 FROM former_branches WHERE segment = c.id)
           OR EXISTS (SELECT 1 FROM segments WHERE parent = c.id AND +id NOT IN candidates)
        UNION SELECT parent FROM segments JOIN named USING (id)
    ), anonymous AS (
        SELECT owner, geometry, sum(length) AS tokens, sum(size) AS bytes FROM candidates CROSS JOIN segments USING (id)
        WHERE id NOT IN named GROUP BY owner, geometry
    )
    SELECT nullif(u.owner, ''), label, fingerprint, segments, u.tokens, u.bytes,
           coalesce(a.tokens, 0), coalesce(a.bytes, 0)
    FROM usage u JOIN geometries g ON g.id = u.geometry LEFT JOIN anonymous a USING (owner, geometry)
    ORDER BY u.owner, label"""
    return tuple(Usage(*row) for row in db.execute(sql))


def segment_infos(db: Db, *, user: str | None = None, ids: Iterable[int] | None = None) -> list[SegmentInfo]:
    """Parents before children. With `user`, what that user can see."""
    sql = f"""
    SELECT s.id, nullif(parent, 0), nullif(owner, ''), label, start, length, lower(hex(token_hash)), path, size,
           lower(hex(checksum)), codec, damaged,
           (SELECT json_group_array(json_array(n.user, n.name)) FROM entries t JOIN sessions n ON n.id = t.session
            WHERE t.segment = s.id AND (?1 IS NULL OR n.user = ?1))
    FROM segments s JOIN geometries g ON g.id = s.geometry
    WHERE (?1 IS NULL OR owner IN (?1, ''))
      AND {"?2 IS NULL" if ids is None else "s.id IN (SELECT value FROM json_each(?2))"}
    ORDER BY start, s.id"""
    infos = []
    for row in db.execute(sql, (user, None if ids is None else json.dumps(list(ids)))):
        fields: list[Any] = [*row[:-2], bool(row[-2]), tuple(map(tuple, json.loads(row[-1])))]
        infos.append(SegmentInfo(*fields))
    return infos
