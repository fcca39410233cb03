"""The geometries that the store has seen."""

import functools

from sessionstore.store.catalogue.database import Db
from sessionstore.store.geometry import Geometry

_parsed = functools.lru_cache(maxsize=64)(Geometry.from_json)


def find(db: Db, geometry: Geometry) -> int | None:
    id_: int | None = db.execute(
        "SELECT id FROM geometries WHERE fingerprint = ?", (geometry.fingerprint,)
    ).get
    return id_


def register(db: Db, geometry: Geometry) -> int:
    return find(db, geometry) or int(
        db.execute(
            "INSERT INTO geometries VALUES (NULL, ?, ?, ?) RETURNING id",
            (geometry.fingerprint, geometry.label, geometry.to_json()),
        ).get
    )


def get(db: Db, id_: int) -> Geometry:
    description, label = db.execute("SELECT description, label FROM geometries WHERE id = ?", (id_,)).get
    return _parsed(description, label=label)


def with_state(db: Db) -> list[Geometry]:
    """Here or on the remote."""
    sql = "SELECT geometry FROM usage UNION SELECT geometry FROM remote_state"
    return [get(db, id_) for (id_,) in db.execute(sql)]


def with_state_for(db: Db, user: str) -> list[int]:
    """Geometries of the user's own state and of shared state, newest first."""
    sql = "SELECT DISTINCT geometry FROM usage WHERE owner IN (?, '') ORDER BY geometry DESC"
    return [id_ for (id_,) in db.execute(sql, (user,))]


def labelled(db: Db, text: str) -> list[int]:
    """Those whose label holds this text, whatever its letter case."""
    wanted = text.strip().casefold()
    return [
        id_ for id_, label in db.execute("SELECT id, label FROM geometries") if wanted in label.casefold()
    ]
