DROP TRIGGER session_added;
DROP TRIGGER session_changed;
DROP TRIGGER session_deleted;

-- What a session is to other boards lies in its own row, so that no damage and no backup can part the two.
ALTER TABLE sessions ADD COLUMN conversation TEXT NOT NULL DEFAULT '';     -- sessions that went on apart share it
ALTER TABLE sessions ADD COLUMN version TEXT NOT NULL DEFAULT '{}';        -- a count of changes for each writer
ALTER TABLE sessions ADD COLUMN known_erasures TEXT NOT NULL DEFAULT '[]'; -- of its user, when it became theirs
ALTER TABLE sessions ADD COLUMN wanted_name TEXT;                          -- if another session has won that name
ALTER TABLE sessions ADD COLUMN salvaged TEXT;                             -- what it may lack, after a repair
ALTER TABLE sessions ADD COLUMN outlived_delete INTEGER NOT NULL DEFAULT 0;

-- The time of its creation is all that a session without a replica has in common with its backups.
-- The program gives each connection the functions upgraded_version and next_version.
UPDATE sessions
    SET conversation = CAST(created_at * 1e6 AS INTEGER),
        version = upgraded_version('{}', user, name, token_hash, message_hash, metadata);
UPDATE sessions
    SET conversation = r.conversation, wanted_name = r.wanted_name,
        version = iif(
            r.is_changed, upgraded_version(r.version, user, name, token_hash, message_hash, metadata), r.version
        )
    FROM replicas r WHERE r.session = id;
CREATE INDEX sessions_by_conversation ON sessions (conversation);
CREATE INDEX displaced_sessions ON sessions (wanted_name) WHERE wanted_name IS NOT NULL;
CREATE INDEX salvaged_sessions ON sessions (id) WHERE salvaged IS NOT NULL;

CREATE TABLE unsent_sessions (session INTEGER PRIMARY KEY REFERENCES sessions ON DELETE CASCADE) STRICT;
INSERT INTO unsent_sessions SELECT sessions.id FROM sessions, remote;

CREATE TRIGGER session_changed AFTER UPDATE OF revision ON sessions BEGIN
    UPDATE sessions SET version = next_version(version, id), wanted_name = NULL, outlived_delete = 0 WHERE id = new.id;
    INSERT OR IGNORE INTO unsent_sessions SELECT new.id FROM remote;
END;

-- The last version of a session that the remote has, and how much of it the session still begins with.
CREATE TABLE sent_sessions (
    session       INTEGER PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    piece         TEXT NOT NULL,
    version       TEXT NOT NULL,
    kept_messages INTEGER NOT NULL,
    kept_tokens   INTEGER NOT NULL,
    anchor        INTEGER NOT NULL               -- a mark of its ids, which finds a fork that has no state of its own
) STRICT;
CREATE INDEX sent_sessions_by_anchor ON sent_sessions (anchor);

CREATE TRIGGER sent_message_removed AFTER DELETE ON messages BEGIN
    UPDATE sent_sessions SET kept_messages = old.number WHERE session = old.session AND kept_messages > old.number;
END;

CREATE TRIGGER sent_message_changed AFTER UPDATE ON messages BEGIN
    UPDATE sent_sessions SET kept_messages = min(kept_messages, old.number, new.number) WHERE session = old.session;
END;

CREATE TRIGGER sent_tokens_removed AFTER DELETE ON session_tokens BEGIN
    UPDATE sent_sessions SET kept_tokens = old.start WHERE session = old.session AND kept_tokens > old.start;
END;

CREATE TRIGGER sent_tokens_cut AFTER UPDATE ON session_tokens BEGIN
    UPDATE sent_sessions SET kept_tokens = min(kept_tokens, new.start + length(new.tokens) / 4)
        WHERE session = old.session;
END;

-- The earlier pieces name the giver, who may be erased.
CREATE TRIGGER sent_session_handed_over AFTER UPDATE OF user ON sessions WHEN new.user != old.user BEGIN
    DELETE FROM sent_sessions WHERE session = new.id;
END;

-- The tables from here on are a copy of what the remote's log says. Each column named entry says which entry states
-- its row, and is empty while none does.

-- A piece is an object with what one version of a session adds to its base.
CREATE TABLE pieces (
    object        TEXT PRIMARY KEY,
    conversation  TEXT NOT NULL,
    base          TEXT NOT NULL,                 -- the piece before it, or ''
    kind          INTEGER NOT NULL,              -- 0: it ends a version; 1: it is a part of one; 2: format 1
    changes       TEXT NOT NULL,                 -- the counts in which its version differs from its base's
    depth         INTEGER NOT NULL,              -- the sum of its version's counts
    first_message INTEGER NOT NULL,
    message_count INTEGER NOT NULL,
    first_token   INTEGER NOT NULL,
    length        INTEGER NOT NULL,
    words         TEXT NOT NULL,                 -- a hash of its messages without their positions
    used_at       REAL NOT NULL,
    size          INTEGER NOT NULL,
    is_lost       INTEGER NOT NULL,              -- some board cannot read it
    entry         TEXT NOT NULL,
    is_tip        INTEGER NOT NULL DEFAULT 1,    -- no piece has it as its base
    lacks_base    INTEGER NOT NULL DEFAULT 0,
    fate          INTEGER NOT NULL DEFAULT 0     -- of a tip. 0: it stays; 1: it is to come down; 2: it goes
) STRICT;
CREATE INDEX pieces_by_version ON pieces (conversation, depth);
CREATE INDEX pieces_by_base ON pieces (base) WHERE base != '';
CREATE INDEX tips ON pieces (conversation) WHERE is_tip;
CREATE INDEX breaks ON pieces (conversation) WHERE is_lost OR lacks_base;
CREATE INDEX pieces_with_a_fate ON pieces (fate, used_at) WHERE fate;
CREATE INDEX unstated_pieces ON pieces (entry) WHERE entry = '';

CREATE TRIGGER piece_added AFTER INSERT ON pieces BEGIN
    UPDATE pieces SET is_tip = 0, fate = 0 WHERE object = new.base;
    UPDATE pieces SET lacks_base = 0 WHERE base = new.object AND base != '';
    UPDATE pieces
        SET is_tip = NOT EXISTS (SELECT 1 FROM pieces WHERE base = new.object AND base != ''),
            lacks_base = new.base != '' AND NOT EXISTS (SELECT 1 FROM pieces WHERE object = new.base)
        WHERE object = new.object;
    UPDATE remote SET transcript_bytes = transcript_bytes + new.size;
END;

CREATE TRIGGER piece_removed AFTER DELETE ON pieces BEGIN
    UPDATE pieces SET is_tip = NOT EXISTS (SELECT 1 FROM pieces WHERE base = old.base AND base != '')
        WHERE object = old.base;
    UPDATE pieces SET lacks_base = 1 WHERE base = old.object AND base != '';
    UPDATE remote SET transcript_bytes = transcript_bytes - old.size;
END;

ALTER TABLE remote ADD COLUMN transcript_bytes INTEGER NOT NULL DEFAULT 0;
ALTER TABLE remote ADD COLUMN state_bytes INTEGER NOT NULL DEFAULT 0;
ALTER TABLE remote ADD COLUMN is_joining INTEGER NOT NULL DEFAULT 0;       -- it has never received from this remote
ALTER TABLE remote ADD COLUMN needs_inventory INTEGER NOT NULL DEFAULT 1;  -- the objects may differ from the log
UPDATE remote SET state_bytes = (SELECT coalesce(sum(size), 0) FROM remote_state);

-- A second copy of the remote's address, for a repair. The URL outlasts a disconnect, and is empty if that was
-- in an earlier format.
ALTER TABLE store ADD COLUMN remote_url TEXT;
ALTER TABLE store ADD COLUMN remote_key_file TEXT;
ALTER TABLE store ADD COLUMN remote_key_id TEXT;  -- it tells two remotes apart that have had one URL
UPDATE store SET (remote_url, remote_key_file) = (SELECT url, key_file FROM remote);
UPDATE store SET remote_url = ''
    WHERE remote_url IS NULL AND (EXISTS (SELECT 1 FROM replicas) OR EXISTS (SELECT 1 FROM tombstones));
DROP TABLE replicas;

INSERT INTO pieces (object, conversation, base, kind, changes, depth, first_message, message_count, first_token, length,
                    words, used_at, size, is_lost, entry, fate)
    SELECT object, conversation, '', 2, version, (SELECT sum(value) FROM json_each(version)), 0, 0, 0, 0, '', used_at,
           size, is_lost, entry, is_wanted
    FROM heads;
DROP TABLE heads;

-- A delete of one version, and of those before it. It holds no text, and stays for ever, since a board may be away
-- for any length of time, and a backup may be of any age.
ALTER TABLE tombstones RENAME TO earlier_tombstones;
CREATE TABLE tombstones (
    conversation TEXT NOT NULL,
    id           TEXT NOT NULL,
    version      TEXT NOT NULL,
    unused_since REAL,                           -- NULL unless it only expired; it then spares a copy that is in use
    session      INTEGER,                        -- NULL unless a person deleted that session of this store
    entry        TEXT NOT NULL,
    PRIMARY KEY (conversation, id)
) STRICT, WITHOUT ROWID;
CREATE INDEX unstated_tombstones ON tombstones (entry) WHERE entry = '';
CREATE INDEX own_tombstones ON tombstones (session) WHERE session IS NOT NULL;

CREATE TABLE erasures (
    user_hash      TEXT NOT NULL,
    id             TEXT NOT NULL,
    anonymous_only INTEGER NOT NULL,
    entry          TEXT NOT NULL,
    PRIMARY KEY (user_hash, id)
) STRICT, WITHOUT ROWID;

INSERT INTO tombstones
    SELECT conversation, id, version, NULL, NULL, coalesce(entry, '') FROM earlier_tombstones WHERE version != '';
INSERT INTO erasures SELECT conversation, id, 1, coalesce(entry, '') FROM earlier_tombstones WHERE version = '';
DROP TABLE earlier_tombstones;

-- Objects that the log says are gone, for as long as an earlier entry may still name them.
CREATE TABLE removals (object TEXT PRIMARY KEY, entry TEXT NOT NULL) STRICT, WITHOUT ROWID;
CREATE INDEX unstated_removals ON removals (entry) WHERE entry = '';

-- Anonymous state that holds a conversation's words has that conversation too, after a ~.
ALTER TABLE remote_state ADD COLUMN known_erasures TEXT NOT NULL DEFAULT '[]';
CREATE INDEX remote_state_by_parent ON remote_state (parent, start);
CREATE INDEX unstated_state ON remote_state (entry) WHERE entry = '';

CREATE TRIGGER remote_state_added AFTER INSERT ON remote_state BEGIN
    UPDATE remote SET state_bytes = state_bytes + new.size;
END;

CREATE TRIGGER remote_state_removed AFTER DELETE ON remote_state BEGIN
    UPDATE remote SET state_bytes = state_bytes - old.size;
END;

-- The object with a segment's last row (position is 0), or with one of its checkpoints.
CREATE TABLE sent_state (
    segment  INTEGER NOT NULL REFERENCES segments ON DELETE CASCADE,
    position INTEGER NOT NULL,
    object   TEXT NOT NULL REFERENCES remote_state (object) ON DELETE CASCADE,
    PRIMARY KEY (segment, position)
) STRICT, WITHOUT ROWID;
CREATE INDEX sent_state_by_object ON sent_state (object);

-- The conversation whose words an anonymous entry holds, or * where a repair cannot tell. Its delete takes the entry.
ALTER TABLE entries ADD COLUMN quotes TEXT;
CREATE INDEX entries_quoting ON entries (quotes) WHERE quotes IS NOT NULL;

-- Users who had a delete while the store did not know the remote's state, and so could not tell what held their words.
CREATE TABLE doubted_users (user_hash BLOB PRIMARY KEY) STRICT, WITHOUT ROWID;
