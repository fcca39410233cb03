"""The store-wide records: limits, totals, the logical clock, counters, files awaiting unlink, and keys' hashes."""

import hashlib
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sessionstore.store.catalogue.database import Db
from sessionstore.store.results import Limits


class Totals(NamedTuple):
    max_bytes: int | None
    max_sessions: int | None
    max_tokens: int | None
    max_user_bytes: int | None
    max_user_pinned_bytes: int | None
    max_user_transcript_bytes: int | None
    max_daily_write_bytes: int | None
    bytes: int
    entries: int
    clock: int
    tree_version: int
    erasures_begun: int
    erasures_done: int


_TOTALS = f"SELECT {', '.join(Totals._fields)} FROM store"


class Moment(NamedTuple):
    clock: int
    time: float


@dataclass(frozen=True)
class Holder:
    """Of one of the server's keys."""

    user: str
    gateway: bool
    created_at: float

    def speaks_for(self, user: str) -> bool:
        return user == self.user or (self.gateway and user.startswith(f"{self.user}/"))


def totals(db: Db) -> Totals:
    return Totals(*db.execute(_TOTALS).get)


def tick(db: Db) -> Moment:
    return Moment(db.execute("UPDATE store SET clock = clock + 1 RETURNING clock").get, time.time())


def catch_up_clock(db: Db) -> None:
    db.execute("UPDATE store SET clock = max(clock, (SELECT coalesce(max(last_use), 0) FROM sessions))")


def limits(db: Db) -> Limits:
    now = totals(db)
    quotas = dict(db.execute("SELECT user, max_bytes FROM quotas"))
    return Limits(
        now.max_bytes,
        now.max_sessions,
        now.max_tokens,
        now.max_user_bytes,
        quotas,
        now.max_user_pinned_bytes,
        now.max_user_transcript_bytes,
        now.max_daily_write_bytes,
    )


def set_limits(db: Db, values: Mapping[str, int | None]) -> None:
    for column, value in values.items():
        assert column in Totals._fields
        db.execute(f"UPDATE store SET {column} = ?", (value,))


def set_quota(db: Db, user: str, max_bytes: int | None) -> None:
    db.execute("DELETE FROM quotas WHERE user = ?", (user,))
    if max_bytes is not None:
        db.execute("INSERT INTO quotas VALUES (?, ?)", (user, max_bytes))


def quota(db: Db, user: str) -> int | None:
    sql = "SELECT coalesce((SELECT max_bytes FROM quotas WHERE user = ?), max_user_bytes) FROM store"
    max_bytes: int | None = db.execute(sql, (user,)).get
    return max_bytes


def owner_bytes(db: Db, owner: str) -> int:
    return int(db.execute("SELECT coalesce(sum(bytes), 0) FROM usage WHERE owner = ?", (owner,)).get)


def owners(db: Db) -> list[str]:
    return [owner for (owner,) in db.execute("SELECT DISTINCT owner FROM usage")]


def add_to_counters(db: Db, amounts: Mapping[str, int]) -> None:
    db.executemany(
        "INSERT INTO counters VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = value + ?2",
        [item for item in amounts.items() if item[1]],
    )


def counters(db: Db) -> dict[str, int]:
    return dict(db.execute("SELECT name, value FROM counters"))


def written_today(db: Db) -> tuple[int, bool]:
    """The bytes of payloads, and whether the daily budget is spent. A clock that jumps begins another day."""
    sql = """SELECT iif(write_day = ?1, day_bytes, 0),
                    iif(write_day = ?1, max(day_bytes, coalesce(day_budget_met, 0)), 0) >= max_daily_write_bytes
             FROM store"""
    size, is_spent = db.execute(sql, (_today(),)).get
    return size, bool(is_spent)


def note_written(db: Db, size: int) -> None:
    sql = """UPDATE store SET write_day = ?1, day_bytes = iif(write_day = ?1, day_bytes, 0) + ?2,
             day_budget_met = iif(write_day = ?1, day_budget_met, NULL)"""
    db.execute(sql, (_today(), size))


def note_budget_met(db: Db) -> None:
    """What is left is too little for a save, so the budget counts as spent until the day ends or it is raised."""
    note_written(db, 0)
    db.execute("UPDATE store SET day_budget_met = max_daily_write_bytes")


def begin_erasure(db: Db) -> None:
    db.execute("UPDATE store SET erasures_begun = erasures_begun + 1")


def note_erased_user(db: Db, user_hash: bytes, *, anonymous_only: bool) -> None:
    """Call it after `begin_erasure`."""
    sql = """INSERT INTO erased_users SELECT ?1, iif(?2, 0, erasures_begun), erasures_begun FROM store WHERE true
             ON CONFLICT DO UPDATE
             SET everything = max(everything, excluded.everything), anonymous = excluded.anonymous"""
    db.execute(sql, (user_hash, anonymous_only))


def last_erasure_of(db: Db, user: str, *, anonymous: bool) -> int:
    """The count of deletes when the user was last erased."""
    sql = f"SELECT {'anonymous' if anonymous else 'everything'} FROM erased_users WHERE user_hash = ?"
    return max(db.execute(sql, (user_hash,)).get or 0 for user_hash in hashes_of_user(user))


def name_hash(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()


def end_users_hash(gateway: str) -> bytes:
    """It stands for all whose names begin with `GATEWAY/`. No name holds a newline."""
    return name_hash(f"{gateway}\n")


def hashes_of_user(user: str) -> list[bytes]:
    """An erasure of any of these is one of the user."""
    return [name_hash(user), *(end_users_hash(user[:at]) for at, letter in enumerate(user) if letter == "/")]


def end_erasures(db: Db, begun: int) -> None:
    db.execute("UPDATE store SET erasures_done = max(erasures_done, ?)", (begun,))


def trash(db: Db) -> list[str]:
    return [path for (path,) in db.execute("SELECT path FROM trash")]


def trash_unless_used(db: Db, paths: Iterable[str]) -> None:
    db.executemany(
        """INSERT OR IGNORE INTO trash SELECT ?1 WHERE NOT EXISTS (SELECT 1 FROM segments WHERE path = ?1)
           AND NOT EXISTS (SELECT 1 FROM checkpoints WHERE path = ?1)""",
        [(path,) for path in paths],
    )


def forget_trash(db: Db, paths: Iterable[str]) -> None:
    db.executemany("DELETE FROM trash WHERE path = ?", [(path,) for path in paths])


def key_holders(db: Db, digest: bytes | None = None) -> list[Holder]:
    """Everyone, or the one whose key has this hash."""
    where, values = ("", ()) if digest is None else ("WHERE hash = ?", (digest,))
    rows = db.execute(f"SELECT user, gateway, created_at FROM keys {where} ORDER BY user", values)
    return [Holder(user, bool(gateway), created_at) for user, gateway, created_at in rows]


def put_key(db: Db, holder: Holder, digest: bytes) -> None:
    db.execute(
        "INSERT OR REPLACE INTO keys VALUES (?, ?, ?, ?)",
        (holder.user, digest, holder.gateway, holder.created_at),
    )


def delete_key(db: Db, user: str) -> None:
    db.execute("DELETE FROM keys WHERE user = ?", (user,))


def _today() -> int:
    return int(time.time() // 86400)
