<CREATE> fencepost_fence_named(
    stamp TEXT CHARACTER SET utf8mb4, expected TEXT CHARACTER SET utf8mb4)
SQL SECURITY INVOKER
BEGIN
    DECLARE covered TEXT CHARACTER SET utf8mb4 DEFAULT SUBSTRING_INDEX(stamp, '.', 5);
    DECLARE given_name BLOB;
    DECLARE message VARCHAR(128) CHARACTER SET utf8mb4;
    DECLARE latest, seen BIGINT;
    DECLARE is_stale, is_written, is_comparable BOOLEAN DEFAULT FALSE;
    -- An error does not end a transaction here, and the caller could go on to commit.
    DECLARE EXIT HANDLER FOR SQLSTATE 'FP002', SQLSTATE '40001', 1020
    BEGIN
        <ABANDON>;
        RESIGNAL;
    END;

    IF stamp REGEXP '^fence([2-9]|[1-9][0-9]+)[.]' THEN
        SIGNAL SQLSTATE 'FP003' SET MESSAGE_TEXT = 'fencepost: the stamp has a newer format than this routine reads';
    ELSEIF (covered REGEXP '^fence1[.][a-z]+[.][0-9]+[.][0-9a-f]*[.][0-9a-f]+$'
        AND HEX(stamp) = HEX(CONCAT(covered, '.', LEFT(SHA2(covered, 256), 16)))) IS NOT TRUE
    THEN
        SIGNAL SQLSTATE 'FP004' SET MESSAGE_TEXT = 'fencepost: this is not a stamp, or it has been cut short or edited';
    END IF;
    SET given_name = UNHEX(SUBSTRING_INDEX(covered, '.', -1));
    SET @fencepost_name = UNHEX(REPLACE(SUBSTRING_INDEX(covered, '.', -2), '.', '')),
        @fencepost_issuer = CAST(SUBSTRING_INDEX(SUBSTRING_INDEX(covered, '.', 2), '.', -1) AS BINARY),
        @fencepost_token = CAST(SUBSTRING_INDEX(SUBSTRING_INDEX(covered, '.', 3), '.', -1) AS SIGNED),
        @fencepost_has_read = TRUE;
    IF HEX(expected) NOT IN (HEX(@fencepost_name), HEX(given_name)) THEN
        SET message = LEFT(CONCAT('fencepost: the stamp is for lock "',
            CONVERT(@fencepost_name USING utf8mb4), '", not for "', expected, '"'), 128);
        SIGNAL SQLSTATE 'FP004' SET MESSAGE_TEXT = message;
    END IF;
    BEGIN
        DECLARE EXIT HANDLER FOR 1305 SIGNAL SQLSTATE 'FP005' SET MESSAGE_TEXT =
            'fencepost: under autocommit a fence protects nothing: begin a transaction';
        SAVEPOINT fencepost_probe;
        RELEASE SAVEPOINT fencepost_probe;
    END;

    -- A newer MariaDB checks the snapshot itself.
    BEGIN
        DECLARE EXIT HANDLER FOR 1193 DO 0;
        /*M! EXECUTE IMMEDIATE 'SET STATEMENT innodb_snapshot_isolation = ON FOR <LOCK>' */ /*!80000 DO 0 */;
    END;
    -- The rows are read both ways there too: it frees a new row before readers see its commit.
    <COMPARE>;
    <WRITE>;
    IF EXISTS (<OTHER_ENGINE>) THEN
        SIGNAL SQLSTATE 'FP001' SET MESSAGE_TEXT =
            'fencepost: only an InnoDB table can exclude others: run ALTER TABLE fencepost_fences ENGINE = InnoDB';
    END IF;

    SELECT <PROOF>, format = 1 AND issuer = @fencepost_issuer, token
    INTO is_written, is_comparable, latest FROM fencepost_fences WHERE name = @fencepost_name FOR UPDATE;
    IF NOT is_comparable THEN
        <ABANDON>;
        SIGNAL SQLSTATE 'FP003' SET MESSAGE_TEXT =
            'fencepost: the fence of this lock has a newer format, or a token from another kind of store';
    ELSEIF NOT is_written THEN
        SET message = CONCAT('fencepost: the lock is lost: its token is ', @fencepost_token,
            ', and the database has seen ', latest);
        SIGNAL SQLSTATE 'FP002' SET MESSAGE_TEXT = message;
    ELSEIF is_stale THEN
        SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213, MESSAGE_TEXT =
            'fencepost: the snapshot is older than the last holder: run the transaction again';
    END IF;
END
