//! Effectful handlers. A window's annotations, its changes to the key-value state and the position
//! are committed together.
//!
//! Each change to the state is kept with its block until that is final, so a reorg takes it back too.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nuthatch_decode::derived::handled_rows;
use nuthatch_handler::{Capabilities, Failure, Handler};
use nuthatch_model::{Block, Layout, Rows, Type};
use nuthatch_nest::{Annotator, Nest};
use nuthatch_push::Allow;
use nuthatch_query::{Value, Vector};

use super::Declared;
use super::heap::Heap;
use super::job::{Crew, Job};
use super::run::{Position, Turn, Work};
use super::source::Source;
use crate::pg::sql::sql;

pub(super) const KIND: &str = "handler";

/// A failure loses its whole window, so windows begin at one block and grow while they are quick.
const MOST_ROWS: usize = 16_384;
const QUICK: Duration = Duration::from_secs(1);

type State = BTreeMap<String, Vec<u8>>;

pub(super) fn declare(annotator: &Annotator) -> Declared<'_> {
    let Annotator { name, inputs, layout, .. } = annotator;
    let mut layout = layout.clone();
    layout.push("_ordinal", Type::Integer);
    let tables = vec![Heap { name: name.clone(), layout, key: "block_number, _ordinal" }];
    Declared { kind: KIND, name, inputs, definition: annotator.identity(), tables }
}

/// What a handler asks for, and no more even if more is allowed.
pub(super) fn granted(annotator: &Annotator, allow: &Allow) -> Capabilities {
    let wishes = &annotator.capabilities;
    let folder = wishes.folder.as_ref().and_then(|name| allow.folders.get(name)).map(PathBuf::from);
    Capabilities { http: wishes.http.clone(), key_value: wishes.key_value, folder }
}

pub(super) fn work(nest: &Nest, name: &str, allow: &Allow) -> Option<Box<dyn Work>> {
    let annotator = nest.annotators.iter().find(|annotator| annotator.name == name)?;
    Some(Box::new(Runner {
        table: declare(annotator).tables.remove(0),
        capabilities: granted(annotator, allow),
        declared: Arc::new(annotator.clone()),
        state: None,
        window_rows: 1,
        job: None,
    }))
}

struct Runner {
    declared: Arc<Annotator>,
    capabilities: Capabilities,
    table: Heap,
    /// The state at the position, unless a job has it or it is yet to be read.
    state: Option<State>,
    window_rows: usize,
    /// With the block that it goes through.
    job: Option<(Block, Job<Result<Annotated, Failure>>)>,
}

struct Annotated {
    rows: usize,
    /// One for each field of the table, if there are rows.
    columns: Vec<Vector>,
    state: State,
    /// A key that was deleted has no value.
    changes: Vec<(String, Option<Vec<u8>>)>,
    took: Duration,
}

impl Work for Runner {
    fn turn(&mut self, at: &Position<'_>, crew: &Crew) -> Turn {
        let Some((through, job)) = &self.job else { return self.start(at, crew) };
        let (through, Some(outcome)) = (*through, job.poll()) else { return Turn::Idle };
        self.job = None;
        match outcome {
            Ok(annotated) => self.store(at, through, annotated),
            Err(Failure { cause, may_pass }) => {
                self.window_rows = 1;
                if may_pass { Turn::Failed(cause) } else { Turn::Fault(cause) }
            }
        }
    }

    fn drop_above(&mut self, keep: Block) {
        self.job = self.job.take().filter(|(through, _)| *through <= keep);
        self.state = None;
    }
}

impl Runner {
    fn start(&mut self, at: &Position<'_>, crew: &Crew) -> Turn {
        if crew.handlers.free() == 0 {
            return Turn::Idle;
        }
        let declared = self.declared.clone();
        let inputs = at.feeds.iter().zip(&declared.inputs);
        let sources: Vec<_> = inputs.map(|(&feed, input)| Source { feed, layout: &input.feed.layout }).collect();
        // A reorg needs the state after each block that is not final, so those go one at a time.
        let (goal, most) = match at.final_block() {
            _ if !self.capabilities.key_value => (at.mount.indexed, self.window_rows),
            confirmed if at.done < confirmed => (confirmed, self.window_rows),
            _ => (at.mount.indexed, 1),
        };
        let ends = sources.iter().filter_map(|source| source.window(at.done, goal, most, &[]));
        let Some(through) = ends.map(|window| window.through).min() else { return at.skip_to(goal) };
        let rows: Vec<Option<Rows>> = sources.iter().map(|source| source.rows(at.done, through)).collect();
        let (declared, capabilities) = (self.declared.clone(), self.capabilities.clone());
        let state = self.state.take().unwrap_or_else(|| read_state(at.id));
        let job = crew.handlers.start(async move || annotate(&declared, capabilities, &rows, &state));
        self.job = Some((through, job));
        Turn::Idle
    }

    fn store(&mut self, at: &Position<'_>, through: Block, annotated: Annotated) -> Turn {
        let Annotated { rows, columns, state, changes, took } = annotated;
        self.table.insert(at.schema, rows, |row, field| columns[field].cell(row));
        if self.capabilities.key_value {
            write_state(at.id, through, changes, through.min(at.mount.confirmed));
        }
        self.state = Some(state);
        self.window_rows = (if took < QUICK { self.window_rows * 2 } else { self.window_rows / 2 }).clamp(1, MOST_ROWS);
        at.advance(through)
    }
}

fn read_state(errand: i64) -> State {
    let entries: Vec<(Vec<u8>, Option<Vec<u8>>)> = sql!(
        "SELECT DISTINCT ON (key_hash) key, value FROM nuthatch.handler_state WHERE errand = $1
        ORDER BY key_hash, block_number DESC",
        errand => |row| (row.get(c"key"), row.optional(c"value"))
    );
    entries.into_iter().filter_map(|(key, value)| Some((String::from_utf8(key).ok()?, value?))).collect()
}

/// Adds a block's changes, and drops what only a reorg below `settled` would need.
fn write_state(errand: i64, block: Block, changes: Vec<(String, Option<Vec<u8>>)>, settled: Block) {
    let (keys, values): (Vec<Vec<u8>>, Vec<Option<Vec<u8>>>) =
        changes.into_iter().map(|(key, value)| (key.into_bytes(), value)).unzip();
    sql!(
        "INSERT INTO nuthatch.handler_state SELECT $1, sha256(key), $2, key, value FROM unnest($3, $4) AS c (key, value)",
        errand,
        block,
        keys,
        values
    );
    sql!(
        "DELETE FROM nuthatch.handler_state old USING nuthatch.handler_state new
        WHERE new.errand = $1 AND new.block_number > (SELECT settled_block FROM nuthatch.errand WHERE id = $1)
        AND new.block_number <= $2 AND old.errand = $1 AND old.key_hash = new.key_hash
        AND old.block_number < new.block_number + (new.value IS NULL)::integer",
        errand,
        settled
    );
    sql!("UPDATE nuthatch.errand SET settled_block = $2 WHERE id = $1 AND settled_block < $2", errand, settled);
}

/// Runs on a job's thread.
fn annotate(
    declared: &Annotator,
    capabilities: Capabilities,
    rows: &[Option<Rows>],
    before: &State,
) -> Result<Annotated, Failure> {
    let handler = Handler::new(&declared.component.bytes, capabilities, &declared.component.output)?;
    let rows: Vec<Option<&Rows>> = rows.iter().map(Option::as_ref).collect();
    let layouts = declared.inputs.iter().map(|input| &input.feed.layout);
    let inputs: Vec<(&Layout, Option<&Rows>)> = layouts.zip(rows.iter().copied()).collect();
    let (began, mut state) = (Instant::now(), before.clone());
    let output = handler.annotate(&inputs, &mut state)?;
    let (count, mut columns) = (output.sources.len(), Vec::new());
    if let Some(handled) = handled_rows(&declared.layout, &rows, &output.sources, output.arrays)? {
        let arrays = handled.batch().columns();
        columns.extend(declared.layout.fields.iter().map(|field| Vector::of(field.ty, &arrays[field.arrays()])));
        let ordinals = handled.by_block().flat_map(|(_, rows)| 0..rows as i128);
        columns.push(Vector::Values(ordinals.map(Value::Int).collect()));
    }
    let set = state.iter().filter(|&(key, value)| before.get(key) != Some(value));
    let deleted = before.keys().filter(|&key| !state.contains_key(key)).map(|key| (key.clone(), None));
    let changes = set.map(|(key, value)| (key.clone(), Some(value.clone()))).chain(deleted).collect();
    Ok(Annotated { rows: count, columns, state, changes, took: began.elapsed() })
}
