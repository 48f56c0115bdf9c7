\echo Use "CREATE EXTENSION nuthatch" or "ALTER EXTENSION nuthatch UPDATE" to load this file. \quit

-- The install script and every upgrade script begin with these checks.
CREATE FUNCTION nuthatch.check_server() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'check_server_wrapper';
SELECT nuthatch.check_server();
DROP FUNCTION nuthatch.check_server();

-- Until a restart, the server and its workers run the library that was installed before these scripts.
DO $$
BEGIN
    IF pg_catalog.current_setting('nuthatch.library_version', true) IS DISTINCT FROM '@VERSION@' THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'nuthatch @VERSION@ is installed, but the server has loaded another version',
            HINT = 'Restart the server, then run this command again.';
    END IF;
END
$$;

