-- Keys of the server. Each is 256 random bits, so a plain hash keeps it safe.
CREATE TABLE keys (
    user       TEXT PRIMARY KEY,
    hash       BLOB NOT NULL UNIQUE,
    gateway    INTEGER NOT NULL,                 -- it names its end users in a header
    created_at REAL NOT NULL
) STRICT, WITHOUT ROWID;
