"""The hashes of the server's keys."""

from dataclasses import dataclass

from sessionstore.store.catalogue.connections import Db


@dataclass(frozen=True)
class Holder:
    user: str
    gateway: bool
    created_at: float

    def speaks_for(self, user: str) -> bool:
        return user == self.user or (self.gateway and user.startswith(f"{self.user}/"))


def holders(db: Db, digest: bytes | None = None) -> list[Holder]:
    """Everyone, or the one whose key has this hash."""
    where, values = ("", ()) if digest is None else ("WHERE hash = ?", (digest,))
    rows = db.execute(f"SELECT user, gateway, created_at FROM keys {where} ORDER BY user", values)
    return [Holder(user, bool(gateway), created_at) for user, gateway, created_at in rows]


def put(db: Db, holder: Holder, digest: bytes) -> None:
    db.execute(
        "INSERT OR REPLACE INTO keys VALUES (?, ?, ?, ?)",
        (holder.user, digest, holder.gateway, holder.created_at),
    )


def delete(db: Db, user: str) -> None:
    db.execute("DELETE FROM keys WHERE user = ?", (user,))
