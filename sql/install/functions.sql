
CREATE FUNCTION nuthatch.add_chain(
    chain text, rpc_urls text[] DEFAULT NULL, chain_id bigint DEFAULT NULL, finality text DEFAULT NULL,
    state_rpc_urls text[] DEFAULT NULL, poll_interval interval DEFAULT NULL
) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'add_chain_wrapper';
COMMENT ON FUNCTION nuthatch.add_chain IS 'Adds a chain, or updates its endpoints and the settings that are given';

CREATE FUNCTION nuthatch.remove_chain(chain text) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'remove_chain_wrapper';
COMMENT ON FUNCTION nuthatch.remove_chain IS 'Removes a chain that no mount uses, and keeps its data until prune';

CREATE FUNCTION nuthatch.pause(chain text DEFAULT NULL) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'pause_wrapper';
COMMENT ON FUNCTION nuthatch.pause IS 'Stops indexing a chain, or every chain';

CREATE FUNCTION nuthatch.resume(chain text DEFAULT NULL) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'resume_wrapper';
COMMENT ON FUNCTION nuthatch.resume IS 'Indexes a chain, or every chain, again, and retries quarantined nests';

CREATE FUNCTION nuthatch.rewind(chain text, block bigint) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'rewind_wrapper';
COMMENT ON FUNCTION nuthatch.rewind IS 'Drops every row above a block, sealed rows too, and indexes on from there';

CREATE FUNCTION nuthatch.doctor(chain text) RETURNS TABLE (
    endpoint text, ok boolean, head_block bigint, finalized_block bigint, latency_ms double precision,
    max_range bigint, max_addresses bigint, max_batch bigint, needs_address boolean, has_history boolean, error text
) LANGUAGE c AS 'MODULE_PATHNAME', 'doctor_wrapper';
COMMENT ON FUNCTION nuthatch.doctor IS 'Measures what each endpoint of a chain allows';

CREATE FUNCTION nuthatch.mount(
    alias text, source text DEFAULT NULL, tenant text DEFAULT 'default', schema text DEFAULT NULL,
    files jsonb DEFAULT NULL, bundle bytea DEFAULT NULL, allow jsonb DEFAULT NULL, seed text DEFAULT NULL
) RETURNS text LANGUAGE c AS 'MODULE_PATHNAME', 'mount_wrapper';
COMMENT ON FUNCTION nuthatch.mount IS
    'Shows a nest as a schema and indexes it. The nest is a path on the server, a known NID, files by path, or a bundle';

CREATE FUNCTION nuthatch.init(
    alias text, address text, chain text DEFAULT NULL, abi jsonb DEFAULT NULL, events text[] DEFAULT NULL,
    start_block bigint DEFAULT NULL, recent_blocks bigint DEFAULT NULL, tenant text DEFAULT 'default'
) RETURNS text LANGUAGE c AS 'MODULE_PATHNAME', 'init_wrapper';
COMMENT ON FUNCTION nuthatch.init IS 'Writes a nest for a contract and mounts it, by default from its deployment';

CREATE FUNCTION nuthatch.migrate(
    alias text, source text DEFAULT NULL, dry_run boolean DEFAULT false, allow_breaking boolean DEFAULT false,
    tenant text DEFAULT 'default', files jsonb DEFAULT NULL, bundle bytea DEFAULT NULL, allow jsonb DEFAULT NULL
) RETURNS TABLE (action text, object text, breaking boolean, detail text) LANGUAGE c AS 'MODULE_PATHNAME', 'migrate_wrapper';
COMMENT ON FUNCTION nuthatch.migrate IS 'Moves a mount to another nest once that has caught up, and returns the plan';

CREATE FUNCTION nuthatch.apply(
    path text, dry_run boolean DEFAULT false, allow_breaking boolean DEFAULT false, allow jsonb DEFAULT NULL
) RETURNS TABLE (action text, object text, breaking boolean, detail text) LANGUAGE c AS 'MODULE_PATHNAME', 'apply_wrapper';
COMMENT ON FUNCTION nuthatch.apply IS 'Adds the chains and mounts, migrates or removes the nests of a mounts.toml or roost.toml';

CREATE FUNCTION nuthatch.add_recipe(alias text, recipe text, contract text DEFAULT NULL, tenant text DEFAULT 'default')
RETURNS TABLE (action text, object text, breaking boolean, detail text) LANGUAGE c AS 'MODULE_PATHNAME', 'add_recipe_wrapper';
COMMENT ON FUNCTION nuthatch.add_recipe IS
    'Adds an entity: balances, total_supply, holder_count, reserves, mint_burn_daily, erc721_owners or erc1155_owners';

CREATE FUNCTION nuthatch.add_index(alias text, entity text, columns text[], tenant text DEFAULT 'default')
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'add_index_wrapper';
COMMENT ON FUNCTION nuthatch.add_index IS 'Creates an index on an entity, which otherwise takes a superuser';

CREATE FUNCTION nuthatch.check(alias text, tenant text DEFAULT 'default')
RETURNS TABLE (name text, passed boolean, detail text) LANGUAGE c AS 'MODULE_PATHNAME', 'check_wrapper';
COMMENT ON FUNCTION nuthatch.check IS 'Runs the queries in a nest''s checks folder and compares their rows with the expected ones';

CREATE FUNCTION nuthatch.export(alias text, tenant text DEFAULT 'default')
RETURNS bytea LANGUAGE c AS 'MODULE_PATHNAME', 'export_wrapper';
COMMENT ON FUNCTION nuthatch.export IS 'A mount''s nest as a bundle, which mounts elsewhere with the same NID';

CREATE FUNCTION nuthatch.files(alias text, tenant text DEFAULT 'default')
RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME', 'files_wrapper';
COMMENT ON FUNCTION nuthatch.files IS 'A mount''s files by path, as mount and migrate take them';

CREATE FUNCTION nuthatch.unmount(alias text, cascade boolean DEFAULT false, tenant text DEFAULT 'default')
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'unmount_wrapper';
COMMENT ON FUNCTION nuthatch.unmount IS 'Removes a mount''s schema, and keeps its data until prune';

CREATE FUNCTION nuthatch.prune() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'prune_wrapper';
COMMENT ON FUNCTION nuthatch.prune IS 'Deletes the nests and data that no mount refers to';

CREATE PROCEDURE nuthatch.wait(
    alias text, block bigint DEFAULT NULL, timeout interval DEFAULT NULL, tenant text DEFAULT 'default'
) LANGUAGE c AS 'MODULE_PATHNAME', 'wait_wrapper';
COMMENT ON PROCEDURE nuthatch.wait IS 'Prints progress until a block, by default the head, can be queried';

CREATE FUNCTION nuthatch.verify(alias text, tenant text DEFAULT 'default', rpc_url text DEFAULT NULL)
RETURNS TABLE (table_name text, first_block bigint, last_block bigint, hash text, problem text)
LANGUAGE c AS 'MODULE_PATHNAME', 'verify_wrapper';
COMMENT ON FUNCTION nuthatch.verify IS 'Lists the ranges of final rows that are damaged or differ from the chain';

CREATE FUNCTION nuthatch.repair(alias text, tenant text DEFAULT 'default', rpc_url text DEFAULT NULL)
RETURNS TABLE (table_name text, first_block bigint, last_block bigint, problem text, action text)
LANGUAGE c AS 'MODULE_PATHNAME', 'repair_wrapper';
COMMENT ON FUNCTION nuthatch.repair IS 'Fetches again the ranges that verify would list';

CREATE FUNCTION nuthatch.set_store(url text) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'set_store_wrapper';
COMMENT ON FUNCTION nuthatch.set_store IS
    'Makes a bucket or folder, or with NULL the database, the home of segments. Workers move the existing ones there';

CREATE FUNCTION nuthatch.purge_store(grace interval DEFAULT '10 days', inherited boolean DEFAULT false) RETURNS bigint
LANGUAGE c AS 'MODULE_PATHNAME', 'purge_store_wrapper';
COMMENT ON FUNCTION nuthatch.purge_store IS 'Deletes the objects that have been out of use for a time, and counts them';

CREATE FUNCTION nuthatch.publish(alias text, url text, tenant text DEFAULT 'default')
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'publish_wrapper';
COMMENT ON FUNCTION nuthatch.publish IS 'Keeps a mount''s sealed history in a bucket or folder as Delta Lake tables';

CREATE FUNCTION nuthatch.unpublish(alias text, tenant text DEFAULT 'default')
RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'unpublish_wrapper';
COMMENT ON FUNCTION nuthatch.unpublish IS 'Stops updating a mount''s mirror, and leaves its files';

CREATE FUNCTION nuthatch.string_bytes(text) RETURNS bytea
IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'string_bytes_wrapper';
COMMENT ON FUNCTION nuthatch.string_bytes IS 'The bytes of a Solidity string as the chain has them';

CREATE FUNCTION nuthatch.ipfs_cid(text) RETURNS text
IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'ipfs_cid_wrapper';
COMMENT ON FUNCTION nuthatch.ipfs_cid IS 'The document that a URI, a URL or a digest names, as an [[ipfs]] table has it in cid';

CREATE FUNCTION nuthatch.fold_hex(text) RETURNS text
IMMUTABLE STRICT LEAKPROOF PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'fold_hex_wrapper';
CREATE FUNCTION nuthatch.fold_hex_array(text[]) RETURNS text[]
IMMUTABLE STRICT LEAKPROOF PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'fold_hex_array_wrapper';
COMMENT ON FUNCTION nuthatch.fold_hex IS 'Hex in lower case. The planner puts it around whatever is compared with a hex column';
COMMENT ON FUNCTION nuthatch.fold_hex_array IS 'fold_hex of each element';

CREATE FUNCTION nuthatch.fdw_handler() RETURNS fdw_handler LANGUAGE c AS 'MODULE_PATHNAME', 'fdw_handler_wrapper';
COMMENT ON FUNCTION nuthatch.fdw_handler IS 'Scans the tables of mounts';
CREATE FOREIGN DATA WRAPPER nuthatch HANDLER nuthatch.fdw_handler;
CREATE SERVER nuthatch FOREIGN DATA WRAPPER nuthatch;
