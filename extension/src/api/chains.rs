//! Adding, pausing, rewinding and examining chains.

use nuthatch_bgworker::chains::Chain;
use nuthatch_rpc::Priority;
use pgrx::prelude::*;

use super::administer;
use crate::catalog::{chains, feeds};
use crate::error::{DUPLICATE, FORBIDDEN, INVALID, WRONG_STATE, error, notice, required};
use crate::pg::role::Role;
use crate::pg::sql::sql;
use crate::pg::{self, thread::Remote};

const MAX_ENDPOINTS: usize = 32;

#[pg_extern]
fn add_chain(
    chain: Option<&str>,
    rpc_urls: Option<Vec<Option<String>>>,
    chain_id: Option<i64>,
    finality: Option<&str>,
    state_rpc_urls: Option<Vec<Option<String>>>,
    poll_interval: Option<Interval>,
) {
    let present = |urls: Vec<Option<String>>| urls.into_iter().map(|url| required(url, "an endpoint")).collect();
    let (urls, state_urls) =
        (rpc_urls.map_or_else(|| public_endpoint(required(chain, "chain")), present), state_rpc_urls.map(present));
    add(Role::current(), required(chain, "chain"), urls, chain_id, finality, state_urls, poll_interval);
}

/// The endpoints that a chain has already, or else one for trying things out.
fn public_endpoint(name: &str) -> Vec<String> {
    let known = Chain::named(name).map(|chain| chain.id);
    let stored = || {
        sql!("SELECT rpc_urls FROM nuthatch.chain WHERE name = lower($1) OR chain_id = $2", name, known => |row| row.get(c"rpc_urls")).pop()
    };
    Role::system().run(None, stored).unwrap_or_else(|| {
        let url = known.and_then(nuthatch_lookup::public_endpoint);
        let url = url.unwrap_or_else(|| {
            error(INVALID, format!("chain {name:?} has no public endpoint")).hint("Give rpc_urls.").raise()
        });
        notice(format!(
            "chain {name:?} uses a public endpoint, which is for trying things out; give rpc_urls for real work"
        ));
        vec![url.to_owned()]
    })
}

pub(super) fn add(
    caller: Role,
    chain: &str,
    rpc_urls: Vec<String>,
    chain_id: Option<i64>,
    finality: Option<&str>,
    state_rpc_urls: Option<Vec<String>>,
    poll_interval: Option<Interval>,
) {
    let name = chains::name(chain, "chain name");
    for urls in state_rpc_urls.iter().chain([&rpc_urls]) {
        check_variables(caller, urls);
        if chains::accesses(urls).len() > MAX_ENDPOINTS {
            error(INVALID, format!("a chain can have at most {MAX_ENDPOINTS} endpoints")).raise();
        }
    }
    if rpc_urls.is_empty() {
        error(INVALID, "rpc_urls is empty").hint("Give at least one endpoint.").raise();
    }
    if poll_interval.is_some_and(|interval| !(1_000..=3_600_000_000).contains(&interval.as_micros())) {
        error(INVALID, "poll_interval is out of range").hint("Use 1 millisecond to 1 hour.").raise();
    }
    administer(|| {
        let id = resolve(&name, chain_id);
        if Chain::with_id(id).finality(finality).is_none() {
            error(INVALID, format!("{:?} is not a finality", finality.unwrap_or("")))
                .hint("Use 'finalized', 'safe' or a depth such as '64'.")
                .raise();
        }
        sql!(
            "INSERT INTO nuthatch.claim SELECT $1, $2 WHERE NOT EXISTS (SELECT FROM nuthatch.chain WHERE chain_id = $1)",
            id,
            i64::from(pg::database().to_u32()),
        );
        sql!(
            "INSERT INTO nuthatch.cursor AS k (chain_id) VALUES ($1) ON CONFLICT (chain_id) DO UPDATE SET limits = DEFAULT
            WHERE NOT EXISTS (SELECT FROM nuthatch.chain WHERE chain_id = $1 AND rpc_urls = $2)",
            id, rpc_urls.clone(),
        );
        sql!(
            "INSERT INTO nuthatch.chain AS c VALUES ($1, $2, $3, coalesce($4, '{}'), $5, $6) ON CONFLICT (chain_id) DO UPDATE
            SET rpc_urls = $3, state_rpc_urls = coalesce($4, c.state_rpc_urls), finality = coalesce($5, c.finality),
                poll_interval = coalesce($6, c.poll_interval)",
            id, &*name, rpc_urls, state_rpc_urls, finality, poll_interval,
        );
        chains::revise(id);
    });
}

/// A variable sends one of the server's keys to the URL's host, so a superuser must have chosen that URL.
pub(super) fn check_variables(caller: Role, urls: &[String]) {
    let is_stored = |url: &str| sql!("SELECT FROM nuthatch.chain WHERE $1 = ANY (rpc_urls || state_rpc_urls)", url) > 0;
    if !caller.is_superuser()
        && urls.iter().any(|url| url.contains("${") && !Role::system().run(None, || is_stored(url)))
    {
        error(FORBIDDEN, "permission denied to use a variable of the server in a new URL")
            .hint("Have a superuser add the endpoint, or write the key out.")
            .raise();
    }
}

/// The id that a name stands for, which must agree with the one given.
fn resolve(name: &str, given: Option<i64>) -> i64 {
    let added =
        sql!("SELECT chain_id FROM nuthatch.chain WHERE name = $1", name => |row| row.get::<i64>(c"chain_id")).pop();
    let id = match (added.or(Chain::named(name).map(|chain| chain.id)), given) {
        (Some(known), Some(given)) if known != given => {
            error(INVALID, format!("chain {name:?} has id {known}, not {given}")).hint("Use another name.").raise()
        }
        (Some(known), _) => known,
        (None, Some(given)) if given > 0 => given,
        (None, _) => error(INVALID, format!("chain {name:?} is not built in"))
            .hint("Give its id, as in chain_id => 31337.")
            .raise(),
    };
    let other = sql!("SELECT name FROM nuthatch.chain WHERE chain_id = $1 AND name <> $2", id, name => |row| row.get::<String>(c"name")).pop();
    if let Some(other) = other.filter(|_| Chain::named(name).is_none()) {
        error(DUPLICATE, format!("chain {id} has been added as {other:?}")).hint("Use that name to update it.").raise();
    }
    id
}

#[pg_extern]
fn remove_chain(chain: Option<&str>) {
    let name = required(chain, "chain");
    administer(|| {
        let id = chains::id(name);
        let used_by = sql!("SELECT alias FROM nuthatch.mount JOIN nuthatch.nest USING (nid) WHERE chain_id = $1", id => |row| row.get::<String>(c"alias"));
        if !used_by.is_empty() {
            error(WRONG_STATE, format!("chain {name:?} is in use"))
                .hint(format!("Unmount {} first.", used_by.join(", ")))
                .raise();
        }
        chains::revise(id);
        sql!(
            "WITH claim AS (DELETE FROM nuthatch.claim WHERE chain_id = $1) DELETE FROM nuthatch.chain WHERE chain_id = $1",
            id
        );
    });
}

/// Revises one chain, or with none every chain, and does `work` for each.
fn for_chains(chain: Option<&str>, work: impl Fn(i64)) {
    administer(|| {
        let all = || sql!("SELECT chain_id FROM nuthatch.chain ORDER BY 1" => |row| row.get(c"chain_id"));
        for id in chain.map_or_else(all, |name| vec![chains::id(name)]) {
            chains::revise(id);
            work(id);
        }
    });
}

#[pg_extern]
fn pause(chain: Option<&str>) {
    for_chains(chain, |id| {
        sql!("DELETE FROM nuthatch.claim WHERE chain_id = $1", id);
    });
}

#[pg_extern]
fn resume(chain: Option<&str>) {
    for_chains(chain, |id| {
        crate::schema::restore::mend_owners();
        sql!(
            "WITH claimed AS (
                INSERT INTO nuthatch.claim AS c VALUES ($1, $2) ON CONFLICT (chain_id) DO UPDATE SET database = $2
                WHERE c.database <> $2 RETURNING 1
            ), retried AS (UPDATE nuthatch.nest SET fault = NULL WHERE chain_id = $1 AND fault IS NOT NULL)
            UPDATE nuthatch.cursor SET failed = false, caught_up = false, last_error = NULL, last_progress_at = clock_timestamp()
            WHERE chain_id = $1 AND (failed OR EXISTS (SELECT FROM claimed))",
            id, i64::from(pg::database().to_u32()),
        );
    });
}

#[pg_extern]
fn rewind(chain: Option<&str>, block: Option<i64>) {
    let block = required(block, "block");
    if block < -1 {
        error(INVALID, format!("{block} is not a block")).hint("Use -1 to drop every row.").raise();
    }
    for_chains(Some(required(chain, "chain")), |id| feeds::rewind(id, block));
}

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from the signature")]
fn doctor(
    chain: Option<&str>,
) -> TableIterator<
    'static,
    (
        name!(endpoint, String),
        name!(ok, bool),
        name!(head_block, Option<i64>),
        name!(finalized_block, Option<i64>),
        name!(latency_ms, Option<f64>),
        name!(max_range, Option<i64>),
        name!(max_addresses, Option<i64>),
        name!(max_batch, Option<i64>),
        name!(needs_address, Option<bool>),
        name!(has_history, Option<bool>),
        name!(error, Option<String>),
    ),
> {
    let client = Role::system().run(None, || {
        let id = chains::id(required(chain, "chain"));
        chains::pool(id, &chains::urls(id), Vec::new()).client(Priority::History)
    });
    let found = Remote::start().run(async move || nuthatch_rpc::diagnose(&client).await);
    TableIterator::new(found.into_iter().map(|d| {
        let [range, addresses, batch] =
            [d.max_range, d.max_addresses, d.max_batch].map(|size| size.map(|size| size as i64));
        let latency = d.latency.map(|latency| latency.as_micros() as f64 / 1000.0);
        (
            d.host,
            d.error.is_none(),
            d.head,
            d.finalized,
            latency,
            range,
            addresses,
            batch,
            d.needs_address,
            d.has_history,
            d.error,
        )
    }))
}
