//! The state of a cursor and of a nest. The status views, `wait` and every scan take it from here.

use std::time::Duration;

use nuthatch_model::Block;

use crate::error::{CORRUPTED, WRONG_STATE, error, warning};
use crate::pg::{self, Key, Snapshot};
use crate::settings;
use crate::worker::slots::{self, Liveness};

/// A worker that is well commits several times in this long, even if it has nothing to do.
const SILENCE: Duration = Duration::from_secs(45);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Backfilling,
    Following,
    Paused,
    Stalled,
    Quarantined,
    Failed,
}

impl State {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone)]
pub struct Health {
    pub chain: i64,
    pub state: State,
    /// Every table has all its rows up to here, and shows none above.
    pub indexed: Block,
    pub confirmed: Block,
    pub head: Block,
    pub start: Block,
    pub rows_per_second: Option<f64>,
    pub blocks_per_second: f64,
    pub last_progress_at: i64,
    pub cause: Option<String>,
    pub pid: Option<i32>,
}

impl Health {
    pub fn of_cursor(snapshot: Snapshot, chain: i64) -> Self {
        let claimed_by = snapshot.find("claim", &[Key::Int(chain)], |row| row.get::<i64>(c"database"));
        let is_claimed = claimed_by == Some(pg::database().to_u32().into());
        let read = |row: &pg::Row| Self {
            chain,
            state: match [c"failed", c"stalled", c"caught_up"].map(|flag| row.get::<bool>(flag)) {
                [true, ..] => State::Failed,
                _ if !is_claimed => State::Paused,
                [_, true, _] => State::Stalled,
                [.., true] => State::Following,
                _ => State::Backfilling,
            },
            indexed: row.get(c"indexed_block"),
            confirmed: row.get(c"confirmed_block"),
            head: row.get(c"head_block"),
            start: 0,
            rows_per_second: None,
            blocks_per_second: 0.0,
            last_progress_at: row.get(c"last_progress_at"),
            cause: row.optional(c"last_error"),
            pid: None,
        };
        let health = snapshot.find("cursor", &[Key::Int(chain)], read);
        let mut health = health.unwrap_or_else(|| error(CORRUPTED, format!("chain {chain} has no cursor")).raise());
        if !matches!(health.state, State::Paused | State::Failed) && !pg::is_standby() {
            match slots::liveness(chain) {
                Liveness::Running(pid)
                    if health.state != State::Stalled && pg::age(health.last_progress_at) > SILENCE =>
                {
                    let cause =
                        "the worker has committed nothing lately: it is waiting for an endpoint, a lock or a standby";
                    (health.state, health.cause, health.pid) = (State::Stalled, Some(cause.to_owned()), Some(pid));
                }
                Liveness::Running(pid) => health.pid = Some(pid),
                Liveness::Starting if health.state == State::Stalled => {}
                Liveness::Starting => health.state = State::Backfilling,
                Liveness::Dead(cause) => (health.state, health.cause) = (State::Stalled, Some(cause)),
            }
        }
        health
    }

    pub fn of_nest(snapshot: Snapshot, nid: &str) -> Self {
        let key = [Key::Text(nid)];
        let nest = snapshot.find("nest", &key, |row| {
            (row.get(c"chain_id"), row.optional::<String>(c"fault"), row.get::<Vec<i64>>(c"feeds"))
        });
        let (chain, fault, feeds) =
            nest.unwrap_or_else(|| error(CORRUPTED, format!("nest {nid} is missing from the catalog")).raise());
        let mut health = Self::of_cursor(snapshot, chain);
        let mut start = None;
        snapshot.scan("backfill", &[Key::Int(chain)], |row| {
            if feeds.binary_search(&row.get(c"feed")).is_err() {
                return;
            }
            let (first, indexed): (Block, Block) = (row.get(c"start_block"), row.get(c"indexed_block"));
            if start.is_none() || indexed < health.indexed {
                health.indexed = health.indexed.min(indexed);
                (health.rows_per_second, health.blocks_per_second) =
                    (Some(row.get(c"rows_per_second")), row.get(c"blocks_per_second"));
                health.last_progress_at = row.get(c"last_progress_at");
            }
            start = Some(first.min(start.unwrap_or(first)));
            if matches!(health.state, State::Following | State::Backfilling) {
                let cause = row.optional::<String>(c"last_error");
                health.state = if cause.is_some() { State::Stalled } else { State::Backfilling };
                health.cause = cause.or(health.cause.take());
            }
        });
        health.start = start.unwrap_or(0);
        if fault.is_some() && health.state != State::Failed {
            (health.state, health.cause) = (State::Quarantined, fault);
        }
        health
    }

    /// A mount is also held back by its entities, unless they have stopped with their nest.
    pub fn of_mount(snapshot: Snapshot, schema: &str, nid: &str) -> Self {
        let mut health = Self::of_nest(snapshot, nid);
        let block = |row: &pg::Row| (!row.get::<bool>(c"is_kept")).then(|| row.optional::<Block>(c"indexed_block"));
        if let Some(lowest) = snapshot.scan("entity", &[Key::Text(schema)], block).into_iter().flatten().min()
            && lowest < Some(health.indexed)
            && (lowest.is_some() || health.state != State::Quarantined)
        {
            health.indexed = lowest.unwrap_or(-1);
            health.state = if health.state == State::Following { State::Backfilling } else { health.state };
        }
        health
    }

    /// The percentage of the blocks that are indexed.
    pub fn progress(&self) -> f64 {
        let (done, all) = (self.indexed + 1 - self.start, self.head + 1 - self.start);
        if self.state == State::Following {
            100.0
        } else {
            (1000.0 * done as f64 / all.max(1) as f64).floor().clamp(0.0, 1000.0) / 10.0
        }
    }

    pub fn eta_seconds(&self) -> Option<f64> {
        let left = (self.head - self.indexed.max(self.start - 1)).max(0) as f64;
        (self.state == State::Backfilling && self.blocks_per_second > 0.0)
            .then(|| (left / self.blocks_per_second).ceil().min(1e9))
    }

    /// Keeps partial or stale rows from passing for healthy ones.
    pub fn announce(&self, schema: &str) {
        let idle = pg::age(self.last_progress_at);
        let (is_stopped, remedy) = match self.state {
            State::Following => return,
            State::Backfilling => (false, "CALL nuthatch.wait returns once it has caught up."),
            State::Paused => (false, "Call nuthatch.resume to index on."),
            State::Stalled => (idle > settings::stall_limit(), "nuthatch.doctor checks the chain's endpoints."),
            State::Quarantined | State::Failed => (true, "Remove the cause, then call nuthatch.resume."),
        };
        let reach = if self.indexed < 0 {
            "has no blocks yet".to_owned()
        } else {
            format!("is indexed to block {}", self.indexed)
        };
        let message = format!("mount {schema:?} is {}, and {reach}", self.state.name());
        let cause = self.cause.clone().unwrap_or_default();
        if is_stopped && !settings::ALLOW_STALE.get() {
            error(WRONG_STATE, message)
                .detail(cause)
                .hint(format!("{remedy} To read it as it is, set nuthatch.allow_stale."))
                .raise();
        }
        warning(message).detail(cause).hint(remedy).warn();
    }
}
