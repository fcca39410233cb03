"""Check what the catalogue derives, such as totals and hashes, against what it derives them from."""

import json
import math

from sessionstore.common import checks
from sessionstore.common.checks import stored_json
from sessionstore.store import tokens
from sessionstore.store.catalogue import indexing, replicas, sessions, versions
from sessionstore.store.catalogue.connections import UNREADABLE, Db
from sessionstore.store.catalogue.segments import SIZE_WITH_CHECKPOINTS
from sessionstore.store.transcript import Transcript

_USAGE = """SELECT owner, geometry, count(*), sum(length), sum(size) + coalesce(sum(held_bytes), 0),
                   coalesce(sum(held), 0), coalesce(sum(held_bytes), 0)
    FROM segments LEFT JOIN (SELECT segment, count(*) AS held, sum(size) AS held_bytes FROM checkpoints GROUP BY 1)
    ON segment = id GROUP BY owner, geometry"""
_LAST_BRANCH = "(SELECT coalesce(max(start), 0) FROM segments c WHERE c.parent = segments.id)"
_LAST_CHECKPOINT = "(SELECT coalesce(max(position), 0) FROM checkpoints WHERE segment = segments.id)"
_BYTES_AND_ENTRIES = (
    f"((SELECT coalesce(sum({SIZE_WITH_CHECKPOINTS}), 0) FROM segments s), (SELECT count(*) FROM entries))"
)


def corruption(db: Db) -> str | None:
    """SQLite's first complaint about the file."""
    try:
        if (verdict := db.execute("PRAGMA integrity_check(1)").fetchall()[0][0]) != "ok":
            return " ".join(str(verdict).split())
        if broken := db.execute("PRAGMA foreign_key_check").fetchall():
            return f"a row of {broken[0][0]} refers to a missing row of {broken[0][2]}"
        if db.execute("SELECT count(*) FROM store").get != 1:
            return "its limits are missing"
        if not indexing.is_sound(db):
            return "its search index fails a checksum"
    except UNREADABLE as error:
        return str(error)
    return None


def totals_agree(db: Db) -> bool:
    sql = f"""SELECT (bytes, entries) = {_BYTES_AND_ENTRIES}
        AND NOT EXISTS (SELECT 1 FROM segments
                        WHERE last_branch != {_LAST_BRANCH} OR last_checkpoint != {_LAST_CHECKPOINT})
        AND NOT EXISTS ({_USAGE} EXCEPT SELECT * FROM usage) AND NOT EXISTS (SELECT * FROM usage EXCEPT {_USAGE})
        FROM store"""
    return bool(db.execute(sql).get)


def recount(db: Db) -> None:
    db.execute(
        f"""UPDATE store SET (bytes, entries) = {_BYTES_AND_ENTRIES};
            UPDATE segments SET last_branch = {_LAST_BRANCH} WHERE last_branch != {_LAST_BRANCH};
            UPDATE segments SET last_checkpoint = {_LAST_CHECKPOINT} WHERE last_checkpoint != {_LAST_CHECKPOINT};
            DELETE FROM usage; INSERT INTO usage {_USAGE}"""
    )


def session_fault(db: Db, row: sessions.Row) -> str | None:
    if not _has_readable_version(db, row):
        return "its version cannot be read"
    if tokens.token_hash(sessions.read_ids(db, row.id)) != row.token_hash:
        return "its token ids fail their hash"
    messages = [_message(body) for _, body in _raw_messages(db, row.id)]
    if len(messages) != row.message_count or None in messages:
        return f"{sum(map(bool, messages)):,} of its {row.message_count:,} messages can be read"
    if not Transcript(list(filter(None, messages)), 0).starts_with(row.message_count, row.message_hash):
        return "its messages fail their hash"
    metadata = _raw_metadata(db, row.id)
    return (
        None if stored_json(_object(metadata) or {}).encode() == metadata else "its metadata cannot be read"
    )


def keep_what_reads(db: Db, row: sessions.Row) -> None:
    """Make a session usable again from its readable parts. Ids that fail their hash go: messages give new ones.

    That is no new version of it. It counts as salvaged, so that a whole copy on a remote or in a backup mends it.
    """
    if not _has_readable_version(db, row):
        db.execute("UPDATE sessions SET version = ? WHERE id = ?", (versions.branched(versions.NONE), row.id))
    replica = replicas.of_session(db, row.id)
    if tokens.token_hash(sessions.read_ids(db, row.id)) != row.token_hash:
        db.execute("DELETE FROM session_tokens WHERE session = ?", (row.id,))
        db.execute(
            "UPDATE sessions SET length = 0, token_hash = ? WHERE id = ?", (tokens.token_hash(b""), row.id)
        )
    kept = [(stop, message) for stop, body in _raw_messages(db, row.id) if (message := _message(body))]
    db.execute("DELETE FROM messages WHERE session = ?", (row.id,))
    db.executemany(
        "INSERT INTO messages VALUES (?, ?, ?, ?)",
        [(row.id, number, stop, stored_json(message)) for number, (stop, message) in enumerate(kept)],
    )
    digest = Transcript([message for _, message in kept], 0).digest
    db.execute(
        "UPDATE sessions SET message_count = ?, message_hash = ?, metadata = ?, revision = revision + 1 WHERE id = ?",
        (len(kept), digest, stored_json(_object(_raw_metadata(db, row.id)) or {}), row.id),
    )
    count, message_hash, missing = json.loads(
        replica.salvaged or replicas.salvage_note(row.message_count, row.message_hash)
    )
    note = replicas.salvage_note(count, bytes.fromhex(message_hash), missing + row.message_count - len(kept))
    replicas.forget_sent(db, row.id)
    replicas.put(db, replica._replace(salvaged=note))


def _has_readable_version(db: Db, row: sessions.Row) -> bool:
    return versions.is_readable(
        db.execute("SELECT CAST(version AS BLOB) FROM sessions WHERE id = ?", (row.id,)).get
    )


def _raw_messages(db: Db, session: int) -> list[tuple[int, bytes]]:
    sql = "SELECT stop, CAST(body AS BLOB) FROM messages WHERE session = ? ORDER BY number"
    return list(db.execute(sql, (session,)))


def _raw_metadata(db: Db, session: int) -> bytes:
    return bytes(db.execute("SELECT CAST(metadata AS BLOB) FROM sessions WHERE id = ?", (session,)).get)


def _object(text: bytes) -> dict[str, object] | None:
    """What can be read of a JSON object, in a form that can be stored again. A number that is not finite is null."""
    try:
        value = json.loads(text.decode(errors="replace"), parse_constant=lambda _: None, parse_float=_finite)
        value = json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        checks.json_value(value, "it")
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _message(text: bytes) -> dict[str, object] | None:
    """Later calls rely on a role, and on an `end` that is a position."""
    message = _object(text)
    if message is None or not isinstance(message.get("role"), str):
        return None
    end = message.get("end", 0)
    if type(end) is not int or not 0 <= end <= tokens.MAX_TOKENS:
        del message["end"]
    return message


def _finite(number: str) -> float | None:
    return float(number) if math.isfinite(float(number)) else None
