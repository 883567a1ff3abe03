-- fencepost's locks and run-once records. Times are microseconds since 1970.
CREATE TABLE IF NOT EXISTS fencepost_tickets (
    client      BIGINT NOT NULL,
    serial      BIGINT NOT NULL,
    token       BIGINT NOT NULL,
    kind        BIGINT NOT NULL,
    joined      BIGINT NOT NULL,
    expires     BIGINT NOT NULL,
    name        BYTEA NOT NULL,
    description BYTEA NOT NULL,
    PRIMARY KEY (serial, client)
) WITH (fillfactor = 70, vacuum_truncate = false);
CREATE INDEX IF NOT EXISTS fencepost_tickets_queue ON fencepost_tickets (name, token);

CREATE TABLE IF NOT EXISTS fencepost_counters (
    stripe  INTEGER PRIMARY KEY,
    highest BIGINT NOT NULL
) WITH (fillfactor = 50, vacuum_truncate = false);

CREATE TABLE IF NOT EXISTS fencepost_records (
    name    BYTEA PRIMARY KEY,
    version BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    body    BYTEA NOT NULL
);
CREATE INDEX IF NOT EXISTS fencepost_records_expiry ON fencepost_records (expires);

CREATE TABLE IF NOT EXISTS fencepost_format (version INTEGER PRIMARY KEY);
INSERT INTO fencepost_format (version) VALUES (1) ON CONFLICT DO NOTHING;
