//! One entity in a worker: its circuit, the block that the circuit is at, and that of its table.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nuthatch_entity::{Circuit, Direction, Failure};
use nuthatch_model::{Block, FeedId, Layout};
use nuthatch_query::{Comparison, Expr, Value};

use super::Definition;
use super::table::Table;
use crate::catalog::feeds;
use crate::catalog::health::{Health, State};
use crate::error::{CORRUPTED, INVALID, error};
use crate::pg::role::Role;
use crate::pg::sql::{ddl, sql};
use crate::pg::thread::without_signals;
use crate::pg::{self, Snapshot};
use crate::scan::{host, manifest};
use crate::settings;

/// How many stored rows go into one step. It grows for as long as steps stay small.
const STEP_ROWS: RangeInclusive<f64> = 2_000.0..=500_000.0;

/// Into how many parts a step that was too large is split.
const STEP_PARTS: Block = 8;

pub(super) struct Running {
    schema: String,
    pub name: String,
    /// Names its folder, and changes whenever what is there would be wrong.
    pub state: String,
    folder: PathBuf,
    pub memory_bytes: usize,
    definition: Definition,
    max_rows: i64,
    pub rows: i64,
    /// The block that its table is at.
    pub stored: Option<Block>,
    circuit: Option<Circuit>,
    /// The block that its circuit is at.
    pub fed: Block,
    pub is_restored: bool,
    step_rows: f64,
    /// Blocks that no step goes past, because one that did was too large.
    stops: BTreeSet<Block>,
    /// It has just failed at a step that it will take in parts next time.
    pub has_split: bool,
    unsaved_rows: usize,
    saved: Pacer,
}

/// Keeps work that can wait to a small share of the time.
pub(super) struct Pacer(Instant);

impl Pacer {
    pub fn due() -> Self {
        Self(Instant::now())
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.0
    }

    /// Does the work now, and is next due after a multiple of the time that it took.
    pub fn after(work: impl FnOnce()) -> Self {
        let began = Instant::now();
        work();
        Self(Instant::now() + (began.elapsed() * 10).clamp(Duration::from_secs(1), Duration::from_secs(60)))
    }
}

impl Running {
    /// From its row in the catalog. `None` if its definition cannot be read.
    pub fn read(row: &pg::Row, root: &Path, memory_bytes: usize) -> Option<Self> {
        let state: String = row.get(c"state");
        Some(Self {
            definition: Definition::read(row)?,
            schema: row.get(c"schema_name"),
            name: row.get(c"name"),
            folder: root.join(&state),
            state,
            memory_bytes,
            max_rows: row.get(c"max_rows"),
            rows: row.get(c"rows"),
            stored: row.optional(c"indexed_block"),
            circuit: None,
            fed: -1,
            is_restored: false,
            step_rows: *STEP_ROWS.start(),
            stops: BTreeSet::new(),
            has_split: false,
            unsaved_rows: 0,
            saved: Pacer::due(),
        })
    }

    /// Takes from its row in the catalog what a migration can change while its circuit goes on.
    pub fn placed(self, row: &pg::Row) -> Self {
        Self { schema: row.get(c"schema_name"), max_rows: row.get(c"max_rows"), ..self }
    }

    /// Whether its table is not held by something like `CREATE INDEX`, which the cursor must not wait for.
    pub fn is_unlocked(&self) -> bool {
        pg::try_lock_for_writing(&self.schema, &self.name)
    }

    pub fn is_replayed(&self) -> bool {
        self.circuit.is_some() && Some(self.fed) >= self.stored
    }

    pub fn stop(&mut self) {
        (self.circuit, self.fed) = (None, -1);
    }

    fn start(&mut self) {
        if self.circuit.is_none() {
            let started = without_signals(|| {
                Circuit::start(&self.definition.plan, &self.folder, self.memory_bytes, self.stored.unwrap_or(-1))
            });
            let (circuit, block) = or_raise(started);
            self.is_restored = block >= 0 && circuit.has_state();
            (self.circuit, self.fed) = (Some(circuit), block);
            if self.stored == Some(block) {
                or_raise(self.circuit().step(&pg::check_interrupts));
                self.circuit().discard();
            }
        }
    }

    fn circuit(&mut self) -> &mut Circuit {
        self.circuit.as_mut().expect("it has been started")
    }

    pub fn is_crowded(&self) -> bool {
        self.circuit.as_ref().is_some_and(|circuit| circuit.crowding() > 1.0)
    }

    /// Starts the circuit and takes it to the table, which has its result already. False if time ran out.
    pub fn replay(&mut self, ids: &HashMap<FeedId, i64>, deadline: Option<Instant>) -> bool {
        self.start();
        while let Some(stored) = self.stored.filter(|&stored| self.fed < stored) {
            self.visit(ids, [self.next_stop(ids, self.fed, stored)]);
            if self.fed < stored && deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return false;
            }
        }
        true
    }

    /// Takes a circuit that has been replayed back to a block, and the table if that is above it.
    pub fn retract(&mut self, ids: &HashMap<FeedId, i64>, keep: Block) {
        let is_written = self.stored > Some(keep);
        for block in self.way_up(ids, keep).into_iter().rev().skip(1) {
            self.feed(ids, block);
            if is_written && (block == keep || self.is_crowded()) {
                self.write();
            }
        }
    }

    /// The ends of the steps that lead from a block to where the circuit is, with both of those.
    fn way_up(&self, ids: &HashMap<FeedId, i64>, from: Block) -> Vec<Block> {
        let next = |&from: &Block| (from < self.fed).then(|| self.next_stop(ids, from, self.fed));
        std::iter::successors(Some(from.min(self.fed)), next).collect()
    }

    pub fn is_above(&self, block: Block) -> bool {
        self.stored.unwrap_or(-1).max(self.fed) > block
    }

    /// The block up to which one step should go.
    pub fn next_stop(&self, ids: &HashMap<FeedId, i64>, from: Block, goal: Block) -> Block {
        let goal = self.stops.range(from + 1..).next().map_or(goal, |&stop| stop.min(goal));
        if goal - from <= 2 {
            return goal;
        }
        let feeds: Vec<_> = self.definition.plan.sources().map(|source| ids[&source.feed]).collect();
        let stop = sql!(
            "SELECT last_block - floor((total - $3) / rows * blocks)::bigint AS stop FROM (
                SELECT *, sum(rows) OVER (ORDER BY last_block) AS total FROM (
                    SELECT last_block, blocks, rows::float8 * blocks / (last_block - first_block + 1) AS rows FROM (
                        SELECT feed, first_block, last_block, rows FROM nuthatch.segment
                        UNION ALL SELECT feed, first_block, last_block, rows FROM nuthatch.hot
                    ) AS parts, LATERAL (SELECT last_block - greatest(first_block - 1, $2)) AS unread (blocks)
                    WHERE feed = ANY ($1) AND last_block > $2
                ) AS unread
            ) AS totals WHERE total >= $3 ORDER BY last_block LIMIT 1",
            feeds, from, self.step_rows => |row| row.get::<Block>(c"stop")
        );
        stop.first().map_or(goal, |&stop| stop.clamp(from + 1, goal))
    }

    /// Moves the circuit to a block, by adding or retracting the stored rows between.
    pub fn feed(&mut self, ids: &HashMap<FeedId, i64>, to: Block) {
        let direction = if to < self.fed { Direction::Retract } else { Direction::Add };
        let (after, through) = (self.fed.min(to), self.fed.max(to));
        let circuit = self.circuit.as_mut().expect("it has been started");
        let before = (circuit.crowding(), self.unsaved_rows);
        Snapshot::latest(|snapshot| {
            for source in self.definition.plan.sources() {
                let feed = ids[&source.feed];
                let table = manifest::table(snapshot, feed, feeds::layout(snapshot, feed), after + 1..=through);
                let is_new =
                    Expr::compare(Comparison::Gt, Expr::Field(Layout::BLOCK), Expr::Const(Value::Int(after.into())));
                host::read(snapshot, &table, vec![is_new], source.columns.to_vec(), |batch| {
                    self.unsaved_rows += batch.rows;
                    circuit.push(&source, batch, direction, &pg::check_interrupts);
                });
            }
        });
        let outcome = circuit.step(&pg::check_interrupts);
        if matches!(outcome, Err(Failure::Size(_))) && through - after > 1 {
            self.stops.extend((0..=STEP_PARTS).map(|part| after + (through - after) * part / STEP_PARTS));
            self.has_split = true;
        }
        let grown = or_raise(outcome).max(self.circuit().crowding() - before.0);
        let rows = (self.unsaved_rows - before.1) as f64;
        self.step_rows = (rows / grown)
            .min(4.0 * rows)
            .max(if grown < 0.5 { self.step_rows } else { 0.0 })
            .clamp(*STEP_ROWS.start(), *STEP_ROWS.end());
        self.fed = to;
    }

    pub fn is_loading(&self) -> bool {
        self.circuit.as_ref().is_some_and(Circuit::is_loading)
    }

    pub fn load(&mut self) {
        or_raise(self.circuit().load());
    }

    pub fn write(&mut self) {
        or_raise(self.circuit().step(&pg::check_interrupts));
        let changes = or_raise(self.circuit.as_mut().expect("it has been started").take(&self.definition.key));
        let path = format!("{}.{}", pg::quote(&self.schema), pg::quote(&self.name));
        self.rows = Role::owner().run(None, || {
            if self.stored.is_none() {
                ddl(&format!("DELETE FROM {path}"));
            }
            Table { path: &path, definition: &self.definition }.write(changes, self.rows, self.max_rows)
        });
        self.stored = Some(self.fed);
        sql!(
            "UPDATE nuthatch.entity SET indexed_block = $3, rows = $4 WHERE schema_name = $1 AND name = $2",
            &*self.schema,
            &*self.name,
            self.fed,
            self.rows
        );
    }

    /// A restart replays the rows since the last checkpoint, and this many take a fraction of a second.
    pub fn has_much_unsaved(&self) -> bool {
        self.circuit.as_ref().is_some_and(Circuit::has_state)
            && self.unsaved_rows >= settings::SEGMENT_ROWS.get() as usize
    }

    pub fn wants_checkpoint(&self, health: &Health) -> bool {
        let is_following = health.state == State::Following && self.fed == health.indexed;
        self.has_much_unsaved() && self.stored == Some(self.fed) && (is_following || self.saved.is_due())
    }

    /// A reorg deletes the rows that would take a block back out, so only final ones are saved.
    pub fn checkpoint(&mut self, ids: &HashMap<FeedId, i64>, confirmed: Block) {
        self.saved = Pacer::after(|| {
            let stops = self.way_up(ids, confirmed);
            self.visit(ids, stops.iter().copied().rev().skip(1));
            or_raise(without_signals(|| self.circuit().checkpoint(stops[0])));
            self.visit(ids, stops.iter().copied().skip(1));
        });
        self.unsaved_rows = 0;
    }

    /// Moves the circuit alone, on a way that ends where the table is.
    fn visit(&mut self, ids: &HashMap<FeedId, i64>, blocks: impl IntoIterator<Item = Block>) {
        for block in blocks {
            self.feed(ids, block);
            self.circuit().discard();
        }
    }
}

fn or_raise<T>(outcome: Result<T, Failure>) -> T {
    outcome.unwrap_or_else(|failure| {
        error(if matches!(failure, Failure::State(_)) { CORRUPTED } else { INVALID }, failure.to_string()).raise()
    })
}
