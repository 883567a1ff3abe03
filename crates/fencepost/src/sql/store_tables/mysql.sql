-- fencepost's locks and run-once records. Times are microseconds since 1970.
CREATE TABLE IF NOT EXISTS fencepost_tickets (
    client      BIGINT NOT NULL,
    serial      BIGINT NOT NULL,
    token       BIGINT NOT NULL,
    kind        BIGINT NOT NULL,
    joined      BIGINT NOT NULL,
    expires     BIGINT NOT NULL,
    name        VARBINARY(700) NOT NULL,
    description VARBINARY(8000) NOT NULL,
    PRIMARY KEY (client, serial),
    INDEX fencepost_tickets_queue (name, token)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS fencepost_counters (
    stripe  INTEGER PRIMARY KEY,
    highest BIGINT NOT NULL
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS fencepost_records (
    name    VARBINARY(700) PRIMARY KEY,
    version BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    body    MEDIUMBLOB NOT NULL,
    INDEX fencepost_records_expiry (expires)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS fencepost_format (version INTEGER PRIMARY KEY) ENGINE = InnoDB;
INSERT INTO fencepost_format (version) VALUES (1) ON DUPLICATE KEY UPDATE version = version;
