//! Carries out what the engine asks for, as long as no one else has changed what it started from.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use nuthatch_bgworker::{Change, Place, Stop};
use nuthatch_lake::Table;
use nuthatch_model::{Block, FeedId, Returned, StateCall};
use nuthatch_rpc::Pool;
use nuthatch_segment::Encoded;
use pgrx::{PgSqlErrorCode, pg_sys};

use super::answers;
use super::archive::Publication;
use super::followers::Followers;
use super::setup::hold_extension;
use crate::catalog::{feeds, homes, nests};
use crate::error::{error, warning};
use crate::pg::Snapshot;
use crate::pg::sql::sql;
use crate::settings;

pub(super) struct Store {
    chain: i64,
    extension: pg_sys::Oid,
    revision: i64,
    ids: HashMap<FeedId, i64>,
    pool: Arc<Pool>,
    requests_counted: Cell<u64>,
    call_feeds: Vec<i64>,
    publications: Vec<Publication>,
}

impl Store {
    pub fn new(
        chain: i64,
        extension: pg_sys::Oid,
        revision: i64,
        ids: HashMap<FeedId, i64>,
        pool: Arc<Pool>,
        publications: Vec<Publication>,
    ) -> Self {
        Self {
            chain,
            extension,
            revision,
            ids,
            pool,
            requests_counted: Cell::new(0),
            call_feeds: answers::feeds(chain),
            publications,
        }
    }

    /// Locks the cursor's row, if it is still at the revision that the engine started from.
    pub fn is_current(&self) -> bool {
        hold_extension() == Some(self.extension)
            && {
                let requests = self.pool.requests();
                let limits = serde_json::to_string(&self.pool.limits()).expect("limits are JSON");
                0 < sql!(
                    "UPDATE nuthatch.cursor SET rpc_requests = rpc_requests + $3, limits = $4 WHERE chain_id = $1 AND revision = $2",
                    self.chain,
                    self.revision,
                    (requests - self.requests_counted.replace(requests)) as i64,
                    limits,
                )
            }
    }

    /// `None` if the engine must start again, which it can whether or not the changes were applied.
    pub fn commit(&self, changes: &[Change], followers: &mut Followers) -> Option<()> {
        let mut positions =
            changes.iter().filter_map(|change| if let Change::Cursor(at) = change { Some(at.indexed) } else { None });
        (self.is_current() && positions.all(|keep| followers.retract(keep))).then_some(())?;
        changes.iter().for_each(|change| self.apply(change));
        followers.advance().then_some(())
    }

    pub fn load_answers(&self, calls: Vec<StateCall>) -> Vec<(StateCall, Returned)> {
        let find =
            || (hold_extension() == Some(self.extension)).then(|| answers::find(self.chain, &self.call_feeds, calls));
        (!self.call_feeds.is_empty()).then(|| crate::pg::transaction(find)).flatten().unwrap_or_default()
    }

    pub fn load_hot(&self, feed: FeedId, blocks: RangeInclusive<Block>) -> Option<Vec<Encoded>> {
        // If the rows have been changed, the engine stops, and that is ignored for the same reason.
        (hold_extension() == Some(self.extension)).then(|| feeds::hot(self.ids[&feed], blocks))
    }

    pub fn load_segment(&self, feed: FeedId, first_block: Block) -> Option<Option<Place>> {
        self.is_current().then(|| Snapshot::latest(|snapshot| homes::place(snapshot, self.ids[&feed], first_block)))
    }

    pub fn load_tables(&self, mirror: usize) -> Option<Vec<Table>> {
        self.is_current().then(|| self.publications[mirror].tables(&self.ids))
    }

    pub fn keep_copies(changes: &[Change]) {
        for change in changes {
            if let Change::Seal { hash, file, .. } = change {
                settings::cache().keep(*hash, &file.bytes);
            }
        }
    }

    fn apply(&self, change: &Change) {
        let ids = |feeds: &[FeedId]| feeds.iter().map(|feed| self.ids[feed]).collect::<Vec<_>>();
        match change {
            Change::DropHot(feed, blocks) => feeds::drop_hot(self.ids[feed], blocks.clone()),
            Change::PutHot(feed, file) => feeds::put_hot(self.ids[feed], file),
            Change::Seal { feed, cut, hash, file, home } => match home {
                Some(home) => feeds::list_segment(self.ids[feed], *cut, *hash, file, home.url()),
                None => feeds::put_segment(self.ids[feed], *cut, *hash, file),
            },
            Change::Move { feed, first_block, hash, place } => {
                homes::relocate(self.ids[feed], *first_block, *hash, place)
            }
            Change::MoveTrouble(cause) => {
                sql!("UPDATE nuthatch.cursor SET move_error = $2 WHERE chain_id = $1", self.chain, cause.as_deref());
            }
            Change::Published(mirror, outcome) => self.publications[*mirror].record(outcome),
            Change::Advance { feeds, block, rate } => {
                sql!(
                    "UPDATE nuthatch.backfill SET indexed_block = $3, rows_per_second = round($4), blocks_per_second = $5,
                        last_error = NULL, last_progress_at = clock_timestamp() WHERE chain_id = $1 AND feed = ANY ($2)",
                    self.chain, ids(feeds), *block, rate.rows_per_second, rate.blocks_per_second,
                );
            }
            Change::Stall { feeds, cause } => {
                sql!(
                    "UPDATE nuthatch.backfill SET last_error = $3 WHERE chain_id = $1 AND feed = ANY ($2)",
                    self.chain,
                    ids(feeds),
                    &**cause
                );
            }
            Change::Join(feeds) => {
                sql!("DELETE FROM nuthatch.backfill WHERE chain_id = $1 AND feed = ANY ($2)", self.chain, ids(feeds));
            }
            Change::Cursor(at) => {
                sql!(
                    "UPDATE nuthatch.cursor SET head_block = $2, finalized_block = $3, confirmed_block = $4, indexed_block = $5,
                        branch = $6, reorgs = $7, caught_up = $8, stalled = $9, last_error = $10,
                        last_progress_at = CASE WHEN $9 THEN last_progress_at ELSE clock_timestamp() END
                    WHERE chain_id = $1",
                    self.chain, at.head, at.finalized, at.confirmed, at.indexed, at.branch.to_bytes(), at.reorgs, at.caught_up,
                    at.stalled, at.last_error.as_deref(),
                );
            }
        }
    }

    /// Does what the engine stopped for.
    pub fn stopped(&self, stop: Stop, followers: &mut Followers) {
        match stop {
            Stop::Crashed(cause) => error(PgSqlErrorCode::ERRCODE_INTERNAL_ERROR, cause).raise(),
            _ if !self.is_current() => {}
            Stop::Asked => {}
            Stop::FarBehind => followers.park(&self.ids.values().copied().collect::<Vec<_>>()),
            Stop::Unanswered { feeds: callers, cause } => {
                warning(format!("chain {} goes on without the nests that make calls: {cause}", self.chain)).warn();
                followers.park(&callers.iter().map(|feed| self.ids[feed]).collect::<Vec<_>>());
                self.apply(&Change::Stall { feeds: callers, cause });
            }
            Stop::Quarantine { feed, cause } => nests::quarantine_readers(self.ids[&feed], &cause),
            Stop::Reorged { replaced, common } => self.deep_reorg(replaced, common),
        }
    }

    /// Hot rows can be taken back whatever finality said. Sealed ones may have been relied on.
    fn deep_reorg(&self, replaced: Block, common: Block) {
        let sealed = sql!(
            "SELECT max(cut_block) FROM nuthatch.segment JOIN nuthatch.feed ON id = feed WHERE chain_id = $1",
            self.chain => |row| row.optional::<Block>(c"max")
        );
        let event = format!("a reorg has replaced block {replaced} of chain {}, which was final", self.chain);
        warning(&event).hint("Give the chain a deeper finality with nuthatch.add_chain.").warn();
        sql!("UPDATE nuthatch.cursor SET reorgs = reorgs + 1 WHERE chain_id = $1", self.chain);
        match sealed[0].filter(|&sealed| sealed > common) {
            None => feeds::rewind(self.chain, common),
            Some(sealed) => {
                sql!(
                    "UPDATE nuthatch.cursor k SET failed = true, last_error = format('%s; rows are sealed up to block %s. \
                    SELECT nuthatch.rewind(%L, %s) recovers.', $2, $3, c.name, $4)
                    FROM nuthatch.chain c WHERE k.chain_id = $1 AND c.chain_id = $1",
                    self.chain, event, sealed, common,
                );
            }
        }
    }
}
