//! Compares a mount's final rows with the chain, and mends those that differ.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use nuthatch_model::{Block, FeedId, Rows, SegmentHash};
use nuthatch_nest::{Feed, Recipe, Source};
use nuthatch_rpc::Priority;
use pgrx::prelude::*;

use super::administer;
use crate::catalog::chains;
use crate::catalog::feeds::{self, Stored};
use crate::catalog::health::Health;
use crate::catalog::nests::{self, Mount};
use crate::error::{CORRUPTED, UNREACHABLE, error, required};
use crate::pg::role::Role;
use crate::pg::sql::sql;
use crate::pg::{Snapshot, thread::Remote};

/// A range of one feed that is not as it should be.
struct Fault {
    table: String,
    chain: i64,
    feed: (i64, Arc<Feed>),
    blocks: RangeInclusive<Block>,
    segment: Option<SegmentHash>,
    problem: String,
    /// How many rows the chain has there.
    rows: usize,
    /// The chain returned fewer rows than are stored, which may as well be the endpoint's fault.
    is_doubtful: bool,
}

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from the signature")]
fn verify(
    alias: Option<&str>,
    tenant: Option<&str>,
    rpc_url: Option<String>,
) -> TableIterator<
    'static,
    (
        name!(table_name, String),
        name!(first_block, i64),
        name!(last_block, i64),
        name!(hash, Option<String>),
        name!(problem, String),
    ),
> {
    let mut found = Vec::new();
    examine(alias, tenant, rpc_url, |fault| {
        found.push((
            fault.table,
            *fault.blocks.start(),
            *fault.blocks.end(),
            fault.segment.map(|hash| hash.to_string()),
            fault.problem,
        ));
    });
    TableIterator::new(found)
}

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from the signature")]
fn repair(
    alias: Option<&str>,
    tenant: Option<&str>,
    rpc_url: Option<String>,
) -> TableIterator<
    'static,
    (
        name!(table_name, String),
        name!(first_block, i64),
        name!(last_block, i64),
        name!(problem, String),
        name!(action, String),
    ),
> {
    // Mending holds the cursor up until the transaction ends, so the long search comes first.
    let mut faults = Vec::new();
    let reader = examine(alias, tenant, rpc_url, |fault| faults.push(fault));
    let mended = |fault: Fault| {
        let action = if fault.is_doubtful {
            "kept, as the endpoint may be the one that lacks logs"
        } else {
            let fresh = Role::system().run(None, || reader.read(&fault.feed.1, fault.blocks.clone()));
            administer(|| mend(&fault, fresh))
        };
        (fault.table, *fault.blocks.start(), *fault.blocks.end(), fault.problem, action.to_owned())
    };
    TableIterator::new(faults.into_iter().map(mended).collect::<Vec<_>>())
}

fn mend(fault: &Fault, fresh: Option<Rows>) -> &'static str {
    if fresh.as_ref().map_or(0, Rows::count) != fault.rows {
        return "kept, as the chain's rows changed between two reads";
    }
    let (id, feed) = &fault.feed;
    chains::revise(fault.chain);
    sql!("UPDATE nuthatch.nest SET fault = NULL WHERE $1 = ANY (feeds)", *id);
    let file = fresh.map(|rows| nuthatch_segment::encode(&feed.layout, &[rows]));
    let hash = file.as_ref().map(|file| SegmentHash::of(&file.bytes));
    let is_children = matches!(feed.recipe, Recipe::Children(_));
    let is_listed = Stored::above(*id, *fault.blocks.end() - 1)
        .first()
        .is_some_and(|stored| stored.hash.is_some() && stored.hash == fault.segment);
    if is_listed && (!is_children || hash == fault.segment) {
        feeds::drop_segments(*id, *fault.blocks.end()..=*fault.blocks.end());
        hash.zip(file).iter().for_each(|(hash, file)| feeds::put_segment(*id, *fault.blocks.end(), *hash, file));
        if hash != fault.segment {
            crate::entity::reset(Some(*id));
        }
        return "replaced";
    }
    // Other children mean other rows in every table that is read with them.
    let together = sql!("SELECT DISTINCT unnest(feeds) AS feed FROM nuthatch.nest WHERE $1 = ANY (feeds)", *id => |row| row.get(c"feed"));
    feeds::park(&if is_children { together } else { vec![*id] }, fault.blocks.start() - 1);
    "indexing again from here"
}

/// Reads final rows from a chain.
struct Reader {
    remote: Remote,
    client: nuthatch_rpc::Client,
    state_pool: Option<Arc<nuthatch_rpc::Pool>>,
    settings: nuthatch_bgworker::Settings,
    ids: HashMap<FeedId, i64>,
}

impl Reader {
    fn read(&self, feed: &Arc<Feed>, blocks: RangeInclusive<Block>) -> Option<Rows> {
        let (from, to) = blocks.clone().into_inner();
        let children = children_before(feed, &self.ids, from);
        let (client, state_pool) = (self.client.clone(), self.state_pool.clone());
        let reread = nuthatch_bgworker::reread(client, state_pool, feed.clone(), children, blocks, self.settings);
        self.remote.run(async || reread.await).unwrap_or_else(|cause| {
            error(UNREACHABLE, format!("could not read blocks {from} to {to} from the chain")).detail(cause).raise()
        })
    }
}

/// Calls `found` for each fault.
fn examine(alias: Option<&str>, tenant: Option<&str>, rpc_url: Option<String>, mut found: impl FnMut(Fault)) -> Reader {
    super::chains::check_variables(Role::current(), rpc_url.as_slice());
    Role::system().run(None, || {
        let mount = Mount::get(required(tenant, "tenant"), required(alias, "alias"));
        let nest = nests::load(&mount.nid).unwrap_or_else(|cause| error(CORRUPTED, cause).raise());
        let chain = nest.chain_id;
        // The rows came mostly from the first endpoint, so another is the better witness.
        let urls = rpc_url.map_or_else(|| chains::urls(chain).into_iter().rev().collect(), |url| vec![url]);
        let client = chains::pool(chain, &urls, Vec::new()).client(Priority::History);
        let state_pool = if nest.needs_state() { chains::state_pool(chain) } else { None };
        let reader = Reader {
            remote: Remote::start(),
            client,
            state_pool,
            settings: chains::settings(chain),
            ids: nests::feed_ids(chain),
        };
        for (table, feed) in nest.tables.iter().flat_map(|table| table.feeds().map(move |feed| (table, feed))) {
            let (id, mut from) = (reader.ids[&feed.id], feed.start());
            while let Some((to, segment, stored)) = next_range(&mount.nid, id, feed, from) {
                let fresh = reader.read(feed, from..=to);
                let rows = fresh.as_ref().map_or(0, Rows::count);
                let (held, problem) = match stored {
                    Err(cause) => (listed_rows(id, segment), Some(format!("the stored copy is damaged: {cause}"))),
                    Ok(stored) => {
                        let held = stored.as_ref().map_or(0, Rows::count);
                        (
                            held,
                            (stored != fresh).then(|| format!("the {held} stored rows differ from the chain's {rows}")),
                        )
                    }
                };
                if let Some(problem) = problem {
                    let (table, feed) = (table.name.clone(), (id, feed.clone()));
                    found(Fault {
                        table,
                        chain,
                        feed,
                        blocks: from..=to,
                        segment,
                        problem,
                        rows,
                        is_doubtful: held > rows,
                    });
                }
                if segment.is_none() {
                    break;
                }
                from = to + 1;
            }
        }
        reader
    })
}

/// How many rows the manifest says that a segment has.
fn listed_rows(feed: i64, segment: Option<SegmentHash>) -> usize {
    let hash = segment.map(|hash| hash.to_string());
    let listed = sql!("SELECT rows FROM nuthatch.segment WHERE feed = $1 AND hash = $2", feed, hash => |row| row.get::<i64>(c"rows"));
    listed.first().map_or(0, |&rows| rows as usize)
}

type Held = Result<Option<Rows>, String>;

/// The segment that covers `from`, or else the final hot rows from there on: its last block and rows.
fn next_range(nid: &str, id: i64, feed: &Feed, from: Block) -> Option<(Block, Option<SegmentHash>, Held)> {
    let health = Snapshot::latest(|snapshot| Health::of_nest(snapshot, nid));
    let confirmed: Block = sql!("SELECT confirmed_block FROM nuthatch.cursor WHERE chain_id = $1", health.chain => |row| row.get(c"confirmed_block"))
        [0];
    loop {
        let stored = Stored::above(id, from - 1);
        let (to, segment, parts) = match stored.first() {
            Some(first) if first.hash.is_some() => (first.cut, first.hash, &stored[..1]),
            _ => (confirmed.min(health.indexed), None, &stored[..]),
        };
        let parts: Result<Vec<_>, _> = parts.iter().map(|part| part.rows(id, &feed.layout)).collect();
        // The worker may have merged or sealed hot rows while they were being read.
        let place = |stored: &[Stored]| {
            stored
                .iter()
                .filter(|part| part.first_block <= to || segment.is_none())
                .map(|part| (part.first_block, part.cut, part.hash))
                .collect::<Vec<_>>()
        };
        if place(&stored) == place(&Stored::above(id, from - 1)) {
            let rows = parts.map(|parts| Rows::concat(&parts).and_then(|rows| rows.split(to).0?.split(from - 1).1));
            // Damage counts even among rows that are not final.
            return (from <= to || rows.is_err()).then_some((to.max(from), segment, rows));
        }
        pgrx::check_for_interrupts();
    }
}

/// The children that reading a feed from `from` on needs to know of.
fn children_before(
    feed: &Feed,
    ids: &HashMap<FeedId, i64>,
    from: Block,
) -> HashMap<FeedId, nuthatch_bgworker::Children> {
    let load = |feed: &Feed, through| {
        let children = feeds::children(ids[&feed.id], &feed.layout, through);
        (
            feed.id,
            children
                .unwrap_or_else(|cause| error(CORRUPTED, format!("the stored children are damaged: {cause}")).raise()),
        )
    };
    let sources = feed.matchers().into_iter().filter_map(|matcher| {
        if let Source::Children(children) = &matcher.source { Some(load(children, Block::MAX)) } else { None }
    });
    sources.chain(matches!(feed.recipe, Recipe::Children(_)).then(|| load(feed, from - 1))).collect()
}
