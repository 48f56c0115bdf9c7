-- A dump copies rows into these tables by column name, so no name changes, and a new column goes last with
-- the default that is right for the rows of earlier versions. Every change needs a script in sql/upgrade.
-- There are no foreign keys, because they would exist before the data and break a parallel restore.
-- Keys compare as "C" because scans read these tables through their indexes, without SQL.

-- Every admin call updates this row first, so such calls run one at a time at any isolation level.
CREATE TABLE nuthatch.roost (singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton));
INSERT INTO nuthatch.roost DEFAULT VALUES;

CREATE TABLE nuthatch.chain (
    chain_id bigint PRIMARY KEY,
    name text NOT NULL UNIQUE,
    rpc_urls text[] NOT NULL,
    state_rpc_urls text[] NOT NULL,
    finality text,
    poll_interval interval
);

-- A chain is indexed only by the database that claims it. Claims are not dumped, and a clone has
-- another OID, so a copy is paused until someone resumes it.
CREATE TABLE nuthatch.claim (
    chain_id bigint PRIMARY KEY,
    database bigint NOT NULL
);

CREATE TABLE nuthatch.cursor (
    chain_id bigint PRIMARY KEY,
    -- Changed by whoever alters stored rows or settings, which fails the worker's next commit.
    revision bigint NOT NULL DEFAULT pg_current_xact_id()::text::bigint,
    head_block bigint NOT NULL DEFAULT -1,
    finalized_block bigint NOT NULL DEFAULT -1,
    confirmed_block bigint NOT NULL DEFAULT -1,
    indexed_block bigint NOT NULL DEFAULT -1,
    branch bytea NOT NULL DEFAULT '',
    reorgs bigint NOT NULL DEFAULT 0,
    rpc_requests bigint NOT NULL DEFAULT 0,
    caught_up boolean NOT NULL DEFAULT false,
    stalled boolean NOT NULL DEFAULT false,
    failed boolean NOT NULL DEFAULT false,
    last_error text,
    last_progress_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- What each endpoint allows, as a JSON array in the order of rpc_urls.
    limits text NOT NULL DEFAULT '[]',
    -- Why a segment could not be moved to where it belongs.
    move_error text
) WITH (fillfactor = 50, toast_tuple_target = 8000);
ALTER TABLE nuthatch.cursor ALTER branch SET STORAGE PLAIN;

CREATE TABLE nuthatch.nest (
    nid text COLLATE "C" PRIMARY KEY,
    chain_id bigint NOT NULL,
    registry_hash text NOT NULL,
    data_id text NOT NULL,
    -- Why it is quarantined.
    fault text,
    feeds bigint[] NOT NULL
);

CREATE TABLE nuthatch.nest_file (
    nid text COLLATE "C",
    path text COLLATE "C",
    content bytea NOT NULL,
    PRIMARY KEY (nid, path)
);

CREATE TABLE nuthatch.mount (
    tenant text COLLATE "C",
    alias text COLLATE "C",
    -- It is staged by a migration, to take the other's place once it has caught up.
    is_next boolean,
    schema_name text COLLATE "C" NOT NULL UNIQUE,
    nid text COLLATE "C" NOT NULL,
    -- What nuthatch_reader may do with it, as JSON.
    exposure text NOT NULL,
    -- What the operator lets its nests reach outside the database, as JSON.
    allow text NOT NULL,
    -- The name of the roost file that lists it.
    roost text,
    -- Why a staged mount could not take the other's place.
    last_error text,
    PRIMARY KEY (tenant, alias, is_next)
);

CREATE TABLE nuthatch.entity (
    schema_name text COLLATE "C",
    name text COLLATE "C",
    -- The block that its table is at, or NULL before its first rows are written.
    indexed_block bigint,
    rows bigint NOT NULL DEFAULT 0,
    max_rows bigint NOT NULL,
    -- It is staged, and the live mount's entity of this name will serve as it.
    is_kept boolean NOT NULL DEFAULT false,
    -- Names the folder of its circuit's state.
    state text NOT NULL DEFAULT gen_random_uuid(),
    feeds bigint[] NOT NULL,
    -- Each name follows 2 if the column always holds hex, and 1 if it may.
    hex_columns text[] NOT NULL,
    definition bytea NOT NULL,
    definition_format bigint NOT NULL DEFAULT 1,
    PRIMARY KEY (schema_name, name)
) WITH (fillfactor = 50, toast_tuple_target = 256);

-- The block up to which listeners have been told of each mount.
CREATE TABLE nuthatch.announced (
    schema_name text COLLATE "C" PRIMARY KEY,
    block bigint NOT NULL
) WITH (fillfactor = 30);

-- Work outside the database that follows a mount's rows: an [[ipfs]], an effectful handler or a webhook.
CREATE SEQUENCE nuthatch.errand_id;
CREATE TABLE nuthatch.errand (
    schema_name text COLLATE "C",
    kind text COLLATE "C",
    name text COLLATE "C",
    id bigint NOT NULL DEFAULT nextval('nuthatch.errand_id'),
    -- A hash of all that decides its work.
    definition text NOT NULL,
    feeds bigint[] NOT NULL,
    tables text[] NOT NULL,
    -- Each as table.column.
    hex_columns text[] NOT NULL,
    -- It has dealt with every row up to this block.
    done_block bigint NOT NULL DEFAULT -1,
    -- Its tables still have rows above this block that have been taken back, because they were locked.
    stale_above bigint,
    -- A handler's state at any lower block is gone.
    settled_block bigint NOT NULL DEFAULT -1,
    -- A webhook posts the rows that pass its filter, after a block that is NULL until the head is known.
    host text,
    filter text NOT NULL DEFAULT '',
    after_block bigint,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    failures bigint NOT NULL DEFAULT 0,
    last_error text,
    PRIMARY KEY (schema_name, kind, name)
) WITH (fillfactor = 50);
CREATE INDEX ON nuthatch.errand (id);

-- Each document that an errand's source rows name, at the first row that does.
CREATE TABLE nuthatch.document (
    errand bigint,
    cid text COLLATE "C",
    block_number bigint NOT NULL,
    -- Its number among those that are first named in that block.
    slot bigint NOT NULL,
    -- The implicit columns of that row.
    place bytea NOT NULL,
    is_stored boolean NOT NULL DEFAULT false,
    attempts bigint NOT NULL DEFAULT 0,
    -- NULL once it is stored, or can never be.
    retry_at timestamptz DEFAULT clock_timestamp(),
    last_error text,
    PRIMARY KEY (errand, cid)
);
CREATE INDEX ON nuthatch.document (errand, block_number);
CREATE INDEX ON nuthatch.document (errand, retry_at) WHERE retry_at IS NOT NULL;

-- A key's value from a block on, or NULL if it was deleted there. A key may be too long for an index.
CREATE TABLE nuthatch.handler_state (
    errand bigint,
    key_hash bytea,
    block_number bigint,
    key bytea NOT NULL,
    value bytea,
    PRIMARY KEY (errand, key_hash, block_number)
);
CREATE INDEX ON nuthatch.handler_state (errand, block_number);

CREATE TABLE nuthatch.mount_table (
    schema_name text COLLATE "C",
    table_name text COLLATE "C",
    nid text COLLATE "C" NOT NULL,
    feed bigint NOT NULL,
    undecoded_feed bigint,
    PRIMARY KEY (schema_name, table_name)
);

-- The rows of one table, shared by every nest that asks for the same ones.
CREATE SEQUENCE nuthatch.feed_id;
CREATE TABLE nuthatch.feed (
    id bigint PRIMARY KEY,
    identity text COLLATE "C" NOT NULL UNIQUE,
    chain_id bigint NOT NULL,
    is_children boolean NOT NULL,
    is_calls boolean NOT NULL,
    start_block bigint NOT NULL,
    layout text NOT NULL
);

-- The feeds that are parked at a block of their own. All others are at their cursor's.
CREATE TABLE nuthatch.backfill (
    chain_id bigint,
    feed bigint,
    start_block bigint NOT NULL,
    indexed_block bigint NOT NULL,
    rows_per_second double precision NOT NULL DEFAULT 0,
    blocks_per_second double precision NOT NULL DEFAULT 0,
    -- Why it is stalled.
    last_error text,
    last_progress_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (chain_id, feed)
) WITH (fillfactor = 50);

-- Rows that are not sealed, in batches that have the format of a segment.
CREATE TABLE nuthatch.hot (
    feed bigint,
    first_block bigint,
    last_block bigint NOT NULL,
    rows bigint NOT NULL,
    weight bigint NOT NULL,
    summary bytea NOT NULL,
    bytes bytea NOT NULL,
    summary_format bigint NOT NULL DEFAULT 1,
    PRIMARY KEY (feed, first_block)
) WITH (
    toast_tuple_target = 8000,
    vacuum_truncate = off, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 200,
    toast.vacuum_truncate = off, toast.autovacuum_vacuum_scale_factor = 0, toast.autovacuum_vacuum_threshold = 1000
);
ALTER TABLE nuthatch.hot ALTER summary SET STORAGE EXTERNAL, ALTER bytes SET STORAGE EXTERNAL;

-- The manifest. A segment has every row of its feed after the previous cut, up to its own.
CREATE TABLE nuthatch.segment (
    feed bigint,
    first_block bigint,
    last_block bigint NOT NULL,
    cut_block bigint NOT NULL,
    rows bigint NOT NULL,
    length bigint NOT NULL,
    hash text COLLATE "C" NOT NULL,
    summary bytea NOT NULL,
    -- The URL of the folder that has its bytes, or NULL for segment_file.
    home text COLLATE "C",
    -- It still lies in the mirror that it was seeded from, which is never deleted from.
    is_borrowed boolean NOT NULL DEFAULT false,
    summary_format bigint NOT NULL DEFAULT 1,
    PRIMARY KEY (feed, first_block)
) WITH (toast_tuple_target = 8000);
CREATE INDEX segment_hash ON nuthatch.segment (hash);
ALTER TABLE nuthatch.segment ALTER summary SET STORAGE EXTERNAL;

CREATE TABLE nuthatch.segment_file (
    hash text COLLATE "C" PRIMARY KEY,
    bytes bytea NOT NULL
);
ALTER TABLE nuthatch.segment_file ALTER bytes SET STORAGE EXTERNAL;

-- The object store that segments belong in. With no row, they belong in segment_file.
CREATE TABLE nuthatch.store (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    url text COLLATE "C" NOT NULL
);

-- Objects that are no longer listed. An old snapshot, a standby or a backup may still need them.
CREATE TABLE nuthatch.retired (
    home text COLLATE "C",
    hash text COLLATE "C",
    retired_at timestamptz NOT NULL,
    PRIMARY KEY (home, hash)
);

CREATE TABLE nuthatch.publication (
    tenant text COLLATE "C",
    alias text COLLATE "C",
    url text COLLATE "C" NOT NULL UNIQUE,
    published_block bigint,
    published_at timestamptz,
    last_error text,
    PRIMARY KEY (tenant, alias)
);

DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY[
        'chain', 'cursor', 'nest', 'nest_file', 'mount', 'mount_table', 'entity', 'feed_id', 'feed', 'backfill', 'hot',
        'segment', 'segment_file', 'store', 'retired', 'publication', 'announced', 'errand_id', 'errand', 'document', 'handler_state'
    ] LOOP
        PERFORM pg_catalog.pg_extension_config_dump(('nuthatch.' || name)::regclass, '');
    END LOOP;
END
$$;
