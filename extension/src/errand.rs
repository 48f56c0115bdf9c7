//! Errands: work outside the database that follows a mount's rows from a durable position.
//!
//! Fetching documents, running an effectful handler and posting to a webhook are the three kinds.
//! This file keeps their entries in the catalog. In a cursor's worker, `run` gives each its turns,
//! and `job` does the slow part on other threads. A mount is never held back by its errands.

mod annotations;
mod documents;
mod heap;
mod job;
pub mod run;
mod source;
mod webhooks;

use nuthatch_handler::Capabilities;
use nuthatch_model::Block;
use nuthatch_nest::{Derived, Input, Nest, Recipe};
use nuthatch_push::Allow;
use pgrx::pg_sys;

use crate::error::{FORBIDDEN, INVALID, error};
use crate::pg::role::{self, Role};
use crate::pg::sql::{ddl, sql};
use crate::pg::{self, Failure, Key, Snapshot, quote};
use crate::schema::fence::Fence;
use heap::Heap;

/// An errand as its nest declares it.
struct Declared<'n> {
    kind: &'static str,
    name: &'n str,
    inputs: &'n [Input],
    /// All that decides its work. A migration that leaves this alone keeps the position and the rows.
    definition: [u8; 32],
    tables: Vec<Heap>,
}

/// Refuses a nest that has a faulty component, or asks for more than the operator has allowed.
pub fn approve(nest: &Nest, allow: &Allow) {
    let pure = nest.tables.iter().filter_map(|table| match &table.feed.recipe {
        Recipe::Derived(Derived::Handled { component, .. }) => Some((&table.name, component, Capabilities::default())),
        _ => None,
    });
    let effectful = nest.annotators.iter().map(|one| (&one.name, &one.component, annotations::granted(one, allow)));
    for (name, component, capabilities) in pure.chain(effectful) {
        if let Err(cause) = nuthatch_handler::check(&component.bytes, &capabilities) {
            error(INVALID, format!("nuthatch.toml: handler {name:?}: {cause}"))
                .hint("Build it against wit/handler.wit, and list what it needs under [handlers.capabilities].")
                .raise();
        }
    }
    let wanted =
        Allow::wanted_by(nest).unwrap_or_else(|cause| error(INVALID, format!("nuthatch.toml: {cause}")).raise());
    let lacking = allow.lacks(&wanted);
    if !lacking.is_empty() {
        error(FORBIDDEN, format!("the nest needs approval for {}", lacking.join(", ")))
            .hint(format!("If you trust it with that, pass allow => {}.", pg::literal(&wanted.with(allow).to_json())))
            .raise();
    }
}

/// Creates a nest's errands and their tables. It runs as the mount's owner.
pub fn create(fence: &Fence, nest: &Nest) {
    let documents = nest.documents.iter().map(documents::declare);
    let annotations = nest.annotators.iter().map(annotations::declare);
    for errand in documents.chain(annotations).chain(nest.webhooks.iter().map(webhooks::declare)) {
        errand.tables.iter().for_each(|table| table.create(fence));
        Role::system().run(None, || {
            sql!(
                "INSERT INTO nuthatch.errand (schema_name, kind, name, definition, tables, hex_columns, feeds)
                VALUES ($1, $2, $3, $4, $5, $6, ARRAY(
                    SELECT id FROM unnest($7) WITH ORDINALITY AS f (identity, n) JOIN nuthatch.feed USING (identity) ORDER BY n))",
                fence.schema,
                errand.kind,
                errand.name,
                const_hex::encode(errand.definition),
                errand.tables.iter().map(|table| table.name.clone()).collect::<Vec<_>>(),
                errand.tables.iter().flat_map(Heap::hex_columns).collect::<Vec<_>>(),
                errand.inputs.iter().map(|input| input.feed.id.to_string()).collect::<Vec<_>>(),
            )
        });
    }
    nest.webhooks.iter().for_each(|webhook| webhooks::register(fence, nest.chain_id, webhook));
}

pub fn is_hex(snapshot: Snapshot, schema: &str, table: &str, column: &str) -> bool {
    let path = format!("{table}.{column}");
    let has_it = |row: &pg::Row| row.get::<Vec<String>>(c"hex_columns").contains(&path);
    snapshot.scan("errand", &[Key::Text(schema)], has_it).contains(&true)
}

/// The tables of a staged mount's errands, each with whether the live mount's will serve as it.
pub fn staged_tables(live: &str, staged: &str) -> Vec<(String, bool)> {
    sql!(
        "SELECT unnest(tables) AS name, EXISTS (
            SELECT FROM nuthatch.errand live
            WHERE live.schema_name = $1 AND (live.kind, live.name, live.definition) = (e.kind, e.name, e.definition)
        ) AS is_kept FROM nuthatch.errand e WHERE schema_name = $2",
        live, staged => |row| (row.get(c"name"), row.get(c"is_kept"))
    )
}

/// Puts a staged mount's errands in the place of the live one's. An unchanged one goes on where it was.
pub fn switch(live: &str, staged: &str) {
    sql!(
        "WITH kept AS (
            DELETE FROM nuthatch.errand live USING nuthatch.errand e WHERE live.schema_name = $1 AND e.schema_name = $2
            AND (live.kind, live.name, live.definition) = (e.kind, e.name, e.definition) RETURNING live.*
        )
        UPDATE nuthatch.errand e SET (id, after_block, done_block, settled_block, stale_above)
            = (kept.id, kept.after_block, kept.done_block, kept.settled_block, kept.stale_above)
        FROM kept WHERE (e.schema_name, e.kind, e.name) = ($2, kept.kind, kept.name)",
        live,
        staged
    );
    remove(live);
    sql!("UPDATE nuthatch.errand SET schema_name = $1 WHERE schema_name = $2", live, staged);
}

pub fn remove(schema: &str) {
    sql!(
        "WITH gone AS (DELETE FROM nuthatch.errand WHERE schema_name = $1 RETURNING id),
            documents AS (DELETE FROM nuthatch.document WHERE errand IN (SELECT id FROM gone))
        DELETE FROM nuthatch.handler_state WHERE errand IN (SELECT id FROM gone)",
        schema
    );
}

/// Takes back the errands that are ahead of their feeds, and those that read a feed whose rows have been replaced.
pub fn reset(replaced_feed: Option<i64>) {
    let ahead: Vec<(i64, Block)> = sql!(
        "SELECT id, keep FROM nuthatch.errand e JOIN nuthatch.mount USING (schema_name) JOIN nuthatch.nest USING (nid)
        JOIN nuthatch.cursor k USING (chain_id), LATERAL (
            SELECT least(k.indexed_block, min(b.indexed_block), CASE WHEN $1 = ANY (e.feeds) THEN -1 END) AS keep
            FROM nuthatch.backfill b WHERE b.feed = ANY (e.feeds)
        ) AS stored WHERE done_block > keep",
        replaced_feed => |row| (row.get(c"id"), row.get(c"keep"))
    );
    ahead.into_iter().for_each(|(id, keep)| take_back(id, keep));
}

/// Undoes an errand's work above a block. If its state at that block is gone, all its work is undone.
fn take_back(id: i64, keep: Block) {
    let moved = sql!(
        "WITH moved AS (
            UPDATE nuthatch.errand SET done_block = CASE WHEN $2 < settled_block THEN -1 ELSE $2 END,
                stale_above = least(stale_above, CASE WHEN $2 < settled_block THEN -1 ELSE $2 END),
                settled_block = CASE WHEN $2 < settled_block THEN -1 ELSE settled_block END
            WHERE id = $1 AND done_block > $2 RETURNING done_block
        ), documents AS (DELETE FROM nuthatch.document WHERE errand = $1 AND block_number > (TABLE moved)),
            state AS (DELETE FROM nuthatch.handler_state WHERE errand = $1 AND block_number > (TABLE moved))
        TABLE moved",
        id,
        keep
    );
    if moved > 0 {
        // If a table is locked, the errand tries again before it does anything else.
        let _ = without_waiting(|| sweep(id));
    }
}

/// Deletes from an errand's tables the rows that have been taken back.
fn sweep(id: i64) {
    let stale: Vec<(String, String, Block)> = sql!(
        "SELECT schema_name, unnest(tables) AS name, stale_above FROM nuthatch.errand WHERE id = $1 AND stale_above IS NOT NULL",
        id => |row| (row.get(c"schema_name"), row.get(c"name"), row.get(c"stale_above"))
    );
    for (schema, table, keep) in stale {
        let statement = format!("DELETE FROM {}.{} WHERE block_number > {keep}", quote(&schema), quote(&table));
        Role::owner().run(None, || ddl(&statement));
    }
    sql!("UPDATE nuthatch.errand SET stale_above = NULL WHERE id = $1", id);
}

/// Runs `work`, and undoes it if it raises or would wait for a lock.
fn without_waiting<T>(work: impl FnOnce() -> T) -> Result<T, Failure> {
    pg::attempt(|| {
        Role::system().run(None, || {
            role::set(c"lock_timeout", "5ms", pg_sys::GucAction::GUC_ACTION_SAVE);
            // Plans are kept while the tables grow, so they must go through the indexes.
            role::set(c"enable_seqscan", "off", pg_sys::GucAction::GUC_ACTION_SAVE);
            work()
        })
    })
}
