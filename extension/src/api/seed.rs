//! Starts a nest's feeds from a mirror.
//!
//! Each file is read and checked, and then listed where it lies: copying it into the database
//! would take several times as long. The worker brings it home afterwards.

use std::collections::HashMap;
use std::sync::Arc;

use nuthatch_bgworker::Place;
use nuthatch_lake::{History, Seeded};
use nuthatch_model::FeedId;
use nuthatch_nest::{Feed, Nest, Recipe};
use nuthatch_rpc::Priority;
use nuthatch_segment::{Reader, Summary};

use crate::catalog::{chains, homes};
use crate::error::{FORBIDDEN, INVALID, UNDEFINED, UNREACHABLE, error, notice};
use crate::pg::role::Role;
use crate::pg::sql::sql;
use crate::pg::thread::Remote;

/// Call it after `nests::store`, within an admin call.
pub(super) fn seed(nest: &Nest, url: &str, caller: Role) {
    let mirror = homes::folder(url);
    if mirror.is_local() && !caller.may_read_server_files() {
        error(FORBIDDEN, "permission denied to seed from the server's disk")
            .hint("Use an s3:// URL, or be granted pg_read_server_files.")
            .raise();
    }
    let feeds: HashMap<_, _> = nest.feeds().map(|feed| (feed.id, feed)).collect();
    let empty = feeds.values().filter(|feed| empty_feed(feed.id).is_some());
    crate::pg::retain_freed_memory();
    let wanted: Vec<_> = empty.map(|feed| (feed.id, feed.layout.clone())).collect();
    let count = wanted.len();
    if count == 0 {
        return notice("nothing was seeded, as the database has history for every table");
    }
    let histories =
        homes::wait(nuthatch_lake::seed(mirror.clone(), wanted)).unwrap_or_else(|cause| homes::raise(cause));
    if histories.is_empty() && count == feeds.len() {
        error(UNDEFINED, format!("the mirror at {} has none of this nest's tables", mirror.url()))
            .hint("A table is taken only if its chain, contracts, start blocks and event are the same.")
            .raise();
    }
    check_branch(nest, &histories, &feeds);
    // This holds the cursor up, so it comes after the long read, and each feed is looked at again.
    chains::revise(nest.chain_id);
    let mut rows = 0;
    for history in &histories {
        if let Some(id) = empty_feed(history.feed) {
            rows += adopt(id, history, matches!(feeds[&history.feed].recipe, Recipe::Children(_)));
        }
    }
    let lacks = |id: FeedId| histories.iter().all(|history| history.feed != id) && empty_feed(id).is_some();
    let lacking: Vec<_> =
        nest.tables.iter().filter(|table| lacks(table.feed.id)).map(|table| table.name.as_str()).collect();
    let rest = if lacking.is_empty() { String::new() } else { format!(", which lacks {}", lacking.join(", ")) };
    notice(format!("seeded {rows} rows from {}{rest}", mirror.url()));
}

/// A fork has its original's chain id, so the mirror's newest block must be one of this chain's.
fn check_branch(nest: &Nest, histories: &[History], feeds: &HashMap<FeedId, &Arc<Feed>>) {
    let lasts = histories.iter().filter_map(|history| Some((history, history.segments.last()?)));
    let Some((history, Seeded { hash, file, .. })) = lasts.max_by_key(|(_, last)| last.file.last_block) else { return };
    let bytes = homes::wait(history.folder.segment(*hash)).unwrap_or_else(|cause| homes::raise(cause));
    let rows = Reader::rows(&feeds[&history.feed].layout, &file.summary, bytes).ok();
    let (theirs, block) = (rows.and_then(|rows| Some(rows.by_block().last()?.0.hash)), file.last_block);
    let client = chains::pool(nest.chain_id, &chains::urls(nest.chain_id), Vec::new()).client(Priority::History);
    let headers = Remote::start().run(async move || client.headers(&[block]).await).unwrap_or_else(|cause| {
        error(UNREACHABLE, format!("could not compare the mirror's block {block} with the chain's"))
            .detail(cause.to_string())
            .raise()
    });
    if headers.get(&block).is_none_or(|header| Some(header.hash) != theirs) {
        error(INVALID, format!("the mirror's block {block} is not a block of chain {:?}", nest.chain))
            .hint("The mirror is of a fork of this chain, or the endpoint has not reached that block.")
            .raise();
    }
}

/// The id of a feed that has no rows and has yet to be backfilled.
fn empty_feed(feed: FeedId) -> Option<i64> {
    sql!(
        "SELECT id FROM nuthatch.feed f JOIN nuthatch.backfill b ON b.chain_id = f.chain_id AND b.feed = f.id
        WHERE identity = $1 AND NOT EXISTS (SELECT FROM nuthatch.segment s WHERE s.feed = f.id)
        AND NOT EXISTS (SELECT FROM nuthatch.hot h WHERE h.feed = f.id)",
        feed.to_string() => |row| row.get::<i64>(c"id")
    )
    .pop()
}

/// Returns how many rows it has listed.
fn adopt(feed: i64, history: &History, is_children: bool) -> u64 {
    for Seeded { cut, hash, length, file } in &history.segments {
        sql!(
            "INSERT INTO nuthatch.segment VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, true, $10)",
            feed,
            file.first_block,
            file.last_block,
            *cut,
            file.rows as i64,
            *length as i64,
            hash.to_string(),
            &*file.summary,
            history.folder.url(),
            Summary::FORMAT,
        );
        // A worker cannot start without the children, so it must not depend on the mirror for them.
        if is_children {
            let bytes = homes::wait(history.folder.segment(*hash)).unwrap_or_else(|cause| homes::raise(cause));
            homes::relocate(feed, file.first_block, *hash, &Place::Database(bytes));
        }
    }
    sql!(
        "UPDATE nuthatch.backfill SET indexed_block = $2 WHERE feed = $1 AND indexed_block < $2",
        feed,
        history.through
    );
    history.segments.iter().map(|segment| segment.file.rows).sum()
}
