-- One row for each name given to transaction::lock.
CREATE TABLE IF NOT EXISTS fencepost_row_locks (
    name    bytea PRIMARY KEY,
    format  integer NOT NULL,
    used_ms bigint NOT NULL
);

-- The highest token that each lock has fenced with.
CREATE TABLE IF NOT EXISTS fencepost_fences (
    name   bytea PRIMARY KEY,
    format integer NOT NULL,
    issuer text NOT NULL,
    token  bigint NOT NULL
);

-- The records of transaction::once. The constraint is there for its index: unlike
-- CREATE INDEX IF NOT EXISTS, it does not lock a table that is already in use.
CREATE TABLE IF NOT EXISTS fencepost_once (
    name       bytea PRIMARY KEY,
    format     integer NOT NULL,
    attempt    bigint NOT NULL,
    body       bytea,
    expires_ms bigint NOT NULL,
    UNIQUE (expires_ms, attempt)
);
