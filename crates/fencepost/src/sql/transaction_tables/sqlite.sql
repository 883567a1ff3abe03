-- One row for each name given to transaction::lock.
CREATE TABLE IF NOT EXISTS fencepost_row_locks (
    name    BLOB NOT NULL PRIMARY KEY,
    format  INTEGER NOT NULL,
    used_ms INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The highest token that each lock has fenced with.
CREATE TABLE IF NOT EXISTS fencepost_fences (
    name   BLOB NOT NULL PRIMARY KEY,
    format INTEGER NOT NULL,
    issuer TEXT NOT NULL,
    token  INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The records of transaction::once.
CREATE TABLE IF NOT EXISTS fencepost_once (
    name       BLOB NOT NULL PRIMARY KEY,
    format     INTEGER NOT NULL,
    attempt    INTEGER NOT NULL,
    body       BLOB,
    expires_ms INTEGER NOT NULL
) STRICT;
CREATE INDEX IF NOT EXISTS fencepost_once_expiry ON fencepost_once (expires_ms);
