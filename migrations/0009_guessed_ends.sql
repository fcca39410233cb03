-- The first release only guessed where the messages of a llama.cpp session end, so a fork at such an `end` could hold
-- words of the next message. Those ends go, and the session's next turn finds the real ones. Messages that fail their
-- hash are left for a repair. The program gives each connection the functions has_guessed_ends and hash_of_messages.
CREATE TEMP VIEW hashes AS
SELECT id AS session, (
    SELECT hash_of_messages(CAST(group_concat(body, ',' ORDER BY number) AS BLOB)) FROM messages WHERE session = id
) AS hash FROM sessions;

CREATE TEMP TABLE guessed AS
SELECT s.id FROM sessions s JOIN geometries g ON g.id = s.geometry
WHERE CASE WHEN has_guessed_ends(CAST(g.description AS BLOB), CAST(s.metadata AS BLOB))
    THEN s.message_hash = (SELECT hash FROM hashes WHERE session = s.id) END;

UPDATE messages SET body = json_remove(body, '$.end') WHERE session IN guessed;
UPDATE sessions
    SET message_hash = (SELECT hash FROM hashes WHERE session = sessions.id),
        message_bytes = (SELECT sum(octet_length(body)) FROM messages WHERE session = sessions.id)
    WHERE id IN guessed;

DROP TABLE guessed;
DROP VIEW hashes;
