//! Gives a chain's errands their turns, inside the transactions of its cursor.
//!
//! A turn stores what a job has brought, or reads rows and starts one. It moves the position in the
//! same transaction, so whatever is lost with a job, a turn or the process is simply done again.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use nuthatch_model::Block;
use nuthatch_nest::Nest;
use nuthatch_push::Allow;

use super::job::Crew;
use super::{annotations, documents, webhooks};
use crate::catalog::health::Health;
use crate::catalog::nests;
use crate::pg::sql::sql;
use crate::pg::{self, Snapshot};

/// After this long, no further turn is begun in a commit.
const SHARE: Duration = Duration::from_millis(50);

/// How often the worker looks whether a job has ended.
const POLL: Duration = Duration::from_millis(10);

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

pub(super) trait Work {
    fn turn(&mut self, at: &Position<'_>, crew: &Crew) -> Turn;

    /// Drops the jobs, and all else in memory, that rest on rows above a block.
    fn drop_above(&mut self, keep: Block);
}

pub(super) enum Turn {
    /// There is nothing to do until rows arrive or a job ends.
    Idle,
    /// As `Idle`, but for at most so long.
    Wait(Duration),
    Worked,
    /// It is tried again later.
    Failed(String),
    /// It stops the nest.
    Fault(String),
}

/// An errand and its mount, as the catalog has them.
pub(super) struct Position<'e> {
    pub id: i64,
    pub schema: &'e str,
    /// Those of its inputs, in their order.
    pub feeds: &'e [i64],
    /// It has dealt with every row up to this block.
    pub done: Block,
    pub mount: Health,
}

impl Position<'_> {
    /// The rows that the mount shows up to here were read while final, sealed or not.
    pub fn final_block(&self) -> Block {
        self.mount.confirmed.min(self.mount.indexed)
    }

    pub fn advance(&self, done: Block) -> Turn {
        sql!(
            "UPDATE nuthatch.errand SET done_block = $2, failures = 0, last_error = NULL WHERE id = $1",
            self.id,
            done
        );
        Turn::Worked
    }

    /// Passes over blocks that have no rows.
    pub fn skip_to(&self, goal: Block) -> Turn {
        if self.done < goal { self.advance(goal) } else { Turn::Idle }
    }
}

pub struct Errands {
    /// The next to have a turn is first, so a place that one gives up goes to another that waits.
    queue: VecDeque<Errand>,
    /// A nest never changes, so each is parsed once.
    nests: HashMap<String, Rc<Nest>>,
    crew: Crew,
    /// When some errand has work that no commit or job may come to prompt.
    due: Option<Instant>,
    /// Errands rest until then, so that they take at most a quarter of the cursor's time.
    rested: Instant,
}

struct Errand {
    id: i64,
    schema: String,
    nid: String,
    name: String,
    feeds: Vec<i64>,
    tables: Vec<String>,
    work: Box<dyn Work>,
    /// The highest block that it may have read.
    reach: Block,
    /// When it may be tried again after a failure.
    retry: Instant,
}

impl Errands {
    pub fn new() -> Self {
        Self { queue: VecDeque::new(), nests: HashMap::new(), crew: Crew::new(), due: None, rested: Instant::now() }
    }

    /// Cancels every job, and reads the catalog again. A staged mount's errands wait for the switch.
    pub fn reload(&mut self, chain: i64) {
        let listed = sql!(
            "SELECT e.*, tenant, alias, nid, allow FROM nuthatch.errand e JOIN nuthatch.mount USING (schema_name)
            JOIN nuthatch.nest USING (nid) WHERE chain_id = $1 AND fault IS NULL AND NOT is_next",
            chain => |row| {
                let texts = [c"schema_name", c"nid", c"kind", c"name", c"tenant", c"alias", c"allow", c"filter"];
                let numbers = [c"id", c"done_block"].map(|name| row.get::<i64>(name));
                (texts.map(|name| row.get::<String>(name)), numbers, row.get::<Vec<i64>>(c"feeds"), row.get::<Vec<String>>(c"tables"))
            }
        );
        self.queue.clear();
        let mut known = std::mem::take(&mut self.nests);
        let gateways = documents::SharedGateways::default();
        for ([schema, nid, kind, name, tenant, alias, allow, filter], [id, reach], feeds, tables) in listed {
            // The cursor quarantines a nest that does not load.
            let nest = self.nests.get(&nid).cloned().or_else(|| known.remove(&nid));
            let Some(nest) = nest.or_else(|| nests::load(&nid).ok().map(Rc::new)) else { continue };
            let work = match kind.as_str() {
                documents::KIND => documents::work(&nest, &name, &gateways),
                annotations::KIND => annotations::work(&nest, &name, &Allow::parse(&allow).unwrap_or_default()),
                _ => webhooks::work(&nest, &name, [tenant.as_str(), alias.as_str()], filter),
            };
            self.nests.insert(nid.clone(), nest);
            let retry = Instant::now();
            self.queue.extend(work.map(|work| Errand { id, schema, nid, name, feeds, tables, work, reach, retry }));
        }
        self.due = (!self.queue.is_empty()).then(Instant::now);
    }

    /// Takes back all that rests on the rows above a block, which are about to be deleted.
    pub fn retract(&mut self, keep: Block) {
        for errand in self.queue.iter_mut().filter(|errand| errand.reach > keep) {
            errand.work.drop_above(keep);
            errand.reach = keep;
            super::take_back(errand.id, keep);
        }
    }

    /// Gives out turns until no errand has work, or their share is used up. False if a nest has stopped.
    pub fn advance(&mut self) -> bool {
        let began = Instant::now();
        if began < self.rested {
            self.due = (!self.queue.is_empty()).then_some(self.rested);
            return true;
        }
        self.crew.answer();
        let (mut idle, mut turns, mut due) = (0, 0, None::<Instant>);
        // A round in which none has work is never cut short, or it would be begun again and again.
        while idle < self.queue.len() && (idle == turns || began.elapsed() < SHARE) {
            let errand = &mut self.queue[0];
            (idle, turns) = (idle + 1, turns + 1);
            let wait = match pg::node::scratch(|| errand.turn(&self.crew)) {
                Turn::Idle => None,
                Turn::Wait(wait) => Some(wait),
                Turn::Worked => {
                    idle = 0;
                    None
                }
                Turn::Failed(cause) => {
                    // It may have given up a place that an errand before it waits for.
                    idle = 1;
                    Some(errand.back_off(&cause))
                }
                Turn::Fault(cause) => {
                    nests::quarantine(&errand.nid, &format!("handler {:?}: {cause}", errand.name));
                    return false;
                }
            };
            due = due.into_iter().chain(wait.map(|wait| Instant::now() + wait)).min();
            self.queue.rotate_left(1);
        }
        self.rested = Instant::now() + (began.elapsed() * 3).min(Duration::from_secs(10));
        self.due = if idle < self.queue.len() { Some(self.rested) } else { due };
        true
    }

    /// Whether [`Errands::advance`] has something to do.
    pub fn has_work(&self) -> bool {
        let now = Instant::now();
        now >= self.rested && (self.crew.has_rung() || self.due.is_some_and(|due| due <= now))
    }

    /// How long the worker may sleep.
    pub fn patience(&self) -> Duration {
        match self.due {
            _ if self.crew.is_busy() || self.crew.has_rung() => POLL,
            Some(due) => due.saturating_duration_since(Instant::now()).max(POLL),
            None => Duration::MAX,
        }
    }
}

impl Errand {
    fn turn(&mut self, crew: &Crew) -> Turn {
        if let Some(wait) = self.retry.checked_duration_since(Instant::now()) {
            return Turn::Wait(wait);
        }
        let outcome = super::without_waiting(|| {
            if let Some(table) = self.tables.iter().find(|table| !pg::try_lock_for_writing(&self.schema, table)) {
                return Err(format!("table {table:?} is locked"));
            }
            let (done, is_stale) = sql!(
                "SELECT done_block, stale_above IS NOT NULL AS is_stale FROM nuthatch.errand WHERE id = $1",
                self.id => |row| (row.get::<Block>(c"done_block"), row.get::<bool>(c"is_stale"))
            )[0];
            if is_stale {
                super::sweep(self.id);
            }
            let mount = Snapshot::latest(|snapshot| Health::of_mount(snapshot, &self.schema, &self.nid));
            self.reach = self.reach.max(mount.indexed);
            Ok(self.work.turn(&Position { id: self.id, schema: &self.schema, feeds: &self.feeds, done, mount }, crew))
        });
        outcome.unwrap_or_else(|failure| Err(failure.to_string())).unwrap_or_else(|cause| {
            self.work.drop_above(-1);
            Turn::Failed(cause)
        })
    }

    fn back_off(&mut self, cause: &str) -> Duration {
        let before = sql!(
            "UPDATE nuthatch.errand SET failures = failures + 1, last_error = left($2, 2000) WHERE id = $1
            RETURNING failures - 1 AS before",
            self.id, cause => |row| row.get::<i64>(c"before")
        )[0];
        let wait = (FIRST_BACKOFF * (1_u32 << before.clamp(0, 16))).min(LONGEST_BACKOFF);
        self.retry = Instant::now() + wait;
        wait
    }
}
