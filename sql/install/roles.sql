
-- Roles belong to the cluster, so another database may have made them. nuthatch_owner owns what a
-- mount creates. It has no members and no rights, so authored SQL gains nothing by running as it.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['nuthatch_owner', 'nuthatch_reader', 'nuthatch_admin'] LOOP
        IF to_regrole(name) IS NULL THEN
            EXECUTE format('CREATE ROLE %I NOLOGIN', name);
        END IF;
    END LOOP;
    IF NOT pg_has_role('nuthatch_admin', 'nuthatch_reader', 'MEMBER') THEN
        GRANT nuthatch_reader TO nuthatch_admin;
    END IF;
END
$$;

-- Default privileges may have granted these tables to someone, and one of them holds keys.
DO $$
DECLARE
    grantee text;
BEGIN
    FOR grantee IN
        SELECT DISTINCT CASE WHEN a.grantee = 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
        FROM pg_class c, aclexplode(c.relacl) a
        WHERE c.relnamespace = 'nuthatch'::regnamespace AND a.grantee <> c.relowner
    LOOP
        EXECUTE format('REVOKE ALL ON ALL TABLES IN SCHEMA nuthatch FROM %s', grantee);
    END LOOP;
END
$$;

GRANT USAGE ON SCHEMA nuthatch TO PUBLIC;
GRANT USAGE ON FOREIGN SERVER nuthatch TO nuthatch_owner;
GRANT SELECT ON nuthatch.storage, nuthatch.publications TO nuthatch_reader;
GRANT SELECT ON nuthatch.status, nuthatch.cursors, nuthatch.segments, nuthatch.undecoded TO nuthatch_reader;
GRANT SELECT ON nuthatch.late_tables, nuthatch.webhooks TO nuthatch_reader;
GRANT SELECT ON nuthatch.documents TO nuthatch_admin;

REVOKE ALL ON ALL ROUTINES IN SCHEMA nuthatch FROM PUBLIC;
GRANT EXECUTE ON ROUTINE nuthatch.string_bytes, nuthatch.ipfs_cid, nuthatch.fold_hex, nuthatch.fold_hex_array TO PUBLIC;
GRANT EXECUTE ON ROUTINE
    nuthatch.mount_health, nuthatch.cursor_health, nuthatch.segment_path, nuthatch.undecoded_logs, nuthatch.ready,
    nuthatch.metrics, nuthatch.wait
TO nuthatch_reader;
GRANT EXECUTE ON ROUTINE
    nuthatch.add_chain, nuthatch.remove_chain, nuthatch.pause, nuthatch.resume, nuthatch.rewind, nuthatch.doctor,
    nuthatch.mount, nuthatch.unmount, nuthatch.prune, nuthatch.verify, nuthatch.repair, nuthatch.migrate, nuthatch.apply,
    nuthatch.init, nuthatch.add_recipe, nuthatch.add_index, nuthatch.check, nuthatch.export, nuthatch.files,
    nuthatch.set_store, nuthatch.purge_store, nuthatch.publish, nuthatch.unpublish
TO nuthatch_admin;
