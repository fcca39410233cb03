ALTER TABLE geometries DROP COLUMN bytes_per_token;

-- An entry is where the state of a named session ends, or that of an anonymous prompt.
-- A former branch is state that a session computed and no longer ends in. A delete must find it.
DROP TRIGGER tip_added;
DROP TRIGGER tip_removed;
DROP INDEX tips_by_segment;
DROP INDEX tips_by_use;
DROP INDEX trails_by_segment;
ALTER TABLE tips RENAME TO entries;
ALTER TABLE trails RENAME TO former_branches;
ALTER TABLE store RENAME COLUMN tips TO entries;
CREATE INDEX entries_by_segment ON entries (segment, stop);
CREATE INDEX entries_by_use ON entries (pinned, last_use);
-- An anonymous entry may await a session whose first turn has not ended. This is the hash of that session's name.
ALTER TABLE entries ADD COLUMN awaits BLOB;
CREATE INDEX entries_awaiting ON entries (user, awaits) WHERE awaits IS NOT NULL;
CREATE INDEX former_branches_by_segment ON former_branches (segment);
CREATE TRIGGER entry_added AFTER INSERT ON entries BEGIN UPDATE store SET entries = entries + 1; END;
CREATE TRIGGER entry_removed AFTER DELETE ON entries BEGIN UPDATE store SET entries = entries - 1; END;

-- Eviction takes a segment's tail, which is its rows past last_branch, the start of its last child.
-- A tail of less than an eighth is not worth writing the file again. last_use is that of the tail.
DROP TRIGGER segment_added;
DROP TRIGGER segment_removed;
DROP TRIGGER segment_moved;
DROP INDEX leaves;
DROP INDEX leaves_by_owner;
ALTER TABLE segments RENAME COLUMN children TO last_branch;
ALTER TABLE segments ADD COLUMN one_off INTEGER NOT NULL DEFAULT 0;  -- no conversation has gone on from these rows
UPDATE segments SET last_branch = (SELECT max(start) FROM segments c WHERE c.parent = segments.id) WHERE last_branch;
CREATE INDEX tails ON segments (one_off, last_use) WHERE 8 * (last_branch - start) <= 7 * length;
CREATE INDEX tails_by_owner ON segments (owner, one_off, last_use) WHERE 8 * (last_branch - start) <= 7 * length;
CREATE INDEX one_offs ON segments (owner, size) WHERE one_off;

CREATE TRIGGER segment_added AFTER INSERT ON segments BEGIN
    UPDATE segments SET last_branch = new.start WHERE id = new.parent AND last_branch < new.start;
    UPDATE store SET bytes = bytes + new.size, tree_version = tree_version + 1;
    INSERT INTO usage VALUES (new.owner, new.geometry, 1, new.length, new.size)
        ON CONFLICT DO UPDATE
        SET segments = segments + 1, tokens = tokens + new.length, bytes = bytes + new.size;
END;

CREATE TRIGGER segment_removed AFTER DELETE ON segments BEGIN
    -- A use marks only the last segment of a path, so a parent inherits it from a child that went on from its end.
    UPDATE segments SET last_use = max(last_use, old.last_use), used_at = max(used_at, old.used_at)
        WHERE id = old.parent AND 8 * (start + length - old.start) < length;
    UPDATE segments SET last_branch = (SELECT coalesce(max(start), 0) FROM segments WHERE parent = old.parent)
        WHERE id = old.parent AND last_branch = old.start
          AND NOT EXISTS (SELECT 1 FROM segments WHERE parent = old.parent AND start = old.start);
    UPDATE store SET bytes = bytes - old.size, tree_version = tree_version + 1;
    UPDATE usage SET segments = segments - 1, tokens = tokens - old.length, bytes = bytes - old.size
        WHERE owner = old.owner AND geometry = old.geometry;
    DELETE FROM usage WHERE owner = old.owner AND geometry = old.geometry AND segments = 0;
    INSERT OR IGNORE INTO trash VALUES (old.path);
END;

-- Children move only away from a segment that is deleted next.
CREATE TRIGGER segment_moved AFTER UPDATE OF parent ON segments BEGIN
    UPDATE segments SET last_branch = max(last_branch, new.start) WHERE id = new.parent;
END;

-- The latest anonymous prompts. One that goes on from any of them is a conversation, even if its state has gone.
CREATE TABLE recent_prompts (
    id         INTEGER PRIMARY KEY,
    user       TEXT NOT NULL,
    length     INTEGER NOT NULL,
    token_hash BLOB NOT NULL,
    clock      INTEGER NOT NULL
) STRICT;

-- The count of deletes when a user was last erased, so that the saves of a turn that began before are refused.
CREATE TABLE erased_users (
    user_hash  BLOB PRIMARY KEY,
    everything INTEGER NOT NULL,
    anonymous  INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

ALTER TABLE store ADD COLUMN max_user_pinned_bytes INTEGER;
ALTER TABLE store ADD COLUMN max_user_transcript_bytes INTEGER;
ALTER TABLE sessions ADD COLUMN message_bytes INTEGER NOT NULL DEFAULT 0;
UPDATE sessions SET message_bytes = (SELECT coalesce(sum(octet_length(body)), 0) FROM messages WHERE session = id);
CREATE TRIGGER message_added AFTER INSERT ON messages BEGIN
    UPDATE sessions SET message_bytes = message_bytes + length(CAST(new.body AS BLOB)) WHERE id = new.session;
END;
CREATE TRIGGER message_removed AFTER DELETE ON messages BEGIN
    UPDATE sessions SET message_bytes = message_bytes - length(CAST(old.body AS BLOB)) WHERE id = old.session;
END;

CREATE INDEX sessions_by_use ON sessions (last_use);
CREATE INDEX sessions_of_user_by_use ON sessions (user, last_use);
