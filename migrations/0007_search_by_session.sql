-- FTS5 spreads a session's terms over the whole index, so erasing them cost far more than writing them.
DROP TRIGGER name_to_search;
DROP TRIGGER new_name_to_search;
DROP TRIGGER moved_messages_to_search;
DROP TRIGGER name_to_forget;
DROP TRIGGER message_to_search;
DROP TRIGGER message_to_forget;
DROP VIEW names_to_search;
DROP VIEW messages_to_search;
DROP TABLE search;

-- A row lists the distinct words of a session's name, or of a run of its messages. Its key is the session's id, shifted
-- left by 20 bits, plus 0 for the name or 1 + the number of the run's first message.
CREATE TABLE search (
    key      INTEGER PRIMARY KEY,
    stop     INTEGER NOT NULL,                   -- the number of the message after the run
    checksum INTEGER NOT NULL,
    terms    BLOB NOT NULL
) STRICT;

-- Sessions whose messages from number `start` on differ from what `search` lists. A search reads those messages itself.
CREATE TABLE unindexed (
    session INTEGER PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    start   INTEGER NOT NULL,
    claim   REAL                                 -- the time when a writer took it on; any change withdraws this
) STRICT;

-- The program gives each connection the functions terms_of and crc32.
CREATE VIEW names_to_search AS
SELECT id AS session, id << 20 AS key, crc32(terms_of(name)) AS checksum, terms_of(name) AS terms FROM searched_sessions;

INSERT INTO search SELECT key, 0, checksum, terms FROM names_to_search;
INSERT INTO unindexed (session, start) SELECT id, 0 FROM searched_sessions;

CREATE TRIGGER name_to_search AFTER INSERT ON sessions BEGIN
    INSERT INTO search SELECT key, 0, checksum, terms FROM names_to_search WHERE session = new.id;
END;

CREATE TRIGGER new_name_to_search AFTER UPDATE OF name ON sessions BEGIN
    DELETE FROM search WHERE key = old.id << 20;
    INSERT INTO search SELECT key, 0, checksum, terms FROM names_to_search WHERE session = new.id;
END;

CREATE TRIGGER moved_messages_to_search AFTER UPDATE OF name ON sessions
WHEN (new.name GLOB 'resp_api_*') != (old.name GLOB 'resp_api_*') BEGIN
    DELETE FROM search WHERE key > old.id << 20 AND key < (old.id + 1) << 20;
    DELETE FROM unindexed WHERE session = old.id;
    INSERT INTO unindexed (session, start) SELECT id, 0 FROM searched_sessions WHERE id = new.id;
END;

CREATE TRIGGER session_to_forget AFTER DELETE ON sessions BEGIN
    DELETE FROM search WHERE key >= old.id << 20 AND key < (old.id + 1) << 20;
END;

-- These run for each message of a long rewrite, so each first asks whether there is anything left to note.
CREATE TRIGGER message_to_search AFTER INSERT ON messages
WHEN NOT EXISTS (SELECT 1 FROM unindexed WHERE session = new.session AND start <= new.number AND claim IS NULL) BEGIN
    INSERT INTO unindexed (session, start) SELECT id, new.number FROM searched_sessions WHERE id = new.session
    ON CONFLICT DO UPDATE SET start = min(start, excluded.start), claim = NULL;
END;

CREATE TRIGGER new_text_to_search AFTER UPDATE OF number, body ON messages BEGIN
    INSERT INTO unindexed (session, start)
    SELECT id, min(old.number, new.number) FROM searched_sessions WHERE id = new.session
    ON CONFLICT DO UPDATE SET start = min(start, excluded.start), claim = NULL;
END;

CREATE TRIGGER message_to_forget AFTER DELETE ON messages
WHEN NOT EXISTS (SELECT 1 FROM unindexed WHERE session = old.session AND start <= old.number AND claim IS NULL) BEGIN
    INSERT INTO unindexed (session, start) SELECT id, old.number FROM searched_sessions WHERE id = old.session
    ON CONFLICT DO UPDATE SET start = min(start, excluded.start), claim = NULL;
END;
