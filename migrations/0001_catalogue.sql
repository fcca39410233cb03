-- One row: the limits, the logical clock, and totals that triggers keep.
CREATE TABLE store (
    id              INTEGER PRIMARY KEY CHECK (id = 1),
    max_bytes       INTEGER,
    max_sessions    INTEGER,
    max_tokens      INTEGER,
    max_user_bytes  INTEGER,
    bytes           INTEGER NOT NULL DEFAULT 0,
    tips            INTEGER NOT NULL DEFAULT 0,
    clock           INTEGER NOT NULL DEFAULT 0,  -- counts uses; boards lose the time of day
    tree_version    INTEGER NOT NULL DEFAULT 0,  -- changes whenever a lookup's answer may
    revision_floor  INTEGER NOT NULL DEFAULT 0,  -- a name that is used again starts above this
    erasures_begun  INTEGER NOT NULL DEFAULT 0,
    erasures_done   INTEGER NOT NULL DEFAULT 0
) STRICT;
INSERT INTO store (id, max_bytes) VALUES (1, 4294967296);

CREATE TABLE geometries (
    id              INTEGER PRIMARY KEY AUTOINCREMENT,
    fingerprint     TEXT NOT NULL UNIQUE,
    label           TEXT NOT NULL,
    bytes_per_token INTEGER NOT NULL,
    description     TEXT NOT NULL                -- JSON: the model's identity and the planes
) STRICT;

-- UNIQUE takes NULLs as distinct, so "shared" is the empty owner and "root" is parent 0.
CREATE TABLE segments (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    geometry    INTEGER NOT NULL REFERENCES geometries,
    owner       TEXT NOT NULL,
    parent      INTEGER NOT NULL,
    start       INTEGER NOT NULL,                -- absolute; may lie inside the parent
    length      INTEGER NOT NULL CHECK (length > 0),
    file_rows   INTEGER NOT NULL,                -- above length until a trim has been written
    first_token BLOB NOT NULL,
    token_hash  BLOB NOT NULL,                   -- of all ids from position 0 to the file's end
    path        TEXT NOT NULL UNIQUE,
    size        INTEGER NOT NULL,
    checksum    BLOB NOT NULL,
    codec       TEXT NOT NULL,
    damaged     INTEGER NOT NULL DEFAULT 0,
    children    INTEGER NOT NULL DEFAULT 0,
    last_use    INTEGER NOT NULL,                -- a use marks a path's last segment only;
    used_at     REAL NOT NULL,                   -- a parent inherits both when a child goes
    tokens      BLOB NOT NULL,
    UNIQUE (parent, owner, geometry, start, first_token)
) STRICT;
CREATE INDEX leaves ON segments (last_use) WHERE children = 0;
CREATE INDEX leaves_by_owner ON segments (owner, last_use) WHERE children = 0;
CREATE INDEX pending_trims ON segments (id) WHERE file_rows > length;

CREATE TABLE sessions (
    id            INTEGER PRIMARY KEY AUTOINCREMENT,
    user          TEXT NOT NULL,
    name          TEXT NOT NULL,
    geometry      INTEGER NOT NULL REFERENCES geometries,
    length        INTEGER NOT NULL,
    token_hash    BLOB NOT NULL,
    message_count INTEGER NOT NULL DEFAULT 0,
    message_hash  BLOB NOT NULL DEFAULT x'',     -- lets a turn append without reading the history
    revision      INTEGER NOT NULL,
    pinned        INTEGER NOT NULL DEFAULT 0,
    last_use      INTEGER NOT NULL,
    created_at    REAL NOT NULL,
    used_at       REAL NOT NULL,
    metadata      TEXT NOT NULL DEFAULT '{}',
    UNIQUE (user, name)
) STRICT;

-- Ids and messages are appended by turn, so that a turn does not write its history again.
CREATE TABLE session_tokens (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    start   INTEGER NOT NULL,
    tokens  BLOB NOT NULL,
    UNIQUE (session, start)
) STRICT;

CREATE TABLE messages (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    number  INTEGER NOT NULL,
    stop    INTEGER NOT NULL,                    -- the position where the message ends
    body    TEXT NOT NULL,
    UNIQUE (session, number)
) STRICT;

-- The last cached segment of a named session, or of an anonymous entry (session is NULL).
CREATE TABLE tips (
    id       INTEGER PRIMARY KEY,
    user     TEXT NOT NULL,
    session  INTEGER UNIQUE REFERENCES sessions ON DELETE CASCADE,
    segment  INTEGER NOT NULL REFERENCES segments,
    stop     INTEGER NOT NULL,
    pinned   INTEGER NOT NULL DEFAULT 0,         -- the session's pin, here for the indexes
    last_use INTEGER NOT NULL,
    used_at  REAL NOT NULL
) STRICT;
CREATE INDEX tips_by_segment ON tips (segment, stop);
CREATE INDEX tips_by_use ON tips (pinned, last_use);

-- Where a session has been and is no longer, so that a delete finds edited-away branches.
CREATE TABLE trails (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    segment INTEGER NOT NULL REFERENCES segments ON DELETE CASCADE,
    PRIMARY KEY (session, segment)
) STRICT, WITHOUT ROWID;
CREATE INDEX trails_by_segment ON trails (segment);

-- Files whose rows are gone. They are noted in the removing transaction and unlinked after it.
CREATE TABLE trash (path TEXT PRIMARY KEY) STRICT, WITHOUT ROWID;

CREATE TABLE quotas (user TEXT PRIMARY KEY, max_bytes INTEGER NOT NULL) STRICT, WITHOUT ROWID;

CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) STRICT, WITHOUT ROWID;

CREATE TABLE usage (
    owner    TEXT NOT NULL,
    geometry INTEGER NOT NULL,
    segments INTEGER NOT NULL,
    tokens   INTEGER NOT NULL,
    bytes    INTEGER NOT NULL,
    PRIMARY KEY (owner, geometry)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER segment_added AFTER INSERT ON segments BEGIN
    UPDATE segments SET children = children + 1 WHERE id = new.parent;
    UPDATE store SET bytes = bytes + new.size, tree_version = tree_version + 1;
    INSERT INTO usage VALUES (new.owner, new.geometry, 1, new.length, new.size)
        ON CONFLICT DO UPDATE
        SET segments = segments + 1, tokens = tokens + new.length, bytes = bytes + new.size;
END;

CREATE TRIGGER segment_removed AFTER DELETE ON segments BEGIN
    UPDATE segments
        SET children = children - 1, last_use = max(last_use, old.last_use), used_at = max(used_at, old.used_at)
        WHERE id = old.parent;
    UPDATE store SET bytes = bytes - old.size, tree_version = tree_version + 1;
    UPDATE usage SET segments = segments - 1, tokens = tokens - old.length, bytes = bytes - old.size
        WHERE owner = old.owner AND geometry = old.geometry;
    DELETE FROM usage WHERE owner = old.owner AND geometry = old.geometry AND segments = 0;
    INSERT OR IGNORE INTO trash VALUES (old.path);
END;

CREATE TRIGGER segment_changed AFTER UPDATE OF path, length, damaged ON segments BEGIN
    UPDATE store SET bytes = bytes + new.size - old.size, tree_version = tree_version + 1;
    UPDATE usage SET tokens = tokens + new.length - old.length, bytes = bytes + new.size - old.size
        WHERE owner = old.owner AND geometry = old.geometry;
    INSERT OR IGNORE INTO trash SELECT old.path WHERE old.path != new.path;
END;

CREATE TRIGGER segment_moved AFTER UPDATE OF parent ON segments BEGIN
    UPDATE segments SET children = children - 1 WHERE id = old.parent;
    UPDATE segments SET children = children + 1 WHERE id = new.parent;
END;

CREATE TRIGGER tip_added AFTER INSERT ON tips BEGIN UPDATE store SET tips = tips + 1; END;
CREATE TRIGGER tip_removed AFTER DELETE ON tips BEGIN UPDATE store SET tips = tips - 1; END;
