CREATE TABLE IF NOT EXISTS fencepost_tickets (
    client      INTEGER NOT NULL,
    serial      INTEGER NOT NULL,
    token       INTEGER NOT NULL,
    kind        INTEGER NOT NULL,
    joined      INTEGER NOT NULL,
    expires     INTEGER NOT NULL,
    name        BLOB NOT NULL,
    description BLOB NOT NULL,
    PRIMARY KEY (client, serial)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS fencepost_tickets_queue ON fencepost_tickets (name, token);

CREATE TABLE IF NOT EXISTS fencepost_counters (
    stripe  INTEGER PRIMARY KEY,
    highest INTEGER NOT NULL
);

CREATE TABLE IF NOT EXISTS fencepost_records (
    name    BLOB NOT NULL PRIMARY KEY,
    version INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    body    BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS fencepost_records_expiry ON fencepost_records (expires);

CREATE TABLE IF NOT EXISTS fencepost_format (version INTEGER PRIMARY KEY);
INSERT INTO fencepost_format (version) VALUES (1) ON CONFLICT DO NOTHING;
