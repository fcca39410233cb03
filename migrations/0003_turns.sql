-- The count of deletes when a user was last erased, so that a turn that began before can be refused.
CREATE TABLE erased_users (
    user_hash  BLOB PRIMARY KEY,
    everything INTEGER NOT NULL,
    anonymous  INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
