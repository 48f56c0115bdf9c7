//! Reads from the catalog all that the engine starts from.

use std::collections::HashMap;
use std::rc::Rc;

use nuthatch_bgworker::{Branch, Extent, FeedState, Position, Setup};
use nuthatch_model::Block;
use nuthatch_nest::{Nest, Recipe};
use pgrx::pg_sys;

use super::followers::Followers;
use super::store::Store;
use crate::catalog::{chains, feeds, nests};
use crate::pg::extension::Extension;
use crate::pg::{self, sql::sql};

/// Keeps the extension from being dropped until the transaction ends. `DROP EXTENSION` takes this lock
/// first too, so the two cannot deadlock over its tables. `None` means that there is no catalog of this
/// library's version to work on.
pub(super) fn hold_extension() -> Option<pg_sys::Oid> {
    let oid = Extension::find()?.oid;
    // SAFETY: the lock is released with the transaction.
    unsafe { pg_sys::LockDatabaseObject(pg_sys::ExtensionRelationId, oid, 0, pg_sys::AccessShareLock as i32) };
    let extension = Extension::find().filter(|locked| locked.oid == oid)?;
    if let Some(mismatch) = extension.describe_mismatch() {
        mismatch.warn();
        return None;
    }
    Some(oid)
}

pub(super) fn wanted_chains() -> Vec<i64> {
    if hold_extension().is_none() {
        return Vec::new();
    }
    sql!(
        "SELECT chain_id FROM nuthatch.claim JOIN nuthatch.cursor USING (chain_id) WHERE database = $1 AND NOT failed
        AND chain_id IN (SELECT chain_id FROM nuthatch.nest JOIN nuthatch.mount USING (nid) WHERE fault IS NULL)",
        i64::from(pg::database().to_u32()) => |row| row.get(c"chain_id")
    )
}

pub(super) struct Loader {
    chain: i64,
    /// A nest never changes, so each is parsed once.
    nests: HashMap<String, Rc<Nest>>,
    has_run: bool,
}

impl Loader {
    pub fn new(chain: i64) -> Self {
        Self { chain, nests: HashMap::new(), has_run: false }
    }

    /// `None` means that the chain needs no worker.
    pub fn load(&mut self, followers: &mut Followers) -> Option<(Setup, Store)> {
        let (extension, chain) = (hold_extension()?, self.chain);
        // The row is locked first, so that all that follows is of one revision. A new worker has
        // yet to find out whether it is still at the head.
        let (revision, position, limits): (i64, Position, String) = sql!(
            "UPDATE nuthatch.cursor SET caught_up = caught_up AND $2 WHERE chain_id = $1 RETURNING *",
            chain, self.has_run => |row| (row.get(c"revision"), position(row), row.get(c"limits"))
        )
        .pop()?;
        self.has_run = true;
        let (ids, feeds) = loop {
            if !wanted_chains().contains(&chain) {
                followers.reload();
                return None;
            }
            self.load_nests();
            let ids = nests::feed_ids(chain);
            match self.feeds(&ids, followers) {
                Ok(feeds) => break (ids, feeds),
                Err((feed, cause)) => nests::quarantine_readers(feed, &cause),
            }
        };
        followers.reload();
        let pool = chains::pool(chain, &chains::urls(chain), serde_json::from_str(&limits).unwrap_or_default());
        let datasets = self.nests.values().map(|nest| nest.feeds().map(|feed| feed.id).collect()).collect();
        let (archive, publications) = super::archive::load(chain, revision, &self.nests);
        let store = Store::new(chain, extension, revision, ids, pool.clone(), publications);
        let state_pool =
            self.nests.values().any(|nest| nest.needs_state()).then(|| chains::state_pool(chain)).flatten();
        Some((Setup { pool, state_pool, settings: chains::settings(chain), position, feeds, datasets, archive }, store))
    }

    fn load_nests(&mut self) {
        let nids: Vec<String> = sql!(
            "SELECT nid FROM nuthatch.nest WHERE chain_id = $1 AND fault IS NULL AND nid IN (SELECT nid FROM nuthatch.mount)",
            self.chain => |row| row.get(c"nid")
        );
        let mut known = std::mem::take(&mut self.nests);
        for nid in nids {
            match known.remove(&nid).map_or_else(|| nests::load(&nid).map(Rc::new), Ok) {
                Ok(nest) => drop(self.nests.insert(nid, nest)),
                Err(cause) => nests::quarantine(&nid, &cause),
            }
        }
    }

    /// The feeds that some nest needs. The others are parked, to go on from there if one ever does.
    fn feeds(
        &self,
        ids: &HashMap<nuthatch_model::FeedId, i64>,
        followers: &mut Followers,
    ) -> Result<Vec<FeedState>, (i64, String)> {
        let parked = sql!("SELECT * FROM nuthatch.backfill WHERE chain_id = $1", self.chain => |row| (row.get(c"feed"), row.get(c"indexed_block")));
        let parked: HashMap<i64, Block> = parked.into_iter().collect();
        let mut hot: HashMap<i64, Vec<Extent>> = HashMap::new();
        sql!(
            "SELECT feed, first_block, last_block, rows, weight FROM nuthatch.hot JOIN nuthatch.feed ON id = feed
            WHERE chain_id = $1 ORDER BY 1, 2",
            self.chain => |row| {
                let [first_block, last_block, rows, weight] = [c"first_block", c"last_block", c"rows", c"weight"].map(|name| row.get::<i64>(name));
                hot.entry(row.get(c"feed")).or_default().push(Extent { first_block, last_block, rows: rows as u64, weight: weight as u64 });
            }
        );
        let mut states = std::collections::BTreeMap::new();
        for table in self.nests.values().flat_map(|nest| &nest.tables) {
            for feed in table.feeds() {
                let id = ids[&feed.id];
                let is_children = matches!(feed.recipe, Recipe::Children(_)) && !states.contains_key(&id);
                let children = is_children.then(|| feeds::children(id, &feed.layout, Block::MAX)).transpose();
                let children = children.map_err(|cause| (id, format!("the stored children are damaged: {cause}")))?;
                let new = || FeedState {
                    feed: feed.clone(),
                    by_topic: false,
                    parked: parked.get(&id).copied(),
                    hot: hot.remove(&id).unwrap_or_default(),
                    children,
                };
                states.entry(id).or_insert_with(new).by_topic |= table.by_topic;
            }
        }
        let unused: Vec<_> =
            ids.values().copied().filter(|id| !states.contains_key(id) && !parked.contains_key(id)).collect();
        followers.park(&unused);
        Ok(states.into_values().collect())
    }
}

fn position(row: &pg::Row) -> Position {
    Position {
        head: row.get(c"head_block"),
        finalized: row.get(c"finalized_block"),
        confirmed: row.get(c"confirmed_block"),
        indexed: row.get(c"indexed_block"),
        branch: Branch::from_bytes(&row.get::<Vec<u8>>(c"branch")),
        reorgs: row.get(c"reorgs"),
        caught_up: row.get(c"caught_up"),
        stalled: row.get(c"stalled"),
        last_error: row.optional(c"last_error"),
    }
}
