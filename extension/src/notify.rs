//! `NOTIFY nuthatch`, in the transaction that changes what a mount shows.
//!
//! The last block that each mount was announced at is stored, so no crash can lose or repeat a range.

use nuthatch_model::Block;

use crate::pg::sql::sql;

/// Announces each mount that has moved, of one chain or of all. The caller holds their cursors' rows.
pub fn moved(chain: Option<i64>) {
    announce(chain, Block::MAX);
}

/// Announces that a chain's rows above a block are about to go, even if others take their place at once.
pub fn retracted(chain: i64, keep: Block) {
    announce(Some(chain), keep);
}

/// One statement writes nothing for a mount that has not moved, even if its own worker commits meanwhile.
fn announce(chain: Option<i64>, at_most: Block) {
    // A listener that never ends its transaction fills the queue, and a full one would fail every commit.
    sql!(
        "WITH moved AS (
            UPDATE nuthatch.announced a SET block = shown.block FROM (
                SELECT schema_name, tenant, alias, last.block AS before,
                    (SELECT least($2, coalesce(h.indexed_block, -1)) FROM nuthatch.mount_health(schema_name, nid) h) AS block
                FROM nuthatch.announced last JOIN nuthatch.mount m USING (schema_name) JOIN nuthatch.nest n USING (nid)
                JOIN nuthatch.cursor k USING (chain_id) WHERE $1 IS NULL OR chain_id = $1 OFFSET 0
            ) AS shown WHERE a.schema_name = shown.schema_name AND shown.block <> before
            RETURNING tenant, alias, before, shown.block
        )
        SELECT CASE WHEN (SELECT pg_notification_queue_usage()) < 0.5 THEN pg_notify('nuthatch', json_build_object(
            'tenant', tenant, 'alias', alias, 'kind', CASE WHEN block > before THEN 'commit' ELSE 'reorg' END,
            'from_block', least(before, block) + 1, 'to_block', greatest(before, block))::text) END
        FROM moved",
        chain,
        at_most
    );
}
