//! The entities of one mount, which move together.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nuthatch_model::{Block, FeedId};

use super::running::{Pacer, Running};
use crate::catalog::health::{Health, State};
use crate::pg::{self, Failure, Snapshot};

pub(super) struct Group {
    pub schema: String,
    pub nid: String,
    pub entities: Vec<Running>,
    /// The name of the entity that was last worked on.
    pub current: String,
    written: Pacer,
    /// It had caught up when it was last worked on.
    is_level: bool,
    wakes: Instant,
}

impl Group {
    pub fn new(schema: String, nid: String) -> Self {
        let (written, wakes) = (Pacer::due(), Instant::now());
        Self { schema, nid, entities: Vec::new(), current: String::new(), written, is_level: false, wakes }
    }

    /// After a failure the tables are as they were, and the circuits are stopped. Work that fails at
    /// too large a step is tried again.
    pub fn attempt<T>(&mut self, work: impl Fn(&mut Self) -> T) -> Result<T, Failure> {
        let before: Vec<_> = self.entities.iter().map(|entity| (entity.stored, entity.rows)).collect();
        loop {
            let (outcome, mut has_split) = (pg::attempt(|| work(self)), false);
            for (entity, before) in self.entities.iter_mut().zip(&before).filter(|_| outcome.is_err()) {
                (entity.stored, entity.rows) = *before;
                has_split |= std::mem::take(&mut entity.has_split);
                entity.stop();
            }
            if !has_split {
                return outcome;
            }
        }
    }

    pub fn rest(&mut self, pause: Duration) {
        self.wakes = Instant::now() + pause;
    }

    pub fn is_above(&self, block: Block) -> bool {
        self.entities.iter().any(|entity| entity.is_above(block))
    }

    pub fn is_unlocked(&self) -> bool {
        self.entities.iter().all(Running::is_unlocked)
    }

    pub fn has_work(&self) -> bool {
        let health = self.health();
        // Large steps are cheaper for each row, so a backfill's rows are left to gather.
        let is_resting = health.rows_per_second.is_some() && self.is_level && !self.written.is_due();
        let has_chore =
            |entity: &Running| !entity.is_replayed() || entity.is_loading() || entity.wants_checkpoint(&health);
        !is_resting
            && self.wakes <= Instant::now()
            && (self.entities.iter().any(has_chore) || self.may_feed(&health) || self.may_write(&health))
    }

    pub fn advance(&mut self, ids: &HashMap<FeedId, i64>, deadline: Instant) {
        let health = self.health();
        if !self.all(|entity| entity.replay(ids, Some(deadline))) {
            return;
        }
        self.each(|entity| {
            if entity.wants_checkpoint(&health) {
                entity.checkpoint(ids, health.confirmed);
            }
        });
        let was_level = self.is_at(health.indexed);
        while self.may_feed(&health) {
            let stops = self.entities.iter().map(|entity| entity.next_stop(ids, entity.fed, health.indexed));
            let to = stops.min().unwrap_or(health.indexed);
            self.each(|entity| entity.feed(ids, to));
            if Instant::now() > deadline {
                break;
            }
        }
        self.is_level = self.is_at(health.indexed);
        if self.may_write(&health) {
            self.written = Pacer::after(|| self.each(Running::write));
        }
        // A new block at the tip should not wait for this.
        if was_level || !self.is_level {
            self.each(Running::load);
        }
    }

    /// Takes back the rows above a block. False if that would first take a replay past the deadline.
    pub fn retract(&mut self, ids: &HashMap<FeedId, i64>, keep: Block, deadline: Option<Instant>) -> bool {
        let is_replayed = self.all(|entity| entity.replay(ids, deadline));
        if is_replayed {
            self.each(|entity| entity.retract(ids, keep));
        }
        is_replayed
    }

    fn health(&self) -> Health {
        Snapshot::latest(|snapshot| Health::of_nest(snapshot, &self.nid))
    }

    fn is_at(&self, block: Block) -> bool {
        self.entities.iter().all(|entity| entity.fed == block)
    }

    fn is_crowded(&self) -> bool {
        self.entities.iter().any(Running::is_crowded)
    }

    fn may_feed(&self, health: &Health) -> bool {
        self.entities.iter().any(|entity| entity.fed < health.indexed) && !self.is_crowded()
    }

    /// A backfill changes the same rows again and again, so it writes them only now and then.
    fn may_write(&self, health: &Health) -> bool {
        let is_there = health.state == State::Following && self.is_at(health.indexed);
        self.entities.iter().any(|entity| entity.stored != Some(entity.fed))
            && (is_there || self.written.is_due() || self.is_crowded())
            && self.is_unlocked()
    }

    fn all(&mut self, work: impl Fn(&mut Running) -> bool) -> bool {
        self.entities.iter_mut().all(|entity| {
            self.current.clone_from(&entity.name);
            work(entity)
        })
    }

    fn each(&mut self, work: impl Fn(&mut Running)) {
        self.all(|entity| {
            work(entity);
            true
        });
    }
}
