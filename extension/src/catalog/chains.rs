//! A chain's settings, as the engine takes them.

use std::sync::Arc;
use std::time::Duration;

use nuthatch_bgworker::Settings;
use nuthatch_bgworker::chains::Chain;
use nuthatch_rpc::{Access, Limits, Pool};

use crate::error::{INVALID, UNDEFINED, error};
use crate::pg::sql::sql;
use crate::settings;

/// A tenant, an alias or a chain's name, in lower case as Postgres would fold it.
pub fn name(value: &str, what: &str) -> String {
    if !nuthatch_nest::names::is_plain(value) {
        error(INVALID, format!("{value:?} is not a valid {what}"))
            .hint("Use up to 63 letters, digits, _ and -.")
            .raise();
    }
    value.to_ascii_lowercase()
}

/// The id of an added chain, by the name it was given or any built-in name for it.
pub fn id(name: &str) -> i64 {
    let known = Chain::named(name).map(|chain| chain.id);
    let found = sql!("SELECT chain_id FROM nuthatch.chain WHERE name = lower($1) OR chain_id = $2", name, known => |row| row.get(c"chain_id"));
    found.first().copied().unwrap_or_else(|| {
        error(UNDEFINED, format!("chain {name:?} has not been added"))
            .hint("nuthatch.cursors lists the chains.")
            .raise()
    })
}

pub fn settings(chain: i64) -> Settings {
    let known = Chain::with_id(chain);
    let (finality, seconds): (Option<String>, Option<f64>) = sql!(
        "SELECT finality, extract(epoch FROM poll_interval)::float8 AS seconds FROM nuthatch.chain WHERE chain_id = $1",
        chain => |row| (row.optional(c"finality"), row.optional(c"seconds"))
    )
    .remove(0);
    Settings {
        finality: known.finality(finality.as_deref()).expect("add_chain has checked it"),
        poll_interval: seconds.map_or(known.poll_interval(), Duration::from_secs_f64),
        head_patience: known.head_patience(),
        segment_rows: settings::SEGMENT_ROWS.get() as u64,
        segment_span: known.segment_span(),
        memory_bytes: settings::cursor_memory_bytes(),
    }
}

pub fn urls(chain: i64) -> Vec<String> {
    sql!("SELECT rpc_urls FROM nuthatch.chain WHERE chain_id = $1", chain => |row| row.get(c"rpc_urls")).remove(0)
}

/// The endpoints that calls go to, if the chain has any.
pub fn state_pool(chain: i64) -> Option<Arc<Pool>> {
    let urls: Vec<String> =
        sql!("SELECT state_rpc_urls FROM nuthatch.chain WHERE chain_id = $1", chain => |row| row.get(c"state_rpc_urls"))
            .remove(0);
    (!urls.is_empty()).then(|| pool(chain, &urls, Vec::new()))
}

pub fn accesses(urls: &[String]) -> Vec<Access> {
    let parse = |(i, url): (usize, &String)| {
        Access::parse(url)
            .unwrap_or_else(|cause| error(INVALID, format!("endpoint {} cannot be used: {cause}", i + 1)).raise())
    };
    urls.iter().enumerate().map(parse).collect()
}

/// A pool of some endpoints, of which the first may have limits that are already known.
pub fn pool(chain: i64, urls: &[String], limits: Vec<Limits>) -> Arc<Pool> {
    let limits = limits.into_iter().chain(std::iter::repeat_with(Limits::default));
    let pool = Pool::new(chain as u64, accesses(urls).into_iter().zip(limits).collect(), settings::rpc_timeout());
    pool.unwrap_or_else(|cause| error(INVALID, cause).raise())
}

/// Makes the worker start again from what this transaction commits, and keeps it from committing
/// anything before then.
pub fn revise(chain: i64) {
    sql!("UPDATE nuthatch.cursor SET revision = DEFAULT WHERE chain_id = $1", chain);
    crate::worker::wake_at_commit(chain);
}
