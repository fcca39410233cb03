-- The remote that this store shares with others. There is no row without one.
CREATE TABLE remote (
    id         INTEGER PRIMARY KEY CHECK (id = 1),
    url        TEXT NOT NULL,
    key_file   TEXT NOT NULL,
    last_error TEXT NOT NULL DEFAULT ''
) STRICT;

-- The entries of the remote's log that have been merged. Each column named entry below says which one stated its row.
CREATE TABLE remote_log (
    name    TEXT PRIMARY KEY,
    is_lost INTEGER NOT NULL DEFAULT 0           -- some board cannot read it
) STRICT, WITHOUT ROWID;

-- A session's identity on all boards. Sessions that two boards continued apart share a conversation.
CREATE TABLE replicas (
    session      INTEGER PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    conversation TEXT NOT NULL DEFAULT (lower(hex(randomblob(12)))),
    version      TEXT NOT NULL DEFAULT '{}',
    is_changed   INTEGER NOT NULL DEFAULT 1,     -- since that version
    is_unsent    INTEGER NOT NULL DEFAULT 1,
    wanted_name  TEXT                            -- its name in that version, if another session has won that name
) STRICT;
CREATE INDEX replicas_by_conversation ON replicas (conversation);
CREATE INDEX unsent_replicas ON replicas (session) WHERE is_unsent;
CREATE INDEX displaced_replicas ON replicas (wanted_name) WHERE wanted_name IS NOT NULL;

-- The latest versions that the remote holds. Each is an object with a whole transcript.
CREATE TABLE heads (
    object       TEXT PRIMARY KEY,
    conversation TEXT NOT NULL,
    version      TEXT NOT NULL,
    used_at      REAL NOT NULL,
    size         INTEGER NOT NULL,
    is_lost      INTEGER NOT NULL,
    entry        TEXT NOT NULL,
    is_wanted    INTEGER NOT NULL DEFAULT 0      -- no session here has reached this version
) STRICT, WITHOUT ROWID;
CREATE INDEX heads_by_conversation ON heads (conversation);
CREATE INDEX wanted_heads ON heads (used_at) WHERE is_wanted;

-- Deletes. They hold no text, and stay for ever, since a board may be away for any length of time.
CREATE TABLE tombstones (
    conversation TEXT NOT NULL,                  -- or, if version is empty, the hash of an erased user's name
    id           TEXT NOT NULL DEFAULT (lower(hex(randomblob(6)))),
    version      TEXT NOT NULL,
    spared       TEXT NOT NULL,                  -- a JSON list of the conversation's other versions
    entry        TEXT,                           -- NULL until it is sent
    PRIMARY KEY (conversation, id)
) STRICT, WITHOUT ROWID;
CREATE INDEX unsent_tombstones ON tombstones (id) WHERE entry IS NULL;

-- The segments and checkpoints that the remote holds. A checkpoint has start = stop.
CREATE TABLE remote_state (
    id           INTEGER PRIMARY KEY,
    object       TEXT NOT NULL UNIQUE,
    geometry     INTEGER NOT NULL REFERENCES geometries,
    owner        TEXT NOT NULL,
    start        INTEGER NOT NULL,
    stop         INTEGER NOT NULL,
    size         INTEGER NOT NULL,
    parent       TEXT NOT NULL,                  -- the object with the rows before it, or ''
    conversation TEXT NOT NULL,                  -- the one that computed it, or ''
    sent_at      REAL NOT NULL,
    entry        TEXT NOT NULL,
    fate         INTEGER NOT NULL DEFAULT 0      -- 0: it stays; 1: only if a session needs it all; 2: it goes
) STRICT;
CREATE INDEX remote_state_by_owner ON remote_state (owner, conversation);
CREATE INDEX remote_state_by_conversation ON remote_state (conversation);
CREATE INDEX doubtful_remote_state ON remote_state (owner) WHERE fate;

-- A mark is a hash of all the ids before some position. Objects are found by these, so their ids stay on the remote.
CREATE TABLE marks (
    state INTEGER NOT NULL REFERENCES remote_state ON DELETE CASCADE,
    hash  INTEGER NOT NULL,
    PRIMARY KEY (state, hash)
) STRICT, WITHOUT ROWID;
CREATE INDEX marks_by_hash ON marks (hash);

CREATE TABLE unsent_segments (
    serial  INTEGER PRIMARY KEY AUTOINCREMENT,
    segment INTEGER NOT NULL UNIQUE REFERENCES segments ON DELETE CASCADE
) STRICT;

-- Objects to remove. One is noted before it is written, and forgotten when the log names it.
CREATE TABLE remote_trash (object TEXT PRIMARY KEY, may_be_named INTEGER NOT NULL) STRICT, WITHOUT ROWID;

-- So the commit of a change also notes that it is to be sent.
CREATE TRIGGER session_added AFTER INSERT ON sessions WHEN EXISTS (SELECT 1 FROM remote) BEGIN
    INSERT INTO replicas (session) VALUES (new.id);
END;

CREATE TRIGGER session_changed AFTER UPDATE OF revision ON sessions BEGIN
    UPDATE replicas SET is_changed = 1, is_unsent = 1, wanted_name = NULL WHERE session = new.id;
END;

CREATE TRIGGER session_deleted BEFORE DELETE ON sessions BEGIN
    INSERT INTO tombstones (conversation, version, spared)
    SELECT conversation, version, (SELECT json_group_array(version || '') FROM replicas other
                                   WHERE other.conversation = own.conversation AND other.session != old.id)
    FROM replicas own WHERE session = old.id AND version != '{}';
END;

CREATE TRIGGER segment_to_send AFTER INSERT ON segments WHEN EXISTS (SELECT 1 FROM remote) BEGIN
    INSERT INTO unsent_segments (segment) VALUES (new.id);
END;

CREATE TRIGGER new_file_to_send AFTER UPDATE OF path ON segments WHEN EXISTS (SELECT 1 FROM remote) BEGIN
    REPLACE INTO unsent_segments (segment) VALUES (new.id);
END;

CREATE TRIGGER checkpoint_to_send AFTER INSERT ON checkpoints WHEN EXISTS (SELECT 1 FROM remote) BEGIN
    REPLACE INTO unsent_segments (segment) VALUES (new.segment);
END;
