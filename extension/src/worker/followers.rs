//! What follows a chain's stored rows inside its cursor's transactions: entities, migrations,
//! errands, listeners and the rewriting of summaries.

use std::time::{Duration, Instant};

use nuthatch_model::Block;

use super::summaries::SummaryRewriter;
use crate::catalog::feeds;
use crate::catalog::nests::Mount;
use crate::entity::run::Entities;
use crate::errand::run::Errands;
use crate::notify;
use crate::pg::sql::sql;
use crate::schema::switch;

/// How often work that is waiting for a lock or for its time is looked at.
const RETRY: Duration = Duration::from_millis(200);

pub(super) struct Followers {
    chain: i64,
    entities: Entities,
    errands: Errands,
    summaries: SummaryRewriter,
    /// Where the engine last put the cursor, so that a step back is known for a reorg.
    position: Block,
    /// Each live mount, the one staged for it, and when the switch may next be tried.
    migrations: Vec<(Mount, Mount, Instant)>,
    /// When there is work that no commit of the engine's may come to do.
    due: Option<Instant>,
}

impl Followers {
    pub fn new(chain: i64) -> Self {
        Self {
            chain,
            entities: Entities::default(),
            errands: Errands::new(),
            summaries: SummaryRewriter::default(),
            position: Block::MAX,
            migrations: Vec::new(),
            due: None,
        }
    }

    pub fn reload(&mut self) {
        self.entities.reload(self.chain);
        self.errands.reload(self.chain);
        self.summaries.reload(self.chain);
        self.position = Block::MAX;
        let migrating = Mount::migrating().into_iter().filter(|(live, _)| live.chain() == self.chain);
        self.migrations = migrating.map(|(live, staged)| (live, staged, Instant::now())).collect();
        self.due = (!self.entities.is_empty() || !self.migrations.is_empty()).then(Instant::now);
    }

    /// Call it before rows above a block are deleted. False if the catalog has changed.
    pub fn retract(&mut self, keep: Block) -> bool {
        // A nest that stops ends the commit before any row is deleted.
        if !self.entities.retract(keep, None) {
            return false;
        }
        if keep < std::mem::replace(&mut self.position, keep) {
            self.errands.retract(keep);
            notify::retracted(self.chain, keep);
        }
        true
    }

    /// Parks feeds, which drops the rows that are not final. Entities give those back first, or they
    /// would have to start over. Reload afterwards.
    pub fn park(&mut self, parked: &[i64]) {
        if parked.is_empty() {
            return;
        }
        self.entities.reload(self.chain);
        let readers: Vec<(String, Block)> = sql!(
            "SELECT nid, confirmed_block FROM nuthatch.nest JOIN nuthatch.cursor USING (chain_id) WHERE feeds && $1",
            parked.to_vec() => |row| (row.get(c"nid"), row.get(c"confirmed_block"))
        );
        for (nid, confirmed) in readers {
            self.entities.retract(confirmed, Some(&nid));
        }
        feeds::park(parked, Block::MAX);
    }

    /// False if the catalog has changed.
    pub fn advance(&mut self) -> bool {
        let mut is_same = self.entities.advance();
        for (live, staged, retry) in
            self.migrations.iter_mut().filter(|(.., retry)| is_same && *retry <= Instant::now()).collect::<Vec<_>>()
        {
            let began = Instant::now();
            match switch::try_switch(live, staged) {
                Ok(has_switched) => is_same &= !has_switched,
                Err(failure) => drop(sql!(
                    "UPDATE nuthatch.mount SET last_error = $2 WHERE schema_name = $1",
                    &*staged.schema,
                    failure.to_string()
                )),
            }
            // Readers queue behind a try that waits for a lock, so such tries are kept rare.
            *retry = Instant::now() + began.elapsed() * 20;
        }
        notify::moved(Some(self.chain));
        is_same = is_same && self.errands.advance();
        self.summaries.advance();
        let is_waiting = self.entities.is_unsettled() || !self.migrations.is_empty();
        self.due =
            if self.entities.has_work() { Some(Instant::now()) } else { is_waiting.then(|| Instant::now() + RETRY) };
        is_same
    }

    pub fn has_work(&self) -> bool {
        self.due.is_some_and(|due| due <= Instant::now()) || self.errands.has_work() || self.summaries.has_work()
    }

    /// How long the worker may sleep.
    pub fn patience(&self) -> Duration {
        self.errands.patience().min(if self.due.is_some() { RETRY } else { Duration::from_secs(1) })
    }
}
