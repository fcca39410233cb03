-- The index of the sessions' names and messages. A row's id is its session's, shifted left by 20 bits, plus 0 for the
-- name or 1 + the number of the message. The terms are kept, so that a delete never depends on reading the text again.
CREATE VIRTUAL TABLE search USING fts5(terms, tokenize = 'ascii', detail = 'none', columnsize = 0);
INSERT INTO search (search, rank) VALUES ('secure-delete', 1);

-- The sessions that record the Responses API's requests are no conversations, and each repeats the one before it.
CREATE VIEW searched_sessions AS SELECT id, user, name FROM sessions WHERE name NOT GLOB 'resp_api_*';

-- The program gives each connection the functions name_terms and message_terms.
CREATE VIEW names_to_search AS SELECT id AS session, id << 20 AS key, name_terms(user, name) AS terms
FROM searched_sessions;

CREATE VIEW messages_to_search AS
SELECT session, number, (session << 20) + 1 + number AS key, message_terms(user, CAST(body AS BLOB)) AS terms
FROM searched_sessions JOIN messages ON session = id;

INSERT INTO search (rowid, terms) SELECT key, terms FROM names_to_search;
INSERT INTO search (rowid, terms) SELECT key, terms FROM messages_to_search;

CREATE TRIGGER name_to_search AFTER INSERT ON sessions BEGIN
    INSERT INTO search (rowid, terms) SELECT key, terms FROM names_to_search WHERE session = new.id;
END;

CREATE TRIGGER new_name_to_search AFTER UPDATE OF user, name ON sessions BEGIN
    DELETE FROM search WHERE rowid = old.id << 20;
    INSERT INTO search (rowid, terms) SELECT key, terms FROM names_to_search WHERE session = new.id;
END;

CREATE TRIGGER moved_messages_to_search AFTER UPDATE OF user, name ON sessions
WHEN new.user != old.user OR (new.name GLOB 'resp_api_*') != (old.name GLOB 'resp_api_*') BEGIN
    DELETE FROM search WHERE rowid > old.id << 20 AND rowid < (old.id + 1) << 20;
    INSERT INTO search (rowid, terms) SELECT key, terms FROM messages_to_search WHERE session = new.id;
END;

CREATE TRIGGER name_to_forget AFTER DELETE ON sessions BEGIN
    DELETE FROM search WHERE rowid >= old.id << 20 AND rowid < (old.id + 1) << 20;
END;

CREATE TRIGGER message_to_search AFTER INSERT ON messages BEGIN
    INSERT INTO search (rowid, terms)
    SELECT key, terms FROM messages_to_search WHERE session = new.session AND number = new.number;
END;

CREATE TRIGGER message_to_forget AFTER DELETE ON messages BEGIN
    DELETE FROM search WHERE rowid = (old.session << 20) + 1 + old.number;
END;
