
CREATE FUNCTION nuthatch.mount_health(schema text, nid text) RETURNS TABLE (
    state text, indexed_block bigint, head_block bigint, progress double precision, rows_per_second double precision,
    eta_seconds double precision, last_progress_at timestamptz, last_error text
) STABLE STRICT ROWS 1 LANGUAGE c AS 'MODULE_PATHNAME', 'mount_health_wrapper';
COMMENT ON FUNCTION nuthatch.mount_health IS 'Serves the view status';

CREATE FUNCTION nuthatch.cursor_health(chain_id bigint)
RETURNS TABLE (state text, pid integer, memory_bytes bigint, last_error text)
STABLE STRICT ROWS 1 LANGUAGE c AS 'MODULE_PATHNAME', 'cursor_health_wrapper';
COMMENT ON FUNCTION nuthatch.cursor_health IS 'Serves the view cursors';

CREATE FUNCTION nuthatch.segment_path(hash text) RETURNS text
STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'segment_path_wrapper';
COMMENT ON FUNCTION nuthatch.segment_path IS 'Serves the view segments';

CREATE FUNCTION nuthatch.undecoded_logs(schema text, table_name text) RETURNS SETOF record
STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'undecoded_logs_wrapper';
COMMENT ON FUNCTION nuthatch.undecoded_logs IS 'Serves the view undecoded';

CREATE VIEW nuthatch.status AS
SELECT m.tenant, m.alias, c.name AS chain, m.nid, n.data_id, h.state, h.indexed_block,
    (SELECT max(s.cut_block) FROM nuthatch.segment s WHERE s.feed = ANY (n.feeds)) AS sealed_block,
    h.head_block, h.progress, h.rows_per_second, make_interval(secs => h.eta_seconds) AS eta,
    h.last_progress_at, h.last_error, m.schema_name,
    next.nid AS next_nid, nh.progress AS next_progress, coalesce(next.last_error, nh.last_error) AS next_error
FROM nuthatch.mount m
JOIN nuthatch.nest n USING (nid)
JOIN nuthatch.chain c USING (chain_id)
CROSS JOIN nuthatch.mount_health(m.schema_name, m.nid) h
LEFT JOIN nuthatch.mount next ON (next.tenant, next.alias) = (m.tenant, m.alias) AND next.is_next
LEFT JOIN nuthatch.mount_health(next.schema_name, next.nid) nh ON true
WHERE NOT m.is_next;
COMMENT ON VIEW nuthatch.status IS 'How far each mount is indexed, and why it is not following if it is not';

CREATE VIEW nuthatch.cursors AS
SELECT c.name AS chain, c.chain_id, h.state, h.pid, nullif(k.head_block, -1) AS head_block,
    nullif(k.finalized_block, -1) AS finalized_block, k.reorgs, k.rpc_requests, h.memory_bytes, h.last_error,
    k.last_progress_at
FROM nuthatch.chain c
JOIN nuthatch.cursor k USING (chain_id)
CROSS JOIN nuthatch.cursor_health(c.chain_id) h;
COMMENT ON VIEW nuthatch.cursors IS 'The worker of each chain';

CREATE VIEW nuthatch.segments AS
SELECT m.tenant, m.alias, t.table_name, s.hash, s.first_block, s.last_block, s.rows, s.length AS bytes,
    nuthatch.segment_path(s.hash) AS path
FROM nuthatch.mount m
JOIN nuthatch.mount_table t USING (schema_name)
JOIN nuthatch.segment s USING (feed)
WHERE NOT m.is_next;
COMMENT ON VIEW nuthatch.segments IS 'The Parquet files of each mounted table';

CREATE VIEW nuthatch.undecoded AS
SELECT m.tenant, m.alias, t.table_name, u.block_number, u.tx_index, u.log_index, u.block_hash, u.tx_hash, u.address,
    u.topics, u.data, u.reason
FROM nuthatch.mount m
JOIN nuthatch.mount_table t USING (schema_name)
CROSS JOIN nuthatch.undecoded_logs(m.schema_name, t.table_name) AS u (
    block_number bigint, _seq bigint, tx_index integer, log_index integer, block_hash text, tx_hash text,
    address text, topics jsonb, data text, reason text
)
WHERE NOT m.is_next;
COMMENT ON VIEW nuthatch.undecoded IS 'Logs that have the topic of a table''s event but do not decode as it';

CREATE VIEW nuthatch.late_tables AS
SELECT m.tenant, m.alias, e.name AS table_name, e.kind, e.done_block,
    (SELECT count(*) FROM nuthatch.document d WHERE d.errand = e.id AND d.retry_at IS NOT NULL) AS waiting_documents,
    e.failures, e.last_error
FROM nuthatch.mount m
JOIN nuthatch.errand e USING (schema_name)
WHERE NOT m.is_next AND e.kind <> 'webhook';
COMMENT ON VIEW nuthatch.late_tables IS 'How far each table of documents or annotations has got';

CREATE VIEW nuthatch.documents AS
SELECT m.tenant, m.alias, e.name AS table_name, d.cid, d.block_number,
    CASE WHEN d.is_stored THEN 'stored' WHEN d.retry_at IS NULL THEN 'failed' ELSE 'waiting' END AS state,
    d.attempts, d.retry_at, d.last_error
FROM nuthatch.mount m
JOIN nuthatch.errand e USING (schema_name)
JOIN nuthatch.document d ON d.errand = e.id;
COMMENT ON VIEW nuthatch.documents IS 'Each IPFS document that a mount names, and why it is missing if it is';

CREATE VIEW nuthatch.webhooks AS
SELECT m.tenant, m.alias, e.name, e.host, greatest(e.after_block, e.done_block) AS done_block,
    k.confirmed_block AS final_block, e.failures, e.last_error
FROM nuthatch.mount m
JOIN nuthatch.nest n USING (nid)
JOIN nuthatch.cursor k USING (chain_id)
JOIN nuthatch.errand e USING (schema_name)
WHERE NOT m.is_next AND e.kind = 'webhook';
COMMENT ON VIEW nuthatch.webhooks IS 'How far each webhook has delivered, and why it is not going on if it is not';

-- The segments that are not where they belong. Children belong in the database, because a worker
-- reads them whenever it starts.
CREATE VIEW nuthatch.stray AS
SELECT f.chain_id, f.identity, f.is_children, s.feed, s.hash, s.first_block, s.last_block, s.cut_block, s.rows, s.length
FROM nuthatch.segment s
JOIN nuthatch.feed f ON f.id = s.feed
LEFT JOIN nuthatch.store ON NOT f.is_children
WHERE s.is_borrowed OR regexp_replace(s.home, '/[^/]+/[0-9]+/[0-9]+$', '') IS DISTINCT FROM store.url;
COMMENT ON VIEW nuthatch.stray IS 'Serves the view storage';

CREATE VIEW nuthatch.storage AS
SELECT c.name AS chain, (SELECT url FROM nuthatch.store) AS url, held.segments, held.bytes_in_database, held.bytes_outside,
    moving.segments AS segments_to_move, CASE WHEN moving.segments > 0 THEN k.move_error END AS last_error
FROM nuthatch.chain c
JOIN nuthatch.cursor k USING (chain_id)
CROSS JOIN LATERAL (
    SELECT count(*) AS segments, coalesce(sum(length) FILTER (WHERE home IS NULL), 0)::bigint AS bytes_in_database,
        coalesce(sum(length) FILTER (WHERE home IS NOT NULL), 0)::bigint AS bytes_outside
    FROM nuthatch.segment s JOIN nuthatch.feed f ON f.id = s.feed WHERE f.chain_id = c.chain_id
) held
CROSS JOIN LATERAL (SELECT count(*) AS segments FROM nuthatch.stray WHERE stray.chain_id = c.chain_id) moving;
COMMENT ON VIEW nuthatch.storage IS 'Where each chain''s segments are, and how many have yet to be moved';

CREATE VIEW nuthatch.publications AS
SELECT tenant, alias, url, published_block, published_at, last_error FROM nuthatch.publication;
COMMENT ON VIEW nuthatch.publications IS 'Each mirror, and the sealed_block of its mount when it was last brought up to date';

CREATE FUNCTION nuthatch.ready() RETURNS boolean STABLE LANGUAGE sql
RETURN NOT EXISTS (SELECT FROM nuthatch.status WHERE state <> 'following');
COMMENT ON FUNCTION nuthatch.ready IS 'True only while every mount is following its chain';

-- Tenants, aliases and chain names hold no character that a Prometheus label would have to escape.
CREATE FUNCTION nuthatch.metrics() RETURNS text STABLE LANGUAGE sql
RETURN (
    WITH mounts AS (
        SELECT *, format('tenant="%s",alias="%s",chain="%s"', tenant, alias, chain) AS labels FROM nuthatch.status
    ), samples (name, labels, value) AS (
        SELECT 'ready', '', nuthatch.ready()::integer::double precision
        UNION ALL
        SELECT 'mount_state', format('{%s,state="%s"}', labels, known), (state = known)::integer
        FROM mounts, unnest(ARRAY['backfilling', 'following', 'paused', 'stalled', 'quarantined', 'failed']) AS known
        UNION ALL
        SELECT name, format('{%s}', labels), value FROM mounts, LATERAL (VALUES
            ('indexed_block', indexed_block), ('sealed_block', sealed_block), ('rows_per_second', rows_per_second),
            ('last_progress_timestamp_seconds', extract(epoch FROM last_progress_at))
        ) AS v (name, value)
        UNION ALL
        SELECT name, format('{chain="%s"}', chain), value FROM nuthatch.cursors, LATERAL (VALUES
            ('head_block', head_block), ('finalized_block', finalized_block), ('reorgs_total', reorgs),
            ('rpc_requests_total', rpc_requests), ('memory_bytes', memory_bytes)
        ) AS v (name, value)
    )
    SELECT string_agg(family, '' ORDER BY name) FROM (
        SELECT name, format(E'# TYPE nuthatch_%s %s\n', name, CASE WHEN name LIKE '%total' THEN 'counter' ELSE 'gauge' END)
            || string_agg(format(E'nuthatch_%s%s %s\n', name, labels, value), '' ORDER BY labels) AS family
        FROM samples WHERE value IS NOT NULL GROUP BY name
    ) AS families
);
COMMENT ON FUNCTION nuthatch.metrics IS 'The status of every mount and cursor, as Prometheus text';
