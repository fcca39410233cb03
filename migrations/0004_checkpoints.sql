-- A checkpoint is state that is valid at one position only. It belongs to the segment that holds the token before
-- that position, and has that segment's owner.
CREATE TABLE checkpoints (
    id       INTEGER PRIMARY KEY AUTOINCREMENT,
    segment  INTEGER NOT NULL REFERENCES segments,
    position INTEGER NOT NULL,
    clock    INTEGER NOT NULL,                   -- of the save that wrote it
    damaged  INTEGER NOT NULL DEFAULT 0,
    path     TEXT NOT NULL UNIQUE,
    size     INTEGER NOT NULL,
    checksum BLOB NOT NULL,
    codec    TEXT NOT NULL,
    UNIQUE (segment, position)
) STRICT;
CREATE INDEX checkpoints_by_clock ON checkpoints (clock);

-- It is 0 in a segment without one, and NULL if the geometry has no checkpoints.
ALTER TABLE segments ADD COLUMN last_checkpoint INTEGER;
CREATE INDEX idle_tails ON segments (last_use) WHERE 8 * (max(last_branch, last_checkpoint) - start) <= 7 * length;

-- A short tail is worth evicting if it holds a checkpoint.
DROP INDEX tails;
DROP INDEX tails_by_owner;
CREATE INDEX tails ON segments (one_off, last_use)
    WHERE (8 * (last_branch - start) <= 7 * length OR last_checkpoint > last_branch);
CREATE INDEX tails_by_owner ON segments (owner, one_off, last_use)
    WHERE (8 * (last_branch - start) <= 7 * length OR last_checkpoint > last_branch);

-- The column bytes counts the checkpoints too.
ALTER TABLE usage ADD COLUMN checkpoints INTEGER NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN checkpoint_bytes INTEGER NOT NULL DEFAULT 0;

DROP TRIGGER segment_added;
CREATE TRIGGER segment_added AFTER INSERT ON segments BEGIN
    UPDATE segments SET last_branch = new.start WHERE id = new.parent AND last_branch < new.start;
    UPDATE store SET bytes = bytes + new.size, tree_version = tree_version + 1;
    INSERT INTO usage VALUES (new.owner, new.geometry, 1, new.length, new.size, 0, 0)
        ON CONFLICT DO UPDATE
        SET segments = segments + 1, tokens = tokens + new.length, bytes = bytes + new.size;
END;

CREATE TRIGGER checkpoint_added AFTER INSERT ON checkpoints BEGIN
    UPDATE segments SET last_checkpoint = max(last_checkpoint, new.position) WHERE id = new.segment;
    UPDATE store SET bytes = bytes + new.size;
    UPDATE usage
        SET bytes = bytes + new.size, checkpoints = checkpoints + 1, checkpoint_bytes = checkpoint_bytes + new.size
        WHERE (owner, geometry) = (SELECT owner, geometry FROM segments WHERE id = new.segment);
END;

CREATE TRIGGER checkpoint_removed AFTER DELETE ON checkpoints BEGIN
    UPDATE segments SET last_checkpoint = (SELECT coalesce(max(position), 0) FROM checkpoints WHERE segment = old.segment)
        WHERE id = old.segment;
    UPDATE store SET bytes = bytes - old.size;
    UPDATE usage
        SET bytes = bytes - old.size, checkpoints = checkpoints - 1, checkpoint_bytes = checkpoint_bytes - old.size
        WHERE (owner, geometry) = (SELECT owner, geometry FROM segments WHERE id = old.segment);
    INSERT OR IGNORE INTO trash VALUES (old.path);
END;

-- Checkpoints move only away from a segment that is deleted next.
CREATE TRIGGER checkpoint_moved AFTER UPDATE OF segment ON checkpoints BEGIN
    UPDATE segments SET last_checkpoint = max(last_checkpoint, new.position) WHERE id = new.segment;
END;

-- The daily write budget. The last two describe the day write_day, which is counted in UTC from 1970.
ALTER TABLE store ADD COLUMN max_daily_write_bytes INTEGER;
ALTER TABLE store ADD COLUMN write_day INTEGER NOT NULL DEFAULT 0;
ALTER TABLE store ADD COLUMN day_bytes INTEGER NOT NULL DEFAULT 0;
ALTER TABLE store ADD COLUMN day_budget_met INTEGER;  -- the budget that a save last ran into
