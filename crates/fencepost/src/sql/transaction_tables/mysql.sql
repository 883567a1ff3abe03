-- One row for each name given to transaction::lock.
CREATE TABLE IF NOT EXISTS fencepost_row_locks (
    name    VARBINARY(640) PRIMARY KEY,
    format  INT NOT NULL,
    used_ms BIGINT NOT NULL
) ENGINE = InnoDB;

-- The highest token that each lock has fenced with.
CREATE TABLE IF NOT EXISTS fencepost_fences (
    name   VARBINARY(640) PRIMARY KEY,
    format INT NOT NULL,
    issuer VARBINARY(32) NOT NULL,
    token  BIGINT NOT NULL
) ENGINE = InnoDB;

-- The records of transaction::once.
CREATE TABLE IF NOT EXISTS fencepost_once (
    name       VARBINARY(640) PRIMARY KEY,
    format     INT NOT NULL,
    attempt    BIGINT NOT NULL,
    body       MEDIUMBLOB,
    expires_ms BIGINT NOT NULL,
    INDEX fencepost_once_expiry (expires_ms)
) ENGINE = InnoDB;
