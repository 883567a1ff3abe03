-- The routine fencepost_fence. A role that may not create it loses nothing else.
DO $routine$
DECLARE
    callers_path text := current_setting('search_path');
BEGIN
    -- The second look is under the lock.
    FOR look IN 1..2 LOOP
        IF to_regprocedure('fencepost_fence(text, text)') IS NOT NULL AND EXISTS (
            SELECT FROM pg_trigger
            WHERE tgrelid = 'fencepost_fences'::regclass AND tgname = 'fencepost_refuse_autocommit'
        ) THEN
            RETURN;
        END IF;
        PERFORM pg_advisory_xact_lock(<CREATION_LOCK>);
    END LOOP;
    PERFORM set_config('search_path', quote_ident(<SCHEMA_OF_TABLES>) || ', pg_temp', true);

    CREATE OR REPLACE FUNCTION fencepost_fence(stamp text, expected text DEFAULT NULL)
    RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $fence$
    DECLARE
        field text[] := regexp_match(stamp,
            '^(fence1[.]([a-z]+)[.]([0-9]+)[.]([0-9a-f]*)[.]([0-9a-f]+))[.]([0-9a-f]+)$');
        the_name bytea;
        the_issuer text := field[2];
        the_token bigint;
        is_written boolean;
        last fencepost_fences;
    BEGIN
        IF stamp ~ '^fence([2-9]|[1-9][0-9]+)[.]' THEN
            RAISE SQLSTATE 'FP003' USING MESSAGE = 'fencepost: the stamp has a newer format than this routine reads';
        ELSIF field IS NULL OR field[6] <> left(encode(sha256(convert_to(field[1], 'UTF8')), 'hex'), 16) THEN
            RAISE SQLSTATE 'FP004' USING MESSAGE = 'fencepost: this is not a stamp, or it has been cut short or edited';
        END IF;
        the_name := decode(field[4] || field[5], 'hex');
        the_token := field[3];
        IF convert_to(expected, 'UTF8') NOT IN (the_name, decode(field[5], 'hex')) THEN
            RAISE SQLSTATE 'FP004' USING MESSAGE = format(
                'fencepost: the stamp is for lock "%s", not for "%s"', encode(the_name, 'escape'), expected);
        END IF;
        <CHECK_SCHEMA>;

        -- A statement that only fences must not be the one that commits: see the trigger.
        IF regexp_replace(current_query(), concat('''[^'']*''|--[^', chr(10), ']*|/[*][^*]*[*]/'), ' ', 'g')
            ~* '^[[:space:]]*select[^();]*fencepost_fence"?[[:space:]]*[(]([^();]|cast[[:space:]]*[(][^();]*[)])*[)][^();]*[;[:space:]]*$'
        THEN
            PERFORM set_config('fencepost.alone', 'writing', true);
        END IF;
        BEGIN
            <WRITE>;
            is_written := FOUND;
        EXCEPTION WHEN check_violation THEN
            RAISE SQLSTATE 'FP002' USING MESSAGE = format(
                'fencepost: lock "%s" is lost: its token is %s, and <PRUNED>',
                encode(the_name, 'escape'), the_token);
        END;
        IF is_written THEN
            PERFORM set_config('fencepost.alone', statement_timestamp()::text, true);
            RETURN true;
        END IF;

        SELECT * INTO last FROM fencepost_fences WHERE name = the_name;
        IF last.format = 1 AND last.issuer = the_issuer THEN
            RAISE SQLSTATE 'FP002' USING MESSAGE = format(
                'fencepost: lock "%s" is lost: its token is %s, and the database has seen %s',
                encode(the_name, 'escape'), the_token, last.token);
        END IF;
        RAISE SQLSTATE 'FP003' USING MESSAGE = format(
            'fencepost: the fence of lock "%s" has format %s and a token from %s, which cannot be compared with one from %s',
            encode(the_name, 'escape'), last.format, last.issuer, the_issuer);
    END $fence$;

    -- It runs at the commit, which only under autocommit is part of the fence's own statement.
    CREATE OR REPLACE FUNCTION fencepost_refuse_autocommit()
    RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $refuse$
    BEGIN
        IF current_setting('fencepost.alone') = statement_timestamp()::text THEN
            RAISE SQLSTATE 'FP005' USING MESSAGE =
                'fencepost: under autocommit a fence by itself protects nothing: begin a transaction, or put it in the WHERE of the write';
        END IF;
        RETURN NULL;
    END $refuse$;
    DROP TRIGGER IF EXISTS fencepost_refuse_autocommit ON fencepost_fences;
    CREATE CONSTRAINT TRIGGER fencepost_refuse_autocommit AFTER INSERT OR UPDATE ON fencepost_fences
        DEFERRABLE INITIALLY DEFERRED FOR EACH ROW
        WHEN (current_setting('fencepost.alone', true) = 'writing')
        EXECUTE FUNCTION fencepost_refuse_autocommit();

    PERFORM set_config('search_path', callers_path, true);
EXCEPTION WHEN insufficient_privilege THEN
    RAISE NOTICE 'fencepost_fence was not created: %', SQLERRM;
END $routine$
